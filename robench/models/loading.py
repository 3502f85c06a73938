"""From what a user types after --model to a Model."""

import logging
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import timm
from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_data_config
from torch import Tensor, nn

from robench.core.errors import RobenchError, first_line, some, unknown
from robench.core.files import slug
from robench.core.hashing import digest
from robench.core.user_code import run_python_file
from robench.core.workspace import PathLike, Workspace
from robench.core.zoo import ZOO, RunName
from robench.data.dataset import DataSet
from robench.data.labels import read_class_list
from robench.data.preprocessing import Preprocessing
from robench.models import weights
from robench.models.classifier import Model
from robench.models.identity import network_digest
from robench.results.identity import ModelInfo

log = logging.getLogger(__name__)

WEIGHTS_FILE = "model.safetensors"
CHECKPOINT_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".tar")


@dataclass(frozen=True)
class ModelOptions:
    """What a user may say about a model, beyond its name."""

    budget: float | None = None
    seed: int | None = None
    tinted: bool | None = None
    checkpoint: PathLike | None = None
    class_list: PathLike | Sequence[str] | None = None
    input_size: int | None = None
    crop_pct: float | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    name: str | None = None


def load_models(spec: PathLike | nn.Module, options: ModelOptions, data: DataSet, workspace: Workspace) -> list[Model]:
    """The models that `spec` names. A zoo name may match several runs trained on `data`."""
    if isinstance(spec, nn.Module):
        return [customize(_wrap(spec, type(spec).__name__, network_digest(spec)), options)]
    text = str(spec)
    base, _, attached = text.partition("@")
    if not (base.startswith("timm/") or ".py:" in base):  # then the @ belongs to a path
        base, attached = text, ""
    checkpoint = attached or options.checkpoint
    name = f"{base}@{checkpoint}" if checkpoint else base
    tensors = weights.read(Path(checkpoint).expanduser()) if checkpoint else None
    if base.startswith("timm/"):
        models = [_load_timm(base.removeprefix("timm/"), name, tensors, options.input_size)]
    elif ".py:" in base or base.endswith(".py"):
        models = [_load_factory(base, name, tensors)]
    elif options.checkpoint:
        raise RobenchError(f"--checkpoint goes with timm/NAME or file.py:factory, and '{text}' is neither.")
    elif _is_path(text):
        models = [load_trained(Path(text).expanduser())]
    else:
        models = [load_trained(path) for path in _find_runs(text, options, data, workspace)]
    if options.name and len(models) > 1:
        raise RobenchError(f"--name fits one model, but '{text}' matches {len(models)} runs.")
    return [customize(model, options) for model in models]


def is_run(spec: object) -> bool:
    """Whether `spec` is the name of trained runs, as opposed to a module, file or timm model."""
    return isinstance(spec, str) and not (spec.startswith("timm/") or ".py" in spec or _is_path(spec))


def _is_path(text: str) -> bool:
    return text.lower().endswith(CHECKPOINT_SUFFIXES) or (Path(text).expanduser() / WEIGHTS_FILE).is_file()


def run_folder(workspace: Workspace, data: str, run: RunName) -> Path:
    return workspace.runs / slug(data) / slug(str(run))


def load_trained(path: Path) -> Model:
    path = path / WEIGHTS_FILE if path.is_dir() else path
    if not path.is_file():
        raise RobenchError(f"There is no checkpoint at {path}.")
    description = weights.describe(path)
    if description is None:
        raise RobenchError(
            f"{path} does not say which architecture it is for. "
            f"Use --model timm/NAME or --model file.py:factory, with --checkpoint {shlex.quote(str(path))}."
        )
    if description.optimizer:
        raise RobenchError(f"{path} belongs to an unfinished run. Repeat its `robench train` command to finish it.")
    network = timm.create_model(description.architecture, **description.arguments)
    weights.load_into(network, weights.read(path), path)
    info = ModelInfo(
        *(description.run.model, description.run.budget, bool(description.run.tinted), description.run.seed),
        digest=description.checksum,
        trained_on=description.data,
        recipe=digest(description.recipe, description.init, description.images),
    )
    return Model(network.eval(), info, Preprocessing.from_dict(description.preprocessing), (*description.classes,))


