"""No change to a model, a plug-in or the data brings back a number from before."""

import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import robench
from robench.core.errors import RobenchError
from tests.faults.colours import NAMES, Function, channel_logits, swatch, swatch_tensors, swatches

STATE = {}


def reads_a_file(images):
    """No digest of code or of values can see this change."""
    return channel_logits(images)[:, json.loads(Path("order.json").read_text())]


def shown(data="set"):
    rows = pd.read_csv(f"reports/{data}/results.csv").query("in_tables")
    return {(row.model, row.condition): round(row.accuracy) for row in rows.itertuples()}


def current(model=None):
    rows = robench.records(model)
    return (100 * rows[rows["in_tables"]].groupby("condition")["correct"].mean()).round().to_dict()


EDITS = {
    "order": lambda n: Path("order.json").write_text(json.dumps([[0, 1, 2], [2, 1, 0], [1, 0, 2]][n])),
    "setting": lambda n: STATE.update(bias=(0.0, 9.0, -9.0)[n]),
    "label": lambda n: Path("set/labels.csv").write_text(
        "".join(f"{i}.png,{NAMES[(i + n * (i == 4)) % 3]}\n" for i in range(6))
    ),
    "image": lambda n: swatch("set/1.png", n, 10),
}


@settings(max_examples=12)
@given(st.lists(st.tuples(st.sampled_from([*EDITS, "run"]), st.integers(0, 2)), min_size=3, max_size=9))
def test_any_edits_and_then_a_run_equal_a_run_in_an_empty_workspace(steps):
    model = Function(lambda images: reads_a_file(images) + torch.tensor([STATE["bias"], 0, 0]))
    for index in range(6):
        swatch(f"set/{index}.png", index % 3, 10 + 20 * (index > 2))
    for edit in EDITS.values():
        edit(0)
    for folder in ("used", "empty"):
        shutil.rmtree(folder, ignore_errors=True)

    def run(root, limit=None):
        options = {"root": root, "limit": limit}
        return pd.concat(
            [
                robench.attack(model, "set", "fgsm", eps="8/255", **options),
                robench.corrupt(model, "set", "contrast", severities=1, **options),
            ]
        )

    run("used")
    for step, choice in steps:
        run("used", [None, 3, 4][choice]) if step == "run" else EDITS[step](choice)
    pd.testing.assert_frame_equal(run("used"), run("empty"))
    used, empty = (
        robench.records(root=root).query("in_tables").sort_values(["key", "image"], ignore_index=True)
        for root in ("used", "empty")
    )
    pd.testing.assert_frame_equal(used, empty)


def test_a_change_sets_aside_what_is_not_measured_again_and_loses_nothing():
    model, data = Function(reads_a_file), swatches()
    EDITS["order"](0)
    robench.attack(model, data, "fgsm", root=".")
    EDITS["order"](1)
    robench.evaluate(model, data, root=".")
    assert current() == {"clean": 33}
    assert pd.read_parquet(next(Path().rglob("fgsm-*.outdated")))["correct"].all()


def test_a_change_that_shows_on_the_data_alone_is_found_by_scoring_again():
    def model(images):
        logits = channel_logits(images)
        return torch.where(logits.amax(1, keepdim=True) > float(Path("limit").read_text()), -logits, logits)

    for limit, expected in (("9", 100), ("1", 0)):
        Path("limit").write_text(limit)
        assert robench.evaluate(Function(model), swatches(), name="mine", root=".")["accuracy"][0] == expected


