site_name: robench
strict: true
use_directory_urls: false
hooks: [docs/build.py]
watch: [README.md, robench]
exclude_docs: |
  __pycache__/
  *.py

theme:
  name: readthedocs
  highlightjs: false  # it would come from the network
  navigation_depth: 2
extra_css: [site.css]
markdown_extensions:
  - codehilite: {guess_lang: false, noclasses: true}
  - toc: {permalink: true}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start:
      - robench: index.md
      - tutorial.md
  - What you bring: [models.md, foundation-models.md, data.md]
  - Measuring: [audit.md, threats.md, attacks.md]
  - Results: [tables.md, regressions.md, stored-results.md]
  - Running: [training.md, devices.md, python.md, extending.md]
  - Evidence: [benchmarks.md, fdt.md, findings.md]
  - Reference: [reference/commands.md, reference/python.md, reference/methods.md, reference/inputs.md, formats.md]
  - The project: [architecture.md, repository/CONTRIBUTING.md, repository/CHANGELOG.md]
not_in_nav: |
  /repository/
