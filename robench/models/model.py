"""A network with everything needed to use it correctly."""

from dataclasses import dataclass, replace
from pathlib import Path

from timm.data import resolve_data_config
from torch import nn

from robench.core.condition import Settings
from robench.core.hashing import digest
from robench.core.model_spec import ModelSpec
from robench.core.user_imports import Imports
from robench.data.labels import read_class_list
from robench.data.preprocessing import Preprocessing
from robench.results.identity import ModelInfo
from robench.results.inputs import Role


@dataclass(frozen=True)
class Model:
    network: nn.Module
    info: ModelInfo
    preprocessing: Preprocessing
    classes: tuple[str, ...] | None = None
    """The name of each output, where known."""
    spec: ModelSpec | None = None
    """What loads it again."""
    weights: str = "as they were passed"
    """Where they come from, in words."""
    users_code: bool = False
    """Whether it runs code that can change while its digest stays the same."""
    knows_size: bool = True
    """False where its input size is only the default."""
    overridden: frozenset[str] = frozenset()
    """The parts of its preprocessing that the user chose."""
    trained_as_stated: bool = False
    """Whether its preprocessing is known to be that of these very weights."""
    files: tuple[tuple[Role, Path], ...] = ()
    """That it was loaded from, apart from those of `imports`."""
    imports: Imports | None = None
    """For a factory's network."""
    as_loaded: "Model | None" = None
    """Before its spec overrode anything."""

    @property
    def is_passed(self) -> bool:
        """Whether it is an object from Python, which nothing loads again."""
        return self.spec is None or self.spec.model is None

    def all_files(self) -> list[tuple[Role, Path]]:
        found = list(self.files)
        if self.imports:
            found += [("code", file) for file in self.imports.files]
            found += [("read by code", file) for file in self.imports.other_files]
        return found


def wrap(
    network: nn.Module, name: str, identity: str, classes: tuple[str, ...] | None = None, stored: Settings | None = None
) -> Model:
    """With the preprocessing that a timm network carries, or else the default, and over it what was `stored`."""
    inner = network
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
    """With what the spec overrides."""
    size, as_loaded = spec.size, model
    changes = {"size": size, "crop_pct": spec.crop_pct, "mean": spec.mean, "std": spec.std}
    preprocessing = model.preprocessing.changed(changes)
    listed = spec.class_list
    if listed is not None:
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
