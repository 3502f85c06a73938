import argparse
import signal
import sys
from pathlib import Path

from benchmarks.gpu_check import ROOT, Refusal
from benchmarks.gpu_check.kit import find_kit, pack
from benchmarks.gpu_check.parts import PARTS
from benchmarks.gpu_check.run import Settings, run_parts
from benchmarks.gpu_check.table import write_table


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "scripts/gpu-check",
        description="Check and measure a GPU, in parts. A part that fails does not stop the others.",
        epilog="parts, the most valuable first:\n" + "\n".join(f"  {part.name:13}{part.about}" for part in PARTS),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all of them")
    parser.add_argument("--out", type=Path, default="gpu-check.json", help="it gains each part's figures as that ends")
    parser.add_argument("--minutes", type=float, default=7.5, help="after which a part is stopped (default: 7.5)")
    parser.add_argument("--small", action="store_true", help="rehearse with a token amount of work")
    parser.add_argument("--kit", type=Path, metavar="DIR", help="default: this script's own, or one in its clone")
    parser.add_argument(
        "--shared", type=Path, metavar="DIR", help="yardsticks and photos; default: the kit's or ../shared"
    )
    parser.add_argument("--pack", type=Path, metavar="DIR", help="gather what a node without a network lacks")
    parser.add_argument("--python", default="3.12", metavar="VERSION", help="the node's, for --pack (default: 3.12)")
    parser.add_argument("--table", type=Path, metavar="FILE", help="put a run's figures into docs/benchmarks.md")
    return parser


def main() -> int:
    parser = _parser()
    given = parser.parse_intermixed_args()
    by_name = {part.name: part for part in PARTS}
    if unknown := [name for name in given.parts if name not in by_name]:
        parser.error(f"there is no part '{unknown[0]}'. Choose from: {', '.join(by_name)}")
    if given.table:
        write_table(given.table)
        return 0
    if given.pack:
        size = pack(given.pack, given.shared or ROOT.parent / "shared", given.python)
        print(f"Packed {size / 2**20:.1f} MiB. Copy {given.pack} to the node, and run scripts/gpu-check in it.")
        return 0
    kit = find_kit(given.kit)
    shared = given.shared or (kit / "shared" if kit else ROOT.parent / "shared")
    settings = Settings(kit, shared.resolve(), given.small, 60 * given.minutes)
    return 0 if run_parts([by_name[name] for name in given.parts or by_name], settings, given.out) else 1


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the running part is stopped too
    try:
        sys.exit(main())
    except Refusal as refusal:
        sys.exit(f"Error: {refusal}")
    except KeyboardInterrupt:
        sys.exit(130)
