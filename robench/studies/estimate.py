"""Rough time and disk for each job, from a few passes of the untrained model over random pixels."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import torch

from robench.attacks.conditions import attack_conditions
from robench.attacks.definition import ATTACKS
from robench.core.set_registry import read_named_sets
from robench.core.suites import CORRUPTION_SUITE, SEVERITIES
from robench.core.workspace import Workspace
from robench.corruptions.applying import apply
from robench.corruptions.conditions import corruption_conditions
from robench.data.named_sets import open_data
from robench.models.classifier import frozen
from robench.runtime.devices import Runtime
from robench.studies.job import Job
from robench.studies.plan import Chain, plan, shared_jobs
from robench.studies.status import Cost
from robench.studies.study_file import Section, Study
from robench.training.network import build_network
from robench.training.objective import Objective
from robench.training.recipe import Recipe

log = logging.getLogger(__name__)


BYTES_PER_ROW, BYTES_PER_RESULT = 22, 4500
# Standard AutoAttack costs some 5,000 gradient passes for an image that survives it; assume that a fifth do.
AUDIT_PASSES, FAST_AUDIT_PASSES = 1000, 150
RADIUS_PASSES = 300
VERSIONS = {"trades": 2, "augmix": 3}  # of each image in a training step


@dataclass(frozen=True)
class Sizes:
    train: int
    val: int
    classes: int


KNOWN_SIZES = {"imagenet100": Sizes(130_000, 5_000, 100), "imagenette": Sizes(9_469, 3_925, 10)}


@dataclass(frozen=True)
class Speed:
    """Seconds per image."""

    training: float
    forward: float
    gradient: float
    parameters: int


def estimate(
    workspace: Workspace, study: Study, data: str | None, runtime: Runtime
) -> tuple[str, dict[str, Cost | None]]:
    """The data set's name, and the cost of each job by its name."""
    if data in KNOWN_SIZES and data not in read_named_sets(workspace).sets:
        log.info("%s is not registered yet; assuming its usual size.", data)
        argument, name, sizes = data, data, KNOWN_SIZES[data]
    else:
        dataset = open_data(data, workspace)
        validation, training = dataset.split("val"), len(dataset.split("train")) if "train" in dataset.splits else 0
        argument, name, sizes = (
            str(dataset.argument),
            dataset.name,
            Sizes(training, len(validation), len(validation.classes)),
        )
    chains = plan(workspace, study, argument, name)
    costs = {job.name: _estimate(job, chain, study, sizes, runtime) for chain in chains for job in chain.jobs}
    return name, costs | {
        job.name: _estimate_shared(job, chains, study, sizes, runtime) for job in shared_jobs(study, chains, argument)
    }


def _estimate(job: Job, chain: Chain, study: Study, sizes: Sizes, runtime: Runtime) -> Cost | None:
    """None for a pretrained model, which a dry run does not fetch, and for a user's own."""
    if chain.recipe is None or chain.is_users:
        return None
    speed = _speed(chain.run.model, chain.recipe, sizes.classes, runtime)
    if job.kind == "train":
        versions, steps = (
            VERSIONS.get(chain.recipe.method, 1),
            chain.recipe.attack_steps * bool(chain.recipe.adversarial),
        )
        each = versions * speed.training + steps * speed.gradient
        return Cost(chain.recipe.epochs * (sizes.train * each + sizes.val * speed.forward), 4 * speed.parameters)
    section: Section = getattr(study, job.kind)
    if job.kind == "attack" and study.attack:
        attacks = attack_conditions(study.attack.attacks, study.attack.preset, study.attack.eps, study.attack.steps)
        passes = sum(ATTACKS[attack.name].passes(attack.settings) for attack in attacks)
        results, seconds = len(attacks), passes * speed.gradient + len(attacks) * speed.forward
    elif job.kind == "corrupt" and study.corrupt:
        results = len(
            corruption_conditions(
                study.corrupt.corruptions, study.corrupt.severities, study.corrupt.flavor or "imagenet-c"
            )
        )
        seconds = results * (speed.forward + _corruption_seconds(study.corrupt.flavor or "imagenet-c", runtime))
    elif job.kind == "radius":
        gradients = 3 if chain.run.budget and not job.keywords["own_gradients"] else 1
        if not job.keywords["own_gradients"] and study.radius and any(study.radius.own_gradients):
            gradients -= 1  # which the model's other job has followed
        results, seconds = 1, gradients * RADIUS_PASSES * speed.gradient
    else:
        results, seconds = 1, (FAST_AUDIT_PASSES if study.audit and study.audit.fast else AUDIT_PASSES) * speed.gradient
    return _total(section, sizes, results, seconds)


def _estimate_shared(job: Job, chains: Sequence[Chain], study: Study, sizes: Sizes, runtime: Runtime) -> Cost | None:
    """For a job that scores all models on the same corrupted images."""
    speeds = [
        _speed(chain.run.model, chain.recipe, sizes.classes, runtime)
        for chain in chains
        if chain.recipe and not chain.is_users
    ]
    if len(speeds) < len(chains) or not study.corrupt:
        return None
    cells = len(job.keywords["corruptions"]) * len(study.corrupt.severities or SEVERITIES)
    seconds = sum(speed.forward for speed in speeds) + _corruption_seconds(
        study.corrupt.flavor or "imagenet-c", runtime
    )
    return _total(study.corrupt, sizes, cells * len(chains), cells * seconds)


def _total(section: Section, sizes: Sizes, results: int, seconds: float) -> Cost:
    images = min(section.limit or sizes.val, sizes.val)
    return Cost(images * seconds, results * (images * BYTES_PER_ROW + BYTES_PER_RESULT))


def _seconds(work: Callable[[], torch.Tensor], images: int) -> float:
    work().cpu()  # the first pass sets kernels up
    started = time.perf_counter()
    work().cpu()
    return (time.perf_counter() - started) / images


@cache
def _speed(model: str, recipe: Recipe, classes: int, runtime: Runtime) -> Speed:
    network = build_network(model, recipe, classes)[0].to(runtime.device)
    count = 64 if runtime.device.type == "cuda" else max(2, min(32, 2**17 // recipe.img_size**2))
    images = torch.randn(count, 3, recipe.img_size, recipe.img_size, device=runtime.device)
    targets = torch.full((count, classes), 1 / classes, device=runtime.device)
    objective = Objective(network, runtime, 0.5, 1.0)
    training = _seconds(lambda: objective.backward(images, targets, 0, count).loss, count)
    with frozen(network, runtime.device):
        forward = _seconds(lambda: network(images), count)
        images.requires_grad_()
        gradient = _seconds(lambda: torch.autograd.grad(network(images).sum(), images)[0].sum(), count)
    return Speed(training, forward, gradient, sum(parameter.numel() for parameter in network.parameters()))


@cache
def _corruption_seconds(flavor: str, runtime: Runtime) -> float:
    count = 64 if runtime.device.type == "cuda" and flavor == "imagenet-c" else 1
    images = torch.randint(256, (count, 3, 224, 224), dtype=torch.uint8, device=runtime.device)

    def work() -> torch.Tensor:
        return torch.stack([apply(images, name, 3, flavor=flavor, jpeg=True).sum() for name in CORRUPTION_SUITE])

    return _seconds(work, count * len(CORRUPTION_SUITE))
