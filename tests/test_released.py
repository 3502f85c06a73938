"""Programs written against a release keep working.

tests/released holds the part of its `surface.describe()` that its docs show.
"""

import json

import pytest

from tests import surface
from tests.helpers import REPOSITORY


@pytest.mark.parametrize("release", sorted(REPOSITORY.glob("tests/released/*.json")), ids=lambda path: path.stem)
def test_every_command_flag_name_and_keyword_is_still_there(release):
    now = surface.describe()
    for name, parameters in json.loads(release.read_text()).items():
        assert name in now
        for parameter, facts in parameters.items():
            assert set(filter(None, facts.split(" | "))) <= set(now[name][parameter].split(" | ")), (name, parameter)
        added = {parameter: facts for parameter, facts in now[name].items() if parameter not in parameters}
        assert all("optional" in facts for facts in added.values()), (name, added)
