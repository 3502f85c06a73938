"""What "all" stands for. Published means are over these, so a new attack or corruption never joins them."""

from robench.core.condition import Key

ATTACK_SUITE = (
    "apgd",
    "apgdt",
    "bim",
    "cw",
    "eotpgd",
    "ffgsm",
    "fgsm",
    "gn",
    "mifgsm",
    "pgd",
    "pgdl2",
    "rfgsm",
    "tpgd",
)
PRESETS = ("paper", "standard")

FAMILIES = {
    "blur": ("defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    "digital": ("contrast", "elastic_transform", "jpeg_compression", "pixelate"),
    "noise": ("gaussian_noise", "impulse_noise", "shot_noise"),
    "weather": ("brightness", "fog", "frost", "snow"),
}
CORRUPTION_SUITE = tuple(name for names in FAMILIES.values() for name in names)
SEVERITIES = (1, 2, 3, 4, 5)
SMALL_FLAVORS = ("cifar-10-c", "tiny-imagenet-c")
FLAVOR_NAMES = ("imagenet-c", "imagecorruptions", *SMALL_FLAVORS)
# The released sets hold these too, for validation. They are in no mean.
EXTRA_CORRUPTIONS = ("gaussian_blur", "saturate", "spatter", "speckle_noise")

# The keys of those conditions in tables.
ALL_ATTACKS: tuple[Key, ...] = tuple(("attack", name) for name in ATTACK_SUITE)
ALL_CORRUPTIONS: tuple[Key, ...] = tuple(
    ("corruption", name, severity) for name in CORRUPTION_SUITE for severity in SEVERITIES
)
ACCURACY: Key = ("clean",)
# The clean accuracy on the very images that were attacked, and on those that were corrupted.
BEFORE_ATTACK: Key = ("attack", "clean")
BEFORE_CORRUPTION: Key = ("corruption", "clean", 0)
