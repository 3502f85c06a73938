"""An audit's adversarial images as a tensor, for a script that has its own loop."""

import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, TypedDict, Unpack

import numpy as np
import torch
from torch import Tensor, nn

import robench
from robench.auditing.audit import Auditor, audit_progress, check_request
from robench.auditing.under_test import Images, ModelUnderTest, joined
from robench.core.condition import Condition
from robench.core.errors import RobenchError, some
from robench.core.flags import ANSWERED_BY_ADAPTING
from robench.core.hashing import later_seed
from robench.core.keywords import checked_keywords, one_or_more
from robench.core.threat import Threat, threats_from
from robench.runtime.classifier import Classifier, Network, Normalisation, name_of
from robench.runtime.devices import Runtime
from robench.runtime.memory import halving_batches

log = logging.getLogger(__name__)

ModelArgument = Network | str | os.PathLike[str]


class PerturbOptions(TypedDict, total=False):
    batch_size: int | None
    device: str | torch.device | None
    precision: str | None
    eval_seed: int
    mean: Sequence[float] | None
    std: Sequence[float] | None


def perturb(
    model: ModelArgument,
    images: Tensor,
    labels: Tensor,
    *,
    eps: float | str | None = None,
    norm: str = "linf",
    patch: int | None = None,
    fast: bool = True,
    attacks: str | Sequence[str] = (),
    transfer_from: ModelArgument | Sequence[ModelArgument] = (),
    **options: Unpack[PerturbOptions],
) -> Tensor:
    """Return each image's worst case within a bound, as `audit` finds it. It needs no workspace, and stores nothing.

    It stands where a script has `AutoAttack(model, eps=eps).run_standard_evaluation(images, labels)`. Give it all the
    images at once: it batches them itself, and spends its effort on those that are nearest to being misclassified.

    Args:
        model: An `nn.Module` or any function from images to logits. As in AutoAttack, it gets the images as they
            are, so it must normalise them itself unless you give `mean` and `std`.
        images: A float tensor [N, C, H, W] in [0, 1], at the size that the model takes.
        labels: The index of each image's class among the model's outputs.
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
    checked = checked_keywords(options, PerturbOptions.__annotations__)
    if eps is None and patch is None:
        raise RobenchError("Give the bound with `eps=`, or the side of a patch with `patch=`.")
    threat, *others = threats_from(eps, norm, patch)
    if others:
        raise RobenchError("perturb takes one bound. Call it once for each.")
    targets = _checked_targets(images, labels)
    if not len(images):
        return images.clone()
    weights = next(model.parameters(), images) if isinstance(model, nn.Module) else images
    runtime = Runtime.choose(checked.get("device", weights.device), checked.get("precision"), 0, shard=False)
    normalisation = {key: checked[key] for key in ("mean", "std") if key in checked}
    sources = [transfer_from] if callable(transfer_from) else one_or_more(transfer_from)
    if normalisation and any(callable(each) and not isinstance(each, Classifier) for each in sources):
        raise RobenchError(
            "`mean=` and `std=` are the model's, and robench cannot tell what `transfer_from=` takes.\n"
            "Say so with robench.load_model(network, mean=..., std=...), which is 0 and 1 for plain pixels."
        )
    with runtime.in_force(), ExitStack() as in_use:
        pixels = images.detach().to(torch.float32, copy=images.is_inference())
        ids = [str(index) for index in range(len(images))]
        sample = Images(lambda indices: pixels[indices].to(runtime.device).contiguous(), targets, ids)
        under_test = _ready(model, normalisation, sample, runtime, in_use)
        transfers = [_ready(each, {}, sample, runtime, in_use) for each in sources]
        named = _named_attacks(one_or_more(attacks), threat)
        check_request(under_test, threat, named)
        for other in transfers:
            other.prepare_gradients()
            if other.outputs != under_test.outputs:
                raise RobenchError(f"{other.name} has {other.outputs} outputs, and the model {under_test.outputs}.")
        seed = checked.get("eval_seed", 0)
        batch_size = checked.get("batch_size") or under_test.batch_for_many_steps(runtime.default_batch(gradients=True))
        gradients = [(other.name, other.classifier) for other in transfers]

        def audit(size: int) -> Tensor:
            auditor = Auditor(
                under_test, threat, seed, fast=bool(fast), batch_size=size, attacks=named, transfer_from=gradients
            )
            return _worst_case(auditor, pixels, seed, shrunk_by=batch_size // size)

        with audit_progress(under_test, bool(fast)):
            worst = halving_batches(audit, batch_size)
    # Half precision would round the perturbations out of their bound, and float32 the values that did not change.
    return images.detach().where(worst == pixels, worst)


def _checked_targets(images: Tensor, labels: Any) -> np.ndarray:
    if not (isinstance(images, Tensor) and images.ndim == 4 and images.is_floating_point()):
        raise RobenchError("perturb takes its images as a float tensor [N, C, H, W] in [0, 1].")
    if len(images) and not (images.min() >= 0 and images.max() <= 1):
        raise RobenchError(
            f"The images range from {images.min():.3g} to {images.max():.3g}, and a bound needs pixels in [0, 1].\n"
            "Take any normalisation out, and pass its values as `mean=` and `std=`."
        )
    targets = torch.as_tensor(labels).detach().cpu()
    targets = targets[:, 0] if targets.shape[1:] == (1,) else targets
    if targets.shape != (len(images),) or (targets != targets.long()).any() or (targets < 0).any():
        raise RobenchError(f"perturb takes one class index for each of the {len(images)} images as its labels.")
    return targets.long().numpy()


def _named_attacks(names: Sequence[str], threat: Threat) -> list[Condition]:
    if not names:
        return []
    from robench.attacks.conditions import conditions_within

    return conditions_within(names, threat)


def _ready(
    model: ModelArgument, normalisation: dict[str, Any], images: Images, runtime: Runtime, in_use: ExitStack
) -> ModelUnderTest:
    """Put the model in use. It gets the images as they are, and their labels index its outputs as they are."""
    if isinstance(model, str | os.PathLike):
        model = robench.load_model(model, **normalisation)
    if not callable(model) or isinstance(model, type):
        raise RobenchError("perturb takes one model: a torch.nn.Module, or a function from images to scores.")
    classes = int(images.targets.max()) + 1
    known: dict[str, Any] = {"name": name_of(model), "widths": {classes, 1} if classes <= 2 else {classes}}
    if isinstance(model, Classifier):
        known = {"name": model.name, "widths": model.widths or known["widths"], "context": model.context}
        model, normalisation = model.network, vars(model.normalisation) | normalisation
    chosen = Normalisation(
        **{key: normalisation[key] for key in ("mean", "std", "channel_order") if key in normalisation}
    )
    classifier = Classifier(model, chosen, runtime.precision, users_code=True, **known)
    in_use.enter_context(classifier.in_use(runtime.device))
    probe = images.load(list(range(min(2, len(images)))))
    logits = classifier.settle_on(probe, [1, 3] if probe.shape[1] == 1 else [probe.shape[1]])
    if classes > logits.shape[1]:
        raise RobenchError(
            f"There is a label {classes - 1}, but {classifier.name} has outputs 0 to {logits.shape[1] - 1}."
        )
    return ModelUnderTest(classifier, images, probe, logits)


def _worst_case(auditor: Auditor, pixels: Tensor, seed: int, shrunk_by: int) -> Tensor:
    worst, records, done = pixels.clone(), [], 0
    for indices in auditor.pools(shrunk_by):
        versions, rows = auditor.attack(indices, auditor.under_test.images.load(indices), later_seed(seed, done))
        worst[indices] = versions.to(worst.device)
        records.append(rows)
        done += len(indices)
    audit, flags = auditor.verdict(joined(records))
    if doubts := [flag for flag in flags if not (audit.is_adapted and flag in ANSWERED_BY_ADAPTING)]:
        log.warning("These images may overstate the model's robustness: %s. robench.audit says more.", some(doubts))
    return worst
