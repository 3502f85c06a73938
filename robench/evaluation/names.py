"""Refusing a default name that already stands for another model or data set, whose results it would replace."""

from collections.abc import Iterable
from contextlib import suppress
from weakref import WeakKeyDictionary

from torch import nn

from robench.core.errors import RobenchError
from robench.core.files import slug
from robench.data.images import ImageSet
from robench.models.model import Model, customize
from robench.results.inputs import Input, Inputs
from robench.results.store import Result, Store, newest

_digests_of: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()
"""The digests that each module has been measured under. Trained further, it is still the same model to its user."""


def refuse_taken_model_name(model: Model, data: str, store: Store, files: Inputs) -> None:
    """Raise if the model has a default name under which another model's results are stored on `data`."""
    if model.spec is None or model.spec.name:
        return
    name, own_digests = model.info.name, _digests_of.setdefault(model.network, set())
    stored = store.scan(data, f"{slug(name)}/*")
    if stored and not {model.info.digest, *own_digests} & {result.identity.model.digest for result in stored}:
        if model.is_passed and not _differs_only_in_keywords(model, newest(stored)):
            raise RobenchError(
                f"Results of a different {name} are stored on {data}.\n"
                "Give this one a `name=`. Under a name that you give, newer results replace older ones."
            )
        ours = {files.places.place_of(path) for _, path in model.all_files()}
        if other := _elsewhere(newest(stored), ("weights", "code", "read by code"), ours, files):
            raise RobenchError(f"On {data}, {name} stands for the model in {other}.\nGive this one another `name=`.")
    own_digests.add(model.info.digest)


def _differs_only_in_keywords(model: Model, result: Result) -> bool:
    """Whether `result` is of this same network, under other keywords such as `mean=`."""
    if model.as_loaded and result.details.spec:
        with suppress(RobenchError):  # its class list is gone
            return customize(model.as_loaded, result.details.spec).info.digest == result.identity.model.digest
    return False


def refuse_taken_data_name(name: str, whole: ImageSet, ours: Iterable[Input], store: Store, files: Inputs) -> None:
    """Raise if the name of the data's folder stands for other images in the store. A copy may keep the name."""
    if not (result := store.latest(name)) or "files" in result.identity.condition.settings:
        return
    if other := _elsewhere(result, ("labels", "images"), {each.place for each in ours}, files):
        sample, state = result.identity.sample, result.details.data_state
        is_copy = state is not None and state.edition == whole.edition
        if not is_copy or (
            not sample.skipped and whole.sample(sample.count, result.identity.seed).digest != sample.digest
        ):
            raise RobenchError(
                f"The name {name} stands for the images in {other}, which differ from these.\n"
                "Give these a name of their own: robench data add NAME PATH"
            )


def _elsewhere(result: Result, roles: tuple[str, ...], our_places: set[str], files: Inputs) -> str | None:
    """Return a file that `result` came from and that is not in `our_places`, provided its files are all unchanged."""
    inputs = [each for each in result.details.inputs if each.role in roles]
    paths = [files.places.path_of(each.place) for each in inputs if each.place not in our_places]
    return str(paths[0]) if paths and all(path.exists() for path in paths) and not files.changed(inputs) else None
