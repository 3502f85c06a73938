"""Modules from torch.export and TorchScript, which no longer have the Python classes that they were made from."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn


def fixed_batch_size(network: nn.Module) -> int | None:
    """Return the batch size that an exported module insists on, or None if it takes any."""
    if not isinstance(network, torch.fx.GraphModule):
        return None
    example = next((node.meta.get("val") for node in network.graph.nodes if node.op == "placeholder"), None)
    return example.shape[0] if isinstance(example, Tensor) and isinstance(example.shape[0], int) else None


def in_batches_of(size: int, function: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    """Apply `function` to batches of exactly `size` images. The last is padded with copies of the first image."""
    filled = torch.cat([images, images[:1].detach().expand(-len(images) % size, -1, -1, -1)])
    return torch.cat([function(part) for part in filled.split(size)])[: len(images)]


def is_captured(module: nn.Module) -> bool:
    """Whether the module is a recorded graph, from TorchScript or torch.export, and not Python code."""
    return isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule)


def class_names(module: nn.Module) -> Iterator[str]:
    """Yield the full names of the module's class and its bases or, for a graph, of the classes it was made from."""
    if isinstance(module, torch.jit.ScriptModule):
        yield module._c._type().qualified_name().removeprefix("__torch__.")
    elif isinstance(module, torch.fx.GraphModule):
        stacks = (node.meta.get("nn_module_stack") or {} for node in module.graph.nodes)
        yield from (str(kind) for stack in stacks for _, kind in stack.values())
    else:
        yield from (f"{kind.__module__}.{kind.__name__}" for kind in type(module).__mro__)
