"""The fast audit and the radius in L1 and L0, beside the strongest published attacks."""

import logging
from dataclasses import replace
from pathlib import Path

import click
import numpy as np

import robench
from benchmarks.sparse_peers import minimum_norm_attacks, smallest_by
from benchmarks.yardsticks import Counted, Yardstick, autoattack, read_yardsticks
from robench.runtime.allocator import reuse_freed_memory

COUNT = 100
BOUNDS = {
    "mnist_adv_mlp_01": {"l1": 5.0, "l0": 6.0},
    "mnist_lpd_mlp_01": {"l1": 5.0, "l0": 6.0},
    "mnist_cnn_a_adv": {"l1": 8.0, "l0": 6.0},
    "cifar_cnn_a_adv": {"l1": 6.0, "l0": 4.0},
}


def compare(stick: Yardstick, keep: Path | None) -> None:
    data = stick.images[:COUNT], stick.labels[:COUNT]
    peers = {name: smallest_by(name, stick.norm, stick, COUNT, keep) for name in minimum_norm_attacks(stick.norm)}
    if stick.norm == "l1":
        outcome = autoattack(stick, COUNT, stick.eps, keep)
        peer, left, passes = "AutoAttack", len(outcome.left), outcome.passes
    else:
        peer = "sigma-zero"
        left, passes = int((np.array(peers[peer].radii) > stick.eps).sum()), peers[peer].passes

    counted = Counted(stick.network)
    audit = robench.audit(counted, data, norm=stick.norm, eps=stick.eps, fast=True, device="cpu").iloc[0]
    median = robench.radius(stick.network, data, norm=stick.norm, device="cpu")["median_radius"][0]
    medians = ", ".join(f"{name} {np.median(each.radii):.3g}" for name, each in peers.items())
    print(
        f"{stick.name}, {stick.norm} {stick.eps:g}: {audit['correct']} left against {left} of {peer}, in "
        f"{passes / counted.passes:.1f}x fewer passes; median radius {median:.3g} against {medians}; "
        f"widened: {audit['self_check']['widened_because']}; flags: {audit['flags']}",
        flush=True,
    )


@click.command()
@click.option("--shared", type=click.Path(exists=True, path_type=Path), default="../shared", show_default=True)
@click.option(
    "--keep", type=click.Path(exists=True, path_type=Path), help="Keep the peers' outcomes here, and reuse them."
)
def main(shared: Path, keep: Path | None) -> None:
    """Compare on four defended models."""
    reuse_freed_memory()
    logging.getLogger("robench").setLevel(logging.ERROR)
    logging.getLogger("auto-attack").setLevel(logging.ERROR)
    for stick in read_yardsticks(shared / "yardsticks"):
        for norm, eps in BOUNDS.get(stick.name, {}).items():
            compare(replace(stick, norm=norm, eps=eps), keep)


if __name__ == "__main__":
    main()
