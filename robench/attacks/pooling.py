"""APGDT on the images that are left of several batches, so that its later targets run full batches too."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torchattacks
from torch import Tensor
from torch.overrides import TorchFunctionMode

from robench.attacks.definition import Problem


class _GivenDraw(TorchFunctionMode):
    def __init__(self, draw: Tensor) -> None:
        super().__init__()
        self.draw = draw

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.draw if func is torch.rand else func(*args, **(kwargs or {}))


def pooled_apgdt(attack: torchattacks.APGDT, problems: Sequence[Problem]) -> list[Tensor]:
    """Each image starts from the point that it would get in its own batch, and then follows a path of its own."""
    sizes = [len(problem.images) for problem in problems]
    images, labels = torch.cat([each.images for each in problems]), torch.cat([each.labels for each in problems])
    with torch.no_grad():
        holds = torch.cat([each.model(each.images).argmax(dim=1) == each.labels for each in problems])
    adversarial, generators = images.clone(), [torch.Generator().manual_seed(each.seed) for each in problems]
    for place in range(2, attack.n_target_classes + 2):
        if not holds.any():
            break
        attack.target_class = place
        counts = [int(own.sum()) for own in holds.split(sizes)]
        draws = [torch.rand(n, *images.shape[1:], generator=own) for n, own in zip(counts, generators, strict=True)]
        for chosen, draw in zip(holds.nonzero()[:, 0].split(sizes[0]), torch.cat(draws).split(sizes[0]), strict=True):
            held, found = _run_from(attack, draw, images[chosen], labels[chosen])
            holds[chosen], adversarial[chosen[~held]] = held, found[~held]
    return list(adversarial.split(sizes))


def _run_from(attack: torchattacks.APGDT, draw: Tensor, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """torchattacks draws the start before its first pass, and takes no other."""
    with ExitStack() as until_first_pass, attack.model.register_forward_pre_hook(lambda *_: until_first_pass.close()):
        until_first_pass.enter_context(_GivenDraw(draw))
        _, held, _, found = attack.attack_single_run(images, labels)
    return held, found.detach()