def _find_runs(text: str, options: ModelOptions, data: DataSet, workspace: Workspace) -> list[Path]:
    wanted = RunName.parse(text.lower())
    narrowing = {"budget": options.budget, "seed": options.seed, "tinted": options.tinted}
    wanted = replace(wanted, **{key: value for key, value in narrowing.items() if value is not None})  # type: ignore[arg-type]
    trained = {path: RunName.parse(path.parent.name) for path in sorted(workspace.runs.glob(f"*/*/{WEIGHTS_FILE}"))}
    matching = [path for path, run in trained.items() if wanted.matches(run)]
    if found := [path for path in matching if path.parents[1].name == slug(data.name)]:
        log.info("%s: %s", text, ", ".join(path.parent.name for path in found))
        return found
    known = {*ZOO, *(run.model for run in trained.values())}
    if wanted.model not in known:
        if timm.is_model(wanted.model):
            raise RobenchError(f"No run of '{text}' is trained. For timm's pretrained weights, use timm/{text}.")
        raise unknown("model", text, sorted(known))
    command = wanted.train_command(data=data.argument or data.name)
    elsewhere = sorted({path.parents[1].name for path in matching})
    hint = f"\nIt is trained on {some(elsewhere)}: choose that with --data, or pass {matching[0]}." if elsewhere else ""
    raise RobenchError(f"No run of {wanted} is trained on {data.name}. Train it with: {command}{hint}")


def create_timm(name: str, **arguments: Any) -> nn.Module:
    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        raise unknown("timm model", name, timm.list_models())
    tagged = timm.list_pretrained(f"{architecture}.*")
    if tag and name not in tagged:
        raise unknown("timm model", name, tagged or [architecture])
    try:
        return timm.create_model(name, **arguments)
    except Exception as error:  # the hub's client raises many kinds
        if not arguments.get("pretrained"):
            raise
        raise RobenchError(
            f"Cannot get the weights of timm/{name}: {first_line(error)[:200]}\n"
            "Check the connection, or pass the weights with --checkpoint."
        ) from error


def _load_timm(architecture: str, name: str, tensors: Mapping[str, Tensor] | None, input_size: int | None) -> Model:
    arguments: dict[str, Any] = {}
    config = timm.get_pretrained_cfg(architecture.partition(".")[0])
    if input_size and config and config.fixed_input_size:
        arguments["img_size"] = input_size
    if tensors is None:
        network = create_timm(architecture, pretrained=True, **arguments)
        # Only timm's own weights are sure to predict the classes that its configuration lists.
        subset = infer_imagenet_subset(network)
        classes = tuple(ImageNetInfo(subset).label_names()) if subset else None
        return _wrap(network, name, digest(architecture, weights.tensor_digest(network.state_dict())), classes)
    heads = config.classifier if config else None
    head = f"{heads if isinstance(heads, str) else heads[0] if heads else 'head'}.weight"
    for key, value in tensors.items():
        if weights.plain_name(key).removeprefix("model.") == head:
            arguments["num_classes"] = len(value)
    network = create_timm(architecture, **arguments)
    weights.load_into(network, tensors, name)
    return _wrap(network, name, digest(architecture, weights.tensor_digest(network.state_dict())))


def _load_factory(spec: str, name: str, tensors: Mapping[str, Tensor] | None) -> Model:
    file, _, function = spec.rpartition(":")
    if spec.endswith(".py"):
        raise RobenchError(f"Name the function that builds the model, as in {spec}:build.")
    path = Path(file).expanduser()
    definitions = run_python_file(path)
    if not callable(definitions.get(function)):
        raise unknown(f"function in {file}", function, [key for key, value in definitions.items() if callable(value)])
    try:
        network = definitions[function]()
    except Exception as error:
        raise RobenchError(f"{spec} failed with {type(error).__name__}: {first_line(error)}") from error
    if not isinstance(network, nn.Module):
        raise RobenchError(f"{spec} returned a {type(network).__name__}. It must return a torch.nn.Module.")
    if tensors is not None:
        weights.load_into(network, tensors, name)
    return _wrap(network, name, network_digest(network, function, path.read_bytes().hex()))


def _wrap(network: nn.Module, name: str, identity: str, classes: tuple[str, ...] | None = None) -> Model:
    inner = network
    while isinstance(inner, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(inner, "_orig_mod"):
        inner = next(inner.children())
    preprocessing = Preprocessing()
    if getattr(inner, "pretrained_cfg", None):
        config = resolve_data_config(model=inner)
        size = getattr(getattr(inner, "patch_embed", None), "img_size", None) or config["input_size"][1:]
        preprocessing = Preprocessing.from_dict(config | {"size": size})
    return Model(network, ModelInfo(name, digest=identity), preprocessing, classes)


def customize(model: Model, options: ModelOptions) -> Model:
    size = (options.input_size,) * 2 if options.input_size is not None else None
    changes = {"size": size, "crop_pct": options.crop_pct, "mean": options.mean, "std": options.std}
    preprocessing = Preprocessing.from_dict(
        model.preprocessing.as_dict() | {key: value for key, value in changes.items() if value is not None}
    )
    listed = options.class_list
    if listed is not None:
        model = replace(
            model, classes=tuple(listed) if isinstance(listed, list | tuple) else read_class_list(str(listed))
        )
    # The same weights behind other preprocessing or labels are another model.
    identity = digest(model.info.digest, preprocessing.as_dict(), model.classes)
    info = replace(model.info, digest=identity, model=options.name or model.info.model)
    return replace(model, preprocessing=preprocessing, info=info)
