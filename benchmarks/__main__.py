import logging
import platform
import re
from pathlib import Path

import click
import torch

from benchmarks import attacks, corruptions, models, scale, training
from benchmarks.timing import Bench
from robench.runtime.allocator import reuse_freed_memory
from robench.runtime.cores import cpu_count
from robench.runtime.devices import Runtime

SPEED = {
    "corruptions": corruptions.cells,
    "attacks": attacks.on_resnet,
    "attacks-defended": attacks.on_defended,
    "inference": models.inference,
    "training": training.step,
    "feeding": training.feeding,
    "loader": training.loader,
    "shared-cores": training.shared_cores,
    "command": corruptions.command,
}
ALL = SPEED | {
    "attacks-standard": attacks.standard_preset,
    "audit": attacks.audit,
    "audit-defended": attacks.fast_audit,
    "audit-resnet": attacks.fast_audit_of_resnet,
    "corruptions-small": corruptions.small_cells,
    "training-options": training.options,
    "report": scale.report,
    "memory": scale.memory,
    "memory-arrays": scale.arrays,
    "listing": scale.listing,
}


@click.command(epilog="\n\n".join(f"{name}: {run.__doc__}" for name, run in ALL.items()))
@click.argument("names", nargs=-1, type=click.Choice(list(ALL)))
@click.option("--device")
@click.option("--rounds", type=click.IntRange(1), help="Override each benchmark's number of rounds.")
@click.option("--shared", type=click.Path(path_type=Path), default="../shared", help="The folder with yardsticks/.")
@click.option("--small", is_flag=True, help="Do a token amount of work, only to see that they run.")
@click.option("--figures", type=click.Path(path_type=Path), help="Add each result to this file, as a line of JSON.")
def main(
    names: tuple[str, ...], device: str | None, rounds: int | None, shared: Path, small: bool, figures: Path | None
) -> None:
    """Run the named benchmarks, or else the first nine. A ratio above 1 means that robench is faster."""
    reuse_freed_memory()  # as the command line does; the peers get it too
    logging.getLogger("robench.models.class_mapping").setLevel(logging.ERROR)  # it would warn in every round
    runtime, cpu_info = Runtime.choose(device), Path("/proc/cpuinfo")
    cpu = re.search(r"model name\s*: (.*)", cpu_info.read_text()) if cpu_info.exists() else None
    print(f"{runtime.device_name}; {cpu[1] if cpu else platform.processor()}, {cpu_count()} cores")
    print(f"torch {torch.__version__}, float32 unless stated", flush=True)
    for name in names or SPEED:
        ALL[name](Bench(runtime.device, 1 if small else rounds, shared, small, figures))


if __name__ == "__main__":
    main()
