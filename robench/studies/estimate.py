"""Rough time and disk for each job, from a few passes of the untrained model over random pixels."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import torch

from robench.core.condition import CORRUPTION_SUITE
from robench.core.data_names import read_named_sets
from robench.core.keywords import settings_of
from robench.core.workspace import Workspace
from robench.corruptions.applying import apply
from robench.data.named_sets import open_data
from robench.results.measurement import MEASUREMENTS
from robench.runtime.devices import Runtime
from robench.runtime.freezing import frozen
from robench.studies.jobs import Cost, Job
from robench.studies.plan import Chain, plan, shared_jobs
from robench.studies.study_file import Study
from robench.training.networks import build_network
from robench.training.objective import Objective
from robench.training.recipe import Recipe

log = logging.getLogger(__name__)


BYTES_PER_ROW = 22
BYTES_PER_RESULT = 4500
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
    default_recipe = None
    if data in KNOWN_SIZES and data not in read_named_sets(workspace).sets:
        log.info("%s is not registered yet; assuming its usual size.", data)
        argument, name, sizes = data, data, KNOWN_SIZES[data]
    else:
        dataset = open_data(data, workspace)
        default_recipe = dataset.default_recipe()
        validation, training = dataset.split("val"), len(dataset.split("train")) if "train" in dataset.splits else 0
        argument, name, sizes = (
            str(dataset.argument),
            dataset.name,
            Sizes(training, len(validation), len(validation.classes)),
        )
    chains = plan(workspace, study, argument, name, default_recipe)
    costs = {job.name: _cost(job, [chain], sizes, runtime) for chain in chains for job in chain.jobs}
    shared = shared_jobs(study, chains, argument)
    return name, costs | {each.job.name: _cost(each.job, each.chains, sizes, runtime) for each in shared}


def _cost(job: Job, chains: Sequence[Chain], sizes: Sizes, runtime: Runtime) -> Cost | None:
    """None if a model is pretrained, which a dry run does not fetch, or is a user's own."""
    recipes = [chain.recipe for chain in chains if chain.recipe and not chain.is_users]
    if len(recipes) < len(chains):
        return None
    speeds = [
        _speed(chain.run.model, recipe, sizes.classes, runtime) for chain, recipe in zip(chains, recipes, strict=True)
    ]
    if job.kind == "train":
        return _training_cost(recipes[0], speeds[0], sizes)

    measurement = MEASUREMENTS[job.kind]
    own = {
        each.name: job.keywords[each.name] for each in settings_of(measurement.settings) if each.name in job.keywords
    }
    work = measurement.workload(measurement.settings(**own))
    seconds = work.corruptions * _corruption_seconds(work.flavor, runtime) if work.corruptions else 0.0
    for chain, speed in zip(chains, speeds, strict=True):
        gradient_passes = work.gradient_passes * (work.factor_if_gated if chain.run.budget else 1)
        seconds += work.forward_passes * speed.forward + gradient_passes * speed.gradient
    images = min(job.keywords.get("limit") or sizes.val, sizes.val)
    return Cost(images * seconds, len(chains) * work.results * (images * BYTES_PER_ROW + BYTES_PER_RESULT))


def _training_cost(recipe: Recipe, speed: Speed, sizes: Sizes) -> Cost:
    attack_steps = recipe.attack_steps if recipe.adversarial else 0
    per_image = VERSIONS.get(recipe.method_name, 1) * speed.training + attack_steps * speed.gradient
    return Cost(recipe.epochs * (sizes.train * per_image + sizes.val * speed.forward), 4 * speed.parameters)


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
