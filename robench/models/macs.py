"""Counting any network's multiply-accumulates."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode


def _layer_norm_flops(shape: Sequence[int], *_arguments: Any, **_options: Any) -> int:
    return 4 * math.prod(shape)


def count_macs(forward: Callable[[Tensor], object], image: Tensor) -> int:
    """Return the MACs of `forward(image)`: its matrix products and convolutions, plus two per LayerNorm element."""
    counter = FlopCounterMode(display=False, custom_mapping={torch.ops.aten.native_layer_norm: _layer_norm_flops})
    # Fused attention kernels would hide their products from the counter.
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), counter:
            forward(image)
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
    return counter.get_total_flops() // 2
