"""The host does not keep a GPU waiting. These are counts and orders of events, never times."""

import threading

import pytest
import torch

import robench
from benchmarks import launches
from robench.corruptions import applying
from robench.data import batches
from robench.doctor.examples import pictures
from robench.evaluation import runner
from tests.helpers import Around, small_cnn

pytestmark = [pytest.mark.gpu, pytest.mark.quick]


@pytest.mark.usefixtures("stand_in")
def test_fdt_s_takes_few_launches_and_one_sync_a_block():
    cost = launches.inference("fdt", 3, side=128)
    assert 125 < cost.launches <= 450 and cost.syncs == 12 and cost.uploads == 0


@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize("name", ["bim", "pgd", "apgd"])
def test_an_attacks_step_has_no_sync_but_those_of_torchattacks(name):
    assert launches.attack_step(name, 4).syncs == launches.attack_step(name, 4, plain=True).syncs


@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize("cost_of", [launches.attacked_batch, launches.corruption_cell])
def test_the_cost_of_a_batch_does_not_grow_with_it(cost_of):
    assert cost_of(2) == cost_of(70)


def test_tensors_that_are_on_the_device_already_are_not_fetched_one_by_one(stand_in):
    def cost(count):
        data = pictures(count, 16).cuda(), torch.arange(count).cuda() % 4
        return launches.counted(lambda: robench.evaluate(small_cnn(), data, device="cuda"))

    assert cost(8) == cost(40)


def test_the_next_batch_is_loaded_and_drawn_while_the_model_has_this_one(monkeypatch):
    """The model does not finish the first batch until another thread has done both for the second."""
    loaded, drawn, waits = threading.Event(), threading.Event(), []

    def load_batch(images, crop, indices):
        pixels = batches.load_batch(images, crop, indices)
        if len(indices) == 3:
            loaded.set()
        return pixels

    def fill_rows(request, values, generators):
        fill(request, values, generators)
        if len(values) == 3:
            drawn.set()

    def waiting(images):
        if len(images) == 9:
            waits.append(loaded.wait(20) and drawn.wait(20))
        return images

    fill = applying.fill_rows
    monkeypatch.setattr(runner, "load_batch", load_batch)
    monkeypatch.setattr(applying, "fill_rows", fill_rows)
    monkeypatch.setattr(applying, "MAX_THREADS", 1)
    data = pictures(12, 32), torch.arange(12) % 4
    robench.corrupt(Around(small_cnn(), waiting), data, "gaussian_noise", severities=1, batch_size=9, device="cuda")
    assert waits == [True, True]
