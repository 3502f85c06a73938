"""The models of a workspace: trained runs, by name or by path, and those that `robench models add` stored."""

import logging
import shlex
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import timm

from robench.core.errors import RobenchError, some, unknown
from robench.core.files import slug
from robench.core.hashing import digest
from robench.core.labels import read_class_list
from robench.core.model_spec import ModelSpec, SavedModel, find_saved, saved_models
from robench.core.workspace import Workspace, shipped_zoo
from robench.core.zoo import ZOO, RunName, in_zoo, split_method
from robench.models.model import Model, customize
from robench.models.runs import finished_runs, load_trained
from robench.models.source import SOURCES, Context, Request, Source, as_path, as_place, load, resolve, with_paths_moved
from robench.results.metadata import ModelInfo
from robench.results.trainings import WEIGHTS_FILE

log = logging.getLogger(__name__)

IN_A_CLONE = ("imagenette-deit", "imagenette-deit-pgd", "imagenette-fdt", "imagenette-fdt-pgd")
"""The saved models in the repository's model_zoo/models, which no wheel has."""


def _load_runs(request: Request) -> list[Model]:
    text, spec, workspace, data = request.model, request.spec, request.context.workspace, request.context.data()
    wanted = spec.narrowing(RunName.parse(text.lower()))
    trained = {path: RunName.parse(path.parent.name) for path in finished_runs(workspace)}
    matching = [path for path, run in trained.items() if wanted.matches(run)]
    if not matching:  # a name may leave out how a model was trained, if none was trained plainly
        matching = [
            path for path, run in trained.items() if wanted.matches(replace(run, model=split_method(run.model)[0]))
        ]
        matching = matching if wanted.model not in {run.model for run in trained.values()} else []
    if found := [path for path in matching if path.parents[1].name == slug(data.name)]:
        log.info("%s: %s", text, ", ".join(path.parent.name for path in found))
        return [replace(load_trained(path, workspace), spec=ModelSpec(path.parent.name)) for path in found]
    known = {*ZOO, *(each.name for each in saved_models(workspace)), *(run.model for run in trained.values())}
    if wanted.model not in known and not in_zoo(wanted.model):
        if timm.is_model(wanted.model):
            raise RobenchError(f"No run of '{text}' is trained. For timm's pretrained weights, use timm/{text}.")
        if wanted.model in IN_A_CLONE:
            raise _only_in_a_clone(wanted.model)
        raise unknown("model", text, sorted(known))
    command = wanted.train_command(data=data.argument or data.name, root=workspace.argument)
    elsewhere = sorted({path.parents[1].name for path in matching})
    hint = (
        f"\nIt is trained on {some(elsewhere)}: choose that with `data=`, or pass {matching[0]}." if elsewhere else ""
    )
    raise RobenchError(f"No run of {wanted} is trained on {data.name}. Train it with: {command}{hint}")


def _only_in_a_clone(name: str) -> RobenchError:
    weights = f"weights/{name}.safetensors"
    if (here := shipped_zoo() / weights).is_file():
        way = f"Yours has them: use `model={shlex.quote(str(here))}`."
    else:
        way = f"Clone the repository, and use `model=CLONE/model_zoo/{weights}`."
    return RobenchError(
        f"{name} was trained on Imagenette, which is for research use only, so its weights come only with a clone of "
        f"robench.\n{way}"
    )


SOURCES.add(Source("NAME", lambda *_: True, _load_runs, takes_run_labels=True, moved=None, turn=3))


CHECKPOINT_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".tar")


def _is_path(text: str, _: Workspace) -> bool:
    return text.lower().endswith(CHECKPOINT_SUFFIXES) or (Path(text).expanduser() / WEIGHTS_FILE).is_file()


SOURCES.add(
    Source(
        "PATH",
        _is_path,
        lambda request: [load_trained(Path(request.model).expanduser(), request.context.workspace)],
        moved=lambda text, move: move(text),
        turn=2,
    )
)


