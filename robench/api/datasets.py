"""`robench data build`: writing a corrupted or tinted data set to disk."""

import logging
from collections.abc import Sequence
from pathlib import Path

from robench.core.data_names import BUILD_TARGETS
from robench.core.errors import RobenchError, unknown
from robench.core.files import slug
from robench.core.workspace import PathLike, Workspace
from robench.corruptions.conditions import corruption_conditions
from robench.corruptions.definition import CORRUPTIONS
from robench.data import named_sets
from robench.data.build import build_corrupted, build_tinted
from robench.data.corruptible import crop_for, flavor_for
from robench.data.images import ImageSet
from robench.data.named_sets import open_data
from robench.runtime.cores import cpu_count
from robench.runtime.devices import Runtime

log = logging.getLogger(__name__)


def build_data(
    target: str,
    data: PathLike | None = None,
    *,
    out: Path | None = None,
    corruptions: Sequence[str] = (),
    severities: Sequence[int] = (),
    flavor: str | None = None,
    limit: int | None = None,
    eval_seed: int = 0,
    tint_strength: float | None = None,
    skip_unreadable: bool = False,
    device: str | None = None,
    workers: int | None = None,
    root: PathLike | None = None,
) -> tuple[Path, str]:
    """Write a corrupted or tinted set as class folders and register it, as `robench data build` does. It resumes.

    Args:
        target: "corrupted" or "tinted", or the FDT paper's "imagenet100-o" or "tinted-imagenet100".
        data: The source, as a registered name or a path. The default is the target's own, or the current data set.
        out: The folder to write. The default is in the workspace's `datasets`.
        corruptions: Names or families of corruptions. The default is the 15 of ImageNet-C.
        severities: Some of 1 to 5. The default is all five.
        flavor: Whose parameters the corruptions use, as for `robench.corrupt`.
        limit: Corrupt only a seeded, class-balanced sample of this many images.
        eval_seed: Seeds that sample and the corruptions.
        tint_strength: Scales the tint, from above 0 to 3. The default is 1.
        skip_unreadable: Whether to leave out images that cannot be decoded, and not stop at them.
        device: Where corruptions are computed, such as "cpu" or "cuda:1". The default is a GPU if there is one.
        workers: The number of processes. The default is one for each core.
        root: The workspace. The default is $ROBENCH_ROOT, or else the current folder.

    Returns:
        The set's folder, and the `data` argument that opens it: its name or, if that is taken, its path.

    Example:
        >>> import numpy as np
        >>> from robench.api.datasets import build_data
        >>> np.savez("toy.npz", images=np.zeros((6, 32, 32, 3), dtype=np.uint8), labels=np.arange(6) % 2)
        >>> folder, name = build_data("corrupted", "toy.npz", corruptions=["fog"], severities=[3], workers=0)
        >>> name, sum(path.is_file() for path in (folder / "fog" / "3").rglob("*"))
        ('toy-c', 6)
    """
    if (target := target.lower()) not in BUILD_TARGETS:
        raise unknown("build target", target, BUILD_TARGETS)
    wanted = BUILD_TARGETS[target]
    workspace = Workspace.at(root)
    corrupted = wanted.kind == "corrupted"
    if not corrupted and (corruptions or severities or flavor or limit):
        raise RobenchError("`corruptions=`, `severities=`, `flavor=` and `limit=` apply to corrupted sets only.")
    if corrupted and tint_strength is not None:
        raise RobenchError("`tint_strength=` applies to tinted sets only.")
    source = open_data(data or wanted.source, workspace)
    name = target if wanted.source else slug(f"{source.name}-c" if corrupted else f"tinted-{source.name}")
    folder = out or workspace.datasets / name
    workers = cpu_count() if workers is None else workers

    def images(split: str) -> ImageSet:
        sample = source.split(split).sample(limit, eval_seed)
        return sample.without_unreadable() if skip_unreadable else sample

    if corrupted:
        flavor = flavor_for(whole := source.split("val"), flavor)
        chosen = Runtime.choose(device, shard=False).device
        conditions = corruption_conditions(corruptions or "all", severities or None, flavor, chosen.type)
        if any(CORRUPTIONS[condition.name].user_code for condition in conditions if condition.severity):
            workers = 0  # a spawned worker would not have the user's corruption registered
        build_corrupted(
            source.name,
            images("val"),
            crop_for(flavor, whole),
            conditions,
            eval_seed,
            folder,
            chosen,
            workers,
            workspace.places(),
        )
    else:
        build_tinted(
            source,
            {split: images(split) for split in dict.fromkeys(["train", *source.splits])},
            folder,
            workers,
            workspace.places(),
            tint_strength or 1.0,
        )
    try:
        named_sets.add(workspace, name, folder)
    except RobenchError as error:
        log.warning("The set is built, but not registered. %s", error)
        return folder, str(folder)
    return folder, name
