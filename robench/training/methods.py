"""Methods of training. A method is a loss, and the built-in ones are written as a user's own is.

- `pgd` (Madry et al., 2018) is cross-entropy on images attacked from a random start.
- `trades` (Zhang et al., 2019) is cross-entropy on clean images, plus 6 times the KL divergence to attacked ones, which
  the attack maximises.
- `augmix` (Hendrycks et al., 2020) is cross-entropy, plus 12 times the Jensen-Shannon divergence from two mixtures. It
  is timm's, with the paper's nine operations, none of which is a tested corruption. It turns off RandAugment, erasing,
  mixup and cutmix.
- `noise` (Cohen et al., 2019) is cross-entropy on images with Gaussian noise, which is added after all other
  augmentation and is not clipped.

In adversarial training the attack runs in eval mode, and passes FDT's gates with a straight-through gradient. Its bound
grows from 0 over the first quarter of training. The held-out images choose the epoch under PGD of at least 10 steps.

A user's loss is first tried on a few images. If it calls `attack`, or if `eps` is given, the run is adversarial. Its
`model` also takes views stacked as `[images, views, C, H, W]`, which pass together, and `model.network` is the bare
network. After an edit of the plug-in's code, or of a module that it imports, `train` refuses the old run. Comments do
not count, and measuring a run needs no plug-in.
"""

import ast
import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from timm.loss import JsdCrossEntropy
from torch import Tensor, nn

from robench.core.errors import RobenchError, unknown
from robench.core.hashing import code_digest, digest
from robench.core.threat import Threat
from robench.core.user_code import Imports, Origin, blamed_on, origin_of
from robench.core.zoo import RunName

Attack = Callable[..., Tensor]
"""`attack(images, labels)` returns attacked images. Without labels, it moves the model's own predictions."""
Loss = Callable[[nn.Module, Tensor, Tensor, Attack], Tensor]
"""`loss(model, images, labels, attack)` is the mean loss of a batch."""

TOTAL_STEP_LENGTH = 2.5
"""The attack's steps add up to this many times epsilon, as in Madry et al. (2018)."""
LONGEST_STEP = 1.25
"""No step is longer than this many times epsilon, which is the single step of Wong, Rice and Kolter (2020)."""
START_WITHOUT_LABELS = 0.1
"""The size of TRADES' random start, as a share of epsilon. At the image itself, the divergence has no gradient."""
CONSISTENCY_WEIGHT = 12
"""The weight of AugMix's Jensen-Shannon loss, as in its paper."""


def cross_entropy(model: nn.Module, images: Tensor, labels: Tensor, attack: Attack) -> Tensor:
    return F.cross_entropy(model(images), labels)


def pgd(model: nn.Module, images: Tensor, labels: Tensor, attack: Attack) -> Tensor:
    """Madry et al. (2018)."""
    return F.cross_entropy(model(attack(images, labels)), labels)


def trades(model: nn.Module, images: Tensor, labels: Tensor, attack: Attack, recipe: Any) -> Tensor:
    """Zhang et al. (2019)."""
    clean, attacked = model(torch.stack([images, attack(images)], dim=1)).unbind(1)
    task = F.cross_entropy(clean, labels, reduction="sum")
    return (task + recipe.trades_beta * _divergence(clean, attacked)) / len(images)


def augmix(model: nn.Module, images: Tensor, labels: Tensor, attack: Attack, recipe: Any) -> Tensor:
    """Hendrycks et al. (2020). The loader gives three views of each image, which should get the same outputs."""
    loss = JsdCrossEntropy(3, CONSISTENCY_WEIGHT, recipe.label_smoothing)
    return loss(model(images).transpose(0, 1).flatten(0, 1), class_indices(labels))


@dataclass(frozen=True)
class Method:
    name: str
    function: Callable[..., Tensor]
    """A `Loss`. If it has a parameter `recipe`, it is given the run's."""
    origin: Origin | None = None
    """This and `plugin`, the file that registered it, belong to a user's method."""
    plugin: Path | None = None

    def loss(self, recipe: Any) -> Loss:
        takes_recipe = "recipe" in inspect.signature(self.function).parameters
        function = partial(self.function, recipe=recipe) if takes_recipe else self.function
        return partial(self._checked, function) if self.origin else function

    def _checked(self, function: Loss, model: nn.Module, images: Tensor, labels: Tensor, attack: Attack) -> Tensor:
        assert self.origin is not None
        with self.origin.context(), blamed_on(f"The loss '{self.name}'"):
            loss = function(model, images, labels, attack)
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise RobenchError(
                f"The loss '{self.name}' must return one number, its mean over the batch, as a tensor with a gradient."
            )
        return loss.sum()

    @property
    def code(self) -> str:
        """A digest of a user's loss, the functions beside it that it calls, and its files without their comments."""
        functions: list[Any] = [self.function]
        for function in functions:
            names = getattr(getattr(function, "__code__", None), "co_names", ())
            scope = getattr(function, "__globals__", {})
            called = (scope.get(name) for name in names)
            functions += [each for each in called if getattr(each, "__globals__", 0) is scope and each not in functions]
        return digest(self._files) if self.plugin else digest(self._files, list(map(code_digest, functions)))

    @cached_property
    def _files(self) -> list[str]:
        files = self.origin.files() if self.origin else []
        return sorted(ast.unparse(ast.parse(file.read_bytes())) for file in files if file.suffix == ".py")


