"""Recipes: the TOML files that hold a run's settings, other than its model, budget, tint and seed.

The default is `demo` on the demo set. For arrays of up to 64 px it is `mnist` if they are grey, `cifar` (conventional,
and untuned) if they have colour and 32 px, and else `small`. Otherwise it is `nano` for the nano models, and `paper`
for all others. The name of a run, as in `--recipe deit-s-seed0`, stands for the recipe that it was trained with.

Training uses AdamW and a cosine schedule. `optimizer = "sgd"` and `schedule = "step"` give the setting of most papers
on adversarial training. Give SGD its own `lr` and `weight_decay`, such as 0.1 and 5e-4. `presize` decodes and shrinks
the training images once, into `datasets/cache/`, which can be deleted at any time. When gradients are accumulated, FDT
needs one more forward pass, as its budget loss is taken over the whole batch. Training ends by measuring and storing
the clean accuracy, in float32.
"""

from pathlib import Path
from typing import Annotated, Any, Literal

import timm
from pydantic import Field, PlainSerializer

from robench.core.condition import Settings
from robench.core.definitions import AnyCase, Definition, normal_key, read_toml, validate
from robench.core.errors import RobenchError, unknown
from robench.core.files import slug
from robench.core.keywords import LARGEST_SIDE, MAX_SIGMA, MOST_STEPS, checked_sigma
from robench.core.threat import Threat
from robench.core.workspace import PathLike, Workspace
from robench.core.zoo import ZOO, noise_of, noise_suffix
from robench.models.fdt.block import GateGradient
from robench.results.trainings import WEIGHTS_FILE, describe_weights
from robench.training.methods import BUILT_IN, find_method

Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1)]


def _optional(default: object) -> Any:
    """A field that is stored only if it differs from its default.

    Adding one thus leaves older runs' recipes unchanged.
    """
    return Field(default, exclude_if=lambda value: value == default)


class Recipe(Definition):
    """The validated settings of a run. model_zoo/recipes/paper.toml explains each key."""

    img_size: Annotated[int, Field(ge=1, le=LARGEST_SIDE)]
    patch_size: Count
    init_std: Positive
    crop_pct: Annotated[float, Field(gt=0, le=1)]
    interpolation: Annotated[Literal["bilinear", "bicubic"], AnyCase]
    presize: Annotated[int, Field(ge=0)]
    epochs: Annotated[int, Field(ge=1, le=MOST_STEPS)]
    warmup_epochs: NonNegative
    batch_size: Annotated[int, Field(ge=2)]
    lr: Positive
    warmup_lr: NonNegative
    min_lr: NonNegative
    weight_decay: NonNegative
    clip_grad: NonNegative
    drop_path: Fraction
    label_smoothing: Fraction
    min_crop_area: Annotated[float, Field(gt=0, le=1)]
    hflip: Fraction
    auto_augment: str
    random_erasing: Fraction
    mixup: NonNegative
    cutmix: NonNegative
    repeated_augmentation: Count
    budget_weight: NonNegative
    gate_temperature: Positive
    gate_gain: Positive
    gate_gradient: GateGradient = _optional("blend")
    optimizer: Annotated[Literal["adamw", "sgd"], AnyCase] = _optional("adamw")
    momentum: Annotated[float, Field(ge=0, lt=1)] = _optional(0.9)
    schedule: Annotated[Literal["cosine", "step"], AnyCase] = _optional("cosine")
    milestones: Annotated[tuple[Positive, ...], PlainSerializer(list)] = _optional((0.5, 0.75))
    lr_decay: Annotated[float, Field(gt=0, le=1)] = _optional(0.1)
    crop_padding: Annotated[int, Field(ge=0, le=LARGEST_SIDE)] = _optional(0)
    tint_strength: Annotated[float, Field(gt=0, le=3)] = _optional(1.0)
    augmix: bool = _optional(False)
    noise: Annotated[float, Field(ge=0, le=MAX_SIGMA)] = _optional(0.0)
    adversarial: Annotated[Literal["", "pgd", "trades"], AnyCase] = _optional("")
    method: Annotated[str, AnyCase] = _optional("")
    """A user's own. The built-in ones are stored as the three keys above."""
    method_code: str = _optional("")
    """The digest of that method's code."""
    norm: Annotated[Literal["linf", "l2"], AnyCase] = _optional("linf")
    eps: float | str | None = _optional(None)
    """In a run's own recipe, it is set exactly if the training is adversarial."""
    attack_steps: Annotated[int, Field(ge=1, le=MOST_STEPS)] = _optional(10)
    eps_warmup: Fraction = _optional(0.25)
    trades_beta: NonNegative = _optional(6.0)
    held_out: Count = _optional(512)

    @property
    def method_name(self) -> str:
        """The name of the training method. It is empty for plain training."""
        if self.noise:
            return "noise"
        return "augmix" if self.augmix else self.adversarial or self.method

    @property
    def method_suffix(self) -> str:
        """The method as the end of a model's name. With noise it has the sigma, since people train with several."""
        return noise_suffix(self.noise) if self.noise else self.method_name

    @property
    def threat(self) -> Threat:
        return Threat.parse(self.norm, self.eps)


