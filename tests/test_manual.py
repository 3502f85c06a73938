"""The manual's quick commands run as they are written, and what it says about the code and about itself holds."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
import torch
from PIL import Image

import robench
import robench.models
from tests.helpers import REPOSITORY, labelled_by, robench_cli
from tests.models.test_exported import export, quantise, small_cnn

WRITTEN = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
PAGES = sorted(
    page for folder in ("", "docs", "docs/reference", "datasets") for page in (REPOSITORY / folder).glob("*.md")
)
EXAMPLE = re.compile(r"```(sh|python)\n((?:(?!```).)*)```\n\n```text\n(.*?)```", re.DOTALL)
pytestmark = pytest.mark.usefixtures("short_autoattack", "no_figures", "own_registries")


def blocks(page, language, heading=None):
    """Those of the whole page, or from that heading to the next of the second level."""
    text = (REPOSITORY / page).read_text().replace("\\\n", "")
    if heading:
        text = text.split(f"# {heading}\n")[1].partition("\n## ")[0]
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def run(line, *more):
    return robench_cli(*shlex.split(line, comments=True)[1:], *more)


@pytest.fixture
def photos_and_net():
    images, labels = labelled_by(small_cnn(), 12)
    Path("photos").mkdir()
    for index, (image, label) in enumerate(zip(images, labels.tolist(), strict=True)):
        Path(f"photos/{label}").mkdir(exist_ok=True)
        Image.fromarray((255 * image).round().byte().permute(1, 2, 0).numpy()).save(f"photos/{label}/{index}.png")
    Path("net.py").write_text("from tests.models.test_exported import small_cnn as build")
    torch.save(small_cnn().state_dict(), "best.pt")
    return images


def test_did_quantising_hurt(photos_and_net):
    quantise(export(small_cnn(), "float.onnx"), "int8.onnx", photos_and_net)
    (commands,), (job,) = (blocks("docs/regressions.md", kind, "Did quantising hurt?") for kind in ("sh", "yaml"))
    outputs = [run(line).stdout for line in commands.splitlines()]
    assert "ADAPTED" in outputs[-2] and "unknown" not in outputs[-2]
    assert "worst_case" in outputs[-1] and "mean of 75" in outputs[-1]
    assert "‡" in outputs[-1] and "†" not in outputs[-1]
    lines = re.findall(r"run: (robench .*)", job)
    assert len(job.splitlines()) <= 10 and len(lines) == 5
    for line in lines:
        run(line)


def test_the_readmes_first_lines(photos_and_net):
    (audit,) = (line for block in blocks("README.md", "sh") for line in block.splitlines() if "net.py:build" in line)
    assert "Worst case:" in run(audit).stdout
    exec(
        blocks("README.md", "python")[0],
        {"model": small_cnn(), "images": photos_and_net, "labels": torch.arange(12) % 4},
    )


def test_the_readmes_command_for_the_tests_is_the_one_that_ci_runs():
    (command,) = (block.strip() for block in blocks("README.md", "sh") if "pytest" in block)
    assert f"\n{command} " in (REPOSITORY / ".ci/run").read_text()


def test_the_plugins_of_the_manual(photos_and_net):
    Path("mine.py").write_text("\n".join(blocks("docs/extending.md", "python")))
    for block in blocks("docs/extending.md", "sh"):
        for line in block.splitlines():
            assert run(line).stdout


@pytest.mark.parametrize("page", ["python.md", "formats.md"])
def test_a_worked_example_in_python_prints_the_columns_that_the_page_shows(page, photos_and_net, capsys):
    _, code, shown = EXAMPLE.search((REPOSITORY / "docs" / page).read_text()).groups()
    exec(code, {})
    assert capsys.readouterr().out.splitlines()[0].split() == shown.splitlines()[0].split()


def test_the_example_files_are_those_that_the_pages_name():
    runpy.run_path(REPOSITORY / "docs/example_files.py")["main"](train_images=10, photos=10, steps=1)
    commands = "".join(block for page in WRITTEN for block in blocks(page, "sh"))
    named = set(re.findall(r"\w+\.(?:pt|onnx)\b|(?<=--data )\S*(?:photos|shots)", commands))
    assert {name for name in named if not Path(name).exists()} == {"visual.pt"}  # a CLIP tower
    assert robench.evaluate("net.py:build@best.pt", "shots")["n"].tolist() == [10]


@pytest.mark.parametrize(
    "page", [page for page in WRITTEN if page.stem not in ("benchmarks", "findings")], ids=lambda page: page.name
)
def test_a_page_begins_with_a_worked_example_and_its_output(page):
    text = page.read_text()
    assert EXAMPLE.search(text).start() < 700
    assert all(output for _, _, output in EXAMPLE.findall(text))


def test_the_public_interface_lists_every_public_name():
    names = set(re.findall(r"robench\.([\w.]+)", (REPOSITORY / "docs/python.md").read_text()))
    assert {*robench.__all__, *(f"models.{name}" for name in robench.models.__all__), "corruptions.apply"} <= names


def test_the_way_of_one_image_names_files_and_functions_that_exist():
    stops = re.findall(r"\]\(\.\./(\S+\.py)\) \(`(\w+)`\)", (REPOSITORY / "docs/architecture.md").read_text())
    assert len(stops) > 20
    for file, name in stops:
        assert re.search(rf"(def|class) {name}\b", (REPOSITORY / file).read_text()), (file, name)


def test_the_pages_that_the_code_names_exist():
    folders = ("robench", "benchmarks", "model_zoo", "scripts", "tests")
    files = (path for folder in folders for path in (REPOSITORY / folder).rglob("*"))
    texts = (
        path.read_text() for path in files if path.suffix in (".py", ".toml", ".html", ".md", "") and path.is_file()
    )
    named = {name for text in texts for name in re.findall(r"docs/[\w/-]+\.md", text)}
    assert named and not {name for name in named if not (REPOSITORY / name).exists()}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(REPOSITORY).as_posix())
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r'(?:\]\(|src=")(?!https?:)([^)#"]*)#?([^)"]*)', page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], (
                target,
                anchor,
            )
