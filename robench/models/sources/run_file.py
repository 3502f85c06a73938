"""`PATH`: the weights file of a run of `robench train`, or its folder."""

from pathlib import Path

from robench.core.workspace import Workspace
from robench.models.runs import load_trained
from robench.models.source import SOURCES, Source
from robench.results.trainings import WEIGHTS_FILE

CHECKPOINT_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".tar")


def _is_path(text: str, _: Workspace) -> bool:
    return text.lower().endswith(CHECKPOINT_SUFFIXES) or (Path(text).expanduser() / WEIGHTS_FILE).is_file()


SOURCES.add(
    Source(
        "PATH",
        _is_path,
        lambda request: [load_trained(Path(request.model).expanduser())],
        moved=lambda text, move: move(text),
        turn=2,
    )
)
