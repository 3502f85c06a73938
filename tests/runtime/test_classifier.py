"""Whatever a user brings is run as its owner runs it, and comes back as it came."""

import copy
import cProfile
import sys
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import robench
from benchmarks.yardsticks import Counted
from robench import RobenchError
from tests.faults.colours import Function, channel_logits, swatch_tensors, swatches
from tests.faults.test_identity import RIGHT, WRONG, linear, write_factory
from tests.helpers import labelled_by, small_cnn


def accuracy(model, data=None, **options):
    return robench.evaluate(model, data or swatch_tensors(), **options)["accuracy"][0]


def under_fgsm(model, **options):
    """One step overturns every lead."""
    return robench.attack(model, swatch_tensors(lead=4), "fgsm", eps="8/255", **options)["accuracy"].tolist()


class WithDropout(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.head = nn.BatchNorm2d(3), linear(RIGHT)

    def forward(self, images):
        return F.dropout(self.head(self.norm(images)), 0.9, self.training)

    def predict(self, images):
        return self.forward(images)


def on_attacked_images_alone(network):
    return lambda x: channel_logits(x) if (255 * x).frac().abs().max() < 0.01 or len(x) < 3 else network(x)


HIDING_PLACES = {
    "a lambda": lambda network: lambda images: network(images),
    "a bound forward": lambda network: network.forward,
    "a method of its own": lambda network: network.predict,
    "a partial of a list": lambda network: partial(lambda held, images: held[0][0](images), [[network]]),
    "a module's closure": lambda network: Function(lambda images: network(images)),
    "a compiled function": lambda network: torch.compile(lambda images: network(images), backend="eager"),
    "a branch that runs later": on_attacked_images_alone,
}


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_a_network_in_training_mode_is_frozen_wherever_it_is_held_and_then_given_back(place):
    network = WithDropout().train()
    before = copy.deepcopy(network.state_dict())
    rows = robench.attack(HIDING_PLACES[place](network), swatch_tensors(lead=4), "fgsm", eps=0.03)
    assert rows["accuracy"].tolist() == [100, 0] and "random outputs" not in rows["flags"][0]
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)
    assert all(module.training for module in network.modules())
    assert all(each.requires_grad and each.grad is None for each in network.parameters())


def test_a_layer_that_is_built_for_one_call_keeps_its_randomness():
    assert "random outputs" in robench.evaluate(lambda x: nn.Dropout()(channel_logits(x)), swatch_tensors())["flags"][0]


def test_a_profiler_of_the_callers_goes_on():
    with cProfile.Profile() as profile:
        accuracy(channel_logits)
        assert sys.getprofile() is profile


@pytest.mark.parametrize("change", [lambda x: x.sub_(0.5), lambda x: x.clamp_(0, 1).mul_(2)])
def test_a_function_may_change_its_input(change):
    assert under_fgsm(lambda images: channel_logits(change(images))) == [100, 0]


class Folding(nn.Module):
    """Like a low-rank adapter, it is added to the weights in eval mode."""

    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.zeros(3, 3))
        self.adapter, self.is_folded = nn.Parameter(8 * torch.eye(3)), False

    def train(self, mode=True):
        if self.is_folded == mode:
            self.weight += self.adapter.detach() * (-1 if mode else 1)
            self.is_folded = not mode
        return super().train(mode)

    def forward(self, images):
        return images.mean((2, 3)) @ (self.weight if self.is_folded else self.weight + self.adapter)


@pytest.mark.parametrize("mode", [True, False])
def test_each_module_gets_its_own_mode_back_through_its_own_switch(mode):
    model = nn.Sequential(nn.Dropout(), Folding()).train(not mode)
    model[1].train(mode)
    assert accuracy(model) == 100
    assert (model[0].training, model[1].training, model[1].is_folded) == (not mode, mode, not mode)
    assert torch.equal(model[1].weight, 8 * torch.eye(3) * (not mode))


def started(*_):
    pytest.fail("its loop was started")


@pytest.mark.parametrize(
    "methods",
    [
        {"train": lambda self, loader, epochs: started()},
        {"train": lambda self, epochs=10: started()},
        {"train": lambda self: started(), "eval": lambda self, loader: started()},
    ],
)
def test_a_loop_called_train_is_not_started(methods):
    learner = type("Learner", (WithDropout,), methods)()
    assert accuracy(learner) == accuracy(nn.Sequential(learner)) == 100 and learner.norm.training


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_frozen_torchscript_module_is_attacked():
    assert under_fgsm(torch.jit.freeze(torch.jit.script(linear(RIGHT).eval()))) == [100, 0]


def test_weights_that_were_made_under_inference_mode_have_a_gradient():
    with torch.inference_mode():
        network = linear(RIGHT)
        assert under_fgsm(network) == under_fgsm(write_factory("code", RIGHT)) == [100, 0]
        images, labels = swatch_tensors(lead=4)
        assert not (network(robench.perturb(network, images, labels, eps=0.1)).argmax(dim=1) == labels).any()
    assert network[2].weight.is_inference()


def close_logits():
    """They lie near 300 and under 1 apart, which half precision cannot tell."""
    head = nn.Linear(3, 3)
    head.load_state_dict({"weight": torch.eye(3), "bias": torch.full((3,), 300.0)})
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_callers_autocast_changes_no_number_and_holds_again_afterwards(dtype):
    network, (images, labels) = close_logits(), swatch_tensors(lead=10)
    with torch.autocast("cpu", dtype):
        assert accuracy(network, (images, labels)) == 100
        assert robench.perturb(network, images, labels, eps=0.01).equal(images)
        assert network(images).dtype == dtype


