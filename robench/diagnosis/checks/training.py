"""A step accumulated on the device, against one pass on the CPU."""

from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from robench.diagnosis.check import CHECKS, Deviation, DeviceCheck, relative_error
from robench.diagnosis.examples import CLASSES, CPU, nano, pictures
from robench.runtime.devices import Runtime
from robench.training.objective import Objective

COUNT = 16


class _WithTheCpusNoise(Objective):
    """Draws the gates' noise on the CPU, so that both sides sample the same gates."""

    def gate_noise(self, total: int, seed: int, device: torch.device) -> Tensor:
        return super().gate_noise(total, seed, CPU).to(device)


def _gradient(runtime: Runtime, micro_batch: int, gate_gradient: str) -> Tensor:
    network = nano(gate_gradient=gate_gradient).train().to(runtime.device)
    images, targets = pictures(COUNT, 64) / 64 - 2, F.one_hot(torch.arange(COUNT) % CLASSES).float()
    objective = _WithTheCpusNoise(network, runtime, 0.3, 2.0)
    objective.scaler = torch.amp.GradScaler(runtime.device.type, 256, enabled=objective.scaler.is_enabled())
    objective.backward(images.to(runtime.device), targets.to(runtime.device), 0, micro_batch)
    gradients = [each.grad.flatten() for each in network.parameters() if each.grad is not None]
    return torch.cat(gradients) / objective.scaler.get_scale()


def _step(device: torch.device) -> Iterator[Deviation]:
    default = Runtime.choose(device, training=True, shard=False)
    for kind in ("blend", "bounded"):
        expected = _gradient(Runtime(CPU, "fp32", 0), COUNT, kind)
        for precision, limit in ({default.precision: 0.3} | {"fp32": 1e-3}).items():
            found = _gradient(replace(default, precision=precision), COUNT // 2, kind)
            yield Deviation(f"{kind} gradient in {precision}", relative_error(found, expected), limit)


CHECKS.add(DeviceCheck("training step", _step))
