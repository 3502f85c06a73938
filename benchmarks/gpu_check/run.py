"""Running each part in a process of its own, under a time limit, into one JSON file."""

import hashlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from benchmarks.gpu_check import ROOT, Refusal
from benchmarks.gpu_check.parts import Part

FORMAT = 1
LINES_KEPT = 25
DESCRIBE = """
import json, sys, torch
if not torch.cuda.is_available():
    sys.exit("torch sees no CUDA GPU")
from robench.doctor.machine import describe
from robench.runtime.devices import Runtime
print(json.dumps(describe(Runtime.choose("cuda", training=True))))
"""


@dataclass(frozen=True)
class Settings:
    kit: Path | None
    shared: Path
    small: bool
    seconds: float

    @property
    def environment(self) -> dict[str, str]:
        paths = [ROOT, *([self.kit / "site"] if self.kit else []), *filter(None, [os.environ.get("PYTHONPATH")])]
        ours = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
        return dict(os.environ) | ours


def run_parts(parts: Sequence[Part], settings: Settings, out: Path) -> bool:
    """Whether none of them failed. Parts that `out` has from an earlier call on the same kind of machine stay."""
    record = {"format": FORMAT, "machine": _describe_machine(settings), "small": settings.small, "parts": {}}
    if out.exists():
        earlier = read_record(out)
        if earlier["machine"] != record["machine"] or earlier["small"] != settings.small:
            raise Refusal(f"{out} holds figures of another machine, or of another size of work. Choose another --out.")
        record = earlier
    print(*(f"{key}: {value}" for key, value in record["machine"].items()), sep="\n")
    _write(out, record)
    for part in parts:
        print(f"\n== {part.name}: {part.about}", flush=True)
        record["parts"][part.name] = _run_part(part, settings)
        _write(out, record)
    outcomes = {part.name: record["parts"][part.name] for part in parts}
    print("", *(f"{name:13}{each['status']:11}{each['seconds']:5.0f} s" for name, each in outcomes.items()), sep="\n")
    print(f"Figures: {out}")
    return all(each["status"] in ("passed", "skipped") for each in outcomes.values())


def read_record(file: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError, KeyError):
        if (record := json.loads(file.read_text(encoding="utf-8")))["format"] == FORMAT and "machine" in record:
            return record
    raise Refusal(f"{file} is no file of figures from this version of gpu-check.")


def _write(out: Path, record: dict[str, Any]) -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    partial = out.with_name(f".{out.name}.partial")
    partial.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
    partial.replace(out)


def _describe_machine(settings: Settings) -> dict[str, str]:
    done = subprocess.run([sys.executable, "-c", DESCRIBE], capture_output=True, text=True, env=settings.environment)
    if done.returncode:
        cause = (done.stderr.strip().splitlines() or ["no message"])[-1]
        hint = "\nA node without robench's packages needs a kit from --pack." if "NotFoundError" in cause else ""
        raise Refusal(f"{sys.executable} cannot run robench on a GPU: {cause}{hint}")
    return json.loads(done.stdout.splitlines()[-1])


def _run_part(part: Part, settings: Settings) -> dict[str, Any]:
    made = {"date": datetime.now(UTC).date().isoformat(), "source": _source_digest()}
    if part.needs and not (settings.shared / part.needs).is_dir():
        print(f"Skipped, since there is no {part.needs}.")
        return {"status": "skipped", "seconds": 0, "figures": [], **made}
    with tempfile.TemporaryDirectory() as scratch:
        (figures := Path(scratch, "figures")).touch()
        command = [sys.executable, "-m", *part.arguments, "--figures", str(figures), "--shared", str(settings.shared)]
        started = time.monotonic()
        status, last_lines = _run_process([*command, *["--small"] * settings.small], settings, scratch)
        outcome = {"status": status, "seconds": round(time.monotonic() - started, 1), **made}
        outcome["figures"] = [json.loads(line) for line in figures.read_text(encoding="utf-8").splitlines()]
    if status != "passed":
        outcome["output"] = [_without_paths(line.rstrip(), settings) for line in last_lines]
    return outcome


def _run_process(command: list[str], settings: Settings, scratch: str) -> tuple[str, deque[str]]:
    """Its status and last lines. Its output shows as it comes, and nothing that it started outlives it."""
    last_lines: deque[str] = deque(maxlen=LINES_KEPT)
    process = subprocess.Popen(
        command,
        cwd=ROOT,
        env=settings.environment | {"TMPDIR": scratch},  # so that a part that is stopped leaves no files
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        start_new_session=True,
    )

    def show() -> None:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            last_lines.append(line)

    (showing := threading.Thread(target=show, daemon=True)).start()
    try:
        status = "failed" if process.wait(settings.seconds) else "passed"
    except subprocess.TimeoutExpired:
        status = "timed out"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    showing.join(5)
    return status, last_lines


def _source_digest() -> str:
    """Tells whether two parts measured the same code. A node may have no git."""
    sources = sorted((ROOT / "robench").rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


def _without_paths(line: str, settings: Settings) -> str:
    """The file is meant to be shared."""
    for path, name in ((settings.kit, "KIT"), (ROOT, "."), (sys.prefix, "PYTHON"), (Path.home(), "~")):
        line = line.replace(f"{path}/", f"{name}/") if path else line
    return line
