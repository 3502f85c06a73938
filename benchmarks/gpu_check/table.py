"""The GPU table of docs/benchmarks.md, made from a run's JSON file."""

import re
import shutil
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.gpu_check import ROOT, Refusal
from benchmarks.gpu_check.parts import PARTS, Part
from benchmarks.gpu_check.run import read_record

PAGE, KEPT = ROOT / "docs/benchmarks.md", ROOT / "docs/gpu-check.json"
BLOCK = re.compile(r"(?<=<!-- gpu-check -->\n).*(?=<!-- /gpu-check -->)", re.DOTALL)
UNMEASURED = "**No real GPU has run robench, and every GPU target is unmeasured.**"


def write_table(file: Path) -> None:
    """Also keeps the file beside the page."""
    record = read_record(file)
    if record["small"] or "stand-in" in record["machine"]["gpu"]:
        raise Refusal(f"{file} is from a rehearsal, whose times mean nothing. Run at full size on a real GPU.")
    if not PAGE.is_file():
        raise Refusal("A kit has no docs. Use --table in a clone.")
    PAGE.write_text(BLOCK.sub(lambda _: table(record), PAGE.read_text(encoding="utf-8")), encoding="utf-8")
    if file.resolve() != KEPT:
        shutil.copyfile(file, KEPT)


def table(record: dict[str, Any] | None) -> str:
    if not record:
        return f"{UNMEASURED}\n"
    rows = [row for part in PARTS if part.name in record["parts"] for row in _rows(part, record["parts"][part.name])]
    lines = ["| Part | Work | Measured | Target |", "|---|---|---|---|", *(f"| {' | '.join(row)} |" for row in rows)]
    absent = ", ".join(f"`{part.name}`" for part in PARTS if part.name not in record["parts"])
    return "\n".join([_caption(record["machine"]) + f" Not run: {absent}." * bool(absent), "", *lines, ""])


def _caption(machine: dict[str, str]) -> str:
    return f"On one {machine['gpu']}, with torch {machine['torch']} and CUDA {machine['cuda']}. CPU: {machine['cpu']}."


def _rows(part: Part, outcome: dict[str, Any]) -> Iterator[tuple[str, str, str, str]]:
    name, figures = f"`{part.name}`", outcome["figures"]
    if outcome["status"] != "passed":
        targets = ", ".join(f"{least:g}" for least in part.targets.values())
        yield name, part.about, outcome["status"].capitalize(), targets
    if tests := Counter(figure["outcome"] for figure in figures if "outcome" in figure):
        yield name, part.about, ", ".join(f"{count} {result}" for result, count in tests.most_common()), ""
    for figure in figures:
        if "differing" in figure:
            yield name, figure["name"], f"{figure['differing']} of {figure['of']}", ""
        elif "left" in figure:
            yield name, figure["name"], f"{figure['left']}, against {figure['peer_left']}", ""
        elif "work" in figure:
            yield name, f"`{figure['name']}` {figure['work']}".strip(), f"{figure['seconds']:.0f} s", ""
        # A benchmark fails where its two sides disagree, and then its times cannot be compared.
        elif "ratio" in figure and outcome["status"] != "failed":
            yield name, figure["name"], _ratio(figure), _verdict(part, figure)


def _ratio(figure: dict[str, Any]) -> str:
    if figure["rounds"] == 1:
        return f"{figure['ratio']:.3g} (one round)"
    return f"{figure['ratio']:.3g} ({figure['low']:.3g} to {figure['high']:.3g}, {figure['rounds']} rounds)"


def _verdict(part: Part, figure: dict[str, Any]) -> str:
    for pattern, least in part.targets.items():
        if re.fullmatch(pattern, figure["name"]):
            return f"{least:g}" if figure["ratio"] >= least else f"{least:g}, missed"
    return ""
