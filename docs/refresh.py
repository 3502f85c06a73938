"""Run the manual's worked examples, and paste what they print.

A worked example is a block of commands or of Python that a block of `text` directly follows. That block gets what the
last command printed. If it has a line `...`, it keeps as many lines before and after that as it had. Each page starts
in a folder with the files of example_files.py, and a block of Python that starts with `# NAME.py` is a file there.
"""

import argparse
import multiprocessing
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from robench import cli

ROOT = Path(__file__).resolve().parents[1]
EXAMPLE = re.compile(r"(```(sh|python)\n((?:(?!```).)*)```\n\n```text\n)(.*?)(?=```)", re.DOTALL)
FILE = re.compile(r"```python\n(# (\w+\.py).*?)```", re.DOTALL)
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["pandas", "timm", "torch"])


def run_here(language, code, folder, output):
    os.chdir(folder)
    with output.open("w", encoding="utf-8") as sys.stdout:
        if language == "python":
            exec(code, {"__name__": "__main__"})
        else:
            cli.main(shlex.split(code, comments=True)[1:], "robench")


def printed(language, code, folder):
    """Each command gets a process of its own, forked from one that has imported torch."""
    output = folder.with_suffix(".txt")
    process = PROCESSES.Process(target=run_here, args=(language, code, folder, output))
    process.start()
    process.join()
    if process.exitcode not in (0, cli.GATE_FAILED):
        raise SystemExit(f"This failed: {code}")
    return output.read_text(encoding="utf-8")


def shortened(output, like):
    lines, old = output.strip("\n").splitlines(), like.splitlines()
    if "..." in old and len(lines) > len(old):
        head = old.index("...")
        lines = [*lines[:head], "...", *lines[len(lines) - (len(old) - head - 1) :]]
    return "".join(f"{line.rstrip()}\n" for line in lines)


def refresh(page, folder, imagenette):
    text = page.read_text(encoding="utf-8")
    for code, name in FILE.findall(text):
        with (folder / name).open("a", encoding="utf-8") as file:
            file.write(code)

    def run(example):
        before, language, code, old = example.groups()
        if language == "python":
            return before + shortened(printed(language, code, folder), old)
        lines = [
            line.removesuffix("&&") for line in code.replace("\\\n", "").splitlines() if line.startswith("robench")
        ]
        if "imagenette" in code:
            fetch = "robench data get imagenette"
            first = f"robench data add imagenette '{imagenette.resolve()}'" if imagenette else fetch
            lines = [first, *(line for line in lines if line != fetch)]
            for part in ("models", "weights"):
                shutil.copytree(ROOT / "model_zoo" / part, folder / "model_zoo" / part)
        outputs = [printed(language, line, folder) for line in lines]
        return before + shortened(outputs[-1], old)

    page.write_text(EXAMPLE.sub(run, text), encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pages", nargs="*", type=Path, help="by default all")
    parser.add_argument("--files", type=Path, help="a folder where example_files.py has run already")
    parser.add_argument("--imagenette", type=Path, help="its folder, in place of a download")
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        files = arguments.files
        if not files:
            (files := Path(scratch, "files")).mkdir()
            subprocess.run([sys.executable, ROOT / "docs/example_files.py"], cwd=files, check=True)
        for page in arguments.pages or [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
            if EXAMPLE.search(page.read_text(encoding="utf-8")):
                print(page.name, flush=True)
                refresh(page, shutil.copytree(files, Path(scratch, page.stem)), arguments.imagenette)


if __name__ == "__main__":
    main()
