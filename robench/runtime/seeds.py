"""Seeding the global random generators without disturbing the caller's."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_host(seed: int) -> None:
    """Seed the global generators of Python, NumPy and torch's CPU. timm's augmentations draw from all three."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators of the CPU and `device` for the block, and restore their states afterwards."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    device_type = "cuda" if device.type == "cpu" else device.type
    # Every GPU's state is saved, because torchattacks and AutoAttack call torch.manual_seed, which seeds them all.
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(gpus if device_type == "cuda" else [device], device_type=device_type):
        seed_host(seed % 2**32)
        if device.type != "cpu":
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def generator_states(device: torch.device) -> list[object]:
    """A snapshot of the global generators. Comparing two shows whether the code between them drew random numbers."""
    torch_states = [torch.get_rng_state()]
    if device.type != "cpu":
        torch_states.append(torch.get_device_module(device).get_rng_state(device))
    return [random.getstate(), pickle.dumps(np.random.get_state()), *(bytes(state.numpy()) for state in torch_states)]
