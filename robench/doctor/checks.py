"""The checks of a device. Each compares robench's code there with a simpler reference on the CPU.

- Each corruption on a batch, in three flavors, against one image at a time and libjpeg.
- The 13 attacks against plain torchattacks.
- The audit and the radius against the closed form of a linear model.
- Packed FDT and its gradient against the reference block.
- An accumulated training step against one pass.
- An interrupted training and an interrupted attack against unbroken ones.
"""

import copy
import itertools
import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import torchattacks
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from robench.api.measurements import attack, audit, radius
from robench.attacks.conditions import attack_conditions
from robench.attacks.definition import ATTACKS
from robench.core.condition import ATTACK_SUITE, CORRUPTION_SUITE, SEVERITIES
from robench.core.errors import first_line
from robench.corruptions import apply, jpeg
from robench.corruptions.definition import CORRUPTIONS
from robench.doctor.examples import CLASSES, CPU, nano, pictures, small_task
from robench.models import weights
from robench.results.listing import records
from robench.runtime.cores import cpu_count
from robench.runtime.devices import Runtime, made_current, true_float32
from robench.runtime.seeds import seeded
from robench.training.objective import Objective
from robench.training.run import train


@dataclass(frozen=True)
class Deviation:
    """One measured difference from the reference, and the most that it may be."""

    what: str
    size: float
    limit: float

    def __str__(self) -> str:
        return f"{self.what}: {self.size:.2g}, limit {self.limit:.2g}"


@dataclass(frozen=True)
class Finding:
    """The outcome of one check."""

    name: str
    passed: bool
    evidence: str
    seconds: float


def run_check(name: str, device: torch.device) -> Finding:
    """Run one of `CHECKS`. The evidence is the deviations above their limit, or else the one closest to it."""
    started = time.monotonic()
    logger = logging.getLogger("robench")
    with ExitStack() as stack:
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        try:
            with made_current(device), true_float32(), seeded(0, device):
                deviations = list(CHECKS[name](device))
            too_large = [each for each in deviations if not each.size <= each.limit]  # NaN is too large
            closest_to_limit = max(reversed(deviations), key=lambda each: each.size / (each.limit or 1))
            passed = not too_large
            evidence = "; ".join(map(str, too_large or [closest_to_limit]))
        except Exception as error:  # a device can fail in any way, and the other checks still matter
            passed = False
            evidence = f"{type(error).__name__}: {first_line(error)}"
    return Finding(name, passed, evidence, time.monotonic() - started)


def relative_error(found: Tensor, expected: Tensor) -> float:
    """The L2 norm of the difference, relative to that of `expected`."""
    found, expected = found.detach().cpu().double(), expected.detach().cpu().double()
    return float((found - expected).norm() / expected.norm())


SIDES = {"imagenet-c": 224, "tiny-imagenet-c": 64, "cifar-10-c": 32}
IDS = ("a", "b", "c")
MAX_SHARE_ROUNDED_OTHERWISE = 0.002
"""The share of pixels that may depend on the batch size, by which a GPU chooses kernels for FFTs and products."""


def _corruption(name: str, device: torch.device) -> Iterator[Deviation]:
    """A corruption on a batch, against one image at a time on the CPU."""
    for flavor, side in SIDES.items():
        images = pictures(len(IDS), side)
        for severity in SEVERITIES:
            corrupt = partial(apply, corruption=name, severity=severity, flavor=flavor)
            batch, last = corrupt(images.to(device), ids=IDS)[-1:], corrupt(images[-1:].to(device), ids=IDS[-1:])
            off = (batch.cpu().int() - corrupt(images[-1:], ids=IDS[-1:])).abs() > 1
            yield Deviation(f"{flavor} {severity}, share of pixels off", float(off.float().mean()), 0.01)
            limit = 0 if device.type == "cpu" or CORRUPTIONS[name].batch_invariant else MAX_SHARE_ROUNDED_OTHERWISE
            share = float((batch != last).float().mean())
            yield Deviation(f"{flavor} {severity}, share of pixels that depend on the batch", share, limit)


def _jpeg(device: torch.device) -> Iterator[Deviation]:
    """JPEG in torch against libjpeg."""
    images = pictures(3, 224)
    codec = jpeg.round_trip_in_torch if device.type == "cpu" else jpeg.round_trip
    for quality in (7, 85):
        differing = codec(images.to(device), quality).cpu() != jpeg.round_trip(images, quality)
        yield Deviation(f"quality {quality}, pixels unlike libjpeg's", int(differing.sum()), 0)


