import pytest
import timm
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from robench.models.fdt.inference import run_packed, run_padded
from robench.runtime.classifier import count_macs

PUBLISHED_GMACS = {
    0.29: 2.09,
    0.37: 2.36,
    0.45: 2.63,
    0.56: 3.01,
    0.68: 3.47,
    0.81: 3.93,
    0.93: 4.36,
    0.99: 4.59,
    1: 4.63,
}


@pytest.fixture(scope="module")
def small():
    torch.manual_seed(0)
    return timm.create_model("fdt_small_patch16_224", num_classes=100).eval()


@pytest.fixture
def nano():
    torch.manual_seed(0)
    return timm.create_model("fdt_nano_patch8_64", num_classes=10).double().eval()


def images(count=5):
    return torch.randn(count, 3, 64, 64, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize(("size", "published"), [("tiny", 1.26), ("small", 4.60), ("base", 17.57)])
def test_deit_gmacs_round_to_the_papers(size, published):
    with torch.device("meta"):
        macs = count_macs(timm.create_model(f"deit_{size}_patch16_224", num_classes=100), torch.empty(1, 3, 224, 224))
    assert macs / 1e9 == pytest.approx(published, abs=0.0051)


def test_attention_is_counted_on_the_cpu_too():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    tokens, width = 5, 8
    expected = tokens * (4 * width**2 + 2 * width * 16 + 2 * 2 * width) + 2 * tokens**2 * width
    assert count_macs(layer, torch.randn(1, tokens, width)) == expected


@pytest.mark.parametrize("ratio", PUBLISHED_GMACS)
def test_fdt_gmacs_match_table_2(small, ratio):
    # 25 images, so that their mean hits the ratio although each fixates whole tokens.
    counts = (torch.arange(25) + round(25 * 196 * ratio)) // 25
    gates = (torch.arange(196) < counts[:, None, None]).expand(25, 12, 196).float()
    assert small.gated_macs(gates).double().mean() / 1e9 == pytest.approx(PUBLISHED_GMACS[ratio], abs=0.03)


def test_an_independent_counter_sees_the_work_skipped(small):
    batch = torch.randn(2, 3, 224, 224)
    with torch.no_grad():
        gates = small.gated_forward(batch, "hard")[1]
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            small.forward_features(batch)
    claimed = small.gated_macs(gates)
    assert claimed.max() < 0.8 * small.gated_macs(torch.ones_like(gates)).min()
    # The paper's count includes the widest level's pointwise step on skipped tokens, which inference spares.
    executed = claimed - (1 - gates).sum(dim=(1, 2)).long() * 384**2
    assert counter.get_total_flops() / 2 == pytest.approx(executed.sum().item(), rel=0.01)
    # For the logits, the last block also spares its patches the projection and the MLP.
    unread = gates[0, -1].sum() * 9 * 384**2
    assert count_macs(small, batch[:1]) == pytest.approx((executed[0] - unread).item(), rel=1e-3)


def test_the_parameter_count(small):
    assert sum(parameter.numel() for parameter in small.parameters()) / 1e6 == pytest.approx(21.86, abs=0.005)


def equations(block, x):
    """One image through Eq. 1-10, written out with plain convolutions and boolean indexing."""
    width, foveation = x.shape[-1], block.foveation
    levels = [foveation.linear(block.norm1(x))]
    for depthwise, pointwise in zip(foveation.depthwise, foveation.pointwise, strict=True):
        patches = F.conv2d(depthwise(levels[-1][1:].T.reshape(1, width, 8, 8)), pointwise.weight[..., None, None])
        levels.append(torch.cat([pointwise(levels[-1][:1]), patches.reshape(width, 64).T]))
    q, k, v = (torch.cat([level.chunk(3, dim=1)[part] for level in levels], dim=1) for part in range(3))
    logits = block.fixation.linear(q)
    keep = logits[:, 0] > logits[:, 1]
    keep[0] = True
    heads = zip(*(part[keep].chunk(3, dim=1) for part in (q, k, v)), strict=True)
    y = x[keep] + block.proj(torch.cat([(q @ k.T / (width / 3) ** 0.5).softmax(1) @ v for q, k, v in heads], dim=1))
    out = x.clone()
    out[keep] = y + block.mlp(block.norm2(y))
    return out


@pytest.mark.parametrize("threshold", [0, 10**9], ids=["image by image", "padded"])
@torch.no_grad()
def test_both_blocks_follow_the_papers_equations(nano, threshold, monkeypatch):
    monkeypatch.setattr("robench.models.fdt.inference.MIN_VALUES_FOR_OWN_CALL", threshold)
    x, block = nano.embed(images()), nano.blocks[0]
    expected = torch.stack([equations(block, one) for one in x])
    torch.testing.assert_close(block(x), expected)
    torch.testing.assert_close(run_packed(block, x)[0], expected)
    torch.testing.assert_close(run_padded(block, x)[0], expected)


@pytest.mark.parametrize("bias", [-100, 0, 100], ids=["none fixated", "some", "all"])
@pytest.mark.parametrize("threshold", [0, 10**9], ids=["image by image", "padded"])
@pytest.mark.parametrize("count", [1, 5])
def test_the_packed_block_agrees_with_the_reference_in_logits_and_input_gradients(
    nano, bias, threshold, count, monkeypatch
):
    monkeypatch.setattr("robench.models.fdt.inference.MIN_VALUES_FOR_OWN_CALL", threshold)
    for block in nano.blocks:
        block.fixation.linear.bias.data[0] = bias

    def run():
        batch = images(count).requires_grad_()
        logits = nano(batch)
        return logits, torch.autograd.grad(logits.square().sum(), batch)[0]

    packed = run()
    monkeypatch.setattr("robench.models.fdt.network.run_packed", run_padded)
    torch.testing.assert_close(packed, run())
    monkeypatch.setattr("robench.models.fdt.network.run_packed", lambda block, x, _: block.gated(x, "hard"))
    torch.testing.assert_close(packed, run())


@pytest.mark.parametrize("pool", ["token", "avg"])
@pytest.mark.parametrize("count", [1, 20])
@torch.no_grad()
def test_the_logits_are_those_of_the_full_features(pool, count):
    network = timm.create_model("fdt_nano_patch8_64", num_classes=10, global_pool=pool).double().eval()
    features = network.forward_features(images(count))
    assert features.shape == (count, 65, 96)
    torch.testing.assert_close(network(images(count)), network.forward_head(features))


@pytest.mark.parametrize("gate_gradient", ["blend", "bounded"])
def test_the_training_gradients_are_those_of_the_full_features(gate_gradient):
    network = timm.create_model("fdt_nano_patch8_64", num_classes=10, gate_gradient=gate_gradient).double()
    batch, noise = images(), torch.randn(len(images()), 4, 64, dtype=torch.float64)

    def gradients(logits, gates):
        return torch.autograd.grad(logits.square().sum() + gates.mean(), list(network.parameters()))

    features, gates = network.gated_features(batch, "hard", noise)
    expected = gradients(network.forward_head(features), gates)
    torch.testing.assert_close(gradients(*network.gated_forward(batch, "hard", noise)), expected)


@torch.no_grad()
def test_logits_do_not_depend_on_batch_mates(nano):
    torch.testing.assert_close(nano(images()), torch.cat([nano(one[None]) for one in images()]))


@torch.no_grad()
def test_on_the_gpus_path_attention_has_few_lengths_and_a_nan_stays_in_its_image(nano, monkeypatch):
    block, x, lengths, attend = nano.blocks[0], nano.embed(images()), set(), F.scaled_dot_product_attention
    monkeypatch.setattr(
        F, "scaled_dot_product_attention", lambda q, *kv, **mask: lengths.add(q.shape[2]) or attend(q, *kv, **mask)
    )
    x[0] = torch.nan
    for bias in torch.linspace(-1, 1, 41):
        block.fixation.linear.bias[0] = bias
        assert run_padded(block, x)[0][1:].isfinite().all()
    assert lengths == {32, 64, 65}


def test_straight_through_changes_the_gradient_but_not_the_logits(nano):
    batch = images().requires_grad_()
    (hard, gates), (through, same_gates) = (nano.gated_forward(batch, mode) for mode in ("hard", "straight_through"))
    torch.testing.assert_close((hard, gates), (through, same_gates))
    assert not torch.allclose(*(torch.autograd.grad(logits[:, 0].sum(), batch)[0] for logits in (hard, through)))
    assert nano.gated_forward(batch, "open")[1].min() == 1


def test_training_gates_are_hard_gumbel_samples(nano):
    block = nano.blocks[0].train()
    block.fixation.linear.weight.data.zero_()
    block.fixation.linear.bias.data = torch.tensor([0.3, -0.7], dtype=torch.float64)
    gates = block.gated(nano.embed(images(100)), "hard")[1]
    assert set(gates.unique().tolist()) == {0, 1}
    assert gates.mean().item() == pytest.approx(torch.tensor([0.3, -0.7]).softmax(0)[0].item(), abs=0.02)
