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
    accelerated = device.type != "cpu"
    with torch.random.fork_rng([device] if accelerated else [], device_type=device.type if accelerated else "cuda"):
        seed_host(seed % 2**32)
        if accelerated:
            torch.manual_seed(seed)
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