METHOD_KEYS = ("adversarial", "augmix", "noise", "method")
ADVERSARIAL_KEYS = ("norm", "eps", "attack_steps", "eps_warmup", "trades_beta", "held_out")
ONLY_WITH = {"momentum": ("optimizer", "sgd"), "milestones": ("schedule", "step"), "lr_decay": ("schedule", "step")}
WITHOUT_MIXING = {"auto_augment": "", "mixup": 0, "cutmix": 0, "random_erasing": 0}
"""The augmentations that AugMix turns off. It replaces them, and its loss needs each image with its own label."""
REQUIRED_KEYS = {name for name, field in Recipe.model_fields.items() if field.is_required()}


def default_recipe(model: str, data: str) -> str:
    """The name of the model's default recipe, for data that does not call for its own."""
    return "demo" if data == "demo" else "nano" if "nano" in model else "paper"


def load_recipe(
    workspace: Workspace,
    name: PathLike | None,
    model: str,
    data: str,
    epochs: int | None = None,
    default: str | None = None,
) -> Recipe:
    """Load the recipe `name`, which is a name, a file or an earlier run. With None, it is `default` or the model's
    default.

    `epochs` overrides the recipe's, and scales its warm-up in proportion.
    """
    default = default or default_recipe(model, data)
    path = workspace.runs / slug(data) / slug(str(name)) / WEIGHTS_FILE
    if name and path.is_file() and (run := describe_weights(path)):
        recipe = validate(Recipe, run.recipe, path)
    else:
        path = workspace.definition("recipes", name or default)
        recipe = validate(Recipe, _values(workspace, path, model, default, ()), path)
    if epochs is not None:
        changes = {"epochs": epochs, "warmup_epochs": recipe.warmup_epochs * epochs / recipe.epochs}
        recipe = validate(Recipe, recipe.model_dump() | changes, "`epochs=`")
    for key, (choice, value) in ONLY_WITH.items():
        if key in recipe.model_dump() and getattr(recipe, choice) != value:
            raise RobenchError(f'{path}: {key} needs {choice} = "{value}".')
    if recipe.warmup_epochs >= recipe.epochs:
        raise RobenchError(f"{path}: warmup_epochs ({recipe.warmup_epochs:g}) must be below epochs ({recipe.epochs}).")
    if late := [share for share in recipe.milestones if share >= 1]:
        raise RobenchError(f"{path}: milestones are shares of the training, as in [0.5, 0.75], and not {late[0]:g}.")
    return recipe


