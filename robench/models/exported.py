"""Modules from torch.export and TorchScript, which no longer have the Python classes that they were made from."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn


def fixed_batch_size(network: nn.Module) -> int | None:
    """That of the example which it was exported with, unless the batch was declared dynamic."""
    if not isinstance(network, torch.fx.GraphModule):
        return None
    example = next((node.meta.get("val") for node in network.graph.nodes if node.op == "placeholder"), None)
    return example.shape[0] if isinstance(example, Tensor) and isinstance(example.shape[0], int) else None


def in_batches_of(size: int, function: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    """The last batch is filled up with copies of the first image."""
    filled = torch.cat([images, images[:1].detach().expand(-len(images) % size, -1, -1, -1)])
    return torch.cat([function(part) for part in filled.split(size)])[: len(images)]


def is_captured(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule)


def class_names(module: nn.Module) -> Iterator[str]:
    """The full names of its class and that class's bases, or of those that it was captured from."""
    if isinstance(module, torch.jit.ScriptModule):
        yield module._c._type().qualified_name().removeprefix("__torch__.")
    elif isinstance(module, torch.fx.GraphModule):
        stacks = (node.meta.get("nn_module_stack") or {} for node in module.graph.nodes)
        yield from (str(kind) for stack in stacks for _, kind in stack.values())
    else:
        yield from (f"{kind.__module__}.{kind.__name__}" for kind in type(module).__mro__)
