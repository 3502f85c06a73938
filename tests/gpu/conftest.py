import gc
import sys

import pytest
import torch


@pytest.fixture
def stand_in():
    """The module that plays the GPU, loaded by `pytest -p stand_in`. A real one can neither count nor be starved so."""
    if "stand_in" not in sys.modules:
        pytest.skip("needs the stand-in for a GPU")
    yield sys.modules["stand_in"]
    sys.modules["stand_in"].activate(memory=None)


@pytest.fixture
def draws_on_the_cpu(monkeypatch):
    """The searches then start from the same points on both devices."""
    rand = torch.rand
    monkeypatch.setattr(torch, "rand", lambda *size, device=None, **options: rand(*size, **options).to(device))
    monkeypatch.setattr(torch, "rand_like", lambda like: rand(like.shape).to(like))


@pytest.fixture
def one_gigabyte():
    """Limits this process alone."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**30) / torch.cuda.mem_get_info()[1])
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)
