"""What is done to the images before a model sees them, and the suites of attacks and corruptions that "all" means."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from robench.core.hashing import digest
from robench.core.threat import as_people_write

# Open-ended, since a user's attack has settings of its own.
Settings = Mapping[str, Any]
# Names a quantity in tables, such as ("clean",), ("attack", "pgd") or ("corruption", "fog", 3).
Key = tuple[str | int, ...]

STOP_EARLY = "stop_early"  # a setting of an attack that changes its images, but not its accuracy
# Settings that say how an attack is run, and are not passed to it.
ABOUT_THE_RUN = ("code", STOP_EARLY, "targeted", "source", "source_digest")
# A plug-in's setting of one of these names is stored behind a prefix, since robench gives the name a meaning.
RESERVED_SETTINGS = (*ABOUT_THE_RUN, "files", "sources", "fast", "own_gradients")
PLUGIN_PREFIX = "its_"


@dataclass(frozen=True)
class Condition:
    """One way of treating the images. With a model and a sample of images, it identifies a result."""

    kind: str
    """That of the `Measurement` which makes its results."""
    name: str
    severity: int | None = None
    variant: str | None = None
    """The preset of an attack, or the flavor of a corruption."""
    settings: Settings = field(default_factory=dict)
    """All that its results depend on."""
    changes: str = ""
    """How the settings depart from the preset, such as `eps=2/255`. Only unchanged attacks count towards the mean.

    Stored keys include this text, so its spelling must not change. `shown_changes` is the form for people.
    """
    version: int = 1
    """Of its definition. Raising it sets the results of earlier versions aside."""

    @property
    def shown_changes(self) -> str:
        return as_people_write(self.changes)

    @property
    def shown_name(self) -> str:
        """The corruptions start from a crop of their own, whose accuracy is not the clean one."""
        return "uncorrupted" if self.severity == 0 else self.name

    @property
    def label(self) -> str:
        severity = f" {self.severity}" if self.severity else ""
        return f"{self.shown_name}{severity}" + (f" ({self.shown_changes})" if self.changes else "")

    @property
    def key(self) -> Key:
        if self.severity is not None:
            return self.kind, self.name, self.severity
        return (self.kind,) if self.label == self.kind else (self.kind, self.label)

    @property
    def comparable(self) -> str:
        """A digest of all that the accuracy depends on."""
        return digest(asdict(self) | {"settings": {k: v for k, v in self.settings.items() if k != STOP_EARLY}})


CLEAN = Condition("clean", "clean")
UNCORRUPTED = Condition("corruption", "clean", 0)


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
