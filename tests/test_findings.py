"""The published findings against the committed records, and the rules that give their verdicts."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import robench
from benchmarks.findings import DETECTABLE, FINDINGS, Effect, claims, verdict_on_gain, verdict_on_saving
from benchmarks.study_records import has_every_seed, unpacked
from robench.core.workspace import Workspace
from robench.results.current import read_all_sets, require_results
from tests.helpers import REPOSITORY


@pytest.fixture(scope="module")
def study():
    with unpacked() as root:
        yield root


@pytest.mark.parametrize("find", FINDINGS)
def test_the_docs_quote_the_records(study, find):
    assert find(study) in (REPOSITORY / "docs" / "findings.md").read_text()


def test_every_measured_condition_has_three_seeds(study):
    (stored_set,) = read_all_sets(Workspace.at(study))
    seeds = {}
    for identity in (result.identity for result in stored_set.results):
        cell = identity.model.run.configuration, identity.condition.label, identity.sample.digest
        seeds.setdefault(cell, set()).add(identity.model.seed)
    assert set(map(frozenset, seeds.values())) == {frozenset({0, 1, 2})}


def test_one_missing_result_leaves_a_configuration_unfinished(study):
    results = require_results("deit-nano", list(read_all_sets(Workspace.at(study))))
    assert has_every_seed(results)
    assert not has_every_seed(results[1:])


def test_the_records_hold_no_local_path(study):
    (stored_set,) = read_all_sets(Workspace.at(study))
    assert not [
        result.source for result in stored_set.results if re.search(r"""[ '"]/\w""", str(result.details.stored()))
    ]


def test_the_two_intervals_add_in_quadrature():
    row = {"n": 9, "first": 60, "second": 50, "images_low": 7, "images_high": 13, "seeds_low": 6, "seeds_high": 14}
    assert Effect.of(pd.Series(row)).cells()[3] == "+20.0% (+10.0 to +30.0)"
    assert Effect.of(pd.Series(row)).change()[3] == "+10.0 (+5.0 to +15.0)"


@pytest.mark.parametrize(
    ("fdt", "verdict"), [(121, "Refuted"), (95, "Refuted"), (123, "Supported"), (140, "Supported")]
)
def test_a_published_gain_of_27_is_refuted_only_above_the_interval(fdt, verdict):
    assert verdict_on_gain(Effect(1, fdt, 100, 5), 27) == verdict


def test_an_interval_that_holds_both_answers_decides_nothing():
    assert verdict_on_gain(Effect(1, 102, 100, 5), 3) == "Undecided"
    assert [verdict_on_saving(Effect(1, macs, 100, 2)) for macs in (65, 69, 75)] == [
        "Supported",
        "Undecided",
        "Refuted",
    ]


def test_the_detectable_effect_is_found_four_times_in_five():
    half_width = stats.norm.ppf(0.975)
    estimates = np.random.default_rng(0).normal(DETECTABLE * half_width, 1, 100_000)
    assert (estimates > half_width).mean() == pytest.approx(0.8, abs=0.005)


def test_the_verdicts_of_compare_are_those_of_the_findings(study):
    plain, tinted = (
        robench.compare(f"fdt-nano-b0.5{each}", f"deit-nano{each}", root=study) for each in ("", "-tinted")
    )
    primary = pd.concat([plain, tinted]).query("primary")
    assert dict(zip(primary["condition"], primary["verdict"], strict=True)) == {
        "clean, GMACs": "fdt-nano-b0.5 is better",
        "mean of 13 attacks": "fdt-nano-b0.5 is better",
        "mean of 75 corruption cells": "fdt-nano-b0.5 is better",
        "mean radius (linf)": "no clear difference",
        "clean": "no clear difference",
    }
    assert re.findall(r"\| (\w+) \|$", claims(study), re.MULTILINE)[1:] == [
        "Supported",
        "Supported",
        "Undecided",
        "Supported",
    ]
