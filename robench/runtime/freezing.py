"""Keeping a user's networks unchanged while they are measured, and giving them back as they came."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from robench.core.user_code import is_users_file, source_files


class Freezer(ExitStack):
    """Holds modules in eval mode and without weight gradients, until it is closed.

    A network inside a function is found by watching the function run, and is frozen just before its first pass.
    """

    def __init__(self) -> None:
        super().__init__()
        self.modules: dict[int, nn.Module] = {}
        """All that it holds, by their ids."""
        self.files: set[Path] = set()
        """The user's source files that a watched call has used, apart from the calling script."""

    def freeze(self, network: nn.Module, device: torch.device | None = None) -> None:
        """Freeze `network`, and move it to `device` if one is given."""
        modules = list(network.modules())
        self.modules |= {id(module): module for module in modules}
        for parameter in network.parameters():
            if not parameter.is_inference():
                self.callback(parameter.requires_grad_, parameter.requires_grad)
        self.callback(_restore_modes, [(module, getattr(module, "training", None)) for module in modules])
        set_eval(network)
        for module in modules:
            self._replace_inference_tensors(module)
        for parameter in network.parameters():
            parameter.requires_grad_(False)
        if device and (first := next(chain(network.parameters(), network.buffers()), None)) is not None:
            self.callback(network.to, first.device)
            network.to(device)

    def _replace_inference_tensors(self, module: nn.Module) -> None:
        """No gradient can pass a weight that was made under `torch.inference_mode`. It can pass a copy."""
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if tensor.is_inference():
                self.callback(setattr, module, name, tensor)
                setattr(module, name, nn.Parameter(tensor.clone()) if name in module._parameters else tensor.clone())

    def _found(self, module: nn.Module, *_: object) -> None:
        if torch.compiler.is_compiling() or id(module) in self.modules:
            return
        # A layer without weights may have been built for this one call, and then its mode is the intended one.
        if any(True for _ in module.parameters()) or any(True for _ in module.buffers()):
            with torch.inference_mode(False):
                self.freeze(module)

    def freezing_what_runs(self) -> Any:
        """Return a context in which every module is frozen before it runs."""
        return register_module_forward_pre_hook(self._found)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Also notice the modules whose other methods are called, and the user's files. This slows the call down."""
        named: list[object] = []

        def on_event(frame: FrameType, event: str, _: object) -> None:
            code = frame.f_code
            if event != "call" or code.co_filename == __file__:
                return
            is_users = is_users_file(code.co_filename)
            if is_users:
                named.append(sys.modules.get(frame.f_globals.get("__name__", "")))
                named.extend(frame.f_globals.get(name) for name in code.co_names)
            is_a_pass = code.co_name.startswith(("forward", "encode")) or (is_users and code.co_name[0] != "_")
            if is_a_pass and isinstance(owner := frame.f_locals.get("self"), nn.Module) and "_modules" in vars(owner):
                self._found(owner)

        previous: Any = sys.getprofile()
        with ExitStack() as stack:
            stack.enter_context(self.freezing_what_runs())
            if "torch._dynamo" in sys.modules:  # a compiled call hides its modules
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.callback(getattr(previous, "enable", lambda: sys.setprofile(previous)))  # cProfile has its own way
            sys.setprofile(on_event)
            yield
        self.files |= source_files(named)


@contextmanager
def frozen(network: nn.Module, device: torch.device) -> Iterator[None]:
    """Within the block `network` is on `device`, in eval mode and without weight gradients."""
    with Freezer() as freezer:
        freezer.freeze(network, device)
        yield


def set_eval(network: nn.Module) -> nn.Module:
    """Put `network` in eval mode, through its own `train` and `eval` where those switch the mode."""
    _set_mode(network, False)
    if type(network).eval is not nn.Module.eval and not inspect.signature(network.eval).parameters:
        with suppress(NotImplementedError):
            network.eval()
    return network


def _restore_modes(modes: list[tuple[nn.Module, bool | None]]) -> None:
    """A parent comes before its children, so a child that was in another mode gets that back too."""
    for module, was_training in modes:
        if was_training is not None and module.training != was_training:
            _set_mode(module, was_training)


def _set_mode(module: nn.Module, training: bool) -> None:
    if _has_its_own_switch(module):
        with suppress(NotImplementedError):  # a module from torch.export keeps the mode that it was exported in
            module.train(training)
            return
    if hasattr(module, "training"):  # a frozen TorchScript module has no mode
        module.training = training
    for child in module.children():
        _set_mode(child, training)


def _has_its_own_switch(module: nn.Module) -> bool:
    """Whether it overrides `train` as a switch of the mode, as an adapter does, and not as its training loop."""
    if getattr(module.train, "__func__", None) is nn.Module.train:
        return False
    if not (parameters := list(inspect.signature(module.train).parameters.values())):
        return False
    first, *others = parameters
    if any(each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD for each in others):
        return False
    takes_a_mode = first.name in ("mode", "training") or first.annotation in (bool, "bool")
    return takes_a_mode or isinstance(first.default, bool) or first.kind is first.VAR_POSITIONAL