METHODS = {
    method.name: method
    for method in (
        Method("", cross_entropy),
        Method("noise", cross_entropy),  # the loader adds it
        Method("pgd", pgd),
        Method("trades", trades),
        Method("augmix", augmix),
    )
}
BUILT_IN = tuple(METHODS)


def register_training_method(name: str, loss: Callable[..., Tensor]) -> None:
    """Add a loss, which `train` then knows as a `method`. Its name is appended to the model's.

    If the loss calls `attack`, the run is adversarial: it takes `eps`, and held-out images choose its epoch.

    Args:
        name: Lower-case letters, digits and "_".
        loss: `loss(model, images, labels, attack)` returns the mean loss of a batch. `model` maps pixels in [0, 1] to
            logits. `labels` are what `cross_entropy` takes: class indices, or probabilities if the recipe smooths or
            mixes them. `attack(images, labels)` is the recipe's PGD, and `attack(images)` that of TRADES. A further
            parameter `recipe` gets the run's settings.

    Example:
        >>> import numpy as np, robench
        >>> from torch.nn.functional import cross_entropy
        >>> def half_clean(model, images, labels, attack):
        ...     return (cross_entropy(model(images), labels) + cross_entropy(model(attack(images, labels)), labels)) / 2
        >>> robench.register_training_method("half", half_clean)
        >>> images = np.random.default_rng(0).integers(0, 256, (16, 16, 16, 3), dtype=np.uint8)
        >>> np.savez("toy.npz", train_images=images, train_labels=np.arange(16) % 2)
        >>> robench.train("deit-nano", "toy.npz", method="half", attack_steps=1, epochs=1).parent.name
        'deit-nano-half-seed0'
    """
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise RobenchError(f"{name!r} cannot name a method of training. Use lower-case letters, digits and '_'.")
    if name.rstrip("0123456789") == "noise" or name in BUILT_IN or RunName.parse(f"x-{name}").model == "x":
        raise RobenchError(f"'{name}' has a meaning in the names of runs already. Choose another.")
    if not callable(loss):
        raise RobenchError(f"The loss '{name}' must be a function of model, images, labels and attack.")
    running = Imports.running()
    METHODS[name] = Method(name, loss, origin_of(loss), running.file.absolute() if running else None)


def find_method(name: str) -> Method:
    if name not in METHODS:
        raise RobenchError(
            f"{unknown('method of training', name, filter(None, METHODS))}\n"
            "One of your own needs a call of `robench.register_training_method`, which a plug-in file can make."
        )
    return METHODS[name]


def class_indices(labels: Tensor) -> Tensor:
    return labels if labels.ndim == 1 else labels.argmax(dim=1)


def projected_ascent(
    model: nn.Module, images: Tensor, labels: Tensor | None, start: Tensor, threat: Threat, steps: int
) -> Tensor:
    """PGD on the cross-entropy or, without labels, on the divergence from the model's outputs for `images`.

    `start` is uniform noise from -1 to 1.
    """
    images = images.detach()
    with _evaluating(model):  # or batch norm would learn from every step
        if labels is None:
            with torch.no_grad():
                loss: Any = partial(_divergence, model(images))
            start = START_WITHOUT_LABELS * start
        else:
            loss = partial(F.cross_entropy, target=labels.detach(), reduction="sum")
        step_size = threat.eps * min(LONGEST_STEP, TOTAL_STEP_LENGTH / steps)
        current = threat.project(images + start * (threat.eps / threat.kind.diameter(images.shape[1:])), images)
        for _ in range(steps):
            with torch.enable_grad():
                (gradient,) = torch.autograd.grad(loss(model(current.requires_grad_())), current)
            current = threat.step(current.detach(), gradient, images, step_size)
    return current


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    was_training = model.training
    model.eval()
    try:
        yield
    finally:
        model.train(was_training)


def _divergence(clean: Tensor, attacked: Tensor) -> Tensor:
    """The KL divergence of two batches of logits, summed over the images."""
    return F.kl_div(attacked.log_softmax(dim=1), clean.log_softmax(dim=1), reduction="sum", log_target=True)