def describe(name: str, spec: ModelSpec, checkpoints: Sequence[str], workspace: Workspace) -> SavedModel:
    """Return the definition of a saved model, with a checkpoint for each seed."""
    from_workspace = partial(as_place, workspace.places())
    source, spec = resolve(replace(spec, checkpoint=next(iter(checkpoints), None)), workspace)
    if source.moved is None:
        raise RobenchError(
            f"'{spec.model}' is no source of a model. Give file.py:factory, timm/NAME, torchvision/NAME, "
            "hf/ORG/NAME, open_clip/ORG/NAME, FILE.onnx, FILE.pt2 or the weights of a run."
        )
    if checkpoints and spec.checkpoint != checkpoints[0]:
        raise RobenchError("Give the weights as MODEL@FILE or with `checkpoint=`, and not both ways.")
    files = checkpoints or filter(None, [spec.checkpoint])
    if spec.prompt and not source.takes_prompts:
        raise RobenchError(f"`prompt=` is for a zero-shot model, as in open_clip/ORG/NAME, and not '{spec.model}'.")
    classes = read_class_list(spec.class_list) if isinstance(spec.class_list, str) else spec.class_list
    spec = replace(spec, model=source.moved(str(spec.model), from_workspace), checkpoint=None, class_list=classes)
    return SavedModel(name, spec, tuple(map(from_workspace, files)))


def load_run(saved: SavedModel, run: RunName, context: Context, asked: ModelSpec | None = None) -> Model:
    """Load one seed of a saved model. `asked` has the keywords that came with its name."""
    source, spec = resolve(saved.runs[run], context.workspace)
    spec = with_paths_moved(source, spec, partial(as_path, context.workspace.places()))
    if asked and source.takes_prompts:  # its outputs are made of these, so they cannot wait until it is loaded
        spec = replace(spec, prompt=asked.prompt or spec.prompt, class_list=asked.class_list or spec.class_list)
    (model,) = load(source, spec, context)
    model = customize(model, spec)
    return replace(model, info=ModelInfo(saved.name, seed=run.seed, digest=model.info.digest))


def _load_saved(request: Request) -> list[Model]:
    saved = find_saved(request.context.workspace, request.model)
    assert saved is not None
    wanted = replace(RunName.parse(request.model), model=saved.name)
    if len(saved.runs) > 1 and request.spec.seed is not None:
        wanted = replace(wanted, seed=request.spec.seed)
    if wanted.budget is not None or not (runs := [run for run in saved.runs if wanted.matches(run)]):
        raise RobenchError(
            f"There is no {wanted}. The saved model has {some(saved.runs, 9)}; `eval_seed=` seeds the measurement."
        )
    return [_load_seed(saved, run, request) for run in runs]


def _load_seed(saved: SavedModel, run: RunName, request: Request) -> Model:
    model = load_run(saved, run, request.context, request.spec)
    if run.seed is not None:  # seeds that were given other flags are no longer of one configuration
        used = customize(model, request.spec)
        prompts = sorted(request.spec.prompt or ()) if model.takes_prompts else ()
        recipe = digest(used.preprocessing.as_dict(), used.classes, *prompts)
        model = replace(model, info=replace(model.info, recipe=recipe))
    return replace(model, spec=ModelSpec(str(run)))


def _seeds(text: str, workspace: Workspace) -> int:
    """Return how many seeds the saved model of this name has, or 0 if there is none."""
    saved = find_saved(workspace, text)
    return len(saved.runs) if saved else 0


SOURCES.add(Source("SAVED", lambda *named: _seeds(*named) == 1, _load_saved, moved=None, turn=1))
SOURCES.add(
    Source(
        "SAVED, with seeds", lambda *named: _seeds(*named) > 1, _load_saved, takes_run_labels=True, moved=None, turn=1
    )
)
