"""What made a stored file: when, where, with which versions, and at whose request.

A request is the call of robench's function in plain values. The arguments of the process are never read, since they
may be another program's and hold its secrets.
"""

import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from typing import Self

import robench
from robench.core.commands import Call
from robench.core.data_names import DOWNLOADABLE, NamedSet, read_named_sets
from robench.core.errors import RobenchError
from robench.core.keywords import one_or_more
from robench.core.model_spec import ModelSpec, find_saved
from robench.core.places import Places, map_paths
from robench.core.workspace import Workspace

PACKAGES = (
    "torch",
    "torchvision",
    "timm",
    "torchattacks",
    "pyautoattack",
    "imagecorruptions-imaug",
    "pillow",
)

FILE_KEYWORDS = ("model", "checkpoint", "class_list", "data", "labels", "plugin", "init", "transfer_from")


@dataclass(frozen=True)
class Provenance:
    created: str
    device: str
    versions: dict[str, str]
    batch_size: int | None = None
    data: str | None = None
    """What opens the data set again."""
    request: Call | None = None
    """For a result: the call that measured it, narrowed to its model."""

    @property
    def release(self) -> str:
        """Of robench. The first three all called themselves 0.1.0."""
        recorded = self.versions.get("robench", "unknown")
        return "0.3.0 or earlier" if recorded == "0.1.0" else recorded

    def shareable(self, places: Places) -> Self:
        """Without private paths."""
        data = self.data and places.shareable(self.data)
        return replace(self, data=data, request=self.request and portable(self.request, places))


def provenance(
    device: str, batch_size: int | None = None, data: str | None = None, request: Call | None = None
) -> Provenance:
    return Provenance(now(), device, _versions(), batch_size, data, request)


def now() -> str:
    return datetime.now(UTC).isoformat()


@cache
def _versions() -> dict[str, str]:
    return {"python": platform.python_version(), "robench": robench.__version__} | {
        package: version(package) for package in PACKAGES
    }


def narrowed(request: Call, spec: ModelSpec | None, data: str | None) -> Call:
    """The request for one of its models alone. What was passed as an object has no `spec.model`, or no `data`."""
    if spec is None or spec.model is None:
        return replace(request, obstacle="its model was passed from Python.")
    if data is None:
        return replace(request, obstacle="its images were passed from Python.")
    return request.given(**spec.keywords(), data=data)


def portable(call: Call, places: Places) -> Call:
    """`call` as an empty folder needs it: without private paths, with its files, and after what defines its names."""
    definitions = dict(_definitions(call, Workspace(places.root), places))
    call = call.with_paths(places.shareable)
    named = [word for keyword in FILE_KEYWORDS for word in one_or_more(call.flags.get(keyword))]
    if call.words[0] in ("train", "study") or call.words[1:2] == ["add"]:
        named.insert(0, call.words[-1])
    files = []

    def note(place: str) -> str:
        file = place.removeprefix("./")  # as a saved model spells it
        if file not in ("", ".", *call.texts) and os.path.exists(places.runnable(file)):  # noqa: PTH110 - any text
            files.append(file)
        return place

    for word in named:
        if word not in definitions:
            map_paths(word, note)
    after = [portable(each, places) for each in definitions.values()]
    return replace(call, files=list(dict.fromkeys(files)), after=after)


def _definitions(call: Call, workspace: Workspace, places: Places) -> Iterator[tuple[str, Call]]:
    """Each name of a data set or of a saved model in `call`, with the call that defines it."""
    if data := call.flags.get("data"):
        entry, fetched = None, NamedSet(f"datasets/{data}", None, None, None)
        with suppress(RobenchError):  # a report needs no data
            entry = read_named_sets(workspace).sets.get(data)
        # Records that were passed on come without the registry.
        is_unknown = entry is None and not os.path.exists(places.runnable(data))  # noqa: PTH110
        if (entry == fetched or is_unknown) and data.lower().replace("-", "") in DOWNLOADABLE:
            yield data, Call.of("data", "get", data)
        elif entry:
            options = asdict(entry)
            yield data, Call.of("data", "add", data, options.pop("path"), **options)
    for name in (*one_or_more(call.flags.get("model")), *one_or_more(call.flags.get("transfer_from"))):
        if saved := find_saved(workspace, name):
            options = saved.spec.keywords() | {"checkpoint": list(saved.checkpoints)}
            yield name, Call.of("models", "add", saved.name, options.pop("model"), **options)