def _input_gradient(logits: Tensor, images: Tensor) -> Tensor:
    return torch.autograd.grad(logits[:, 0].sum(), images)[0]


def _packed_fdt(device: torch.device) -> Iterator[Deviation]:
    """FDT's inference against its reference block on the CPU."""
    network, packed = nano(), nano().to(device)
    for count in (1, 5):
        images = (pictures(count, 64) / 64 - 2).requires_grad_()
        tokens = network.embed(images)
        for block in network.foveated_blocks:
            tokens = block(tokens)
        expected, found = network.forward_head(network.norm(tokens)), packed(images.to(device))
        yield Deviation(f"logits at batch {count}", relative_error(found, expected), 1e-3)
        yield Deviation(
            f"gradient at batch {count}",
            relative_error(_input_gradient(found, images), _input_gradient(expected, images)),
            1e-3,
        )
        with torch.inference_mode():
            yield Deviation(f"inference at batch {count}", relative_error(packed(images.to(device)), expected), 1e-3)


LINF_EPS = 1 / 255
"""A bound at which about half of the images survive, so that a weakened attack shows."""
OTHER_EPS = {"pgdl2": 0.07}
"""The same for attacks in another norm."""
RANDOM_ATTACKS = ("ffgsm", "gn", "tpgd")
"""Their outcome depends on random numbers, which the two sides do not share, so they get a wider limit."""
ATTACKED_IMAGES = 512
"""With this many images, the limit of 2% is well above the few that rounding can tip."""


def _attacks(device: torch.device) -> Iterator[Deviation]:
    """The named attacks against plain torchattacks on the CPU."""
    network, images, labels = small_task(ATTACKED_IMAGES)
    for name in ATTACK_SUITE:
        eps = None if name in ("gn", "cw") else OTHER_EPS.get(name, LINF_EPS)
        (condition,) = attack_conditions([name], "standard", eps, None)
        plain = getattr(torchattacks, name.upper())(copy.deepcopy(network), **condition.settings)
        expected = int((network(plain(images, labels)).argmax(dim=1) == labels).sum())
        run = partial(
            attack, network, (images, labels), name, preset="standard", eps=eps, batch_size=ATTACKED_IMAGES // 2
        )
        for early in {False, bool(ATTACKS[name].stopping_early)}:
            deviation = abs(run(stop_early=early, device=device)["correct"].iloc[-1] - expected)
            what = f"{name}{', stopping early' if early else ''}, share of images off from torchattacks' count"
            yield Deviation(what, deviation / ATTACKED_IMAGES, 0.11 if name in RANDOM_ATTACKS else 0.02)


def _searches(device: torch.device) -> Iterator[Deviation]:
    """On a linear model, an image's radius is its margin over the L1 norm of that margin's gradient."""
    images = 0.4 + 0.2 * torch.rand(24, 3, 6, 6)
    layer = nn.Linear(108, 3).requires_grad_(False)
    layer.bias.copy_(-0.5 * layer.weight.sum(dim=1))
    network = nn.Sequential(nn.Flatten(), layer)
    logits = network(images)
    top, labels = logits.max(dim=1)
    gradient_norms = (layer.weight[labels, None] - layer.weight).abs().sum(dim=2)
    radii = ((top[:, None] - logits) / gradient_norms).nan_to_num(torch.inf).amin(dim=1).sort().values
    found = radius(network, (images, labels), device=device)["median_radius"][0]
    yield Deviation("median radius, off from the closed form", abs(found / float(radii.quantile(0.5)) - 1), 0.01)
    left = audit(network, (images, labels), eps=float(radii[15:17].mean()), fast=True, device=device)["correct"][0]
    yield Deviation("audit, images off from the closed form", abs(left - 8), 0)


STEP_IMAGES = 16


class _WithTheCpusNoise(Objective):
    """Draws the gates' noise on the CPU, so that both sides sample the same gates."""

    def gate_noise(self, total: int, seed: int, device: torch.device) -> Tensor:
        return super().gate_noise(total, seed, CPU).to(device)


