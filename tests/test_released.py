"""Programs written against a release keep working.

tests/released holds the part of its `surface.describe()` that its docs show.
"""

import json
import re

import pytest

import robench
from robench.results import provenance
from tests import surface
from tests.helpers import REPOSITORY, json_of, labelled_by, robench_cli, small_cnn


@pytest.mark.parametrize("release", sorted(REPOSITORY.glob("tests/released/*.json")), ids=lambda path: path.stem)
def test_every_command_flag_name_and_keyword_is_still_there(release):
    now = surface.describe()
    for name, parameters in json.loads(release.read_text()).items():
        assert name in now
        for parameter, facts in parameters.items():
            assert set(filter(None, facts.split(" | "))) <= set(now[name][parameter].split(" | ")), (name, parameter)
        added = {parameter: facts for parameter, facts in now[name].items() if parameter not in parameters}
        assert all("optional" in facts for facts in added.values()), (name, added)


def test_the_package_the_changelog_and_the_citation_name_one_release():
    version, date = re.search(r"^## (\d\S+) - (\S+)$", (REPOSITORY / "CHANGELOG.md").read_text(), re.MULTILINE).groups()
    assert f"\nversion: {version}\ndate-released: {date}\n" in (REPOSITORY / "CITATION.cff").read_text()
    assert robench_cli("--version").stdout.split()[-1] == version


@pytest.mark.parametrize(("recorded", "shown"), [("0.1.0", "0.3.0 or earlier"), ("0.3.9", "0.3.9")])
def test_a_result_names_its_release_and_a_later_one_reuses_it(monkeypatch, recorded, shown):
    data = labelled_by(network := small_cnn().eval())
    then = provenance._versions() | {"robench": recorded}
    with monkeypatch.context() as patched:
        patched.setattr(provenance, "_versions", lambda: then)
        robench.evaluate(network, data, name="net", root=".")
    (before,) = json_of("results", "list")
    robench.attack(network, data, "fgsm", name="net", root=".")  # which needs the clean result too
    clean, attacked = json_of("results", "list")
    assert clean == before and (clean["release"], attacked["release"]) == (shown, robench.__version__)
    assert f"robench {shown}" in robench_cli("results", "show", "--condition", "clean").stdout
