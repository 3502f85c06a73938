"""What an attack is, and the registry of them all."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path

import torch
from torch import Tensor

from robench.attacks.attacked_model import AttackedModel, SearchModel
from robench.core.condition import ABOUT_THE_RUN, STOP_EARLY, Settings
from robench.core.errors import RobenchError
from robench.core.hashing import derive_seed
from robench.core.registry import Registry
from robench.core.threat import Threat
from robench.runtime.seeds import seeded

ABSOLUTE_TOLERANCE = 1e-6  # how far float32's rounding may take a pixel outside [0, 1]
RELATIVE_TOLERANCE = 1e-4  # how far it may take a distance past its bound, which in L2 sums many roundings


@dataclass(frozen=True)
class Problem:
    """What an attack is given."""

    model: AttackedModel
    images: Tensor
    labels: Tensor
    classes: int
    seed: int
    """The generators are seeded with it already."""
    targets: Tensor | None = None
    """The classes to reach, for a targeted attack."""
    batch_size: int | None = None
    """The most rows for one call of the model, where that is not the number of `images`."""
    starts: Tensor | None = None
    """In an audit, the version of each image with the smallest margin that the earlier stages have found."""
    counts: dict[str, Tensor] = field(default_factory=dict)
    """The attack may put a count for each image here, such as its queries. It is stored as a column of that name."""

    @property
    def search_model(self) -> SearchModel:
        """The model for an attack that puts images, targets, restarts or queries side by side."""
        return SearchModel(self.model, self.batch_size or len(self.images))


class Role(Enum):
    """Which of an audit's images a stage gets."""

    SEARCH = "search"
    """All that are left, once for each surrogate that is worth following."""
    SELF_CHECK = "self-check"
    """In a fast audit, the survivors with the smallest margins, and more of them for as long as it breaks any."""
    SECOND_SEARCH = "second search"
    """All survivors of a fast audit that has cause to doubt the model's own gradient, and with it their margins."""
    WIDENED = "widened"
    """After that, the nearest survivors. Such a stage should need few calls."""
    THOROUGH = "thorough"
    """All survivors. A fast audit resorts to these only where margins tell nothing, or in a sparse threat."""
    EXPECTED_LOSS = "expected loss"
    """All images of a random model. Fresh draws choose among the images that such stages return."""


@dataclass(frozen=True)
class AuditStage:
    """An attack's part in the audit of each threat that it serves.

    For an image that it fails to break, the attack should return the point with the smallest margin that it reached.
    The audit ranks its survivors by that.
    """

    name: str
    """As the audit's output and its column `broken_by` show it."""
    role: Role
    settings: Settings = field(default_factory=dict)
    """What it changes in the attack's settings. The audit sets `eps` and `norm`."""
    fast_settings: Settings = field(default_factory=dict)
    """What a fast audit changes in those."""
    adapted_settings: Settings = field(default_factory=dict)
    """What changes in turn if the model hides its gradient. A surrogate's is rougher, and leaves more to find."""
    brief_settings: Settings = field(default_factory=dict)
    """What changes for a gradient that another has clearly beaten, and that is so worth only a short look."""
    share: float = 0.05
    """Of the audit's images, how many a self-check gives it at first."""
    fewest: int = 6
    """The same for a small sample, as a count."""
    title: str = ""
    """As a sentence spells it, where that is not its name."""
    is_a_fallback: bool = False
    """Whether it runs only under a threat that no other stage of its role serves."""
    order: int = 50
    """Among the stages of its role, the lowest runs first."""
    min_classes: int = 2


Search = Callable[[Problem, Settings], Tensor]


