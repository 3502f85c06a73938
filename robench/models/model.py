"""A network with everything needed to use it correctly."""

from dataclasses import dataclass, replace
from pathlib import Path

from timm.data import resolve_data_config
from torch import nn

from robench.core.condition import Settings
from robench.core.hashing import digest
from robench.core.model_spec import ModelSpec
from robench.core.user_code import Imports
from robench.data.labels import read_class_list
from robench.data.preprocessing import Preprocessing
from robench.results.identity import ModelInfo
from robench.results.inputs import Role


@dataclass(frozen=True)
class Model:
    """A loaded network with its name, digest, preprocessing and classes, and where it came from."""

    network: nn.Module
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
    knows_size: bool = True
    """False if the model does not state its input size, so that `preprocessing` has the default."""
    overridden: frozenset[str] = frozenset()
    """The parts of its preprocessing that the user chose."""
    trained_as_stated: bool = False
    """Whether its preprocessing is known to be that of these very weights."""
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

    def all_files(self) -> list[tuple[Role, Path]]:
        """Return every file that the model depends on, each with its role."""
        found = list(self.files)
        if self.imports:
            found += [("code", file) for file in self.imports.files]
            found += [("read by code", file) for file in self.imports.other_files]
        return found


def wrap(
    network: nn.Module, name: str, identity: str, classes: tuple[str, ...] | None = None, stored: Settings | None = None
) -> Model:
    """Make a `Model` of a network whose digest is `identity`.

    Its preprocessing is that of its timm configuration if it has one, and else the default. The settings that were
    `stored` with the weights override both.
    """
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
    """Apply the name, classes and preprocessing that the user gave in `spec`, and fold them into the digest."""
    as_loaded = model
    size = spec.size
    changes = {
        "size": size,
        "crop_pct": spec.crop_pct,
        "interpolation": spec.interpolation,
        "mean": spec.mean,
        "std": spec.std,
    }
    preprocessing = model.preprocessing.changed(changes)
    if preprocessing.interpolation != model.preprocessing.interpolation:
        preprocessing = replace(preprocessing, own_crop=None)  # a library's own resize would ignore it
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
