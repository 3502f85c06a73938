"""An audit's adversarial images as a tensor, for a script that has its own loop."""

import logging
from collections.abc import Sequence
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from robench.core.errors import RobenchError, some
from robench.core.keywords import checked_keywords
from robench.data.batches import load_batch
from robench.data.preprocessing import to_unit
from robench.evaluation.audit.measure import Request, measure_audit
from robench.evaluation.audit.worst_images import WorstImages
from robench.evaluation.options import PerturbOptions
from robench.evaluation.setup import Setup
from robench.measurements.audit import AuditSettings
from robench.models.loading import LoadedModel, Models
from robench.results.store import Result
from robench.results.worst_case import has_answered

log = logging.getLogger(__name__)


def perturb(
    model: Models,
    images: Tensor,
    labels: Tensor,
    *,
    eps: float | str | None = None,
    norm: str = "linf",
    patch: int | None = None,
    fast: bool = True,
    attacks: str | Sequence[str] = (),
    transfer_from: Models = (),
    **options: Unpack[PerturbOptions],
) -> Tensor:
    """Return each image's worst case within a bound, as `audit` finds it. It needs no workspace, and stores nothing.

    It stands where a script has `AutoAttack(model, eps=eps).run_standard_evaluation(images, labels)`. Give it all the
    images at once: it batches them itself, and spends its effort on those that are nearest to being misclassified.

    Args:
        model: An `nn.Module` or any function from images to logits. As in AutoAttack, it gets the images as they
            are, so it must normalise them itself unless you give `mean` and `std`.
        images: A float tensor [N, C, H, W] in [0, 1], at the size that the model takes.
        labels: The index of each image's class.
        eps: The bound, as a number or as in "8/255". It is needed unless `patch` is given.
        norm: "linf", "l2", "l1", or "l0", which counts pixels.
        patch: In place of `eps` and `norm`: the side, in pixels, of a square that may hold anything, anywhere.
        fast: If False, AutoAttack also runs on every image that the search leaves.
        attacks: The names of further attacks to run within the bound.
        transfer_from: Further models whose gradients the attacks may use.
        **options: `batch_size`, `device`, `precision`, `eval_seed`, `mean` and `std`, as `audit` takes them. By default
            it runs where the model's weights are.

    Returns:
        A tensor like `images`, on their device. As with AutoAttack, an image that no attack broke, or that is
        misclassified anyway, comes back unchanged. If no gradient worked on the model, a warning says so.

    Example:
        >>> import robench, torch
        >>> model = torch.nn.Flatten()  # predicts the brightest channel
        >>> images = torch.tensor([[0.9, 0.1, 0.1], [0.1, 0.5, 0.45]]).view(2, 3, 1, 1)
        >>> model(robench.perturb(model, images, torch.tensor([0, 1]), eps=0.1)).argmax(dim=1)
        tensor([0, 2])
    """
    checked: Any = checked_keywords(options, PerturbOptions.__annotations__)
    if not (isinstance(images, Tensor) and images.ndim == 4 and images.is_floating_point()):
        raise RobenchError("perturb takes its images as a float tensor [N, C, H, W] in [0, 1].")
    if eps is None and patch is None:
        raise RobenchError("Give the bound with `eps=`, or the side of a patch with `patch=`.")
    settings = AuditSettings(eps=eps, norm=norm, patch=patch, attacks=attacks)
    threat, *others = settings.threats()
    if others:
        raise RobenchError("perturb takes one bound. Call it once for each.")
    if not len(images):
        return images.clone()

    weights = next(model.parameters(), images) if isinstance(model, nn.Module) else images
    data = images.detach().float(), labels
    defaults: Any = {"device": weights.device, "shard": False}
    if callable(model) and not isinstance(model, LoadedModel) and not checked.keys() & {"mean", "std"}:
        defaults |= {"mean": 0, "std": 1}  # the caller will score these images with the model just as it is
    setup = Setup(model, data, defaults | checked)
    if len(setup.models) > 1:
        raise RobenchError("perturb takes one model.")
    runner = setup.runner(gradients=True)
    kept = WorstImages()
    with setup.models_under_test(runner, [*setup.models, *setup.load(transfer_from, {})]) as (under_test, *surrogates):
        first = to_unit(load_batch(runner.images, under_test.preprocessing.crop, [0]))[0]
        if first.shape != images.shape[1:] or not torch.allclose(first, data[0][0].cpu(), atol=1e-6):
            raise RobenchError(
                f"{under_test.name} takes images of {list(under_test.shape)} in [0, 1], and these would have to be "
                "converted. Do that first, so that the bound holds for the tensor that you get back."
            )
        request = Request(threat, bool(fast), surrogates, settings.named_attacks(threat), kept)
        _warn_of_doubts(measure_audit(runner, under_test, request))

    # Half precision would round the perturbations out of their bound.
    worst = images.detach().to("cpu", torch.promote_types(images.dtype, torch.float32), copy=True)
    for place, name in enumerate(runner.images.ids):
        if (version := kept.get(name)) is not None:
            worst[place] = worst[place].where(version == data[0][place].cpu(), version)
    return worst.to(images.device)


def _warn_of_doubts(audit: Result) -> None:
    if doubts := [flag for flag in audit.details.flags if not has_answered(audit, flag)]:
        log.warning("These images may overstate the model's robustness: %s. robench.audit says more.", some(doubts))