def test_the_callers_default_type_does_not_round_the_weights_of_a_factory():
    Path("net.py").write_text("from tests.runtime.test_classifier import close_logits")
    data = swatch_tensors(lead=10)
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert accuracy("net.py:close_logits", data) == 100
    finally:
        torch.set_default_dtype(torch.float32)


def red_or_not():
    images, labels = swatch_tensors()
    return images, (labels == 0).long()


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_features_beside_one_logit_are_not_taken_for_the_classes(shape):
    def model(width):
        return Function(lambda x: (x.flatten(1)[:, :width], (x[:, 0] - x[:, 1:].amax(1)).mean((1, 2)).view(shape)))

    assert accuracy(model(5), red_or_not()) == 100
    with pytest.raises(RobenchError, match="cannot single out"):
        accuracy(model(2), red_or_not())


@pytest.mark.parametrize(
    "answer",
    [
        lambda z: (z.softmax(1), z),
        lambda z: {"scores": z, "again": z, "top": z.argmax(1)},
        lambda z: (z.numpy(), z.repeat(1, 2).numpy()),
        lambda z: z.softmax(1).tolist(),
    ],
)
def test_the_scores_are_found_among_what_follows_from_them(answer):
    assert accuracy(lambda images: answer(channel_logits(images))) == 100


@pytest.mark.parametrize(
    "answer",
    [lambda z: F.one_hot(z.argmax(1), 3), lambda z: (100 * z).softmax(1).numpy().round(2)],
    ids=["one-hot", "rounded"],
)
def test_square_is_flagged_on_scores_that_cannot_guide_it(answer):
    def square(model):
        return robench.attack(model, swatch_tensors(), "square", eps="2/255", queries=20)["flags"][1]

    assert "scores that do not move" in square(lambda images: answer(channel_logits(images)))
    assert not square(lambda images: channel_logits(images).softmax(1).numpy())


@pytest.mark.parametrize(("wobble", "flags"), [(2e-6, []), (1e-2, ["random outputs"])])
def test_rounding_that_differs_between_calls_is_not_randomness(wobble, flags):
    own = np.random.default_rng(0)
    model = Function(lambda x: channel_logits(x) + torch.tensor(wobble * own.normal(size=(len(x), 3))).float())
    assert robench.evaluate(model, swatch_tensors())["flags"][0] == flags


@pytest.mark.parametrize("mean", [(104 / 255, 117 / 255, 123 / 255), (91 / 255, 104 / 255, 131 / 255)])
def test_a_model_that_reads_bgr_gets_it_and_caffes_means_raise_the_question(mean):
    network, options = linear([2, 1, 0]), {"data": swatches(), "mean": mean, "std": 1 / 255}
    with pytest.raises(RobenchError, match="channel_order=bgr"):
        robench.evaluate(network, **options)
    assert accuracy(network, swatches(), channel_order="bgr") == 100
    assert accuracy(network, swatches(), channel_order="rgb") == pytest.approx(100 / 3)
    assert under_fgsm(network, channel_order="bgr") == [100, 0]


def test_a_librarys_network_inside_a_function_raises_the_question_of_its_normalisation():
    tower = type("VisionTransformer", (nn.Conv2d,), {"__module__": "open_clip.transformer"})(3, 3, 1)
    with pytest.raises(RobenchError, match=r"open_clip mostly need that.\n.*mean=0\.4814"):
        accuracy(lambda images: tower(images).mean((2, 3)))


@pytest.mark.parametrize("prefix", ["module.basic_net.", "backbone.model.", "student."])
def test_a_checkpoint_is_found_behind_any_wrappers_attribute(prefix):
    torch.save({prefix + name: value for name, value in linear(RIGHT).state_dict().items()}, "best.pt")
    assert accuracy(write_factory("code", WRONG), checkpoint="best.pt") == 100
    torch.save({**torch.load("best.pt"), "temperature": torch.ones(1)}, "best.pt")
    with pytest.raises(RobenchError, match="does not fit"):
        accuracy(write_factory("code", WRONG), checkpoint="best.pt")


@pytest.mark.filterwarnings("ignore")
def test_a_quantised_module_whose_logits_do_not_lead_back_to_its_input_is_flagged():
    network = torch.ao.quantization.quantize_dynamic(linear(RIGHT).eval(), {nn.Linear})
    assert "zero gradients" in robench.attack(network, swatch_tensors(), "fgsm")["flags"][1]


def test_the_checks_of_a_users_module_take_few_passes():
    counted = Counted(small_cnn(classes=10))
    robench.attack(counted, labelled_by(counted.network, 16), "fgsm", eps=1e-4)
    assert counted.passes <= 130


def test_a_module_may_answer_in_the_same_buffer_every_time():
    buffer = torch.zeros(4096, 3)
    reusing = Function(lambda images: buffer[: len(images)].copy_(channel_logits(images.detach())))
    plain = Function(lambda images: channel_logits(images.detach()))
    ours, expected = (robench.attack(each, swatch_tensors(), "square", queries=50) for each in (reusing, plain))
    assert ours[["correct", "flags"]].equals(expected[["correct", "flags"]])


def test_a_model_that_builds_itself_in_its_first_call_is_not_taken_to_draw():
    build, calls = cache(lambda: small_cnn().eval()), []
    rows = robench.evaluate(lambda images: calls.append(len(images)) or build()(images), swatch_tensors(side=32))
    assert "random outputs" not in rows["flags"][0] and sum(calls) < 100
