"""The one way in which measurements are spelt as commands."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from robench.core.commands import command_line
from robench.core.condition import Condition, Settings
from robench.core.keywords import group_by, settings_of
from robench.results.measurement import Measurement
from robench.results.store import Result


@dataclass(frozen=True)
class Call:
    """Measuring one model under some conditions."""

    measurement: Measurement
    conditions: Sequence[Condition]
    model: str
    keywords: Settings
    """All but the model and the measurement's own settings, which follow from the conditions."""

    @cached_property
    def but_for_conditions(self) -> str:
        return repr((self.measurement.name, self.model, self.keywords))


def sample_keywords(result: Result) -> Settings:
    """The keywords that measure on this result's images again, with its seed and precision."""
    identity, sample = result.identity, result.identity.sample
    asked = sample.count + sample.skipped
    is_limited_by_default = sample.data == "demo" and result.measurement.adversarial
    return {
        "limit": asked if asked < sample.available or is_limited_by_default else None,
        "eval_seed": identity.seed or None,
        "precision": None if identity.precision == "fp32" else identity.precision,
        "skip_unreadable": bool(sample.skipped),
    }


def commands_for(calls: Iterable[Call]) -> list[str]:
    """As few as it takes: one for each model's conditions, and then one for all models that take the same."""
    merged: dict[str, tuple[list[str], Settings, list[str]]] = {}
    for same in group_by(calls, lambda call: call.but_for_conditions).values():
        measurement, model, keywords = same[0].measurement, same[0].model, same[0].keywords
        for settings in measurement.settings_for([condition for call in same for condition in call.conditions]):
            words, own = _spelt(measurement, settings)
            has_flags_of_its_own = keywords.keys() & {"checkpoint", "name"}
            shared = repr((words, own, keywords, model if has_flags_of_its_own else None))
            merged.setdefault(shared, (words, {**own, **keywords}, []))[2].append(model)
    return [command_line(*words, model=models, **keywords) for words, keywords, models in merged.values()]


def _spelt(measurement: Measurement, settings: Settings) -> tuple[list[str], Settings]:
    """The plain words of the command, and those of the settings that differ from their defaults."""
    words, own = [measurement.name], dict(settings)
    for setting in settings_of(measurement.settings):
        if setting.positional:
            words += ["--all" if name == "all" else name for name in own.pop(setting.name)]
        elif own.get(setting.name) == setting.default:
            own.pop(setting.name, None)
        elif setting.repeatable and isinstance(own.get(setting.name), tuple):
            own[setting.name] = list(own[setting.name])
        elif own.get(setting.name) is False:
            own[f"no_{setting.name}"] = True
    return words, own
