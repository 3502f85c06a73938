"""Signs of gradient masking (after Athalye, Carlini and Wagner, 2018), judged from an audit's records."""

from collections.abc import Sequence

import pandas as pd

from robench.evaluation.traits import Traits
from robench.results.audit_details import Check
from robench.results.flags import MAX_P, MEANINGS, MIN_GAIN, MISSES
from robench.results.statistics import sign_test

MIN_PATHS = 3


def _broken_by_square(rows: pd.DataFrame) -> int:
    return int(rows["broken_by"].str.endswith("square").sum())


def is_unknown(rows: pd.DataFrame) -> bool:
    """Whether even the best gradient fails, so that survivors show nothing."""
    lost = rows["survives every unbounded search"].sum() >= max(2, 0.1 * rows["attacked"].sum())
    return bool(rows["correct"].any() and (lost or _broken_by_square(rows) >= max(3, 0.05 * len(rows))))


def run_checks(
    rows: pd.DataFrame, guides: Sequence[str], curve_points: int, traits: Traits, gradient_flags: Sequence[str]
) -> list[Check]:
    probed = rows[rows["attacked"]]
    count = len(probed)

    def check(name: str, flagged: bool, evidence: str, needs_images: bool = True) -> Check:
        advice = MEANINGS[name].advice
        if needs_images and not count:
            return Check(name, "n/a", "no probed image is classified correctly", advice)
        return Check(name, "flag" if flagged else "pass", evidence, advice)

    def beats(challenger: str, holder: str) -> bool:
        wins = int((probed[holder] & ~probed[challenger]).sum())
        losses = int((probed[challenger] & ~probed[holder]).sum())
        return wins - losses >= MIN_GAIN * count and sign_test(wins, losses) < MAX_P

    def left(column: str) -> int:
        return int(probed[column].sum())

    def guided(name: str, names: list[str], absent: str) -> Check:
        if not names:
            return Check(name, "n/a", absent, MEANINGS[name].advice)
        best = min((f"survives {guide}" for guide in names), key=left)
        evidence = (
            f"of {count} images, {best.removeprefix('survives ')} leaves {left(best)}, "
            f"and the same attack on the model's own gradient {left('survives many steps')}"
        )
        return check(name, any(beats(f"survives {guide}", "survives many steps") for guide in names), evidence)

    flat = left("zero_margin_gradient")
    saturated = int((probed["zero_gradient"] & ~probed["zero_margin_gradient"]).sum())
    curve = [f"survives curve {index}" for index in range(curve_points)]
    rises = any(beats(smaller, larger) for index, smaller in enumerate(curve) for larger in curve[index + 1 :])
    stays = left(curve[-1]) > 1 and left(curve[-1]) >= 0.9 * max(map(left, curve)) and left(curve[-1]) >= 0.1 * count
    square = _broken_by_square(rows)
    survivors = int(rows["correct"].sum())
    explained = rows["explained"].dropna()
    transfers = [name for name in guides if name.startswith("transfer")]
    return [
        check(
            "zero gradients",
            flat > 0.01 * count,
            f"the logits have no gradient on {flat} of {count} images",
        ),
        check(
            "saturated logits",
            saturated > 0.01 * count,
            f"cross-entropy alone has no gradient on {saturated} of {count} images; "
            f"the logits span {rows['logit_range'].median():.3g}",
        ),
        check(
            "NaN gradients",
            left("nan_gradient") > 0,
            f"the gradient is not finite on {left('nan_gradient')} of {count} images",
        ),
        check(
            "random outputs",
            not traits.deterministic,
            f"repeated passes over the same images {'agree' if traits.deterministic else 'differ'}",
            needs_images=False,
        ),
        check(
            "probabilities",
            traits.outputs == "probabilities",
            f"the outputs look like {traits.outputs}",
            needs_images=False,
        ),
        check(
            "sigmoid outputs",
            traits.outputs == "sigmoids",
            f"the outputs look like {traits.outputs}",
            needs_images=False,
        ),
        check(
            "outputs depend on the batch",
            not traits.batch_independent,
            f"an image's outputs {'stay the same' if traits.batch_independent else 'change'} beside other images",
            needs_images=False,
        ),
        Check(
            "hard steps hide the gradient",
            "n/a" if len(explained) < MIN_PATHS else "flag" if explained.median() < 0.5 else "pass",
            f"the gradient explains {explained.median():.0%} of the logits' change on {len(explained)} broken images"
            if len(explained) >= MIN_PATHS
            else "too few images were broken, or the gradient is random or not finite",
            MEANINGS["hard steps hide the gradient"].advice,
        ),
        check(
            MISSES,
            MISSES in gradient_flags and flat < count,
            "between two images, the gradient "
            + ("falls short of" if gradient_flags else "is not seen to miss any of")
            + " the logits' change",
        ),
        check(
            "one step beats many",
            beats("survives one step", "survives many steps"),
            f"of {count} images, one step leaves {left('survives one step')} and many {left('survives many steps')}",
        ),
        check(
            "black-box beats white-box",
            square >= max(2, 0.01 * len(rows)),
            f"Square, which uses no gradient, broke {square} of the {square + survivors} images that gradients left",
        ),
        guided(
            "adaptive beats white-box",
            [name for name in guides if name not in transfers],
            "the model declares no gates, and needs no repair",
        ),
        guided(
            "transfer beats white-box",
            transfers,
            "no model to transfer from was given",
        ),
        check(
            "accuracy does not fall with epsilon",
            rises or stays,
            f"of {count} images, growing epsilons leave {', '.join(str(left(column)) for column in curve)}",
        ),
        check(
            "unbounded attack fails",
            left("survives unbounded") >= max(2, 0.05 * count),
            f"{left('survives unbounded')} of {count} images survive an attack that may change every pixel freely",
        ),
    ]
