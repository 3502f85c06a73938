import pytest
import timm
import torch

import robench.models  # noqa: F401
from robench.models.fdt.block import WithKeyGradient, masked_attention


def multiplied(qkv, gates):
    """DynamicViT's mask: the gate multiplies exp(score)."""
    q, k, v = (part.transpose(1, 2) for part in qkv.unbind(2))
    weights = (q @ k.mT / q.shape[-1] ** 0.5).exp() * gates[:, None, None, :]
    return (weights / weights.sum(dim=-1, keepdim=True) @ v).transpose(1, 2).flatten(2)


def gradients(scale):
    torch.manual_seed(0)
    qkv, upstream = scale * torch.randn(1, 6, 3, 2, 4).double(), torch.randn(1, 6, 8).double()
    gates = torch.tensor([[1.0, 0, 1, 1, 0, 0]], dtype=torch.float64, requires_grad=True)
    q, k, v = qkv.permute(2, 0, 3, 1, 4)
    ours = WithKeyGradient.apply(masked_attention(q, k, v, gates > 0.5), q, k, v, gates).transpose(1, 2).flatten(2)
    found, unbounded = (torch.autograd.grad(out, gates, upstream)[0][0] for out in (ours, multiplied(qkv, gates)))
    return qkv, upstream, gates.detach(), found, unbounded


def test_an_open_gate_has_dynamicvits_gradient():
    *_, gates, found, unbounded = gradients(1)
    torch.testing.assert_close(found[gates[0] == 1], unbounded[gates[0] == 1])


@pytest.mark.parametrize("scale", [1, 4])
def test_a_closed_gates_gradient_is_the_change_that_opening_it_makes(scale):
    qkv, upstream, gates, found, unbounded = gradients(scale)
    for token in (1, 4, 5):
        opened = gates.index_fill(1, torch.tensor(token), 1)
        torch.testing.assert_close(found[token], ((multiplied(qkv, opened) - multiplied(qkv, gates)) * upstream).sum())
    assert scale == 1 or unbounded.abs().max() > 1e4 * found.abs().max()


def test_it_changes_the_gates_gradient_and_no_logit():
    outcomes = []
    for kind in ("blend", "bounded"):
        torch.manual_seed(0)
        network = timm.create_model("fdt_nano_patch8_64", img_size=16, num_classes=3, gate_gradient=kind)
        logits = network(torch.randn(4, 3, 16, 16))
        logits.square().sum().backward()
        outcomes.append((logits, network.blocks[-1].fixation.linear.weight.grad))
    assert torch.equal(outcomes[0][0], outcomes[1][0])
    # No later block reads the last one's patches, so the blend teaches its gates nothing.
    assert not outcomes[0][1].any() and outcomes[1][1].any()
