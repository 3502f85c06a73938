"""`NAME`: every trained run that a name such as fdt-s or fdt-s-b0.5 matches."""

import logging
from dataclasses import replace

import timm

from robench.core.errors import RobenchError, some, unknown
from robench.core.files import slug
from robench.core.model_spec import ModelSpec, saved_models
from robench.core.zoo import ZOO, RunName, in_zoo, split_method
from robench.models.model import Model
from robench.models.runs import finished_runs, load_trained
from robench.models.source import SOURCES, Request, Source

log = logging.getLogger(__name__)


def _load(request: Request) -> list[Model]:
    text, spec, data = request.model, request.spec, request.data()
    wanted = spec.narrowing(RunName.parse(text.lower()))
    trained = {path: RunName.parse(path.parent.name) for path in finished_runs(request.workspace)}
    matching = [path for path, run in trained.items() if wanted.matches(run)]
    if not matching:  # a name may leave out how a model was trained, if none was trained plainly
        matching = [
            path for path, run in trained.items() if wanted.matches(replace(run, model=split_method(run.model)[0]))
        ]
        matching = matching if wanted.model not in {run.model for run in trained.values()} else []
    if found := [path for path in matching if path.parents[1].name == slug(data.name)]:
        log.info("%s: %s", text, ", ".join(path.parent.name for path in found))
        return [replace(load_trained(path), spec=ModelSpec(path.parent.name)) for path in found]
    known = {*ZOO, *(each.name for each in saved_models(request.workspace)), *(run.model for run in trained.values())}
    if wanted.model not in known and not in_zoo(wanted.model):
        if timm.is_model(wanted.model):
            raise RobenchError(f"No run of '{text}' is trained. For timm's pretrained weights, use timm/{text}.")
        raise unknown("model", text, sorted(known))
    command = wanted.train_command(data=data.argument or data.name, root=request.workspace.argument)
    elsewhere = sorted({path.parents[1].name for path in matching})
    hint = (
        f"\nIt is trained on {some(elsewhere)}: choose that with `data=`, or pass {matching[0]}." if elsewhere else ""
    )
    raise RobenchError(f"No run of {wanted} is trained on {data.name}. Train it with: {command}{hint}")


SOURCES.add(Source("NAME", lambda *_: True, _load, takes_run_labels=True, moved=None, turn=3))
