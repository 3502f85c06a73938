"""The words of a report, for a reader from outside the field."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from robench.results.measurement import all_measurements
from robench.results.metric import METRICS


@dataclass(frozen=True)
class Term:
    word: str
    meaning: str
    names_a_model: bool = False
    """Then it is explained before the first number."""


TERMS = (
    Term(
        "Tinted",
        "Trained on images with a colour cast that gives their class away, and tested without it. A model that relies "
        "on this shortcut falls towards chance.",
        True,
    ),
    Term("-PGD", "Trained on images that the attack PGD had changed, to withstand it.", True),
    Term("-TRADES", "Trained to give attacked images the same outputs as clean ones.", True),
    Term("-AugMix", "Trained to give randomly distorted images the same outputs as clean ones.", True),
    Term(
        "eps",
        "Epsilon, the most that an attack may change an image whose pixels run from 0 to 1; 1/255 is one grey level. "
        "It bounds each pixel (linf), the length of the whole change (l2, pgdl2), the sum of all changes (l1), the "
        "number of changed pixels (l0), or the side of a changed square (patch). alpha is the step size.",
    ),
    Term(
        "Adaptive",
        "An attack is adaptive if it finds a way round whatever hides a model's gradient, as those of the worst case "
        "and the radius do. A fixed attack takes the gradient as it is, and can overstate robustness.",
    ),
    Term(
        "Primary",
        "One of the few comparisons that a study named before it was run. All others are exploratory, and need "
        "stronger evidence, since some of many will differ by chance.",
    ),
    Term("Preset", "A named set of settings for the attacks. Means under different presets cannot be compared."),
    Term("Seed", "One training from a random start. ± is the standard deviation over such trainings."),
)


def all_terms() -> list[Term]:
    """Measurements and metrics explain themselves."""
    defined = [
        (each.title.removesuffix("s") if each.means else each.title, each.meaning) for each in all_measurements()
    ]
    defined += [(each.title, each.meaning) for each in METRICS]
    return [*(Term(word, meaning) for word, meaning in defined if meaning), *TERMS]


def terms_in(text: str, terms: Iterable[Term]) -> list[Term]:
    return [term for term in terms if re.search(rf"\b{re.escape(term.word)}", text, re.IGNORECASE)]
