"""The audit and the radius beside standard AutoAttack, on published, defended models."""

import json
import logging
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import click
import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import nn

import robench
from benchmarks.timing import require
from benchmarks.yardsticks import PHOTO_EPS, PHOTOS, Counted, Yardstick, autoattack, read_yardsticks
from robench.runtime.allocator import reuse_freed_memory
from tests.auditing.disguises import DISGUISES, disguised

COUNT = 200
PEERS_SURVIVORS = 2  # AutoAttack takes minutes for each


@dataclass(frozen=True)
class Trials:
    shared: Path
    sticks: Sequence[Yardstick]
    keep: Path | None


def _audit(
    stick: Yardstick, count: int, network: nn.Module | None = None, *, fast: bool = True
) -> tuple[pd.Series, pd.DataFrame]:
    """Its summary and rows. An image that is proven robust must be among those that it leaves."""
    with tempfile.TemporaryDirectory() as root:
        data = stick.images[:count], stick.labels[:count]
        found = robench.audit(
            network or stick.network, data, norm=stick.norm, eps=stick.eps, fast=fast, device="cpu", root=root
        ).iloc[0]
        rows = robench.records(root=root)
    require(
        bool(rows["correct"][rows.index.isin(stick.proven_robust)].all()),
        f"{stick.name}: a robust image is reported broken",
    )
    return found, rows


def _beside(stick: Yardstick, count: int, keep: Path | None) -> tuple[int, float, float, float]:
    """Return how many more images the fast audit leaves, and its lead in passes, calls and seconds."""
    peer, counted = autoattack(stick, count, stick.eps, keep=keep), Counted(stick.network)
    started = time.process_time()
    found, _ = _audit(stick, count, counted)
    speed = peer.seconds / (time.process_time() - started)
    passes, calls = peer.passes / counted.passes, peer.calls / counted.calls
    print(
        f"{stick.name}, {count} images: {found['correct']} left against {len(peer.left)}; "
        f"{counted.passes} passes, {passes:.1f}x fewer; {counted.calls} calls, {calls:.1f}x fewer; "
        f"{speed:.1f}x faster; "
        f"widened: {found['self_check']['widened_because']}; flags: {found['flags']}",
        flush=True,
    )
    return found["correct"] - len(peer.left), passes, calls, speed


def fast(count: int) -> Callable[[Trials], None]:
    def run(trials: Trials) -> None:
        outcomes = [_beside(stick, count, trials.keep) for stick in trials.sticks if len(stick.images) >= count]
        more, passes, calls, speeds = zip(*outcomes, strict=True)
        print(
            f"{count} images: {sum(more):+} left in all, at most {max(more):+}; "
            f"median {statistics.median(passes):.1f}x fewer passes and {statistics.median(calls):.1f}x fewer calls, "
            f"{statistics.median(speeds):.1f}x faster; at worst {min(passes):.1f}x and {min(calls):.1f}x"
        )

    return run


def bounds(trials: Trials) -> None:
    """At bounds on which the search was not tuned."""
    for stick, factor in product(trials.sticks, (0.75, 1.25)):
        print(f"At {factor} times its bound, ", end="")
        _beside(replace(stick, eps=factor * stick.eps, proven_robust=()), COUNT, trials.keep)


def truth(trials: Trials) -> None:
    for stick in trials.sticks:
        if stick.proven is not None and "mlp" in stick.name:
            found, _ = _audit(stick, len(stick.images))
            passes = found["passes"] / found["n"]
            print(f"{stick.name}: {found['accuracy']:.2f}, proven {stick.proven}; {passes:.0f} passes", flush=True)


def default(trials: Trials) -> None:
    for stick in trials.sticks:
        peer, counted = autoattack(stick, COUNT, stick.eps, trials.keep), Counted(stick.network)
        started = time.process_time()
        left = _audit(stick, COUNT, counted, fast=False)[0]["correct"]
        seconds = time.process_time() - started
        print(
            f"{stick.name}: {left} left against {len(peer.left)}; of AutoAttack's time {seconds / peer.seconds:.2f}, "
            f"passes {counted.passes / peer.passes:.2f} and calls {counted.calls / peer.calls:.2f}",
            flush=True,
        )


def radius(trials: Trials) -> None:
    for stick in trials.sticks:
        counted, data = Counted(stick.network), (stick.images[:COUNT], stick.labels[:COUNT])
        curve = np.array(robench.radius(counted, data, device="cpu")["curve"][0])
        peers = {
            eps: autoattack(stick, COUNT, eps, keep=trials.keep)
            for eps in (0.75 * stick.eps, stick.eps, 1.25 * stick.eps)
        }
        gaps = [
            f"{curve[curve[:, 0] <= eps][-1, 1] - 100 * len(peer.left) / COUNT:+.1f}" for eps, peer in peers.items()
        ]
        print(
            f"{stick.name}: {gaps} points, in {counted.passes / peers[stick.eps].passes:.2f} of one run's passes",
            flush=True,
        )