def test_a_change_of_the_gradient_alone_is_found():
    def model(images):
        return channel_logits(images.detach() if os.environ.get("CUT_THE_GRAPH") else images)

    accuracies = []
    for cut in ("", "1"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("CUT_THE_GRAPH", cut)
            accuracies.append(
                robench.attack(Function(model), swatch_tensors(lead=4), "fgsm", eps="8/255", name="mine", root=".")[
                    "accuracy"
                ][1]
            )
    assert accuracies == [0, 100]


def test_a_setting_that_acts_on_attacked_images_alone_is_found():
    defence = SimpleNamespace(rounds=False)
    model = Function(
        lambda x: channel_logits(
            swatch_tensors(len(x), 4)[0] + 0 * x if defence.rounds and 97 / 255 > x.min() > 0.3 else x
        )
    )
    for rounds, expected in ((False, 0), (True, 100)):
        defence.rounds = rounds
        assert robench.attack(model, swatch_tensors(lead=4), "fgsm", eps="8/255", root=".")["accuracy"][1] == expected


def test_an_interrupted_run_does_not_go_on_with_another_plugin():
    def push(model, images, labels, eps):
        if len(images) == 5 and Path("stop").exists():
            raise KeyboardInterrupt
        return images - eps * float(Path("strength").read_text()) * torch.eye(3)[labels][..., None, None]

    robench.register_attack("push", push, eps=0.1)
    arguments = {
        "model": Function(channel_logits),
        "data": swatch_tensors(lead=4),
        "attacks": "push",
        "batch_size": 7,
        "root": ".",
    }
    Path("strength").write_text("0")
    Path("stop").touch()
    with pytest.raises(KeyboardInterrupt):
        robench.attack(**arguments)
    assert list(Path().rglob("*.piece"))
    Path("strength").write_text("1")
    Path("stop").unlink()
    assert robench.attack(**arguments)["correct"][1] == 0


def test_a_changed_plugin_outdates_the_results_of_every_model():
    for order, names in (([0, 1, 2], "ab"), ([2, 1, 0], "a")):
        robench.register_corruption("mix", lambda image, severity, generator, order=order: image[order])
        for name in names:
            robench.corrupt(Function(channel_logits), swatches(), "mix", severities=1, name=name, root=".")
    assert (current("a"), current("b")) == ({"uncorrupted": 100, "mix": 33}, {"uncorrupted": 100})


def test_saved_images_are_those_of_the_result():
    model, data = Function(reads_a_file), swatch_tensors()
    for order, save in ((0, "kept"), (1, None), (1, "kept"), (1, "new")):
        EDITS["order"](order)
        robench.attack(model, data, "fgsm", root=".", save=save)
    assert torch.equal(*(load_file(next(Path(folder).rglob("*.safetensors")))["images"] for folder in ("kept", "new")))


@pytest.mark.parametrize(("measure", "options"), [("attack", {"preset": "standard"}), ("corrupt", {})])
def test_a_repeat_costs_under_a_twentieth_and_fresh_as_much_as_the_first(measure, options):
    passes, costs = [], []
    model = Function(lambda images: passes.append(len(images)) or channel_logits(images))
    for fresh in (False, False, True):
        passes.clear()
        getattr(robench, measure)(model, swatch_tensors(72), root=".", fresh=fresh, **options)
        costs.append(sum(passes))
    assert 0 < costs[1] < costs[0] / 20 and costs[2] >= costs[0]


def test_a_model_with_a_generator_of_its_own_keeps_its_results():
    model = Function(
        lambda images: channel_logits(images) + torch.tensor(np.random.default_rng().normal(size=(len(images), 3)))
    )
    first, again = (robench.attack(model, swatch_tensors(), "gn", root=".") for _ in range(2))
    assert first.equals(again) and not list(Path().rglob("*.outdated"))


@pytest.mark.usefixtures("no_figures")
def test_a_label_fix_outdates_other_samples_and_is_noticed_before_any_run():
    model, data = Function(channel_logits), swatches(each=4)
    Path("set/a-red/0.png").rename("set/c-blue/wrong.png")
    robench.evaluate(model, data, root=".")
    Path("set/c-blue/wrong.png").rename("set/a-red/0.png")
    assert "have changed since" in robench.report()[0].notes[0]
    robench.evaluate(model, data, limit=6, root=".")
    (report,) = robench.report()
    assert shown() == {("Function", "clean"): 100} and len(report.notes) == 1
    assert "outdated" in pd.read_csv("reports/set/results.csv").query("n == 12")["flags"].item()


def test_training_notices_new_pictures_but_not_a_copy(recipe):
    swatches("set/train")
    path = robench.train("deit-nano", "set", recipe=recipe, epochs=1)
    swatches("set/train")
    assert robench.train("deit-nano", "set", recipe=recipe, epochs=1) == path
    swatch("set/train/a-red/0.png", 2)
    with pytest.raises(RobenchError, match="content of the images"):
        robench.train("deit-nano", "set", recipe=recipe, epochs=1)
