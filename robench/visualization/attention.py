"""Attention rollout (Abnar and Zuidema, 2020), and where FDT's fixations go."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from robench.core.errors import RobenchError
from robench.models.classifier import Classifier
from robench.models.fdt import FDT
from robench.models.fdt.block import FoveatedBlock


@dataclass(frozen=True)
class Gaze:
    """Maps are [images, rows, columns] over the patches."""

    attention: Tensor
    fixation_odds: Tensor | None
    """[images, blocks, rows, columns]; above 0 where FDT fixates."""

    @property
    def fixation(self) -> Tensor | None:
        """The share of blocks that fixate each patch."""
        return None if self.fixation_odds is None else (self.fixation_odds > 0).float().mean(dim=1)


def rollout(attentions: Sequence[Tensor], active: Sequence[Tensor]) -> Tensor:
    """How much each input token flows into each output token, as [B, N, N].

    Each attention is [B, N, N], averaged over heads. Half of an active token's value is its own, through
    the residual. A token that is not `active` passes through unchanged.
    """
    identity = torch.eye(attentions[0].shape[-1], device=attentions[0].device)
    flow = identity
    for attention, is_active in zip(attentions, active, strict=True):
        flow = torch.where(is_active[..., None], (attention + identity) / 2, identity) @ flow
    return flow


@torch.no_grad()
def gaze(classifier: Classifier, images: Tensor, name: str) -> Gaze:
    network = classifier.network
    if not isinstance(network, VisionTransformer) or not network.has_class_token:
        raise RobenchError(
            f"{name} is not FDT or a timm vision transformer with a class token, so it has no attention map."
        )
    attentions, active, odds = zip(*_blocks(classifier, network, images), strict=True)
    grid = network.patch_embed.dynamic_feat_size(images.shape[-2:])
    attention = rollout(attentions, active)[:, 0, network.num_prefix_tokens :].unflatten(1, grid)
    return Gaze(
        attention.cpu(), torch.stack(odds, dim=1).unflatten(2, grid).cpu() if isinstance(network, FDT) else None
    )


def _blocks(
    classifier: Classifier, network: VisionTransformer, images: Tensor
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each block's attention, active tokens and fixation odds, recomputed from its input in a real forward pass."""
    inputs: list[Tensor] = []
    with ExitStack() as hooks:
        for block in network.blocks:
            norm: nn.Module = block.get_submodule("norm1")
            hooks.enter_context(
                norm.register_forward_hook(lambda _module, _input, output: inputs.append(output.float()))
            )
        classifier(images)
    for block, x in zip(network.blocks, inputs, strict=True):
        if isinstance(block, FoveatedBlock):
            queries, keys, _ = block.foveation(x)
            odds = block.fixation(queries)
            q, k = (part.unflatten(-1, (block.num_heads, -1)).transpose(1, 2) for part in (queries, keys))
        else:
            attention = block.get_submodule("attn")
            q, k, _ = attention.qkv(x).unflatten(-1, (3, attention.num_heads, -1)).permute(2, 0, 3, 1, 4)  # type: ignore[operator]
            odds, q, k = x.new_ones(len(x), x.shape[1] - 1), attention.q_norm(q), attention.k_norm(k)  # type: ignore[operator]
        active = F.pad(odds, (1, 0), value=1.0) > 0
        scores = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(~active[:, None, None], -torch.inf)
        yield scores.softmax(dim=-1).mean(dim=1), active, odds
