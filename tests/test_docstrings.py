"""The examples in docstrings run, and `help()` on a public function is complete."""

import doctest
import importlib
import inspect
import re
from typing import get_args, get_type_hints

import pytest

import robench
from robench.core.keywords import settings_of
from robench.results.measurement import MEASUREMENTS
from tests.helpers import REPOSITORY

MODULES = [
    ".".join(path.relative_to(REPOSITORY).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(REPOSITORY.glob("robench/**/*.py"))
    if ">>> " in path.read_text()
]
PUBLIC = [getattr(robench, name) for name in robench.__all__] + [importlib.import_module("robench.corruptions").apply]


@pytest.mark.usefixtures("short_autoattack", "own_registries", "no_figures")
@pytest.mark.parametrize("name", MODULES)
def test_examples(name):
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    outcome = doctest.testmod(importlib.import_module(name), optionflags=flags)
    assert outcome.attempted and not outcome.failed


@pytest.mark.parametrize("function", list(filter(inspect.isfunction, PUBLIC)), ids=lambda each: each.__name__)
def test_a_public_function_explains_every_argument_and_has_an_example(function):
    names = []
    for name, parameter in inspect.signature(function).parameters.items():
        unpacked = get_args(get_type_hints(function).get(name)) if parameter.kind is parameter.VAR_KEYWORD else ()
        names += get_type_hints(unpacked[0]) if unpacked else [name]
    arguments = function.__doc__.partition("Args:")[2].partition("Example:")[0]
    assert [name for name in names if not re.search(rf"\b{name}\b", arguments)] == []
    assert ">>> " in function.__doc__
    assert "Returns:" in function.__doc__ or inspect.signature(function).return_annotation is None


@pytest.mark.parametrize("measurement", list(MEASUREMENTS), ids=lambda each: each.name)
def test_a_measurements_function_has_the_settings_and_defaults_of_its_command(measurement):
    parameters = inspect.signature(getattr(robench, measurement.name)).parameters
    own = {name: each.default for name, each in parameters.items() if name not in ("model", "data", "options")}
    assert own == {each.name: each.default for each in settings_of(measurement.settings)}
