"""Work that is interrupted and resumed against uninterrupted work, both on the device."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import torch
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from robench.api.measurements import attack
from robench.diagnosis.check import CHECKS, Deviation, DeviceCheck, relative_error
from robench.diagnosis.examples import pictures, small_task
from robench.models import weights
from robench.results.records import records
from robench.runtime.cores import cpu_count
from robench.training.run import train

RECIPE = 'extends = "paper"\npatch_size = 8\nepochs = 2\nwarmup_epochs = 1\nbatch_size = 16\n'


class _Interruption(KeyboardInterrupt):
    """A simulated Ctrl-C, which is caught without also catching a real one."""


def _interrupting(after: int) -> Callable[..., None]:
    """A hook that raises `_Interruption` once it has been called `after` times."""
    calls = count()

    def hook(*_: object) -> None:
        if next(calls) == after:
            raise _Interruption

    return hook


def _training(device: torch.device) -> Iterator[Deviation]:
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


def _measurement(device: torch.device) -> Iterator[Deviation]:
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


CHECKS.add(DeviceCheck("resumed training", _training))
CHECKS.add(DeviceCheck("resumed attack", _measurement))
