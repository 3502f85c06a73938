"""The report of a user's own models: its opening, its confusions, and what it keeps to itself."""

import re
from html import unescape
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import robench
from robench.core.condition import CLEAN, Condition
from tests.faults.colours import NAMES, channel_logits, swatch
from tests.helpers import attack_condition, corruption_condition, first_right, store_result

pytestmark = pytest.mark.usefixtures("no_figures")
CLASSES = np.array(["ant", "bee", "cat", "dog"])
LABELS = np.arange(200) % 4


def store(model, condition, predictions, **options):
    columns = {"label": LABELS, "prediction": predictions, "class": CLASSES[LABELS]}
    store_result(".", model, condition, predictions == LABELS, classes=4, **columns, **options)


def opening():
    paragraphs = re.search(r'id="opening">(.*?)</div>', robench.report()[0].page.read_text())[1]
    return unescape(re.sub("</?p>", "", paragraphs)).strip()


def test_it_opens_with_who_holds_up_and_where_each_is_weak_and_has_the_confusions():
    for model, wrong in {"old": 10, "new": 12}.items():
        store(model, CLEAN, np.where((LABELS == 1) & first_right(4 * wrong, 200), 3, LABELS))
        store(model, corruption_condition("fog", 1), LABELS)
        store(model, corruption_condition("fog", 5), np.where(first_right(160 * (model == "new"), 200), 2, LABELS))
        store(model, attack_condition("pgd"), np.where(LABELS == 0, 1, LABELS))
    best, new, old = re.split(r"(?<=\))\. ", opening())
    assert best.startswith("old holds up best: old leads over 2 corruption cells (100.0% against 70.0% for new)")
    assert "no clear leader on clean images" in best
    assert "fog 5 (40.0%, where it calls 85% of all images cat)" in new and "class bee (80.0% of 50" in old
    rows = pd.read_csv("reports/set/confusions.csv").query("model == 'new'").set_index(["condition", "confusion"])
    assert rows["mean"]["clean"].to_dict() == {"bee → dog": 24} and rows["mean"]["under attack", "ant → bee"] == 100
    assert rows.loc[("under corruption", "dog → cat"), ["mean", "most under"]].tolist() == [40, "fog 5"]


def test_the_weakest_spot_may_be_the_only_result_of_its_kind():
    for severity, right in ((1, 180), (5, 120)):
        store("net", corruption_condition("fog", severity), np.where(first_right(right, 200), LABELS, (LABELS + 1) % 4))
    store("net", Condition("spatial", "spatial", settings={"angles": 3, "shifts": 3}), (LABELS + 1) % 4)
    assert "net is weakest in the test 'Rotated and shifted' (0.0%) and under fog 5 (60.0%)." in opening()


def test_a_flagged_number_does_not_hold_up_best():
    store("honest", attack_condition("pgd"), np.where(LABELS == 0, LABELS, 0))
    store("masked", attack_condition("pgd"), LABELS, flags=["zero gradients"])
    assert opening().startswith("No model is shown to hold up best: flagged numbers are not ranked (masked")


def test_the_paper_appears_only_when_asked_for_and_leaves_no_file_behind():
    for condition in (CLEAN, attack_condition("pgd", "standard"), corruption_condition("fog", 1)):
        store("net", condition, LABELS)
    assert robench.report(paper=True)[0].page.with_name("table8.tex").exists()
    (report,) = robench.report()
    assert not re.search("FDT|DeiT|[Tt]inted|Table [0-9]", report.page.read_text() + report.summary)
    written = {path.stem for path in report.page.parent.glob("[!.]*")}
    assert written == {"index", "results", "leaderboard", "attacks", "corruptions"}
    assert report.tables["leaderboard"]["column"].tolist() == ["Clean", "pgd", "fog 1", "GMACs"]


def test_photos_and_file_names_are_there_only_when_asked_for(tmp_path):
    rows = [(tmp_path / f"photos/secret{index}.png", NAMES[index % 3]) for index in range(9)]
    for index, (path, _) in enumerate(rows):
        swatch(path, (index + (index == 4)) % 3, 60 + index)
    pd.DataFrame(rows, columns=["file", "label"]).to_csv("photos/labels.csv", index=False)
    robench.evaluate(channel_logits, "photos", root=".")

    def everything():
        return "".join(path.read_text() for path in Path("reports/photos").glob("[!.]*"))

    robench.report(images=True)
    listed = pd.read_csv("reports/photos/wrong_images.csv")[["file", "class", "predicted_class"]]
    assert listed.to_numpy().tolist() == [["secret4.png", "b-green", "c-blue"]]
    assert everything().count("data:image/jpeg") == 1 and tmp_path.name not in everything()
    robench.report()
    assert "secret" not in everything() and "image/jpeg" not in everything() and "--images" in everything()
