"""The manual's quick commands run as they are written, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest
import torch
from PIL import Image

from tests.helpers import REPOSITORY, labelled_by, robench_cli
from tests.models.test_exported import export, quantise, small_cnn

PAGES = [REPOSITORY / "README.md", REPOSITORY / "CHANGELOG.md", *sorted(REPOSITORY.glob("docs/*.md"))]
pytestmark = pytest.mark.usefixtures("short_autoattack", "no_figures", "own_registries")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (REPOSITORY / page).read_text().replace("\\\n", ""), re.DOTALL)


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
    return images


def test_did_quantising_hurt(photos_and_net):
    torch.save(small_cnn().state_dict(), "float.pt")
    quantise(export(small_cnn(), "float.onnx"), "int8.onnx", photos_and_net)
    (commands,), (job,) = blocks("docs/quantisation.md", "sh"), blocks("docs/quantisation.md", "yaml")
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
    torch.save(small_cnn().state_dict(), "best.pt")
    assert "Worst case:" in run(audit).stdout
    exec(
        blocks("README.md", "python")[0],
        {"model": small_cnn(), "images": photos_and_net, "labels": torch.arange(12) % 4},
    )


def test_the_plugins_of_the_manual(photos_and_net):
    Path("mine.py").write_text("\n".join(blocks("docs/extending.md", "python")))
    for block in blocks("docs/extending.md", "sh"):
        for line in block.splitlines():
            assert run(line).stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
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
