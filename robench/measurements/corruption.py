"""Accuracy under common corruptions."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING

from robench.core.condition import (
    ALL_CORRUPTIONS,
    BEFORE_CORRUPTION,
    CORRUPTION_SUITE,
    FAMILIES,
    FLAVOR_NAMES,
    UNCORRUPTED,
    Condition,
    Key,
    Settings,
)
from robench.core.keywords import setting
from robench.results.measurement import MEASUREMENTS, Measurement, Workload

if TYPE_CHECKING:
    from robench.evaluation.setup import Setup
    from robench.results.store import Result

SUITE = "corruptions"
FAMILY_CELLS = {
    family: tuple(key for key in ALL_CORRUPTIONS if key[1] in members) for family, members in FAMILIES.items()
}


@dataclass(frozen=True)
class CorruptionSettings:
    corruptions: str | Iterable[str] = setting(
        "all", 'Which to run, by name or family. "all" is the 15 of ImageNet-C.', positional=True, repeatable=True
    )
    severities: int | Iterable[int] | None = setting(
        None, "From 1 to 5. Default: all.", int, least=1, most=5, repeatable=True
    )
    flavor: str | None = setting(
        None, "Whose parameters to use. Default: the one that fits the images' size.", choices=FLAVOR_NAMES
    )
    fail_under_mean: float | str | None = setting(
        None, "Fail the gate if a model's mean over these cells is under this.", metavar="PERCENT", in_studies=False
    )

    def __post_init__(self) -> None:
        """Make lists of one name or severity, and of iterators, which could be read only once."""
        names = [self.corruptions] if isinstance(self.corruptions, str) else list(self.corruptions)
        object.__setattr__(self, "corruptions", names)
        if self.severities is not None:
            levels = list(self.severities) if isinstance(self.severities, Iterable) else [self.severities]
            object.__setattr__(self, "severities", levels)

    @property
    def names(self) -> list[str]:
        return list(self.corruptions)

    @property
    def levels(self) -> list[int] | None:
        return list(self.severities) if isinstance(self.severities, Iterable) else None

    def conditions(self, flavor: str | None = None, device: str = "cpu") -> list[Condition]:
        from robench.corruptions.applying import corruption_conditions

        return corruption_conditions(self.names, self.levels, flavor or self.flavor or "imagenet-c", device)


class Corruptions(Measurement):
    """Measure accuracy under ImageNet-C's corruptions, such as fog.

    They are made on the fly, or read from a corrupted set.

    Returns:
        For each model, a row for severity 0 (the same crop, untouched), and one for each corruption and severity.

    Example:
        >>> import robench, torch
        >>> colours = torch.rand(20, 3, 1, 1, generator=torch.Generator().manual_seed(0))
        >>> model = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
        >>> data = colours.expand(-1, -1, 32, 32), colours.flatten(1).argmax(dim=1)
        >>> robench.corrupt(model, data, "contrast", severities=[1, 5])["severity"].tolist()
        [0, 1, 5]
    """

    name = "corrupt"
    kind = "corruption"
    title = "Corruptions"
    settings = CorruptionSettings
    order = 2
    examples = (
        "--all --model net.py:build --checkpoint best.pt --data photos",
        "fog noise --severity 3 --model net.py:build --data photos",
    )
    meaning = (
        "Natural damage such as noise, blur or fog, at a severity from 1 (mild) to 5. The column 'Corruptions' is the "
        "mean accuracy under 15 of them at all five severities."
    )
    epilog = f"Corruptions: {', '.join(CORRUPTION_SUITE)}. Families: {', '.join(FAMILIES)}."
    depends_on_batch = False
    own_crop = True
    is_suite = True
    means = MappingProxyType({SUITE: ALL_CORRUPTIONS, **FAMILY_CELLS})
    variant_setting = "flavor"
    unperturbed = UNCORRUPTED
    unperturbed_key = BEFORE_CORRUPTION
    aliases = MappingProxyType({"corruption": SUITE})

    def measure(self, setup: "Setup", settings: CorruptionSettings) -> "list[Result]":
        """Severity 0, the same crop untouched, comes first. Data that is corrupted already is scored as it is."""
        from robench.data.corruptible import flavor_for
        from robench.data.dataset import CorruptedSet
        from robench.evaluation.corrupted import measure_corruptions, measure_prebuilt

        if isinstance(setup.dataset, CorruptedSet):
            return measure_prebuilt(setup, setup.dataset, settings.names, settings.levels, settings.flavor)
        flavor = flavor_for(setup.dataset.split("val"), settings.flavor)
        conditions = settings.conditions(flavor, setup.runtime.device.type)
        runner = setup.runner()
        with setup.models_under_test(runner) as models_under_test:
            return measure_corruptions(runner, models_under_test, conditions, flavor)

    def check_in_study(self, settings: CorruptionSettings) -> None:
        """A study corrupts on the fly, so the further corruptions of released sets cannot be meant."""
        settings.conditions()

    def workload(self, settings: CorruptionSettings) -> Workload:
        cells = len(settings.conditions())
        return Workload(
            results=cells, forward_passes=cells, corruptions=cells, flavor=settings.flavor or Workload.flavor
        )

    def jobs_for_all_models(self, settings: CorruptionSettings) -> dict[str, Settings]:
        """One for each family. Each image is then corrupted once for all models."""
        asked = {condition.name for condition in settings.conditions()}
        members = {family: [name for name in names if name in asked] for family, names in FAMILIES.items()}
        members["added"] = sorted(asked - {*CORRUPTION_SUITE, "clean"})
        return {family: {"corruptions": names} for family, names in members.items() if names}

    def has_clean_predictions(self, condition: Condition) -> bool:
        return condition.severity == 0

    def comparison_rows(
        self, shared: Sequence[Key], stored: Sequence[Key], metric: str
    ) -> Iterator[tuple[str, Sequence[Key]]]:
        """A complete family is one row."""
        covered: list[Key] = []
        for family, cells in FAMILY_CELLS.items():
            if set(cells) <= set(shared):
                covered += cells
                yield f"{family} corruptions", cells
        if len(covered) == len(ALL_CORRUPTIONS):
            yield f"mean of {len(covered)} corruption cells", ALL_CORRUPTIONS
        yield from super().comparison_rows([key for key in shared if key not in covered], stored, metric)

    def method(self, condition: Condition, norm: str | None) -> str:
        return "the crop that the corruptions start from" if self.is_unperturbed(condition) else ""


MEASUREMENTS.add(Corruptions())
