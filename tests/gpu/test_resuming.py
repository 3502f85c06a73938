"""Interrupted on a GPU and then repeated, a measurement ends as an unbroken one."""

import threading
from itertools import count

import numpy as np
import pytest
from torch.nn.modules.module import register_module_forward_hook

import robench
from tests.gpu.test_memory import MEASUREMENTS, task

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("short_autoattack")]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.quick] * (name == "corrupt")) for name in MEASUREMENTS]
)
def test_an_interrupted_measurement_ends_as_an_unbroken_one(name):
    network, data = task(8)

    def measure(root, interrupt_at=None):
        calls = count()

        def hook(*_):
            if next(calls) == interrupt_at:
                raise KeyboardInterrupt

        with register_module_forward_hook(hook):
            MEASUREMENTS[name](network, data, batch_size=4, device="cuda", root=root)
        return next(calls)

    calls = measure("unbroken")
    with pytest.raises(KeyboardInterrupt):
        measure("resumed", interrupt_at=calls * 9 // 10)
    assert not [thread.name for thread in threading.enumerate() if thread.name.startswith(("draws", "loader"))]
    measure("resumed")
    expected, found = (robench.records(root=root).sort_values(["key", "image"]) for root in ("unbroken", "resumed"))
    assert found["key"].tolist() == expected["key"].tolist()
    assert np.isclose(found["confidence"], expected["confidence"], atol=1e-4).mean() > 0.95
