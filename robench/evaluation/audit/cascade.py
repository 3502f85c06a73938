"""Attacks from cheap to costly, each run only on the images that survived the ones before."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from pyautoattack import AutoAttack
from torch import Tensor, nn

from robench.attacks.adaptive import Resized, Ungated, guided_attack
from robench.attacks.attacked_model import AttackedModel
from robench.attacks.built_in.from_torchattacks import MAX_TARGETS
from robench.attacks.conditions import with_eps
from robench.attacks.definition import ATTACKS, Attack, Problem, checked
from robench.attacks.norms import NORMS, project
from robench.core.threat import Threat
from robench.evaluation.subject import Subject
from robench.results.recorder import Rows
from robench.runtime.seeds import seeded

log = logging.getLogger(__name__)
logging.getLogger("auto-attack").addHandler(logging.NullHandler())  # the audit's own checks replace its warnings

# With the fewest classes that each can attack.
AUTOATTACK = {"apgd-ce": 2, "apgd-t": 4, "fab-t": 2, "square": 2}
ADAPTIVE_STEPS = 100
EOT_SAMPLES = 20
MISCLASSIFIED, SURVIVED = "clean", ""

# From the model, images, the data's labels and a seed, to proposed images.
Proposer = Callable[[AttackedModel, Tensor, np.ndarray, int], Tensor]


@dataclass(frozen=True)
class Guide:
    """A source of gradients other than the model's own."""

    model: nn.Module
    subject: Subject


def guides_for(subject: Subject, surrogates: Sequence[Subject]) -> dict[str, Guide]:
    guides = {}
    if subject.classifier.is_gated:
        guides["straight-through"] = Guide(Ungated(subject.classifier, "straight_through"), subject)
        guides["open gates"] = Guide(Ungated(subject.classifier, "open"), subject)
    for other in surrogates:
        name = f"transfer from {other.name}"
        guides[f"{name} {len(guides)}" if name in guides else name] = Guide(
            Resized(other.classifier, other.size), other
        )
    return guides


def preset_stages(subject: Subject, threat: Threat) -> dict[str, Proposer]:
    """The attacks' own settings, each scaled to the threat and then projected into it."""
    attacks = [attack for attack in ATTACKS if attack.audit_turn and not attack.why_skipped(subject.outputs)]
    # Most attacks are made for Linf, so under another norm that norm's own go first.
    attacks.sort(key=lambda attack: (threat.norm not in ("linf", attack.norm), attack.audit_turn))
    return {
        attack.name: partial(_preset_attack, subject, threat, attack)
        for attack in attacks
        if not (attack.if_deterministic and subject.traits.deterministic)
    }


def all_stages(subject: Subject, threat: Threat, guides: Mapping[str, Guide]) -> dict[str, Proposer]:
    stages = preset_stages(subject, threat)
    stages |= {name: partial(follow, subject, threat, guide, ADAPTIVE_STEPS) for name, guide in guides.items()}
    if not subject.traits.deterministic:
        stages["autoattack apgd-ce with EOT"] = partial(_autoattack, subject, threat, "apgd-ce", EOT_SAMPLES)
    for name, min_classes in AUTOATTACK.items():
        if subject.outputs >= min_classes:
            stages[f"autoattack {name}"] = partial(_autoattack, subject, threat, name, 1)
    return stages


def run_cascade(
    subject: Subject,
    threat: Threat,
    stages: Mapping[str, Proposer],
    images: Tensor,
    ids: Sequence[str],
    labels: np.ndarray,
    seed: int,
) -> tuple[Rows, Tensor]:
    """Each image's record and pixels at the stage that broke it, or its clean ones if none did."""
    rows, worst = subject.score(images, ids, labels, seed), images.clone()
    broken_by = np.where(rows["correct"], SURVIVED, MISCLASSIFIED).astype(object)
    passes = np.ones(len(images))
    for name, stage in stages.items():
        alive = np.flatnonzero(broken_by == SURVIVED)
        if not len(alive) or not threat.eps:
            break
        if name.startswith("autoattack"):
            log.info("%s on the %d of %d images that are left", name, len(alive), len(images))
        target, clean = AttackedModel(subject.classifier, images.device), images[alive]
        with seeded(seed, images.device):
            proposed = project(threat, stage(target, clean, labels[alive], seed).detach(), clean)
        proposed = checked(proposed, clean, threat, name)
        scored = subject.score(proposed, [ids[index] for index in alive.tolist()], labels[alive], seed)
        passes[alive] += 1 + target.passes / len(alive)
        fell = ~scored["correct"]
        broken_by[alive[fell]], worst[alive[fell]] = name, proposed[fell]
        for column in scored.keys() - {"image"}:
            rows[column][alive[fell]] = scored[column][fell]
    return rows | {"broken_by": broken_by.tolist(), "passes": passes}, worst


def follow(
    subject: Subject,
    threat: Threat,
    guide: Guide | None,
    steps: int,
    target: AttackedModel,
    images: Tensor,
    labels: np.ndarray,
    _: int,
) -> Tensor:
    """One and the same attack, on the gradient of `guide` or else of the model itself."""
    source = AttackedModel(guide.model, images.device) if guide else target
    guide_labels = (guide.subject if guide else subject).targets(labels)
    return guided_attack(target, subject.targets(labels), source, guide_labels, images, threat, steps)


def _preset_attack(
    subject: Subject,
    threat: Threat,
    attack: Attack,
    target: AttackedModel,
    images: Tensor,
    labels: np.ndarray,
    seed: int,
) -> Tensor:
    settings, norm, values = attack.settings, attack.norm, images[0].numel()
    if attack.takes_norm:
        settings, norm = {**settings, "norm": NORMS[threat.norm].library_name}, threat.norm
    if norm:
        settings = with_eps(settings, threat.eps * (NORMS[norm].of_ones(values) / NORMS[threat.norm].of_ones(values)))
    return attack.propose(Problem(target, images, subject.targets(labels), subject.outputs, seed), settings)


def _autoattack(
    subject: Subject,
    threat: Threat,
    name: Any,
    eot: int,
    target: AttackedModel,
    images: Tensor,
    labels: np.ndarray,
    seed: int,
) -> Tensor:
    norm = NORMS[threat.norm].library_name
    suite = AutoAttack(target, norm=norm, eps=threat.eps, seed=seed, version="standard", device=images.device)
    suite.attacks_to_run = [name]
    suite.apgd.eot_iter = eot
    suite.apgd_targeted.n_target_classes = suite.fab.n_target_classes = min(MAX_TARGETS, subject.outputs - 1)
    with torch.no_grad():
        return suite.run_standard_evaluation(images, subject.targets(labels), batch_size=len(images))[0]
