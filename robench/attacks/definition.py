"""What an attack is, and the registry of them all."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from robench.attacks.attacked_model import AttackedModel
from robench.attacks.norms import NORMS
from robench.core.condition import ABOUT_THE_RUN, STOP_EARLY, Settings
from robench.core.errors import RobenchError
from robench.core.registry import Registry
from robench.core.threat import Threat
from robench.runtime.seeds import seeded

TOLERANCE = 1e-6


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


Search = Callable[[Problem, Settings], Tensor]


@dataclass(frozen=True)
class Attack:
    name: str
    search: Search
    settings: Settings
    presets: Mapping[str, Settings] = field(default_factory=dict)
    """What each preset changes in `settings`."""
    norm: str | None = "linf"
    """The norm in which the setting `eps` bounds it."""
    version: int = 1
    """Raise it when its images are corrected."""
    reach: float = 0
    """How many times `eps` its steps must add up to, so that it gets to the bound from where it starts."""
    min_classes: int = 2
    uses_gradients: bool = True
    queries_scores: bool = False
    """Whether it follows the logits without a gradient, which ties among them can stall."""
    can_target: bool = False
    starts_clean: bool = False
    """Whether its first pass is over the clean images, and takes no gradient but that of the mean cross-entropy.

    Such attacks share that pass. It is declared, since comparing the images would make a GPU wait.
    """
    passes_per_step: float = 1
    """Roughly, for estimates of time."""
    stopping_early: Search | None = None
    """A cheaper search with the same accuracy, which leaves an image once it is broken."""
    pooled: Callable[[Sequence[Problem], Settings], list[Tensor]] | None = None
    """The same search on several batches at once, for one that would otherwise run ever emptier ones."""
    if_deterministic: Callable[[Settings], tuple[str, Settings]] | None = None
    """The cheaper attack that it equals, step for step, on a deterministic model."""
    user_code: Callable[..., object] | None = None
    files: Callable[[], Sequence[Path]] = tuple
    """The source files of `user_code`."""

    def settings_in(self, preset: str) -> Settings:
        return {**self.settings, **self.presets.get(preset, {})}

    def passes(self, settings: Settings) -> float:
        return float(settings.get("steps", 1)) * self.passes_per_step

    def why_skipped(self, classes: int) -> str | None:
        if classes < self.min_classes:
            return f"its loss needs at least {self.min_classes} classes, and there are {classes}"
        return None

    def propose(self, problem: Problem, settings: Settings) -> Tensor:
        """Valid images within the bound. The caller scores them."""
        if settings.get("eps") == 0:
            return problem.images
        search = self.stopping_early if self.stopping_early and settings.get(STOP_EARLY) else self.search
        with seeded(problem.seed, problem.images.device), torch.enable_grad():
            proposed = search(problem, {key: value for key, value in settings.items() if key not in ABOUT_THE_RUN})
        return self._checked(proposed, problem, settings)

    def propose_for_all(self, problems: Sequence[Problem], settings: Settings) -> list[Tensor]:
        """For batches of a model that gives an image the same logits in any of them."""
        if not self.pooled or len(problems) == 1 or settings.get("eps") == 0:
            return [self.propose(problem, settings) for problem in problems]
        with seeded(problems[0].seed, problems[0].images.device), torch.enable_grad():
            proposed = self.pooled(problems, settings)
        return [self._checked(*pair, settings) for pair in zip(proposed, problems, strict=True)]

    def _checked(self, proposed: Tensor, problem: Problem, settings: Settings) -> Tensor:
        return checked(proposed, problem.images, Threat(self.norm, settings["eps"]) if self.norm else None, self.name)


ATTACKS: Registry[Attack] = Registry("attack", "robench.attacks.built_in")


def checked(proposed: Tensor, images: Tensor, threat: Threat | None, name: str) -> Tensor:
    """`proposed`, once it is known to hold valid images within the bound. NaNs give back the clean image."""
    if not isinstance(proposed, Tensor) or proposed.shape != images.shape:
        raise RobenchError(f"The attack '{name}' must return a tensor of the shape it was given.")
    proposed = proposed.detach().to(images)
    proposed = torch.where(proposed.flatten(1).isfinite().all(dim=1)[:, None, None, None], proposed, images)
    size = NORMS[threat.norm].length(proposed - images).max() if threat else proposed.new_zeros(())
    lowest, highest, furthest = torch.stack([*proposed.aminmax(), size]).tolist()
    if lowest < -TOLERANCE or highest > 1 + TOLERANCE:
        raise RobenchError(f"The attack '{name}' returned pixels outside [0, 1].")
    if threat and furthest > threat.eps * (1 + 1e-4) + 10 * TOLERANCE:
        raise RobenchError(
            f"The attack '{name}' moved an image by {furthest:.5g} in {threat.norm}, past its eps of {threat.eps:.5g}."
        )
    return proposed.clamp(0, 1)
