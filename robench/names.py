"""Names of attacks, corruptions and data sets, importable without torch."""

import os
import re
from pathlib import Path

ATTACKS = ("apgd", "apgdt", "bim", "cw", "eotpgd", "ffgsm", "fgsm", "gn", "mifgsm", "pgd", "pgdl2", "rfgsm", "tpgd")
PRESETS = ("paper", "standard")
NORMS = ("linf", "l2")
STOP_EARLY = "stop_early"  # a setting of an attack that changes its images, but not its accuracy

FAMILIES = {
    "blur": ("defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    "digital": ("contrast", "elastic_transform", "jpeg_compression", "pixelate"),
    "noise": ("gaussian_noise", "impulse_noise", "shot_noise"),
    "weather": ("brightness", "fog", "frost", "snow"),
}
CORRUPTIONS = tuple(name for names in FAMILIES.values() for name in names)
SEVERITIES = (1, 2, 3, 4, 5)
FLAVORS = ("imagenet-c", "imagecorruptions")


def name_of_path(path: Path) -> str:
    """The name of a data set that was given by its path."""
    absolute = Path(os.path.abspath(path.expanduser()))  # noqa: PTH100 - resolve() would follow links to another name
    generic = absolute.name.lower() in ("val", "test", "train", "images", "demo")
    return f"{absolute.parent.name}-{absolute.name}" if generic else absolute.name


def source_of_corrupted(name: str) -> str:
    """Results on imagenet100-c, or imagenet100-o, belong with those on imagenet100."""
    return re.sub(r"[-_][co]$", "", name, flags=re.IGNORECASE)


def is_imagenet100(name: str) -> bool:
    return bool(re.match(r"imagenet-?100(?!\d)", name, re.IGNORECASE))
