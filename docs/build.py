"""Hooks of `mkdocs build`. They fill the reference from the code, and bring in the files that pages link to.

Links are written to work in a clone. One that leads out of docs/ gets a copy of its file under repository/ in the site.
A link to a file that does not exist is left as it is, for mkdocs to refuse.
"""

import ast
import html
import inspect
import posixpath
import re
import textwrap
from itertools import takewhile
from pathlib import Path

import click
from mkdocs.structure.files import File
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer, TextLexer

ROOT = Path(__file__).resolve().parents[1]
LINK = re.compile(r"(?<=\]\()(?!\w+:)([^)#\s]+)")
DOCSTRING_OF = re.compile(r"^From \[\S+\]\((\S+)\)\.$", re.MULTILINE)
COPIED = (".png", ".csv", ".json", ".pdf")
WIDTH = 100


def on_files(files, config):
    waiting = [ROOT / "README.md", *(Path(file.abs_src_path) for file in files.documentation_pages())]
    done = set()
    while waiting:
        path = waiting.pop()
        if path in done:
            continue
        done.add(path)
        place = place_in_site(path)
        if path.is_dir() or path.suffix == ".md":
            text = listing(path) if path.is_dir() else filled(path)
            waiting += filter(None, (linked(path, target) for target in LINK.findall(text)))
            file = File.generated(config, place, content=with_site_links(path, text))
        elif path.suffix in COPIED:
            file = File.generated(config, place, abs_src_path=str(path))
        else:
            file = File.generated(config, place, content=as_html(path))
        if own := files.get_file_from_path(place):
            files.remove(own)
        files.append(file)
    return files


def place_in_site(path):
    name = path.relative_to(ROOT).as_posix()
    if name == "README.md":
        return "index.md"
    place = name.removeprefix("docs/") if name.startswith("docs/") else f"repository/{name.removeprefix('.')}"
    return f"{place}/index.md" if path.is_dir() else place if path.suffix in (".md", *COPIED) else f"{place}.html"


def linked(page, target):
    path = ((page if page.is_dir() else page.parent) / target).resolve()
    return path if path.exists() and path.is_relative_to(ROOT) else None


def with_site_links(page, text):
    def in_site(match):
        path = linked(page, match[0])
        return posixpath.relpath(place_in_site(path), posixpath.dirname(place_in_site(page))) if path else match[0]

    return LINK.sub(in_site, text)


def listing(folder):
    names = sorted(path.name for path in folder.iterdir() if not path.name.startswith((".", "__")))
    lines = [f"- [{name}]({name})" if name.endswith((".md", *COPIED)) else f"- `{name}`" for name in names]
    return "\n".join([f"# {folder.relative_to(ROOT).as_posix()}\n", *lines])


def as_html(path):
    formatter = HtmlFormatter(full=True, title=html.escape(path.relative_to(ROOT).as_posix()), encoding="utf-8")
    return highlight(
        path.read_text(encoding="utf-8"), PythonLexer() if path.suffix == ".py" else TextLexer(), formatter
    )


# The reference


def filled(page):
    text = page.read_text(encoding="utf-8")
    if page.parent != ROOT / "docs/reference":
        return text

    def docstring(match):
        source = (page.parent / match[1]).read_text(encoding="utf-8")
        return f"{ast.get_docstring(ast.parse(source))}\n\n<small>{match[0]}</small>"

    return re.sub(r"<!-- (\w+) -->", lambda match: PARTS[match[1]](), DOCSTRING_OF.sub(docstring, text))


def commands():
    from robench.cli import main

    def sections(command, name, parent):
        context = click.Context(command, parent, name, terminal_width=WIDTH, **command.context_settings)
        yield f"{'##' if context.command_path.count(' ') < 2 else '###'} {context.command_path}"
        yield f"```text\n{command.get_help(context)}\n```"
        for each in command.list_commands(context) if isinstance(command, click.Group) else ():
            yield from sections(command.get_command(context, each), each, context)

    return "\n\n".join(sections(main, "robench", None))


