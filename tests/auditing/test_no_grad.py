"""Where a wrapper switches gradients off around its backbone, the audit says so, and otherwise it does not."""

import pytest
import torch

import robench
from tests.helpers import Around, labelled_by, small_cnn

NETWORK = small_cnn()
BACKBONE, HEAD = NETWORK[:-1], NETWORK[-1]


def frozen(images):
    with torch.no_grad():
        features = BACKBONE(images)
    return HEAD(features)


def with_prepared_weights(images):
    with torch.no_grad():
        weight = torch.nn.functional.linear(torch.eye(4), HEAD.weight.T)
    return BACKBONE((16 * images).round() / 16) @ weight.T + HEAD.bias


def as_module(function):
    return Around(torch.nn.Identity(), function)


MODELS = {
    "no_grad": (as_module(frozen), True),
    "inference_mode": (as_module(lambda images: HEAD(torch.inference_mode()(BACKBONE)(images).clone())), True),
    "beside a faint branch": (as_module(lambda images: frozen(images) + 1e-3 * NETWORK(images)), True),
    "in a function": (frozen, True),
    "detached": (lambda images: NETWORK(images).detach(), False),
    "around rounding alone": (Around(NETWORK, torch.no_grad()(lambda images: (255 * images).round() / 255)), False),
    "around weights alone": (as_module(with_prepared_weights), False),
}


@pytest.mark.usefixtures("short_autoattack")
@pytest.mark.parametrize("name", MODELS)
def test_the_flag_names_no_grad_exactly_where_it_hides_layers(name):
    model, is_the_cause = MODELS[name]
    (row,) = robench.audit(model, labelled_by(NETWORK, 8), eps=2 / 255, fast=True).itertuples()
    flagged = [check["evidence"] for check in row.checks if check["verdict"] == "flag"]
    assert flagged and sum("under no_grad" in evidence for evidence in flagged) == is_the_cause
