"""A network with everything needed to use it correctly, and the digest that keeps a changed one from old results."""

import inspect
import re
from collections.abc import Collection, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from timm.data import resolve_data_config
from torch import Tensor, nn

from robench.core.condition import Settings
from robench.core.hashing import code_digest, digest, source_of
from robench.core.labels import read_class_list
from robench.core.model_spec import ModelSpec
from robench.core.user_code import Imports
from robench.data.preprocessing import Preprocessing
from robench.models.weights import tensor_digest
from robench.results.inputs import Role
from robench.results.metadata import ModelInfo
from robench.runtime.classifier import Classifier, Network, name_of


@dataclass(frozen=True)
class Model:
    """A loaded network with its name, digest, preprocessing and classes, and where it came from."""

    network: Network
    """A module, or any other function of a batch."""
    info: ModelInfo
    preprocessing: Preprocessing
    classes: tuple[str, ...] | None = None
    """The name of each output, where known."""
    spec: ModelSpec | None = None
    """The keywords that load it again."""
    weights: str = "as they were passed"
    """Where the weights come from, in words."""
    users_code: bool = False
    """Whether it runs code that can change while its digest stays the same."""
    obeys_precision: bool = True
    """False if it runs outside torch, where autocast has no effect."""
    knows_size: bool = True
    """False if the model does not state its input size, so that `preprocessing` has the default."""
    overridden: frozenset[str] = frozenset()
    """The parts of its preprocessing that the user chose."""
    trained_as_stated: bool = False
    """Whether its preprocessing is known to be that of these very weights."""
    takes_prompts: bool = False
    """Whether its source made its outputs from the prompts and the class list. That list then renames nothing."""
    files: tuple[tuple[Role, Path], ...] = ()
    """The files that it was loaded from, apart from those of `imports`."""
    imports: Imports | None = None
    """The modules of the user's file, if a factory built it."""
    as_loaded: "Model | None" = None
    """The same model before `customize`."""

    @property
    def is_passed(self) -> bool:
        """Whether the user passed it as a Python object, so that no command can load it again."""
        return self.spec is None or self.spec.model is None

    def classifier(self, precision: str = "fp32", widths: Collection[int] = ()) -> Classifier:
        """Return the network behind its normalisation. `widths` are the likely numbers of its outputs."""
        return Classifier(
            self.network,
            self.preprocessing,
            precision,
            name=self.info.name,
            widths=widths,
            users_code=self.users_code,
            context=self.imports.active if self.imports else nullcontext,
        )

    def all_files(self) -> list[tuple[Role, Path]]:
        """Return every file that the model depends on, each with its role."""
        found = list(self.files)
        if self.imports:
            found += [("code", file) for file in self.imports.files]
            found += [("read by code", file) for file in self.imports.other_files]
        return found


