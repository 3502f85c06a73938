"""The measurements as Python functions. Each returns one row for each model and condition."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Unpack

import pandas as pd

from robench.api.shared_arguments import with_shared_arguments
from robench.core.errors import RobenchError
from robench.core.keywords import checked_keywords, settings_of
from robench.core.workspace import PathLike
from robench.evaluation.options import Options
from robench.evaluation.setup import Setup
from robench.models.loading import Models
from robench.results.gate import Gate
from robench.results.measurement import MEASUREMENTS, Measurement


def measure(name: str, model: Models, data: Any, options: Mapping[str, Any], **settings: Any) -> pd.DataFrame:
    """Run the registered measurement `name` with its own `settings` and the `options` that all share."""
    measurement = MEASUREMENTS[name]
    own_keywords = [each.name for each in settings_of(measurement.settings)]
    checked: Options = checked_keywords(options, [*Options.__annotations__, *own_keywords])
    if checked.get("per_class") and "correct" not in measurement.columns:
        raise RobenchError("`per_class=True` is for accuracies. robench.records has each image's values and class.")
    gate = Gate.parse(checked.get("fail_under"), checked.get("fail_on_flag"))
    chosen = measurement.settings(**settings)
    measurement.check(chosen)

    setup = Setup(model, data, checked)
    rows = setup.summary(measurement.measure(setup, chosen))
    gate.enforce(rows)
    return rows


def function_for(measurement: Measurement) -> Callable[..., pd.DataFrame]:
    """Build the function of a measurement that has none written out below, such as a plug-in."""
    declared = settings_of(measurement.settings)

    def function(model: Models, data: Any = None, **keywords: Any) -> pd.DataFrame:
        settings = {each.name: keywords.pop(each.name) for each in declared if each.name in keywords}
        return measure(measurement.name, model, data, keywords, **settings)

    arguments = "".join(f"        {each.name}: {each.help} Default: {each.default!r}.\n" for each in declared)
    function.__name__ = function.__qualname__ = measurement.name
    function.__doc__ = (
        f"{measurement.__doc__}\n\n    Args:\n        MODEL_AND_DATA\n{arguments}        SHARED_OPTIONS\n"
    )
    return with_shared_arguments(function)


@with_shared_arguments
def evaluate(model: Models, data: Any = None, **options: Unpack[Options]) -> pd.DataFrame:
    """Measure the accuracy on clean images, and what an image costs.

    Args:
        MODEL_AND_DATA
        SHARED_OPTIONS

    Returns:
        One row for each model.
        SHARED_COLUMNS

    Example:
        >>> import robench, torch
        >>> images = torch.rand(50, 3, 1, 1, generator=torch.Generator().manual_seed(0))
        >>> labels = images.flatten(1).argmax(dim=1)  # the brightest channel
        >>> robench.evaluate(torch.nn.Flatten(), (images, labels))[["n", "accuracy"]]
            n  accuracy
        0  50     100.0
    """
    return measure("evaluate", model, data, options)


@with_shared_arguments
def attack(
    model: Models,
    data: Any = None,
    attacks: str | Iterable[str] = "all",
    *,
    preset: str = "paper",
    eps: float | str | Sequence[float | str] | None = None,
    steps: int | None = None,
    alpha: float | str | None = None,
    norm: str | None = None,
    restarts: int | None = None,
    eot: int | None = None,
    queries: int | None = None,
    stop_early: bool = False,
    save: PathLike | None = None,
    targeted: bool = False,
    transfer_from: Models = (),
    **options: Unpack[Options],
) -> pd.DataFrame:
    """Measure the accuracy under named adversarial attacks. For a worst case, use `audit`.

    Args:
        MODEL_AND_DATA
        attacks: One or more names, such as "pgd" or "autoattack". "all" is the 13 standard attacks.
        preset: Their settings: "paper" for those inferred from the FDT paper, or "standard" for the customary ones.
        eps: Overrides the bound, as a number or as in "2/255". The step size follows it. Several give a row each.
        steps: Overrides the number of steps.
        alpha: Overrides the step size.
        norm: "linf", "l2" or "l1", for "autoattack" and "square".
        restarts: How many random starts an image must survive.
        eot: Over how many draws of a random model each gradient is averaged (expectation over transformation).
        queries: The most that "square" may spend on an image. `robench.records` has how many each one took.
        stop_early: APGD, APGDT and CW end once images are misclassified. The accuracy stays the same.
        save: A folder in which to keep the adversarial images, as float32.
        targeted: Aim each image at a random other class. The column `target_success` says how many get there.
        transfer_from: Make the attacks on each of these models instead, and score them on `model`.
        SHARED_OPTIONS

    Returns:
        For each model, a row with the clean accuracy on the same images, and then one for each attack.
        SHARED_COLUMNS

    Example:
        >>> import robench, torch
        >>> images = torch.rand(50, 3, 1, 1, generator=torch.Generator().manual_seed(0))
        >>> labels = images.flatten(1).argmax(dim=1)  # the brightest channel
        >>> rows = robench.attack(torch.nn.Flatten(), (images, labels), "pgd", eps=["8/255", 0.6])
        >>> rows["condition"].tolist(), float(rows["accuracy"].iloc[-1])
        (['clean', 'pgd', 'pgd'], 0.0)
    """
    return measure(
        "attack",
        model,
        data,
        options,
        attacks=attacks,
        preset=preset,
        eps=eps,
        steps=steps,
        alpha=alpha,
        norm=norm,
        restarts=restarts,
        eot=eot,
        queries=queries,
        stop_early=stop_early,
        save=save,
        targeted=targeted,
        transfer_from=transfer_from,
    )


@with_shared_arguments
def corrupt(
    model: Models,
    data: Any = None,
    corruptions: str | Iterable[str] = "all",
    *,
    severities: int | Iterable[int] | None = None,
    flavor: str | None = None,
    **options: Unpack[Options],
) -> pd.DataFrame:
    """Measure the accuracy under common corruptions. Data that is corrupted already is scored as it is.

    Args:
        MODEL_AND_DATA
        corruptions: One or more names, such as "fog", or families, such as "noise". "all" is the 15 of ImageNet-C.
        severities: One or more of 1 to 5. By default all five.
        flavor: Whose parameters to use. By default small images get "cifar-10-c" or "tiny-imagenet-c", and others
            "imagenet-c". "imagecorruptions" is that package's.
        SHARED_OPTIONS

    Returns:
        For each model, a row for severity 0 (the same crop, untouched), and one for each corruption and severity.
        SHARED_COLUMNS

    Example:
        >>> import robench, torch
        >>> colours = torch.rand(20, 3, 1, 1, generator=torch.Generator().manual_seed(0))
        >>> model = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
        >>> data = colours.expand(-1, -1, 32, 32), colours.flatten(1).argmax(dim=1)
        >>> robench.corrupt(model, data, "contrast", severities=[1, 5])["severity"].tolist()
        [0, 1, 5]
    """
    return measure("corrupt", model, data, options, corruptions=corruptions, severities=severities, flavor=flavor)


@with_shared_arguments
def audit(
    model: Models,
    data: Any = None,
    *,
    eps: float | str | Sequence[float | str] | None = None,
    norm: str = "linf",
    patch: int | Sequence[int] | None = None,
    attacks: str | Sequence[str] = (),
    transfer_from: Models = (),
    fast: bool = False,
    save: PathLike | None = None,
    **options: Unpack[Options],
) -> pd.DataFrame:
    """Measure the worst-case accuracy under a threat model, and check for gradient masking.

    Args:
        MODEL_AND_DATA
        eps: The bound, as a number or as in "8/255". By default 4/255 for "linf", and 0.5 for "l2". Several give a
            row each, and an image that is broken at one stays broken at the larger ones.
        norm: How the size of a perturbation is measured: "linf", "l2", "l1", or "l0", which counts pixels.
        patch: In place of `eps` and `norm`: the side, in pixels, of a square that may hold anything, anywhere.
        attacks: The names of further attacks to run within the bound. They may be plug-ins.
        transfer_from: Further models whose gradients the attacks may use.
        fast: Run AutoAttack only if a quick check of the search gives cause, and then on the nearest survivors.
        save: A folder in which to keep each image's worst case, as float32. A stored audit is then measured again.
        SHARED_OPTIONS

    Returns:
        One row for each model and bound, whose `accuracy` is the worst case. `stages` says how many images each attack
        removed, and `method` describes the attacks in a sentence. `checks` has the verdict of each check for gradient
        masking. `adapted` is true if a surrogate got round all that they found, and `unknown` if no gradient worked.
        `lowered_by` names the stored attacks that broke further images within the bound.
        SHARED_COLUMNS

    Example:
        >>> import robench, torch
        >>> images = torch.tensor([[0.9, 0.1, 0.1], [0.1, 0.5, 0.45]]).view(2, 3, 1, 1)
        >>> labels = torch.tensor([0, 1])  # the brightest channel
        >>> robench.audit(torch.nn.Flatten(), (images, labels), eps=0.1, fast=True)[["clean_accuracy", "accuracy"]]
           clean_accuracy  accuracy
        0           100.0      50.0
    """
    return measure(
        "audit",
        model,
        data,
        options,
        eps=eps,
        norm=norm,
        patch=patch,
        attacks=attacks,
        transfer_from=transfer_from,
        fast=fast,
        save=save,
    )


@with_shared_arguments
def radius(
    model: Models, data: Any = None, *, norm: str = "linf", own_gradients: bool = False, **options: Unpack[Options]
) -> pd.DataFrame:
    """Find each image's smallest adversarial perturbation, which gives the accuracy at every bound.

    Args:
        MODEL_AND_DATA
        norm: How the size of a perturbation is measured: "linf", "l2", "l1", "l0" or "patch".
        own_gradients: Follow only the model's own gradient, and none of the audit's adaptive ones.
        SHARED_OPTIONS

    Returns:
        One row for each model. `median_radius` lies between `median_low` and `median_high` with 95% confidence, and
        counts a misclassified image as 0. `curve` lists pairs of a bound and the accuracy there. `accuracy` is the
        clean one.
        SHARED_COLUMNS

    Example:
        >>> import robench, torch
        >>> images = torch.tensor([[0.8, 0.2, 0.0], [0.2, 0.6, 0.0], [0.0, 0.4, 0.6]]).view(3, 3, 1, 1)
        >>> rows = robench.radius(torch.nn.Flatten(), (images, torch.arange(3)))
        >>> round(float(rows["median_radius"][0]), 2)  # half the gap between the two brightest channels
        0.2
    """
    return measure("radius", model, data, options, norm=norm, own_gradients=own_gradients)


@with_shared_arguments
def certify(
    model: Models,
    data: Any = None,
    *,
    sigma: float | str | None = None,
    samples: int = 100_000,
    alpha: float = 0.001,
    **options: Unpack[Options],
) -> pd.DataFrame:
    """Certify each image's L2 radius by randomised smoothing (Cohen et al., 2019).

    The guarantee is for the smoothed classifier, which predicts the class that the model gives most often under
    Gaussian noise. It is not for the model itself. `train(..., noise=sigma)` trains a model for this.

    Args:
        MODEL_AND_DATA
        sigma: The standard deviation of the noise, on pixels in [0, 1]. It is required.
        samples: The draws from which each image's bound is estimated. 100 others select its class.
        alpha: The chance that one image's certificate is wrong.
        SHARED_OPTIONS

    Returns:
        One row for each model. `accuracy` is the smoothed classifier's, and `abstained` the percentage of images on
        which it abstains. `curve` lists pairs of a radius and the certified accuracy there. `median_radius` counts an
        image that is wrong or abstains as 0, and no radius can exceed `largest_radius`.
        SHARED_COLUMNS

    Example:
        >>> import robench, torch
        >>> images = torch.tensor([[0.9, 0.1], [0.1, 0.9]]).view(2, 1, 1, 2)  # 0.57 from the boundary
        >>> rows = robench.certify(torch.nn.Flatten(), (images, torch.arange(2)), sigma=0.5, samples=10_000)
        >>> bool(0.5 < rows["median_radius"][0] < 0.57)
        True
    """
    return measure("certify", model, data, options, sigma=sigma, samples=samples, alpha=alpha)
