"""The words of a report, for a reader from outside the field."""

import re
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Term:
    word: str
    meaning: str
    names_a_model: bool = False
    """Then it is explained before the first number."""


TERMS = (
    Term("Clean", "Images as they are, with no attack or corruption."),
    Term("Attack", "A search for a small change to an image that makes the model get it wrong."),
    Term("Corruption", "Natural damage such as noise, blur or fog, at a severity from 1 (mild) to 5."),
    Term(
        "Tinted",
        "Trained on images with a colour cast that gives their class away, and tested without it. A model that relies "
        "on this shortcut falls towards chance.",
        True,
    ),
    Term(
        "Worst case",
        "The share of images that survive every attack of an audit, AutoAttack among them. It is an upper bound: a "
        "better attack can only lower it.",
    ),
    Term("-PGD", "Trained on images that the attack PGD had changed, to withstand it.", True),
    Term("-TRADES", "Trained to give attacked images the same outputs as clean ones.", True),
    Term("-AugMix", "Trained to give randomly distorted images the same outputs as clean ones.", True),
    Term("Radius", "The size of the smallest change that was found to break an image. Larger is more robust."),
    Term(
        "eps",
        "Epsilon, the most that an attack may change an image whose pixels run from 0 to 1; 1/255 is one grey level. "
        "It bounds each pixel (linf) or, for pgdl2 and l2, the length of the whole change. alpha is the step size.",
    ),
    Term("Preset", "A named set of settings for the attacks. Means under different presets cannot be compared."),
    Term("GMACs", "Billions of multiply-accumulate operations for one image. Fewer is cheaper."),
    Term("Fixation", "The share of an image's patches on which a model with gates does its full work."),
    Term("Seed", "One training from a random start. ± is the standard deviation over such trainings."),
    Term("mCE", "Mean corruption error, relative to AlexNet's, which is 100. Lower is better."),
)


def terms_in(text: str, terms: Iterable[Term]) -> list[Term]:
    return [term for term in terms if re.search(rf"\b{re.escape(term.word)}", text, re.IGNORECASE)]
