"""The paper's words, for a reader who does not know it."""

from robench.reporting.terms import Term

PAPER_TERMS = (
    Term("DeiT", "A standard vision transformer, and the baseline. nano, T, S and B are ever larger sizes.", True),
    Term(
        "FDT",
        "The Foveated Dynamic Transformer, which skips most work on the image patches that it does not fixate. The "
        "number after its name, such as 0.5, is its budget: the share of patches that it was trained to fixate.",
        True,
    ),
    Term("Eff. fix.", "Effective fixation: the share of patches that a model really fixates. 1 is all of them."),
    Term(
        "Gain",
        "The change from DeiT of the same size and training, in percent of DeiT's value and not in points. "
        "Gain in Acc. averages that over every accuracy in its row. A negative gain in GMACs is a saving.",
    ),
    Term("Adv.", "The mean accuracy under the 13 attacks."),
    Term("Corr.", "The mean accuracy under 15 corruptions at 5 severities."),
    Term("Shct.", "Shortcut: the accuracy on plain images of the same model when it is trained on tinted ones."),
)
