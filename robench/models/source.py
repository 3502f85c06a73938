"""The registry of the places that models come from, such as timm or a user's Python file."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from robench.core.commands import command_line
from robench.core.errors import RobenchError, unknown
from robench.core.model_spec import ModelSpec
from robench.core.places import Places, map_paths
from robench.core.registry import Registry
from robench.core.user_code import Imports, blamed_on
from robench.core.workspace import Workspace
from robench.data.dataset import DataSet
from robench.models.checkpoint import Checkpoint, read_checkpoint
from robench.models.model import Model
from robench.results.inputs import Role

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Context:
    """What a source may need to know of the call that loads a model."""

    workspace: Workspace
    places: Places
    data: Callable[[], DataSet]
    """Opens the data set. Only trained runs, which are found by it, and zero-shot models call it."""
    device: torch.device = CPU
    """For any work that loading takes. The model is returned on the CPU."""
    cache: Path | None = None
    """The folder for what that work gives, if the call stores anything."""


@dataclass(frozen=True)
class Request:
    """What a source is asked to load."""

    model: str
    """What the user named, without any checkpoint."""
    spec: ModelSpec
    checkpoint: Checkpoint | None
    context: Context

    @property
    def name(self) -> str:
        """The model's default name in results. It holds no private path."""
        parts = filter(None, (self.model, self.spec.checkpoint))
        return "@".join(map(self.context.places.shareable, parts))


@dataclass(frozen=True)
class Source:
    """One form that `--model` can take."""

    name: str
    """How a model of this source is written, such as `timm/NAME`."""
    claims: Callable[[str, Workspace], bool]
    """Whether a value of `--model` is of this form."""
    load: Callable[[Request], list[Model]]
    load_backbone: Callable[[Request], Model] | None = None
    """Loads the network without a head, for a linear probe: from images to features [N, D]. It runs no user's code."""
    takes_checkpoint: bool = False
    takes_input_range: bool = False
    takes_prompts: bool = False
    """Whether it makes a model's outputs from the prompts and the class list."""
    takes_run_labels: bool = False
    """Whether a budget, seed or tint chooses among its models."""
    moved: Callable[[str, Callable[[str], str]], str] | None = lambda text, _: text
    """Applies a function to the path in a value of `--model`, for `models add`. None if it cannot be saved."""
    turn: int = 0
    """Sources of a higher turn are asked later."""


SOURCES: Registry[Source] = Registry("model source", "robench.models.sources")


def load(source: Source, spec: ModelSpec, context: Context) -> list[Model]:
    """Load the models of a spec that `resolve` returned."""
    return _load(source, source.load, spec, context)


def load_backbone(source: Source, spec: ModelSpec, context: Context) -> Model:
    """Likewise for the network without its head."""
    if (loader := source.load_backbone) is None:
        forms = ", ".join(each.name for each in SOURCES if each.load_backbone)
        raise RobenchError(f"'{spec.model}' is no backbone for `probe=True`.\nName one of: {forms}.")
    return _load(replace(source, takes_prompts=False), lambda request: [loader(request)], spec, context)[0]


def _load(source: Source, loader: Callable[[Request], list[Model]], spec: ModelSpec, context: Context) -> list[Model]:
    if not source.takes_input_range:
        refuse_input_range(spec)
    checkpoint = read_checkpoint(spec.checkpoint) if spec.checkpoint else None
    models = loader(Request(str(spec.model), spec, checkpoint, context))
    files: list[tuple[Role, Path]] = [("weights", checkpoint.file)] if checkpoint else []
    return [
        replace(each, files=(*each.files, *files), takes_prompts=each.takes_prompts or source.takes_prompts)
        for each in models
    ]


def with_paths_moved(source: Source, spec: ModelSpec, move: Callable[[str], str]) -> ModelSpec:
    """Apply `move` to the paths of the model and its checkpoint."""
    assert source.moved is not None
    return replace(
        spec, model=source.moved(str(spec.model), move), checkpoint=spec.checkpoint and move(spec.checkpoint)
    )


