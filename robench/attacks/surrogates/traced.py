"""A classifier with an approximate backward pass, and the choice among those."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robench.attacks.attacked_model import AttackedModel
from robench.attacks.search.model import SearchModel, likeliest_targets, margin_weights
from robench.attacks.search.smallest import SmallestSearch
from robench.attacks.search.starts import Schedule, at_the_image
from robench.attacks.surrogates.bpda import IdentityBeforeFirstLayer
from robench.attacks.surrogates.smoothing import Smoothing
from robench.attacks.surrogates.tracing import Tracing
from robench.core.device_errors import is_device_fault, is_out_of_memory
from robench.core.errors import RobenchError, first_line
from robench.core.threat import ThreatKind
from robench.models.classifier import Classifier
from robench.threats.l2 import to_unit_length

log = logging.getLogger(__name__)

# The plainest first, which wins a tie.
TRACINGS = (Tracing, Smoothing, IdentityBeforeFirstLayer)
TRIAL = Schedule(12, 0.8, at_the_image, momentum=0.3, last_size=0.1)
CLEARLY_SMALLER = 0.95
SAME_DIRECTION = 0.99


class TracedModel(nn.Module):
    def __init__(
        self, classifier: Classifier, outputs: int, tracing: type[Tracing], unsquash: bool, name: str = ""
    ) -> None:
        """`outputs` counts all that the network has."""
        super().__init__()
        self.classifier, self._outputs, self.tracing, self.unsquash = classifier, outputs, tracing, unsquash
        self.name = name
        """Known after a pass. Empty if it then changed nothing."""

    def forward(self, images: Tensor) -> Tensor:
        if not (self.unsquash or (images.requires_grad and torch.is_grad_enabled())):
            return self.classifier(images)
        tracing = (self.tracing if images.requires_grad else Tracing)(images, self._outputs)
        given = images.detach() if tracing.cuts_input else images
        with tracing:
            logits = self.classifier(given)
        parts = [tracing.describe()] if self.tracing is not Tracing else []
        if self.unsquash and tracing.unsquashed:
            logits = self.classifier.competing(tracing.unsquashed[1])
        if self.unsquash:
            parts.append(f"the logits before {tracing.unsquashed[0]}" if tracing.unsquashed else "")
        self.name = self.name or (" and ".join(parts) if all(parts) else "")
        return logits


def choose_surrogate(
    classifier: Classifier, outputs: int, norm: ThreatKind, images: Tensor, labels: Tensor
) -> TracedModel | None:
    """The one that finds clearly smaller perturbations of these correctly classified images, if any does."""
    real = AttackedModel(classifier, images.device)

    def searched(candidate: nn.Module | None) -> SearchModel:
        return SearchModel(AttackedModel(candidate, images.device) if candidate else real, len(images))

    def typical_radius(candidate: nn.Module | None) -> float:
        search = SmallestSearch(searched(candidate), norm, images, labels)
        search.first_look(1, TRIAL)
        search.overshoot()
        return float(search.radius.clamp(1e-9, 2 * norm.diameter(images.shape[1:])).log().mean().exp())

    logits = searched(None).logits(images)
    weights = margin_weights(labels, likeliest_targets(logits, labels, 1)[:, 0], logits.shape[1])
    seen, best, radius = [searched(None).gradient(images, weights)[1]], None, None
    for tracing, unsquash in product(TRACINGS, (True, False)):
        surrogate = TracedModel(classifier, outputs, tracing, unsquash)
        with _given_up_on_failure(surrogate, images.device):
            gradient = (
                searched(surrogate).gradient(images, weights)[1] if unsquash or tracing is not Tracing else seen[0]
            )
            if (
                not surrogate.name
                or not gradient.any()
                or (not unsquash and any(_agree(gradient, each) for each in seen))
            ):
                continue
            seen.append(gradient)
            radius = radius or typical_radius(None)
            # Squashed outputs are a poorer measure of what is left to do, even where they lead as well.
            to_beat = radius / CLEARLY_SMALLER if tracing is Tracing else radius * CLEARLY_SMALLER
            if (found := typical_radius(surrogate)) < to_beat:
                best, radius = surrogate, found
    return best


@contextmanager
def _given_up_on_failure(surrogate: TracedModel, device: torch.device) -> Iterator[None]:
    """A model need not survive being tampered with. But a surrogate that only this device denies it would be missed."""
    try:
        yield
    except (RobenchError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        culprit, cause = surrogate.classifier.culprit, first_line(error.__cause__ or error)[:160]
        if is_device_fault(error):
            raise RobenchError(
                f"{culprit} fails on {device} while its gradient is approximated: {cause}\n"
                "Without that its robustness could be overstated. Use `device=cpu`."
            ) from error
        log.warning("%s cannot be attacked through %s: %s", culprit, surrogate.tracing.method, cause)


def _agree(one: Tensor, other: Tensor) -> bool:
    return bool(
        F.cosine_similarity(to_unit_length(one).flatten(1), to_unit_length(other).flatten(1)).min() > SAME_DIRECTION
    )
