"""The 13 attacks of torchattacks, with their traps handled.

`settings` are the defaults of its release 3.5.1. The preset `paper` has those of 3.2, which fit the FDT paper's
Table 5, and that paper's epsilon for PGD.

That paper uses torchattacks' defaults, and names no release. They changed in 3.3.0, and the order of its Table 5 (FGSM
far weaker than FFGSM and RFGSM) fits the older ones.

Under the same seed each attack returns the images of plain torchattacks, with these exceptions:

- CW there masks logits by multiplying with 0, and fails when the runner-up is negative. Here the margin is exact.
- APGD and APGDT there reseed the global generator with 0. Here each batch has its own seed, the first being
  `eval_seed`, and the caller's generators are restored.
- APGDT there assumes 10 classes. Here it takes min(9, K - 1) targets. Below 4 classes it is skipped, and the mean says
  so.
- A zero or NaN gradient flags the result if such an image survives. A model without a gradient counts as having zero.
- A random model is scored on a draw that the attack has not seen.
- The model's mode, buffers and `requires_grad` are restored.

Random starts and CW's early stop depend on the batch, so the batch size is part of an attack's identity. Weights are
frozen, and on a deterministic model EOTPGD takes one sample and the attacks share their pass over the clean images.
None of that changes an image. Misclassified images are attacked too, since gn and tpgd turn some of them right. On a
GPU, APGDT pools what is left of four batches, with each image's own start. CW always runs whole batches.
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from robench.attacks.definition import ATTACKS, Attack, Problem, Search
from robench.core.condition import STOP_EARLY, Settings

MAX_TARGETS = 9  # target classes for each image, as in AutoAttack
FROM_RANDOM_START = 1.75  # as in the PGD of Madry et al. (2018): 7 steps of 2/255 for 8/255
ONE_STEP = {"eps": 8 / 255}
TEN_STEPS = {"eps": 8 / 255, "alpha": 2 / 255, "steps": 10}


def _class_called(name: str) -> type:
    """Return robench's variant of that name, or else torchattacks' class. Both are slow to import."""
    import torchattacks

    from robench.attacks import torchattacks_variants

    return getattr(torchattacks_variants, name, None) or getattr(torchattacks, name)


def plain(kind: str) -> Search:
    """Return a search that runs this class of torchattacks as it is."""

    def search(problem: Problem, settings: Settings) -> Tensor:
        attack = _class_called(kind)(problem.model, **settings)
        if problem.targets is None:
            return attack(problem.images, problem.labels)
        attack.set_mode_targeted_by_label(quiet=True)
        return attack(problem.images, problem.targets)

    return search


def reseeding(kind: str) -> Search:
    """Return a search that passes the seed on, for a class that would reseed the global generator with 0."""
    return lambda problem, settings: plain(kind)(problem, {**settings, "seed": problem.seed})


def with_targets(kind: str) -> Search:
    """Return a search that also passes the number of classes on, for a class that would assume 10."""
    return lambda problem, settings: reseeding(kind)(
        problem, {**settings, "n_classes": min(MAX_TARGETS + 1, problem.classes)}
    )


def apgdt_in_a_pool(problems: Sequence[Problem], settings: Settings) -> list[Tensor]:
    from robench.attacks.torchattacks_variants import pooled_apgdt

    kind = _class_called("EarlyAPGDT" if settings.get(STOP_EARLY) else "APGDT")
    first = problems[0]
    classes = min(MAX_TARGETS + 1, first.classes)
    return pooled_apgdt(kind(first.model, eps=settings["eps"], steps=settings["steps"], n_classes=classes), problems)


def pgd(problem: Problem, settings: Settings) -> Tensor:
    kind = "EOTPGD" if "eot_iter" in settings else "PGD"
    return plain(kind)(problem, settings)


def without_eot(name: str) -> Callable[[Settings], tuple[str, Settings]]:
    """Return what an attack comes down to on a deterministic model, whose gradients need no averaging."""
    return lambda settings: (name, {key: value for key, value in settings.items() if key != "eot_iter"})


ATTACKS.add(Attack("fgsm", plain("FGSM"), ONE_STEP, {"paper": {"eps": 0.007}}, can_target=True, starts_clean=True))
ATTACKS.add(Attack("ffgsm", plain("FFGSM"), ONE_STEP | {"alpha": 10 / 255}, can_target=True, can_restart=True))
ATTACKS.add(
    Attack(
        "bim",
        plain("BIM"),
        TEN_STEPS,
        {"paper": {"eps": 4 / 255, "alpha": 1 / 255, "steps": 5}},
        reach=1,
        can_target=True,
        starts_clean=True,
    )
)
ATTACKS.add(
    Attack(
        "pgd",
        pgd,
        TEN_STEPS,
        {"paper": {"eps": 0.1, "steps": 40}},
        if_deterministic=without_eot("pgd"),
        can_average=True,
        reach=FROM_RANDOM_START,
        can_restart=True,
        can_target=True,
    )
)
ATTACKS.add(
    Attack(
        "mifgsm",
        plain("MIFGSM"),
        TEN_STEPS | {"decay": 1.0},
        {"paper": {"steps": 5}},
        reach=1,
        can_target=True,
        starts_clean=True,
    )
)
ATTACKS.add(
    Attack(
        "rfgsm",
        plain("RFGSM"),
        TEN_STEPS,
        {"paper": {"eps": 16 / 255, "alpha": 8 / 255, "steps": 1}},
        reach=FROM_RANDOM_START,
        can_restart=True,
        can_target=True,
    )
)
ATTACKS.add(
    Attack(
        "apgd",
        reseeding("APGD"),
        ONE_STEP | {"steps": 10},
        {"paper": {"steps": 100}},
        starts_clean=True,
        can_restart=True,
        can_average=True,
        if_deterministic=without_eot("apgd"),
        stopping_early=reseeding("EarlyAPGD"),
    )
)
ATTACKS.add(Attack("gn", plain("GN"), {"std": 0.1}, norm=None, uses_gradients=False, passes_per_step=0))
ATTACKS.add(
    Attack(
        "tpgd",
        plain("TPGD"),
        TEN_STEPS,
        {"paper": {"steps": 7}},
        reach=1,
        can_restart=True,
        starts_clean=True,
    )
)
ATTACKS.add(
    Attack(
        "pgdl2",
        plain("PGDL2"),
        {"eps": 1.0, "alpha": 0.2, "steps": 10},
        {"paper": {"steps": 40}},
        norm="l2",
        reach=FROM_RANDOM_START,
        can_restart=True,
        can_target=True,
    )
)
ATTACKS.add(
    Attack(
        "eotpgd",
        plain("EOTPGD"),
        TEN_STEPS | {"eot_iter": 2},
        {"paper": {"eps": 0.3, "steps": 40, "eot_iter": 10}},
        if_deterministic=without_eot("pgd"),
        can_average=True,
        reach=FROM_RANDOM_START,
        can_restart=True,
        can_target=True,
    )
)
ATTACKS.add(
    Attack(
        "cw",
        plain("ShiftInvariantCW"),
        {"c": 1, "kappa": 0, "steps": 50, "lr": 0.01},
        {"paper": {"c": 1e-4, "steps": 1000}},
        norm=None,
        passes_per_step=0.5,  # it usually converges about halfway
        stopping_early=plain("EarlyCW"),
        can_target=True,
    )
)
ATTACKS.add(
    Attack(
        "apgdt",
        with_targets("APGDT"),
        ONE_STEP | {"steps": 10},
        {"paper": {"steps": 100}},
        min_classes=4,
        starts_clean=True,
        can_restart=True,
        can_average=True,
        if_deterministic=without_eot("apgdt"),
        passes_per_step=2,  # the first or second of nine target classes usually succeeds
        stopping_early=with_targets("EarlyAPGDT"),
        pooled=apgdt_in_a_pool,
    )
)