def wrap(
    network: Network, name: str, identity: str, classes: tuple[str, ...] | None = None, stored: Settings | None = None
) -> Model:
    """Make a `Model` of a network whose digest is `identity`.

    Its preprocessing is that of its timm configuration if it has one, and else the default. The settings that were
    `stored` with the weights override both.
    """
    inner: Any = network
    while isinstance(inner, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(inner, "_orig_mod"):
        inner = next(inner.children())
    preprocessing = Preprocessing()
    if knows_size := bool(getattr(inner, "pretrained_cfg", None)):
        config = resolve_data_config(model=inner)
        size = getattr(getattr(inner, "patch_embed", None), "img_size", None) or config["input_size"][1:]
        preprocessing = Preprocessing.from_dict(config | {"size": size})
    preprocessing = preprocessing.changed(stored or {})
    return Model(network, ModelInfo(name, digest=identity), preprocessing, classes, knows_size=knows_size)


def customize(model: Model, spec: ModelSpec) -> Model:
    """Apply the name, classes and preprocessing that the user gave in `spec`, and fold them into the digest."""
    as_loaded = model
    size = spec.size
    changes = {
        "size": size,
        "crop_pct": spec.crop_pct,
        "interpolation": spec.interpolation,
        "mean": spec.mean,
        "std": spec.std,
        "channel_order": spec.channel_order,
    }
    preprocessing = model.preprocessing.changed(changes)
    if preprocessing.interpolation != model.preprocessing.interpolation:
        preprocessing = replace(preprocessing, own_crop=None)  # a library's own resize would ignore it
    listed = spec.class_list
    if listed is not None and not model.takes_prompts:
        model = replace(model, classes=listed if isinstance(listed, tuple) else read_class_list(listed))
    if isinstance(listed, str):
        model = replace(model, files=(*model.files, ("class list", Path(listed).expanduser().absolute())))
    # The same weights behind other preprocessing or labels are another model.
    identity = digest(model.info.digest, preprocessing.as_dict(), model.classes)
    info = replace(model.info, digest=identity, model=spec.name or model.info.model)
    return replace(
        model,
        preprocessing=preprocessing,
        info=info,
        spec=spec,
        as_loaded=as_loaded,
        knows_size=model.knows_size or size is not None,
        overridden=model.overridden | {key for key, value in changes.items() if value is not None},
    )


def resized_for(images: Tensor, size: tuple[int, int]) -> Tensor:
    """Bring images to a pretrained backbone's size within the model, so that attacks work on them as they came."""
    if images.shape[2:] == size:
        return images
    source = images.cpu() if images.is_mps else images  # MPS has no gradient for this
    return nn.functional.interpolate(source, size, mode="bicubic", antialias=True).to(images.device)


LIBRARIES = ("torch.", "torchvision.", "timm.", "robench.")


def network_digest(network: Network, *also: object) -> str:
    """Return a digest of the weights, the structure, the source of the user's classes and `also`.

    It covers plain public attributes too, such as a temperature. Stored results are found by it, so it must not change.
    """
    if not isinstance(network, nn.Module):
        known = {"name": repr(name_of(network)), "digest": repr(function_digest(network))}
        return digest(tensor_digest({}), [("", "FunctionModel", known)], [], *also)
    tensors = dict(network.state_dict()) | dict(network.named_buffers())
    structure = []
    for name, module in network.named_modules():
        attributes = {key: value for key, value in vars(module).items() if key[0] != "_" and key != "training"}
        tensors |= {f"{name}.{key}": value for key, value in attributes.items() if isinstance(value, Tensor)}
        settings = {
            key: code_digest(value) if inspect.isfunction(value) else re.sub(r" at 0x\w+", "", repr(value))
            for key, value in attributes.items()
            if inspect.isfunction(value) or isinstance(value, int | float | str | tuple | list)
        }
        structure.append((name, type(module).__name__, settings))
    classes = {type(module) for module in network.modules()}
    sources = sorted(source_of(kind) for kind in classes if not kind.__module__.startswith(LIBRARIES))
    return digest(tensor_digest(tensors), structure, sources, *also)


def function_digest(function: Any) -> str:
    """Digest its code and the modules that it names.

    Other state, such as a client's count of calls, must not give it a new identity. Whether that state has changed
    its answers is checked before any stored result is used.
    """
    modules = [network_digest(value) for value in _named_values(function) if isinstance(value, nn.Module)]
    while isinstance(function, partial):
        function = function.func
    if getattr(function, "__name__", "") == "<lambda>" and hasattr(function, "__code__"):
        return digest(_compiled(function.__code__), modules)  # its source is its whole line, with the call around it
    return digest(source_of(function if inspect.isroutine(function) else type(function)), modules)


def _compiled(code: Any) -> list[object]:
    constants = [_compiled(each) if inspect.iscode(each) else repr(each) for each in code.co_consts]
    return [code.co_code.hex(), constants, code.co_names, code.co_freevars]


def _named_values(function: Any) -> Iterator[object]:
    """Yield the objects that it is bound to, closes over or reads as globals."""
    if isinstance(function, partial):
        yield from (function.func, *function.args, *function.keywords.values())
    elif inspect.ismethod(function):
        yield function.__self__
    elif inspect.isfunction(function):
        yield from function.__defaults__ or ()
        yield from (function.__globals__.get(name) for name in function.__code__.co_names)
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # not assigned yet
                yield cell.cell_contents
