"""Turning the `model` argument of a measurement, with its keywords, into loaded `Model`s."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import torch
from PIL import Image
from torch import Tensor, nn

from robench.core.condition import Settings
from robench.core.errors import RobenchError
from robench.core.keywords import group_by
from robench.core.model_spec import ModelSpec
from robench.core.user_code import source_files
from robench.core.workspace import PathLike, Workspace
from robench.data.decoding import to_rgb
from robench.data.preprocessing import to_unit
from robench.models.model import Model, customize, function_digest, network_digest, wrap
from robench.models.source import Context, load, refuse_input_range, resolve
from robench.results.metadata import ModelInfo
from robench.runtime.classifier import Classifier, Network, name_of
from robench.runtime.devices import true_float32
from robench.runtime.freezing import set_eval

ModelArgument = Network | PathLike
Models = ModelArgument | Sequence[ModelArgument]


@contextmanager
def for_loading() -> Iterator[None]:
    """Weights that are made under the caller's inference mode have no gradient, and under its autocast are rounded."""
    with torch.inference_mode(False), true_float32():
        yield


class LoadedModel(Classifier):
    """What `robench.load_model` returns: a module from pixels in [0, 1] to logits.

    Any measurement takes it in place of the model's name.

    Attributes:
        name: What results call the model.
        classes: The name of each output, or None if they are not known.
        network: The bare network, which expects normalised input.
    """

    def __init__(self, model: Model) -> None:
        super().__init__(
            set_eval(model.network) if isinstance(model.network, nn.Module) else model.network,
            model.preprocessing,
            name=model.info.name,
            widths=[len(model.classes)] if model.classes else [],
            context=model.imports.active if model.imports else nullcontext,
        )
        self.classes = model.classes
        self._model = model
        self._digest_when_loaded = network_digest(model.network)

    def normalize(self, images: Tensor) -> Tensor:
        self.channels = images.shape[1]  # a greyscale model gets what its caller gives it
        return super().normalize(images)

    def transform(self, image: Image.Image) -> Tensor:
        """Resize and crop a picture as the model expects it. Return a tensor [3, H, W] in [0, 1]."""
        return to_unit(self._model.preprocessing.crop(to_rgb(image)))


@for_loading()
def load_models(models: Models, keywords: Settings, context: Context) -> list[Model]:
    """Load the models that the user named or passed, each of them once."""
    arguments = as_list(models)
    if len(arguments) > 1 and (keywords.get("checkpoint") or keywords.get("name")):
        raise RobenchError("`checkpoint=` and `name=` fit one model. Give each its own weights as MODEL@PATH.")
    loaded = [model for each in arguments for model in _load(each, ModelSpec.parse(each, keywords), context)]
    if keywords.get("budget") is not None and not any(model.info.budget == keywords["budget"] for model in loaded):
        raise RobenchError(
            f"`budget=` chooses among trained runs with gates, and none of these has {keywords['budget']}."
        )
    if keywords.get("tinted") and not any(model.info.tinted for model in loaded):
        raise RobenchError("`tinted=True` chooses among trained runs, and none of these was trained with a tint.")
    if keywords.get("prompt") is not None and not any(model.takes_prompts for model in loaded):
        raise RobenchError("`prompt=` is for a zero-shot model that is named, as in open_clip/ORG/NAME, and none is.")
    # Two objects count as two models even if their digests agree, since no digest covers all that code can read.
    distinct = {id(model.network) if model.is_passed else model.info: model for model in loaded}
    return _named_apart(list(distinct.values()))


def _named_apart(models: list[Model]) -> list[Model]:
    """Number the modules that would share a name, as two of one class do, and likewise the functions."""
    namesakes = group_by([model for model in models if model.is_passed], lambda model: model.info.name)
    numbers = {id(model): n for same in namesakes.values() if len(same) > 1 for n, model in enumerate(same, start=1)}
    return [
        replace(model, info=replace(model.info, model=f"{model.info.model} ({numbers[id(model)]})"))
        if id(model) in numbers
        else model
        for model in models
    ]


def names_runs(models: Models, workspace: Workspace) -> bool:
    """Whether any of `models` names trained runs, among which a budget, seed or tint can choose."""
    specs = [ModelSpec.parse(each, {}) for each in as_list(models)]
    return any(spec.model is not None and resolve(spec, workspace)[0].takes_run_labels for spec in specs)


def as_list(models: Models) -> list[ModelArgument]:
    return [models] if isinstance(models, nn.Module | str) or not isinstance(models, Sequence) else list(models)


def _load(argument: ModelArgument, spec: ModelSpec, context: Context) -> list[Model]:
    """Return the models that one argument stands for."""
    if isinstance(argument, nn.Module) and spec.checkpoint:
        raise RobenchError("`checkpoint=` would change the module that you passed. Load it with load_state_dict first.")
    if spec.model is None:
        refuse_input_range(spec)
        spec = replace(spec, prompt=None)
    if isinstance(argument, LoadedModel):
        return [_as_loaded(argument, spec)]
    if isinstance(argument, nn.Module):
        model = wrap(argument, type(argument).__name__, network_digest(argument))
        sources = sorted(source_files({type(module) for module in argument.modules()}))
        return [customize(replace(model, users_code=True, files=tuple(("code", file) for file in sources)), spec)]
    if spec.model is None:
        return [customize(_of_function(argument, spec), spec)]
    source, spec = resolve(spec, context.workspace)
    models = load(source, spec, context)
    if spec.name and len(models) > 1:
        raise RobenchError(f"`name=` fits one model, but '{spec.model}' matches {len(models)} runs.")
    # A source that chose among several gives each the name that means it alone.
    spec = spec.without_labels()
    spec = spec if any(model.takes_prompts for model in models) else replace(spec, prompt=None)
    return [customize(model, replace(spec, model=model.spec.model) if model.spec else spec) for model in models]


def _of_function(function: object, spec: ModelSpec) -> Model:
    if isinstance(function, type):
        raise RobenchError(f"{function.__name__} is a class. Pass an instance of it, as in {function.__name__}().")
    if not callable(function):
        raise RobenchError(
            f"A {type(function).__name__} is no model.\n"
            "Pass a name, a path, a torch.nn.Module, or a function from a batch of images to scores."
        )
    if spec.checkpoint:
        raise RobenchError("`checkpoint=` cannot be loaded into a function. Load the weights first.")
    files = sorted(source_files([function, type(function), getattr(function, "__func__", None)]))
    model = wrap(function, name_of(function), function_digest(function))
    return replace(model, users_code=True, files=tuple(("code", file) for file in files))


def _as_loaded(loaded: LoadedModel, spec: ModelSpec) -> Model:
    """Return the model behind a `LoadedModel`, under another name if its weights have changed since."""
    model = replace(loaded._model, network=loaded.network, users_code=True, takes_prompts=False)
    now = network_digest(loaded.network)
    if now != loaded._digest_when_loaded:  # trained or edited since, so it is no longer what its name stands for
        model = replace(
            model,
            info=ModelInfo(f"{model.info.name} (changed)", digest=now),
            spec=None,
            weights="as they were passed",
            files=(),
        )
    elif not spec.keywords():
        return model
    return replace(customize(model, spec), spec=None)