@dataclass(frozen=True)
class Attack:
    """A named attack. It only proposes images: robench checks their bound, and scores them."""

    name: str
    search: Search
    settings: Settings
    presets: Mapping[str, Settings] = field(default_factory=dict)
    """What each preset changes in `settings`."""
    norm: str | None = "linf"
    """The kind of threat in which the setting `eps` bounds it. None if it is unbounded."""
    other_norms: Sequence[str] = ()
    """Further kinds that it serves, when the setting `norm` names one."""
    any_norm: bool = False
    """Whether it serves every kind, as it moves only through the methods of `ThreatKind`."""
    audit_stages: Sequence[AuditStage] = ()
    splits_batches: bool = False
    """Whether it can be given more images than `Problem.batch_size`, and shares its effort among them."""
    version: int = 1
    """Raise it when its images are corrected."""
    reach: float = 0
    """How many times `eps` its steps must add up to, so that it gets to the bound from where it starts."""
    min_classes: int = 2
    uses_gradients: bool = True
    queries_scores: bool = False
    """Whether it follows the logits without a gradient, which ties among them can stall."""
    can_target: bool = False
    can_restart: bool = False
    """Whether it starts at random. With the setting `restarts`, it then runs again on the images that are left."""
    can_average: bool = False
    """Whether it takes the setting `eot_iter`: the draws of a random model over which each gradient is averaged."""
    starts_clean: bool = False
    """Whether its first pass is over the clean images, and takes no gradient but that of the mean cross-entropy.

    Such attacks share that pass. It is declared, since comparing the images would make a GPU wait.
    """
    passes_per_step: float = 1
    """Roughly, for estimates of time."""
    stopping_early: Search | None = None
    """A cheaper search with the same accuracy, which leaves an image once it is misclassified."""
    pooled: Callable[[Sequence[Problem], Settings], list[Tensor]] | None = None
    """The same search on several batches at once, for one that would otherwise run ever emptier ones."""
    if_deterministic: Callable[[Settings], tuple[str, Settings]] | None = None
    """The cheaper attack that it equals, step for step, on a deterministic model."""
    user_code: Callable[..., object] | None = None
    files: Callable[[], Sequence[Path]] = tuple
    """The source files of `user_code`."""

    def settings_in(self, preset: str) -> Settings:
        """Return its settings under a preset."""
        return {**self.settings, **self.presets.get(preset, {})}

    def serves(self, norm: str) -> bool:
        """Return whether it can attack within a threat of that kind."""
        return self.any_norm or norm == self.norm or norm in self.other_norms

    def norm_under(self, settings: Settings) -> str | None:
        """Return the kind of threat that bounds it under these settings."""
        return settings.get("norm", self.norm) if self.other_norms or self.any_norm else self.norm

    def passes(self, settings: Settings) -> float:
        """Return roughly how many passes it takes for an image."""
        return float(settings.get("steps", 1)) * self.passes_per_step * self._runs(settings)

    def why_skipped(self, classes: int) -> str | None:
        """Return why it cannot attack a model with so many classes, or None if it can."""
        if classes < self.min_classes:
            return f"its loss needs at least {self.min_classes} classes, and there are {classes}"
        return None

    def propose(self, problem: Problem, settings: Settings) -> Tensor:
        """Return valid images within the bound. The caller scores them."""
        if settings.get("eps") == 0:
            return problem.images
        proposed = self._run_once(problem, settings)
        for restart in range(1, self._runs(settings)):
            left = _not_yet_fooled(problem, proposed).nonzero()[:, 0]
            if not len(left):
                break
            again = replace(
                problem,
                images=problem.images[left],
                labels=problem.labels[left],
                targets=None if problem.targets is None else problem.targets[left],
                seed=derive_seed(problem.seed, "restart", restart),
                counts={},
            )
            proposed[left] = self._run_once(again, settings)
            for name, counts in again.counts.items():
                problem.counts[name][left] += counts
        return proposed

    def propose_for_all(self, problems: Sequence[Problem], settings: Settings) -> list[Tensor]:
        """Return what `propose` gives for each batch, of a model that gives an image the same logits in any of them."""
        if not self.pooled or len(problems) == 1 or settings.get("eps") == 0 or self._runs(settings) > 1:
            return [self.propose(problem, settings) for problem in problems]
        with seeded(problems[0].seed, problems[0].images.device), torch.enable_grad():
            proposed = self.pooled(problems, settings)
        return [self._checked(images, problem, settings) for images, problem in zip(proposed, problems, strict=True)]

    def _runs(self, settings: Settings) -> int:
        return settings.get("restarts", 1) if self.can_restart else 1

    def _run_once(self, problem: Problem, settings: Settings) -> Tensor:
        search = self.stopping_early if self.stopping_early and settings.get(STOP_EARLY) else self.search
        handled_here = (*ABOUT_THE_RUN, "restarts") if self.can_restart else ABOUT_THE_RUN
        with seeded(problem.seed, problem.images.device), torch.enable_grad():
            proposed = search(problem, {key: value for key, value in settings.items() if key not in handled_here})
        return self._checked(proposed, problem, settings)

    def _checked(self, proposed: Tensor, problem: Problem, settings: Settings) -> Tensor:
        norm = self.norm_under(settings)
        return checked(proposed, problem.images, Threat(norm, settings["eps"]) if norm else None, self.name)


ATTACKS: Registry[Attack] = Registry("attack", "robench.attacks.built_in")


def threat_in(settings: Settings) -> Threat:
    """Return the threat in the settings of an attack whose own `norm` is L-infinity."""
    return Threat(settings.get("norm", "linf"), settings["eps"])


def _not_yet_fooled(problem: Problem, proposed: Tensor) -> Tensor:
    with seeded(problem.seed, proposed.device), torch.no_grad():
        predictions = problem.model(proposed).argmax(dim=1)
    return predictions == problem.labels if problem.targets is None else predictions != problem.targets


def checked(proposed: Tensor, images: Tensor, threat: Threat | None, name: str) -> Tensor:
    """Return `proposed` if it holds valid images within the threat, and otherwise blame the attack called `name`.

    An image with a NaN or an infinity is replaced by the clean one.
    """
    if not isinstance(proposed, Tensor) or proposed.shape != images.shape:
        raise RobenchError(f"The attack '{name}' must return a tensor of the shape it was given.")
    proposed = proposed.detach().to(images)
    proposed = torch.where(proposed.flatten(1).isfinite().all(dim=1)[:, None, None, None], proposed, images)
    distance = threat.distance(proposed, images).max() if threat else proposed.new_zeros(())
    lowest, highest, furthest = torch.stack([*proposed.aminmax(), distance]).tolist()
    if lowest < -ABSOLUTE_TOLERANCE or highest > 1 + ABSOLUTE_TOLERANCE:
        raise RobenchError(f"The attack '{name}' returned pixels outside [0, 1].")
    if threat and furthest > threat.eps * (1 + RELATIVE_TOLERANCE) + 10 * ABSOLUTE_TOLERANCE:
        raise RobenchError(
            f"The attack '{name}' moved an image by {furthest:.5g} in {threat.norm}, past its eps of {threat.eps:.5g}."
        )
    return proposed.clamp(0, 1)
