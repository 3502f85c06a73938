"""Finding images that a condition breaks, with their pixels."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from itertools import islice

import numpy as np
from torch import Tensor

from robench.attacks.attacked_model import AttackedModel
from robench.attacks.conditions import attack_conditions
from robench.attacks.definition import ATTACKS, Problem
from robench.core.condition import CLEAN, Condition
from robench.core.errors import RobenchError, unknown
from robench.core.files import slug
from robench.core.hashing import digest
from robench.core.threat import Threat
from robench.corruptions.applying import apply_condition
from robench.corruptions.conditions import corruption_conditions
from robench.corruptions.definition import CORRUPTIONS
from robench.data.batches import batch_ranges, load_batch
from robench.data.corruptible import crop_for, flavor_for
from robench.data.images import ImageSet
from robench.data.preprocessing import resize, to_unit
from robench.evaluation.audit.cascade import Cascade
from robench.evaluation.guides import adaptive_gradients
from robench.evaluation.runner import Runner
from robench.evaluation.subject import Subject
from robench.evaluation.trial import Batch
from robench.results.columns import MEANS
from robench.results.currency import newest
from robench.results.store import Result
from robench.results.wanted import Wanted

BATCH = 16
ELSEWHERE = {"files", "source", "targeted"}  # settings of conditions that need more than the model and the image


@dataclass(frozen=True)
class Failure:
    image: str
    label: int
    """This and the predictions index the model's outputs."""
    pixels: tuple[Tensor, Tensor]
    """Before and after, like the next two."""
    predictions: tuple[int, int]
    confidences: tuple[float, float]


def condition_for(wanted: Wanted, runner: Runner, subject: Subject) -> tuple[Condition, Result | None]:
    """The one that was last measured on this model, with its result, or else what the commands would run."""
    if wanted.name in MEANS:
        raise RobenchError(f"'{wanted}' is a mean. Name one condition, such as pgd or fog:3.")
    own = runner.store.scan(runner.sample.data, f"{slug(subject.name)}/*")
    own = [r for r in own if r.identity.model == subject.model.info and r.identity.condition.severity != 0]
    own = [
        r for r in own if r.identity.condition.kind in VERSIONS and not ELSEWHERE & r.identity.condition.settings.keys()
    ]
    if wanted.name in CORRUPTIONS and not wanted.detail:
        wanted = Wanted(wanted.name, "3")
    if stored := [r for r in own if wanted.matches(r.identity.condition) and not r.details.skipped_because]:
        return newest(stored).identity.condition, newest(stored)
    if wanted.name == "clean":
        return CLEAN, None
    if wanted.name in CORRUPTIONS:
        if not wanted.detail.isdecimal():
            raise RobenchError(f"A severity is 1 to 5, and not {wanted.detail}.")
        return corruption_conditions([wanted.name], [int(wanted.detail)], flavor_for(runner.whole, None))[1], None
    if wanted.name == "worst_case":
        threat = Threat.parse("linf", wanted.detail or None)
        return Condition("audit", wanted.name, settings=asdict(threat), changes=str(threat)), None
    if wanted.name in ATTACKS:
        return attack_conditions(wanted.name, "paper", wanted.detail or None, None)[0], None
    raise unknown("condition", wanted.name, ["clean", *(each.name for each in (*ATTACKS, *CORRUPTIONS))])


def find_failures(
    runner: Runner, subject: Subject, condition: Condition, stored: Result | None, count: int
) -> list[Failure]:
    """The first `count` of them."""
    return replace(runner, batch_size=BATCH).within_memory(
        lambda fitting: list(islice(_failures(fitting, subject, condition, stored), count))
    )


def _failures(runner: Runner, subject: Subject, condition: Condition, stored: Result | None) -> Iterator[Failure]:
    """In a seeded order that starts with the images that `stored` got wrong. Under `clean`, the misclassified ones."""
    images, columns = runner.images, stored.columns("image", "correct") if stored else None
    wrong = set(columns["image"][~columns["correct"]]) if columns else set()
    order = sorted(range(len(images)), key=lambda i: (images.ids[i] not in wrong, digest(runner.seed, images.ids[i])))
    seed = stored.identity.seed if stored else runner.seed
    for span in batch_ranges(len(order), runner.batch_size):
        chosen = images.take(order[span.start : span.stop])
        pixels = VERSIONS[condition.kind](runner, subject, chosen, condition, seed)
        before, after = (subject.score(each, chosen.ids, chosen.labels, seed) for each in pixels)
        for i in np.flatnonzero((before["correct"] | (condition.kind == "clean")) & ~after["correct"]).tolist():
            yield Failure(
                chosen.ids[i],
                int(before["label"][i]),
                (pixels[0][i], pixels[1][i]),
                (int(before["prediction"][i]), int(after["prediction"][i])),
                (float(before["confidence"][i]), float(after["confidence"][i])),
            )


def _clean(_: Runner, subject: Subject, images: ImageSet, *__: object) -> tuple[Tensor, Tensor]:
    pixels = to_unit(load_batch(images, subject.preprocessing.crop, range(len(images))).to(subject.runtime.device))
    return pixels, pixels


def _attacked(
    runner: Runner, subject: Subject, images: ImageSet, condition: Condition, seed: int
) -> tuple[Tensor, Tensor]:
    attack, pixels = ATTACKS[condition.name], _clean(runner, subject, images)[0]
    if reason := attack.why_skipped(subject.outputs):
        raise RobenchError(f"{condition.name} cannot run, as {reason}.")
    subject.prepare_gradients()
    model, labels = AttackedModel(subject.classifier, pixels.device), subject.targets(images.labels)
    return pixels, attack.propose(Problem(model, pixels, labels, subject.outputs, seed), condition.settings)


def _corrupted(
    runner: Runner, subject: Subject, images: ImageSet, condition: Condition, seed: int
) -> tuple[Tensor, Tensor]:
    crop = crop_for(str(condition.variant), runner.whole)
    pixels = load_batch(images, crop, range(len(images))).to(subject.runtime.device)
    pixels = pixels[:, :1] if subject.preprocessing.grey else pixels
    corrupted = apply_condition(pixels, condition, seed, images.ids)
    return to_unit(resize(pixels, subject.size)), to_unit(resize(corrupted, subject.size))


def _searched(
    runner: Runner, subject: Subject, images: ImageSet, condition: Condition, seed: int
) -> tuple[Tensor, Tensor]:
    threat, pixels = Threat(condition.settings["norm"], condition.settings["eps"]), _clean(runner, subject, images)[0]
    cascade = Cascade(adaptive_gradients(runner, subject, threat.norm), threat, runner.batch_size)
    return pixels, cascade.run(
        cascade.searches({}), Batch(pixels, images.ids, images.labels, range(len(images)), seed)
    )[1]


VERSIONS: dict[str, Callable[[Runner, Subject, ImageSet, Condition, int], tuple[Tensor, Tensor]]] = {
    "clean": _clean,
    "attack": _attacked,
    "audit": _searched,
    "corruption": _corrupted,
}
