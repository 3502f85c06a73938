"""Attacks in turn, each run only on the images that survived the ones before."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from robench.attacks.adaptive import guided_attack
from robench.attacks.attacked_model import AttackedModel, margin
from robench.attacks.built_in import autoattack
from robench.attacks.definition import Problem, checked
from robench.attacks.search.bounded import BoundedSearch
from robench.core.progress import progress
from robench.core.threat import Threat
from robench.data.preprocessing import to_unit
from robench.evaluation.model_under_test import ModelUnderTest
from robench.evaluation.surrogates import OWN, Surrogates
from robench.evaluation.trial import Batch
from robench.results.recorder import Rows
from robench.runtime.seeds import seeded

TRANSFER_STEPS = 100
MISCLASSIFIED, SURVIVED = "clean", ""
SQUARE_PROBE = "short square"


@dataclass(frozen=True)
class Proposal:
    images: Tensor
    notes: Mapping[str, Tensor] = field(default_factory=dict)
    """Columns about them. Of several stages' values, the least is kept."""


# From images, the data's labels and a seed.
Proposer = Callable[[Tensor, np.ndarray, int], Proposal]


@dataclass(frozen=True)
class Lead:
    """A model whose cross-entropy an attack climbs, and what turns the data's labels into its own."""

    model: nn.Module
    under_test: ModelUnderTest


def transfer_leads(surrogates: Sequence[ModelUnderTest]) -> dict[str, Lead]:
    leads: dict[str, Lead] = {}
    for other in surrogates:
        name = f"transfer from {other.name}"
        leads[f"{name} {len(leads)}" if name in leads else name] = Lead(other.for_foreign_pixels(), other)
    return leads


@dataclass(frozen=True)
class Cascade:
    guides: Surrogates
    threat: Threat
    batch_size: int
    fast: bool = False

    @property
    def under_test(self) -> ModelUnderTest:
        return self.guides.under_test

    def searches(self, transfers: Mapping[str, Lead]) -> dict[str, Proposer]:
        stages: dict[str, Proposer] = {name: partial(self._search, name) for name in self.guides.by_name}
        return stages | {name: partial(self._transfer, lead) for name, lead in transfers.items()}

    def autoattack(self) -> dict[str, Proposer]:
        parts = autoattack.parts_for(self.under_test.outputs)
        return {f"autoattack {part}": partial(self._autoattack, part) for part in parts}

    def square_probe(self, queries: int) -> dict[str, Proposer]:
        def probe(images: Tensor, labels: np.ndarray, seed: int) -> Proposal:
            model, targets = self.guides.model(self.guides.best), self.under_test.targets(labels)
            proposed = autoattack.short_square(model, images, targets, self.threat, queries)
            return Proposal(proposed, {"square_lead": margin(model(proposed), targets)})

        return {SQUARE_PROBE: probe}

    def run(self, stages: Mapping[str, Proposer], batch: Batch, *, known_correct: bool = False) -> tuple[Rows, Tensor]:
        """Each image's record and pixels at the stage that broke it, or its clean ones if none did."""
        score = partial(self.under_test.score_in_batches, seed=batch.seed, size=self.batch_size)
        images = to_unit(batch.pixels)
        rows, worst = score(images, batch.ids, batch.labels), images.clone()
        broken_by = np.where(rows["correct"] | known_correct, SURVIVED, MISCLASSIFIED).astype(object)
        for name, stage in stages.items():
            if not len(alive := np.flatnonzero(broken_by == SURVIVED)) or not self.threat.eps:
                break
            with seeded(batch.seed, images.device):
                proposal = stage(clean := images[alive], batch.labels[alive], batch.seed)
            proposed = checked(self.threat.project(proposal.images.detach(), clean), clean, self.threat, name)
            scored = score(proposed, [batch.ids[index] for index in alive.tolist()], batch.labels[alive])
            fell = ~scored["correct"]
            broken_by[alive[fell]], worst[alive[fell]] = name, proposed[fell]
            for column in scored.keys() - {"image"}:
                rows[column][alive[fell]] = scored[column][fell]
            for column, values in proposal.notes.items():
                kept = rows.setdefault(column, np.full(len(images), np.nan))
                kept[alive] = np.fmin(kept[alive], values.cpu().numpy())
        return rows | {"broken_by": broken_by.tolist()}, worst

    def follow(self, lead: Lead | None, threat: Threat, steps: int, images: Tensor, labels: np.ndarray) -> Tensor:
        """One and the same attack, on the gradient of `lead` or else of the model itself."""
        real = self.guides.model()
        source, their = (AttackedModel(lead.model, images.device), lead.under_test) if lead else (real, self.under_test)
        parts = (
            each.split(self.batch_size) for each in (images, self.under_test.targets(labels), their.targets(labels))
        )
        return torch.cat(
            [
                guided_attack(real, ours, source, theirs, part, threat, steps)
                for part, ours, theirs in zip(*parts, strict=True)
            ]
        )

    def _transfer(self, lead: Lead, images: Tensor, labels: np.ndarray, _: int) -> Proposal:
        return Proposal(self.follow(lead, self.threat, TRANSFER_STEPS, images, labels))

    def _search(self, guide: str, images: Tensor, labels: np.ndarray, _: int) -> Proposal:
        target = self.guides.search_model(guide, self.batch_size)
        # Images leave as they fall, so the number of steps is not known.
        with progress(None, f"{guide}, {len(images)} images", "step") as bar:
            search = BoundedSearch(target, self.threat, images, self.under_test.targets(labels), bar.update)
            search.first_look()
            # A repair has beaten the model's own gradient already, which so gets a first look only.
            if guide != OWN or not self.guides.adaptation:
                search.press()
                if not self.fast:
                    search.restart()
        is_comparable = guide == self.guides.best or not self.guides.adaptation
        return Proposal(
            search.adversarial, {"distance": search.distance, "scale": search.scale} if is_comparable else {}
        )

    def _autoattack(self, part: str, images: Tensor, labels: np.ndarray, seed: int) -> Proposal:
        problem = Problem(
            self.guides.model(self.guides.best), images, self.under_test.targets(labels), self.under_test.outputs, seed
        )
        return Proposal(autoattack.run_parts(problem, self.threat, [part]))
