"""The one query. It decides which stored results stand side by side, for tables, cards and comparisons alike.

Of several samples, presets, flavors, precisions or evaluation seeds, it uses the one that fills most cells, and then
the one with most images. If the models of a column share none, `table` fails. Outdated results are left out, and seeds
that were trained under different recipes get separate rows. Where the columns come from different images, a last row
counts them. A table or figure that shows only some of the measured models says which it leaves out.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import chain
from typing import Self

from robench.core.condition import ACCURACY, FLAVOR_NAMES, PRESETS, SMALL_FLAVORS, Key
from robench.core.errors import RobenchError, some, unknown
from robench.core.keywords import group_by
from robench.results.current import StoredResults
from robench.results.grid import Config, Entry, Grid
from robench.results.measurement import Measurement, all_measurements
from robench.results.metadata import Identity, ModelInfo
from robench.results.metric import METRICS
from robench.results.store import Result, newest
from robench.results.summary import FlagFinder, Summary, summarize

FIELD_NAMES = {
    "count": "number of images",
    "variant": "preset or flavor",
    "eval_seed": "evaluation seed",
    "outputs": "classes competing, which `restrict_classes=` sets",
}


@dataclass(frozen=True)
class EvaluationProtocol:
    """The images and the general settings that a result was measured with."""

    images: str
    """The digest of the sample."""
    count: int
    variant: str | None
    precision: str
    eval_seed: int
    outputs: int | None = None
    """How many classes competed. Only a paired test needs that to agree."""

    @classmethod
    def of(cls, identity: Identity, paired: bool = False) -> Self:
        return cls(
            images=identity.sample.digest,
            count=identity.sample.count,
            variant=identity.condition.variant,
            precision=identity.precision,
            eval_seed=identity.seed,
            outputs=identity.outputs if paired else None,
        )

    def __str__(self) -> str:
        variant = f"{self.variant} preset" if self.variant in PRESETS else self.variant
        parts = [f"{self.count} images", variant, self.precision, f"evaluation seed {self.eval_seed}"]
        return ", ".join(filter(None, parts))

    def differences(self, other: "EvaluationProtocol") -> list[str]:
        """In words, with both values."""
        pairs = {field.name: (getattr(self, field.name), getattr(other, field.name)) for field in fields(self)}
        if self.count != other.count:
            del pairs["images"]  # which goes without saying
        return [f"{FIELD_NAMES.get(name, name)} ({a} and {b})" for name, (a, b) in pairs.items() if a != b]


RunKey = tuple[ModelInfo, bool]  # with whether its classes were restricted


def shown_unasked(result: Result) -> bool:
    """A union of bounds in one norm only repeats the largest of them."""
    return not result.is_derived or result.identity.condition.settings["norms"] > 1


@dataclass(frozen=True)
class Choice:
    """Narrows the results where they were measured in several ways."""

    preset: str | None = None
    flavor: str | None = None
    limit: int | None = None
    sides: Mapping[str, Collection[ModelInfo]] = field(default_factory=dict)
    """Named groups of runs, whose results must be fit for a paired test."""
    only: Callable[[Result], bool] = shown_unasked


def checked_choice(preset: str | None, flavor: str | None, limit: int | None) -> Choice:
    for keyword, value, valid in (("preset", preset, PRESETS), ("flavor", flavor, FLAVOR_NAMES)):
        if value is not None and value not in valid:
            raise unknown(keyword, value, valid)
    return Choice(preset, flavor, limit)


@dataclass
class Selection:
    grid: Grid
    configs: dict[RunKey, Config]
    protocols: dict[str, EvaluationProtocol] = field(default_factory=dict)
    """The one that was chosen, for each kind of result that needs one."""
    summaries: list[tuple[Summary, bool]] = field(default_factory=list)
    """Of every stored result, with whether the grid holds it."""


def run_key(result: Result) -> RunKey:
    return result.identity.model, result.identity.restricted


def input_size(result: Result) -> str | None:
    size = result.identity.preprocessing.get("size")
    return f"{size[0]}x{size[1]} px" if size else None


def query(stored_set: StoredResults, choice: Choice) -> Selection:
    """Choose the results that may be compared, and put their values into a grid."""
    notes = stored_set.problems + stored_set.notes()
    grid = Grid(stored_set.data, notes=notes, trainings=stored_set.trainings, studies=stored_set.studies)
    grid.known = stored_set.current
    selection = Selection(grid, _configs(stored_set.current, stored_set.data))
    keys_of: dict[str, list[Key]] = {}
    for key, result in _choose(list(filter(choice.only, stored_set.current)), choice, selection):
        keys_of.setdefault(result.identity.key, []).append(key)

    finder = FlagFinder(stored_set.current)
    for result in chain.from_iterable(group_by(filter(choice.only, stored_set.results), run_key).values()):
        keys = keys_of.get(result.identity.key, [])
        try:
            summary = summarize(result, finder.flags_of(result))
            for key in keys:
                _put(grid, selection.configs[run_key(result)], key, result, summary.flags)
        except RobenchError as error:  # the file is damaged
            if choice.sides and keys:
                raise
            grid.notes.append(str(error))
            continue
        if reason := stored_set.outdated.get(result.identity.key):
            summary.flags.append(f"outdated: {reason}")
        if not result.is_derived:
            selection.summaries.append((summary, bool(keys)))

    sizes = {input_size(result) for result in grid.results()} - {None}
    if len(sizes) > 1:
        grid.notes.append(
            f"The models' input sizes differ ({some(sorted(map(str, sizes)), 6)}), "
            "which itself changes accuracy and robustness."
        )
    grid.notes = list(dict.fromkeys(grid.notes))
    return selection


def _choose(results: list[Result], choice: Choice, selection: Selection) -> Iterator[tuple[Key, Result]]:
    """Yield the results for the grid, each with its key there."""

    def protocol_of(result: Result) -> EvaluationProtocol:
        return EvaluationProtocol.of(result.identity, paired=bool(choice.sides))

    for measurement in all_measurements():
        unperturbed = [each for each in results if measurement.is_unperturbed(each.identity.condition)]
        own = [each for each in results if each.measurement is measurement]
        own = [each for each in own if not measurement.is_unperturbed(each.identity.condition)]
        if not own and choice.sides:  # a column of them alone
            own = [each for each in unperturbed if each.measurement is measurement]
        groups = {protocol: _one_per_cell(same) for protocol, same in group_by(own, protocol_of).items()}
        if not measurement.is_suite and not choice.sides:
            yield from ((_key_with_sample(result), result) for same in groups.values() for result in same)
            continue
        if (protocol := _best_protocol(measurement, groups, choice, selection.grid.notes)) is None:
            continue
        selection.protocols[measurement.kind] = protocol
        selection.grid.protocols[measurement.kind] = _in_words(protocol, groups[protocol][0])
        yield from ((result.identity.condition.key, result) for result in groups[protocol])
        if measurement.unperturbed_key:
            # Only a flavor for small images changes what the untouched images are.
            untouched = replace(protocol, variant=protocol.variant if protocol.variant in SMALL_FLAVORS else None)
            same_images = [result for result in unperturbed if protocol_of(result) == untouched]
            yield from ((measurement.unperturbed_key, result) for result in _one_per_cell(same_images))


def _best_protocol(
    measurement: Measurement, groups: Mapping[EvaluationProtocol, list[Result]], choice: Choice, notes: list[str]
) -> EvaluationProtocol | None:
    """The one with most conditions that the sides share, then with most cells, then with most images."""
    kind, variant = measurement.kind, getattr(choice, measurement.variant_setting or "", None)
    allowed = [
        protocol for protocol in groups if variant is None or (protocol.variant or variant).split()[0] == variant
    ]
    if choice.limit and allowed and not any(protocol.count == choice.limit for protocol in allowed):
        notes.append(f"No {kind} results are stored for {choice.limit} images.")
    allowed = [protocol for protocol in allowed if protocol.count == choice.limit] or allowed
    if not allowed:
        if groups:
            notes.append(f"No {kind} results are stored for '{variant}'.")
        return None

    def shared_conditions(protocol: EvaluationProtocol) -> int:
        labels = [
            {result.identity.condition.label for result in groups[protocol] if result.identity.model in side}
            for side in choice.sides.values()
        ]
        return len(set.intersection(*labels)) if labels else 0

    def merit(protocol: EvaluationProtocol) -> tuple[int, int, int, str]:
        return shared_conditions(protocol), len(groups[protocol]), protocol.count, newest(groups[protocol]).last_used

    best = max(allowed, key=merit)
    if choice.sides and not shared_conditions(best):
        return None
    for other, results in groups.items():
        # Clean results on an attack's smaller sample are not lost: they head its table.
        condition = results[0].identity.condition
        is_used_elsewhere = other.count < best.count and any(
            each.is_unperturbed(condition) for each in all_measurements()
        )
        if other != best and not is_used_elsewhere:
            notes.append(
                f"Left out: {len(results)} {kind} results on {other}. `limit=`, `preset=` or `flavor=` selects them."
            )
    return best


def _one_per_cell(results: Iterable[Result]) -> list[Result]:
    """Of results under one protocol, keep one per run and condition, with the same settings for every run."""

    def settings(result: Result) -> str:
        # An audit's stages rightly follow the model, and its threat is in the label.
        return "" if result.is_audit else result.identity.condition.comparable

    def merit(same: list[Result]) -> tuple[int, int, str]:
        return same[0].identity.condition.version, len({each.identity.model for each in same}), newest(same).last_used

    kept: list[Result] = []
    for same_label in group_by(results, lambda result: result.identity.condition.label).values():
        same_settings = max(group_by(same_label, settings).values(), key=merit)
        kept += map(newest, group_by(same_settings, run_key).values())
    return kept


def _key_with_sample(result: Result) -> Key:
    """For a result that stands alone, so that those on other images get rows of their own."""
    identity, condition = result.identity, result.identity.condition
    return condition.kind, condition.shown_changes, str(EvaluationProtocol.of(identity)), identity.sample.digest


def _in_words(protocol: EvaluationProtocol, example: Result) -> str:
    sample, text = example.identity.sample, str(protocol)
    if sample.count < sample.available:
        text = text.replace(" images", f" of {sample.available} images", 1)
    if (state := example.details.data_state) and state.training_copies:
        text += f", {state.training_copies} copies of training images left out"
    if sample.skipped:
        text += f", {sample.skipped} unreadable images skipped"
    return text


def _configs(results: Sequence[Result], data: str) -> dict[RunKey, Config]:
    """Each run's configuration. Runs of one name that were trained or scored in different ways are kept apart."""
    runs = dict.fromkeys(map(run_key, results))
    recipes: dict[tuple[str, str | None], set[str | None]] = {}
    for model, _ in runs:
        recipes.setdefault((model.run.configuration, model.trained_on), set()).add(model.recipe)
    configs = {}
    for model, restricted in runs:
        qualifiers = []
        if model.trained_on not in (None, data):
            qualifiers.append(f"trained on {model.trained_on}")
        if len(recipes[model.run.configuration, model.trained_on]) > 1:
            qualifiers.append(f"recipe {str(model.recipe)[:6]}")
        if restricted:
            qualifiers.append("restricted classes")
        configs[model, restricted] = Config.of(model.run, ", ".join(qualifiers))
    return configs


def _put(grid: Grid, config: Config, key: Key, result: Result, flags: Sequence[str]) -> None:
    measurement, seed = result.measurement, result.identity.model.seed
    score = METRICS[measurement.tested_metric or measurement.metric].score(result)
    grid.put(config, seed, key, Entry(score.value if score else None, score, tuple(flags), result))
    if reason := result.details.skipped_because:
        grid.notes.append(
            f"{config.label}: {result.identity.condition.name} is skipped, as {reason}. Means cover the rest."
        )
    if key == ACCURACY:
        for metric in METRICS:
            if metric.is_cost and (cost := metric.score(result)):
                grid.put(config, seed, (metric.name,), Entry(cost.value, derived_from=(result,)))