def l2(trials: Trials) -> None:
    for stick in trials.sticks:
        if stick.name in ("mnist_adv_mlp_01", "mnist_lpd_mlp_02"):
            _beside(replace(stick, norm="l2", eps=1.0, proven=None, proven_robust=()), COUNT, trials.keep)


def disguises(trials: Trials) -> None:
    for stick in trials.sticks:
        plain, rows = _audit(stick, COUNT)
        for name in DISGUISES:
            found, own = _audit(stick, COUNT, disguised(stick.network, name))
            gap, differing = found["accuracy"] - plain["accuracy"], (own["correct"] != rows["correct"]).sum()
            print(
                f"{stick.name}, {name}: {gap:+.1f} points, {differing} images differ; {found['repair']}",
                flush=True,
            )


def resnet(trials: Trials) -> None:
    """In seconds, at full size. AutoAttack gets two of the survivors, and its time is scaled to them all."""
    photos, model = trials.shared / "data/photos500", robench.load_model("timm/resnet18.a1_in1k")
    options = {"eps": PHOTO_EPS, "fast": True, "limit": PHOTOS, "device": "cpu"}
    with tempfile.TemporaryDirectory() as root:
        started = time.process_time()
        found = robench.audit("timm/resnet18.a1_in1k", photos, root=root, **options).iloc[0]
        seconds, rows = time.process_time() - started, robench.records(root=root)
    left = rows[rows["correct"]].nlargest(PEERS_SURVIVORS, "distance")
    images = torch.stack([model.transform(Image.open(photos / Path(name).name)) for name in left["image"]])
    stick = Yardstick("resnet18", model, images, torch.tensor(left["label"].tolist()), PHOTO_EPS)
    peer = autoattack(stick, len(images), PHOTO_EPS, trials.keep)
    require(len(peer.left) == len(images), "the survivors")
    scale = found["correct"] / len(images)
    print(
        f"resnet18, {PHOTOS} photos: {found['correct']} left in {seconds:.0f} s against {scale * peer.seconds:.0f} s, "
        f"{scale * peer.seconds / seconds:.1f}x faster; {scale * peer.passes / found['passes']:.1f}x fewer passes"
    )


def overhead(trials: Trials) -> None:
    """What `perturb` costs beside its passes, which are then made again on their own, and beside its imports."""
    (stick,) = (each for each in trials.sticks if each.name == "cifar_resnet2b")
    with tempfile.TemporaryDirectory() as folder:
        torch.save((stick.images[:COUNT].clone(), stick.labels[:COUNT].clone()), data := f"{folder}/data.pt")
        script = [
            sys.executable,
            Path(__file__).with_name("fresh_perturb.py"),
            trials.shared / "yardsticks/nets.py",
            data,
        ]
        runs = [json.loads(subprocess.check_output(script)) for _ in range(5)]
    for name in runs[0]:
        values = [run[name] for run in runs]
        print(f"perturb, {name}: {statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})")


def checks(trials: Trials) -> None:
    """The passes of FGSM on 16 images of a user's module. 64 of them are the measurement itself."""
    (stick,) = (each for each in trials.sticks if each.name == "cifar_resnet2b")
    robench.attack(counted := Counted(stick.network), (stick.images[:16], stick.labels[:16]), "fgsm", device="cpu")
    print(f"fgsm on 16 images: {counted.passes} passes, against {16 * 4} for a plain loop")


PARTS = {
    "fast": fast(COUNT),
    "fast-32": fast(32),
    "fast-1000": fast(1000),
    **{run.__name__: run for run in (bounds, truth, default, radius, l2, disguises, resnet, overhead, checks)},
}


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--shared", type=click.Path(exists=True, path_type=Path), default="../shared", show_default=True)
@click.option("--only", metavar="MODEL", multiple=True)
@click.option(
    "--keep",
    type=click.Path(exists=True, path_type=Path),
    help="Keep AutoAttack's outcomes here, and reuse them. Its times hold for one machine.",
)
def main(parts: tuple[str, ...], shared: Path, only: tuple[str, ...], keep: Path | None) -> None:
    """Run the named parts, or all. On a CPU that takes many hours, nearly all of them AutoAttack's."""
    reuse_freed_memory()
    logging.getLogger("robench").setLevel(logging.ERROR)
    logging.getLogger("auto-attack").setLevel(logging.ERROR)
    sticks = [stick for stick in read_yardsticks(shared / "yardsticks") if not only or stick.name in only]
    for name in parts or PARTS:
        PARTS[name](Trials(shared, sticks, keep))


if __name__ == "__main__":
    main()
