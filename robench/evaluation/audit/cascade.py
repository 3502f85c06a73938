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

from robench.attacks.adapter import MAX_TARGETS, Target, checked, propose, why_skipped
from robench.attacks.adaptive import Resized, Ungated, guided_attack
from robench.attacks.catalog import STANDARD, norm_of, with_eps
from robench.attacks.threat import Threat
from robench.evaluation.subject import Subject
from robench.runtime.seeds import seeded

log = logging.getLogger(__name__)
logging.getLogger("auto-attack").addHandler(logging.NullHandler())  # the audit's own checks replace its warnings

BY_COST = ("fgsm", "ffgsm", "bim", "pgd", "mifgsm", "rfgsm", "apgd", "gn", "tpgd", "pgdl2", "eotpgd", "cw", "apgdt")
AUTOATTACK = ("apgd-ce", "apgd-t", "fab-t", "square")
ADAPTIVE_STEPS = 100
EOT_SAMPLES = 20
MISCLASSIFIED, SURVIVED = "clean", ""

# From the model, images, the data's labels and a seed, to proposed images.
Stage = Callable[[Target, Tensor, np.ndarray, int], Tensor]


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


def preset_stages(subject: Subject, threat: Threat) -> dict[str, Stage]:
    """The `standard` preset, each attack scaled to the threat and then projected into it."""
    names = sorted(BY_COST, key=lambda name: threat.norm == "l2" and name != "pgdl2")
    return {
        name: partial(_preset_attack, subject, threat, name)
        for name in names
        if not why_skipped(name, subject.outputs) and not (name == "eotpgd" and subject.deterministic)
    }


def all_stages(subject: Subject, threat: Threat, guides: Mapping[str, Guide]) -> dict[str, Stage]:
    stages = preset_stages(subject, threat)
    stages |= {name: partial(follow, subject, threat, guide, ADAPTIVE_STEPS) for name, guide in guides.items()}
    if not subject.deterministic:
        stages["autoattack apgd-ce with EOT"] = partial(_autoattack, subject, threat, "apgd-ce", EOT_SAMPLES)
    for name in AUTOATTACK:
        if not why_skipped(name.replace("-", ""), subject.outputs):
            stages[f"autoattack {name}"] = partial(_autoattack, subject, threat, name, 1)
    return stages


def run_cascade(
    subject: Subject,
    threat: Threat,
    stages: Mapping[str, Stage],
    images: Tensor,
    ids: Sequence[str],
    labels: np.ndarray,
    seed: int,
) -> tuple[dict[str, Any], Tensor]:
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
        target, clean = Target(subject.classifier, images.device), images[alive]
        with seeded(seed, images.device):
            proposed = threat.project(stage(target, clean, labels[alive], seed).detach(), clean)
        proposed = checked(proposed, clean, threat.norm, threat.eps, name)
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
    target: Target,
    images: Tensor,
    labels: np.ndarray,
    _: int,
) -> Tensor:
    """One and the same attack, on the gradient of `guide` or else of the model itself."""
    source = Target(guide.model, images.device) if guide else target
    guide_labels = (guide.subject if guide else subject).targets(labels)
    return guided_attack(target, subject.targets(labels), source, guide_labels, images, threat, steps)


def _preset_attack(
    subject: Subject, threat: Threat, name: str, target: Target, images: Tensor, labels: np.ndarray, seed: int
) -> Tensor:
    settings, norm = STANDARD[name], norm_of(name)
    if name in ("apgd", "apgdt") and threat.norm == "l2":
        settings, norm = settings | {"norm": "L2"}, "l2"
    if norm:
        per_pixel = images[0].numel() ** 0.5  # the L2 length of a step of 1 in every pixel
        settings = with_eps(
            settings, threat.eps * (1 if norm == threat.norm else per_pixel ** (1 if norm == "l2" else -1))
        )
    return propose(target, name, settings, images, subject.targets(labels), subject.outputs, seed)


def _autoattack(
    subject: Subject, threat: Threat, name: Any, eot: int, target: Target, images: Tensor, labels: np.ndarray, seed: int
) -> Tensor:
    norm: Any = {"linf": "Linf", "l2": "L2"}[threat.norm]
    suite = AutoAttack(target, norm=norm, eps=threat.eps, seed=seed, version="standard", device=images.device)
    suite.attacks_to_run = [name]
    suite.apgd.eot_iter = eot
    suite.apgd_targeted.n_target_classes = suite.fab.n_target_classes = min(MAX_TARGETS, subject.outputs - 1)
    with torch.no_grad():
        return suite.run_standard_evaluation(images, subject.targets(labels), batch_size=len(images))[0]