def as_place(places: Places, text: str) -> str:
    """A path as a saved model or a probe stores it, which works from any folder and after the workspace has moved."""
    return f"./{map_paths(text, places.place_of)}"


def as_path(places: Places, text: str) -> str:
    """The reverse of `as_place`."""
    return map_paths(text.removeprefix("./"), lambda place: str(places.path_of(place)))


def no_classifier(request: Request, why: str) -> RobenchError:
    """For a backbone that was named as a model."""
    command = command_line("train", "@".join(filter(None, (request.model, request.spec.checkpoint))), probe=True)
    return RobenchError(f"{request.name} is no trained classifier, as {why}.\nFit a head to it with: {command}")


def refuse_input_range(spec: ModelSpec) -> None:
    """Raise if the spec has an `input_range`, for a model that is no exported file."""
    if spec.input_range:
        raise RobenchError(
            "`input_range=` goes with FILE.onnx or FILE.pt2. Other models get pixels in [0, 1].\n"
            "Leave it out, or save each exported file with its own settings: robench models add NAME FILE"
        )


def resolve(spec: ModelSpec, workspace: Workspace) -> tuple[Source, ModelSpec]:
    """Return the source that recognises `spec.model`, and the spec with MODEL@FILE split into model and checkpoint."""
    assert spec.model is not None
    model, _, attached = spec.model.partition("@")
    sources = sorted(SOURCES, key=lambda source: source.turn)
    for source in sources:
        if attached and source.takes_checkpoint and source.claims(model, workspace):
            return source, replace(spec, model=model, checkpoint=attached)
    source = next(each for each in sources if each.claims(spec.model, workspace))  # any @ belongs to a path
    if spec.checkpoint and not source.takes_checkpoint:
        forms = " or ".join(each.name for each in sources if each.takes_checkpoint)
        raise RobenchError(f"`checkpoint=` goes with {forms}, and not with '{spec.model}'.")
    return source, spec


def hub_or_folder(prefix: str, text: str, move: Callable[[str], str]) -> str:
    """The `moved` of a source whose names, after `prefix`, are on the Hugging Face hub or else are folders."""
    place = text.removeprefix(prefix)
    return prefix + move(place) if place.startswith("./") or Path(place).expanduser().is_dir() else text


def files_of_folder(place: str) -> tuple[tuple[Role, Path], ...]:
    """The `files` of such a model. One on the hub has none."""
    files = sorted(Path(place).expanduser().absolute().glob("*"))
    return tuple(("weights", file) for file in files if file.suffix in (".json", ".safetensors", ".bin"))


def is_factory(text: str) -> bool:
    return ".py:" in text or text.endswith(".py")


def call_factory(spec: str, **offered: object) -> tuple[nn.Module, Imports]:
    """Call the factory `file.py:function`. Return the network, and the `Imports` that it must run under.

    The factory gets those keywords of `offered` that it has a parameter for.
    """
    network, imports = run_factory(spec, **offered)
    if not isinstance(network, nn.Module):
        raise RobenchError(f"{spec} returned a {type(network).__name__}. It must return a torch.nn.Module.")
    return network, imports


def run_factory(spec: str, **offered: object) -> tuple[object, Imports]:
    """Like `call_factory`, but return whatever the factory does."""
    file, _, function = spec.rpartition(":")
    if spec.endswith(".py"):
        raise RobenchError(f"Name the function that builds the model, as in {spec}:build.")
    imports = Imports(Path(file).expanduser())
    definitions = imports.run()
    if not callable(definitions.get(function)):
        raise unknown(f"function in {file}", function, [key for key, value in definitions.items() if callable(value)])
    with imports.active(), blamed_on(spec):
        wanted = inspect.signature(definitions[function]).parameters if offered else {}
        network = definitions[function](**{key: value for key, value in offered.items() if key in wanted})
    return network, imports
