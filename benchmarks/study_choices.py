"""Trials of DeiT on held-out training images, from which the imagenette-64 study takes its settings.

Usage: python -m benchmarks.study_choices IMAGENETTE FOLDER LR[,TINT_STRENGTH]...

They resume in FOLDER, and never see the validation set.
"""

import sys
from pathlib import Path

import numpy as np

import robench
from robench.runtime.allocator import reuse_freed_memory

HOLD_OUT_EVERY = 8
RADIUS_IMAGES = 200


def split_training_images(imagenette: Path, folder: Path) -> Path:
    for index, image in enumerate(sorted(imagenette.resolve().glob("train/*/*"))):
        link = folder / ("train" if index % HOLD_OUT_EVERY else "val") / image.parent.name / image.name
        if not link.exists():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(image)
    return folder


def trial(data: Path, root: Path, lr: float, tint_strength: float | None = None) -> None:
    root.mkdir(exist_ok=True)
    recipe = root / "recipe.toml"
    recipe.write_text(f'extends = "nano"\nlr = {lr}\n')
    tinted = tint_strength is not None
    weights = robench.train("deit-nano", data, recipe=recipe, tinted=tinted, tint_strength=tint_strength, root=root)
    clean = robench.evaluate(weights, data, root=root).iloc[0]
    print(f"lr {lr}, tint {tint_strength}: {clean['accuracy']:.1f}% of {clean['n']}", flush=True)
    if not tinted:
        curve = np.array(robench.radius(weights, data, limit=RADIUS_IMAGES, root=root)["curve"][0])
        kept = {levels: curve[curve[:, 0] <= levels / 255][-1, 1] for levels in (0, 0.5, 1, 1.5, 2, 3, 4)}
        print("  " + ", ".join(f"{accuracy:.1f}% at {levels}/255" for levels, accuracy in kept.items()), flush=True)


if __name__ == "__main__":
    reuse_freed_memory()
    folder = Path(sys.argv[2])
    held_out = split_training_images(Path(sys.argv[1]), folder / "held-out")
    for settings in sys.argv[3:]:
        trial(held_out, folder / settings, *map(float, settings.split(",")))