def _weight_gradient(runtime: Runtime, micro_batch: int, gate_gradient: str) -> Tensor:
    network = nano(gate_gradient=gate_gradient).train().to(runtime.device)
    images, targets = pictures(STEP_IMAGES, 64) / 64 - 2, F.one_hot(torch.arange(STEP_IMAGES) % CLASSES).float()
    objective = _WithTheCpusNoise(network, runtime, 0.3, 2.0)
    objective.scaler = torch.amp.GradScaler(runtime.device.type, 256, enabled=objective.scaler.is_enabled())
    objective.backward(images.to(runtime.device), targets.to(runtime.device), 0, micro_batch)
    gradients = [each.grad.flatten() for each in network.parameters() if each.grad is not None]
    return torch.cat(gradients) / objective.scaler.get_scale()


def _training_step(device: torch.device) -> Iterator[Deviation]:
    """A step that is accumulated on the device, against one pass on the CPU."""
    default = Runtime.choose(device, training=True, shard=False)
    for kind in ("blend", "bounded"):
        expected = _weight_gradient(Runtime(CPU, "fp32", 0), STEP_IMAGES, kind)
        for precision, limit in ({default.precision: 0.3} | {"fp32": 1e-3}).items():
            found = _weight_gradient(replace(default, precision=precision), STEP_IMAGES // 2, kind)
            yield Deviation(f"{kind} gradient in {precision}", relative_error(found, expected), limit)


RECIPE = 'extends = "paper"\npatch_size = 8\nepochs = 2\nwarmup_epochs = 1\nbatch_size = 16\n'


class _Interruption(KeyboardInterrupt):
    """A simulated Ctrl-C, which is caught without also catching a real one."""


def _interrupting(after: int) -> Callable[..., None]:
    """A hook that raises `_Interruption` once it has been called `after` times."""
    calls = itertools.count()

    def hook(*_: object) -> None:
        if next(calls) == after:
            raise _Interruption

    return hook


def _resumed_training(device: torch.device) -> Iterator[Deviation]:
    """A training that is interrupted and resumed against an unbroken one, both on the device."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        np.savez(folder / "set.npz", x_train=pictures(48, 32).permute(0, 2, 3, 1).numpy(), y_train=np.arange(48) % 4)
        (folder / "recipe.toml").write_text(RECIPE)
        run = partial(train, "fdt-nano", folder / "set.npz", recipe=folder / "recipe.toml", device=device, shard=False)
        unbroken = run(root=folder / "unbroken", workers=0)
        with suppress(_Interruption), register_optimizer_step_post_hook(_interrupting(after=4)):
            run(root=folder / "resumed", workers=0)
        yield Deviation("checkpoints missing", 1 - len(list(folder.rglob("checkpoint.safetensors"))), 0)
        resumed = run(root=folder / "resumed", workers=min(2, cpu_count()))
        found, expected = (
            torch.cat([*map(torch.flatten, weights.read(path).values())]) for path in (resumed, unbroken)
        )
        yield Deviation("weights", relative_error(found, expected), 0 if device.type == "cpu" else 2e-3)


def _resumed_attack(device: torch.device) -> Iterator[Deviation]:
    """The same for an attack."""
    network, *data = small_task(48)
    run = partial(attack, network, tuple(data), "pgd", preset="standard", eps="1/255", batch_size=8, device=device)
    with tempfile.TemporaryDirectory() as unbroken, tempfile.TemporaryDirectory() as resumed:
        calls: list[None] = []
        with register_module_forward_hook(lambda *_: calls.append(None)):
            run(root=unbroken)
        with suppress(_Interruption), register_module_forward_hook(_interrupting(after=len(calls) * 3 // 4)):
            run(root=resumed)
        yield Deviation("results finished early", int(records(root=resumed)["condition"].eq("pgd").any()), 0)
        run(root=resumed)
        found, expected = (records(root=root)["confidence"] for root in (resumed, unbroken))
        yield Deviation("rows that differ", int((found != expected).sum()), 0)


CHECKS: dict[str, Callable[[torch.device], Iterator[Deviation]]] = {
    "13 attacks": _attacks,
    "audit and radius": _searches,
    **{name: partial(_corruption, name) for name in CORRUPTION_SUITE},
    "final JPEG": _jpeg,
    "packed FDT": _packed_fdt,
    "resumed training": _resumed_training,
    "resumed attack": _resumed_attack,
    "training step": _training_step,
}
"""Each check by its name. It yields its deviations on a device."""
