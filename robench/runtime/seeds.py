"""Seeding every generator, and leaving the caller's as they were."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_host(seed: int) -> None:
    """Seed the CPU's generators: timm's augmentations draw from all three."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Run under `seed`, and leave the caller's generators as they were."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    kind = "cuda" if device.type == "cpu" else device.type
    # Every GPU, because torchattacks and AutoAttack call torch.manual_seed, which reaches them all.
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(gpus if kind == "cuda" else [device], device_type=kind):
        seed_host(seed % 2**32)
        if device.type != "cpu":
            torch.get_device_module(device).set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def generator_states(device: torch.device) -> list[object]:
    """They differ from before once anything has drawn from a global generator."""
    on_device = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    tensors = [bytes(state.numpy()) for state in (torch.get_rng_state(), *on_device)]
    return [random.getstate(), pickle.dumps(np.random.get_state()), *tensors]