def _values(workspace: Workspace, path: Path, model: str, default: str, seen: tuple[Path, ...]) -> Settings:
    """Read a recipe file, merged with those that it extends and with its table for this model."""
    if path.resolve() in seen:
        raise RobenchError(f"{path} extends itself.")
    values = read_toml(path)
    per_model = values.pop("models", {})
    if not isinstance(per_model, dict) or not all(isinstance(table, dict) for table in per_model.values()):
        raise RobenchError(f"{path}: settings for one model go in a table such as [models.fdt-b].")
    for key in per_model:
        if key.replace("_", "-") not in ZOO and not timm.is_model(key):
            raise RobenchError(f"{path}: {unknown('model', key.replace('_', '-'), [*ZOO, *timm.list_models()])}")
    # A file that lists a few changes means them as changes to the recipe that would have been used.
    parent = values.pop("extends", None if values.keys() >= REQUIRED_KEYS else default)
    inherited: Settings = {}
    if parent is not None:
        beside = path.parent / str(parent)
        parent_path = beside if beside.is_file() else workspace.definition("recipes", str(parent))
        inherited = _values(workspace, parent_path, model, default, (*seen, path.resolve()))
    return {**inherited, **values, **per_model.get(normal_key(model), {})}


def with_choices(recipe: Recipe, method: str, eps: float | str | None = None, **changes: object) -> Recipe:
    """Apply the user's method and keywords to a recipe, and drop the keys that the resulting method does not use."""
    given = {key: value for key, value in {"eps": eps, **changes}.items() if value is not None}
    values: dict[str, Any] = recipe.model_dump(exclude={"method_code"}) | given
    if method or recipe.method in BUILT_IN[1:]:
        replaced = METHOD_KEYS if method else ("method",)
        values = {key: value for key, value in values.items() if key not in replaced}
        values |= _keys_of(method or recipe.method, recipe.noise)
    if len(methods := [key for key in METHOD_KEYS if values.get(key)]) > 1:
        raise RobenchError(f"A run has one method of training, and this recipe sets {' and '.join(methods)}.")
    if values.get("method"):
        values["method_code"] = find_method(values["method"]).code
    if values.get("adversarial") or (values.get("method") and "eps" in values):
        values["eps"] = Threat.parse(values.get("norm", "linf"), values.get("eps")).eps
        if not values["eps"]:
            raise RobenchError("Adversarial training needs an `eps=` above 0.")
    elif values.get("method"):
        pass  # whether its loss attacks is seen when it is run
    elif unused := [key for key in ADVERSARIAL_KEYS if key in given]:
        raise RobenchError(
            f"`{unused[0]}=` is for adversarial training. Add `adversarial=pgd` or `adversarial=trades`."
        )
    else:
        values = {key: value for key, value in values.items() if key not in ADVERSARIAL_KEYS}
    return validate(Recipe, values | (WITHOUT_MIXING if values.get("augmix") else {}), "The settings")


def _keys_of(method: str, sigma: float) -> dict[str, object]:
    """How a recipe stores a method. `sigma` is the recipe's, for noise whose name has none."""
    if method == "noise" and not sigma:
        raise RobenchError("Training with noise needs its standard deviation, as in `noise=0.25`.")
    if method == "noise" or noise_of(method):
        return {"noise": noise_of(method) or sigma}
    return {"augmix": True} if method == "augmix" else {"adversarial" if method in BUILT_IN else "method": method}


def chosen_method(named: str, method: str | None, adversarial: str | None, augmix: bool, noise: float | None) -> str:
    """The one method that the keywords ask for, or that the model's name has at its end as `named`."""
    if adversarial and adversarial.lower() not in ("pgd", "trades"):
        raise unknown("kind of adversarial training", adversarial, ("pgd", "trades"))
    with_noise = "" if noise is None else noise_suffix(checked_sigma("noise", noise))
    asked = {named, str(method or "").lower(), (adversarial or "").lower(), "augmix" if augmix else "", with_noise} - {
        ""
    }
    if any(map(noise_of, asked)):
        asked.discard("noise")
    if len(asked) > 1:
        raise RobenchError(f"A run has one method of training, and this asks for {' and '.join(sorted(asked))}.")
    return next(iter(asked), "")