def functions():
    import robench.corruptions
    import robench.models
    from robench.api.measurements import SHARED_OPTIONS

    public = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module, names in [(robench, robench.__all__), (robench.corruptions, ["apply"])]
        for name in sorted(names, key=lambda name: (name[0].isupper(), name))
    }
    public |= {f"robench.models.{name}": getattr(robench.models, name) for name in robench.models.__all__}
    shared = textwrap.indent(SHARED_OPTIONS, "    ")
    parts = []
    for name, value in public.items():
        text = described(name, value, shared)
        members = vars(value).items() if inspect.isclass(value) else ()
        methods = [(key, each) for key, each in members if inspect.isfunction(each) and each.__doc__ and key[0] != "_"]
        parts += [f"## {name}", text, *(described(f"{value.__name__}.{key}", each, shared) for key, each in methods)]
    return "\n\n".join([*parts, "## Shared options", as_markdown(f"Args:\n{shared}")])


def described(name, value, shared):
    if not inspect.isfunction(value):
        return as_markdown(inspect.getdoc(value)) if inspect.isclass(value) else f"`{value}`"
    signature = inspect.signature(value)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    call = textwrap.fill(
        f"{name}{signature.replace(parameters=bare, return_annotation=signature.empty)}",
        WIDTH,
        subsequent_indent="    ",
    )
    text = inspect.getdoc(value).replace(shared, "    **options: The [shared options](#shared-options).")
    return f"```python\n{call}\n```\n\n{as_markdown(text)}"


def as_markdown(docstring):
    """Of a docstring in Google's style."""
    about, *sections = re.split(r"^(Args|Attributes|Returns|Raises|Example):\n", docstring, flags=re.MULTILINE)
    parts = [about]
    for title, body in zip(sections[::2], map(textwrap.dedent, sections[1::2]), strict=True):
        if title == "Example":
            body = f"```pycon\n{body.strip()}\n```"
        elif title != "Returns":
            entries = re.sub(r"^ *(\*{0,2}\w+(?:, \w+)*): ", r"- `\1`: ", body, flags=re.MULTILINE)
            body = re.sub(r"^ +", "  ", entries, flags=re.MULTILINE)
        parts += [f"**{title}**", body]
    return "\n\n".join(parts)


def table(headings, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [headings, ["---"] * len(headings), *rows])


def flags():
    from robench.core.flags import MEANINGS

    rows = [(name, each.threshold, each.advice) for name, each in MEANINGS.items()]
    return table(("Flag", "Raised when", "What to do"), rows)


def presets():
    from robench.attacks.definition import ATTACKS
    from robench.core.condition import ATTACK_SUITE

    def spelt(settings):
        in_255ths = {f"{count / 255}": f"{count}/255" for count in range(1, 17)}
        return ", ".join(f"{key} {in_255ths.get(str(value), value)}" for key, value in settings.items())

    attacks = [ATTACKS[name] for name in ATTACK_SUITE]
    rows = [
        (each.name, spelt({**each.settings, **each.presets.get("paper", {})}), spelt(each.settings)) for each in attacks
    ]
    return table(("Attack", "`paper`", "`standard`"), rows)


def metrics():
    from robench.results.metric import METRICS

    return table(("Metric", "Meaning"), [(f"`{each.name}`", f"{each.title}. {each.meaning}") for each in METRICS])


def shipped(kind):
    """Each file of that folder, with the comment that it starts with."""

    def about(path):
        lines = takewhile(lambda line: line.startswith("# "), path.read_text(encoding="utf-8").splitlines())
        return " ".join(line.removeprefix("# ") for line in lines)

    paths = sorted(ROOT.glob(f"model_zoo/{kind}/*.toml"))
    return table(("Name", "About"), [(f"[`{p.stem}`](../../model_zoo/{kind}/{p.name})", about(p)) for p in paths])


PARTS = {
    "commands": commands,
    "functions": functions,
    "flags": flags,
    "presets": presets,
    "metrics": metrics,
    "recipes": lambda: shipped("recipes"),
    "studies": lambda: shipped("studies"),
}
