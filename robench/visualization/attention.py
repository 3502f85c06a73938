"""Attention rollout (Abnar and Zuidema, 2020), and where FDT's fixations go."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from robench.core.errors import RobenchError
from robench.models.fdt import FDT
from robench.models.fdt.block import FoveatedBlock
from robench.runtime.classifier import Classifier


@dataclass(frozen=True)
class AttentionMaps:
    """Where a vision transformer looks, as maps [images, rows, columns] over the patches."""

    attention: Tensor
    fixation_logits: Tensor | None
    """For FDT, its gates' logits as [images, blocks, rows, columns]. A block fixates the patches above 0."""

    @property
    def fixation(self) -> Tensor | None:
        """The share of blocks that fixate each patch."""
        return None if self.fixation_logits is None else (self.fixation_logits > 0).float().mean(dim=1)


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
def attention_maps(classifier: Classifier, images: Tensor, name: str) -> AttentionMaps:
    """Compute the attention rollout to the class token and, for FDT, the fixations.

    `name` is the model's, for errors.
    """
    network = classifier.network
    if not isinstance(network, VisionTransformer) or not network.has_class_token:
        raise RobenchError(
            f"{name} is not FDT or a timm vision transformer with a class token, so it has no attention map."
        )
    attentions, active, logits = zip(*_blocks(classifier, network, images), strict=True)
    grid = network.patch_embed.dynamic_feat_size(images.shape[-2:])
    attention = rollout(attentions, active)[:, 0, network.num_prefix_tokens :].unflatten(1, grid)
    return AttentionMaps(
        attention.cpu(), torch.stack(logits, dim=1).unflatten(2, grid).cpu() if isinstance(network, FDT) else None
    )


def _blocks(
    classifier: Classifier, network: VisionTransformer, images: Tensor
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield each block's attention, active tokens and gate logits, recomputed from its input in a real forward pass."""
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
            logits = block.fixation(queries)
            q, k = (part.unflatten(-1, (block.num_heads, -1)).transpose(1, 2) for part in (queries, keys))
        else:
            attention = block.get_submodule("attn")
            q, k, _ = attention.qkv(x).unflatten(-1, (3, attention.num_heads, -1)).permute(2, 0, 3, 1, 4)  # type: ignore[operator]
            q, k = attention.q_norm(q), attention.k_norm(k)  # type: ignore[operator]
            logits = x.new_ones(len(x), x.shape[1] - 1)  # without gates, every token is active
        active = F.pad(logits, (1, 0), value=1.0) > 0
        scores = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(~active[:, None, None], -torch.inf)
        yield scores.softmax(dim=-1).mean(dim=1), active, logits
