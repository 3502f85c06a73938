"""Which model holds up best and where each fails: a page's opening, the confusions, and the wrong images."""

import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath

import numpy as np
import pandas as pd
from PIL import Image, ImageOps

from robench.core.class_names import describe_class
from robench.core.condition import ACCURACY, Key
from robench.core.errors import some
from robench.core.keywords import group_by
from robench.reporting.formats import flag_mark
from robench.reporting.table import NUMERALS, Table
from robench.results.grid import Average, Cell, Config, Grid
from robench.results.groups import ImageFacts, grouped, known_predictions, output_names, predicted_classes
from robench.results.measurement import Measurement, all_measurements, measurement_of
from robench.results.metric import PERCENT
from robench.results.paired_tests import PairedTest, compare_on_shared_conditions, with_holm
from robench.results.selector import condition_title
from robench.results.store import Result, classes_of

CLEAN, ATTACKED, CORRUPTED = "clean", "under attack", "under corruption"
ASPECTS = {"clean": CLEAN, "attack": ATTACKED, "audit": ATTACKED, "corruption": CORRUPTED}
"""By the kind of result. Any other kind is an aspect of its own."""
MOST_DESCRIBED = 5  # ways in which models are weak
HARDEST_NAMED = 2  # conditions of one model
CONFUSIONS_SHOWN = 3
FAVOURITE_FROM = 0.4  # of the images of other classes
THUMBNAIL_SIDE = 128


def aspects(grid: Grid) -> dict[str, list[Key]]:
    """The keys of the accuracies under each aspect. A targeted attack chooses its own errors, and is left out."""
    found: dict[str, list[Key]] = {}
    for measurement in all_measurements() if not grid.published else ():
        if (measurement.tested_metric or measurement.metric) == Measurement.metric:
            for key in grid.keys(measurement.kind, grid.configs()):
                if key != measurement.unperturbed_key and not grid.condition_at(key).settings.get("targeted"):
                    found.setdefault(ASPECTS.get(measurement.kind, measurement.title.lower()), []).append(key)
    return found


def _averages(grid: Grid, config: Config, keys: Sequence[Key]) -> dict[Key, Average]:
    return {key: average for key in keys if (average := grid.average(config, key))}


def _where(grid: Grid, key: Key) -> str:
    if key == ACCURACY:
        return "on clean images"
    condition = grid.condition_at(key)
    if condition.kind == "audit":
        return f"in the worst case at {condition.shown_changes.removesuffix(', fast')}"
    if condition.kind not in ASPECTS:
        is_alone = len(grid.keys(condition.kind)) == 1
        return f"in the test '{measurement_of(condition.kind).title if is_alone else condition_title(condition)}'"
    return f"under {condition_title(condition)}"


@dataclass(frozen=True)
class Gist:
    """The one accuracy that sums up an aspect."""

    title: str
    where: str
    """As a sentence says it."""
    keys: tuple[Key, ...]


def gists(grid: Grid) -> Iterator[Gist]:
    """For corruptions, the mean of the cells that the models share. Else an audit, or the hardest that most have."""
    configs = grid.configs()
    for aspect, keys in aspects(grid).items():
        means = {key: [each.per_seed.mean() for c in configs if (each := grid.average(c, key))] for key in keys}
        audits = {key: own for key, own in means.items() if key[0] == "audit" and len(own) >= min(2, len(configs))}
        means = audits or means
        if not (most := max(map(len, means.values()))):
            continue
        shared = tuple(key for key, own in means.items() if len(own) == most)
        if aspect == CORRUPTED and len(shared) > 1:
            yield Gist(f"Corruptions, {len(shared)} cells", f"over {len(shared)} corruption cells", shared)
        else:
            hardest = min(shared, key=lambda key: sum(means[key]))
            yield Gist(condition_title(grid.condition_at(hardest)), _where(grid, hardest), (hardest,))


# The opening


def opening(grid: Grid) -> str:
    """A sentence on which model holds up best, and one or two on where each is weakest. Each has a line."""
    configs = [] if grid.published else grid.configs()
    spots = {config.label: own for config in configs if (own := _weak_spots(grid, config))}
    if len(spots) <= 2:
        weakest = [
            f"{name} is weakest {_listed([f'{a} ({b})' for a, b in own.items()])}" for name, own in spots.items()
        ]
    else:
        clauses = [
            f"{'Each model' if len(names) == len(configs) else _listed(names)} "
            f"{'are' if 1 < len(names) < len(configs) else 'is'} weakest {_listed(places)}"
            for places, names in group_by(spots, lambda name: tuple(spots[name])).items()
        ]
        rest = ["the tables have the others"] * (len(clauses) > MOST_DESCRIBED)
        weakest = ["; ".join(clauses[:MOST_DESCRIBED] + rest)]
    return "\n".join(f"{sentence}." for sentence in filter(None, [_best(grid, configs), *weakest]))


def _percent(cell: Cell) -> str:
    return f"{PERCENT.mean(cell.mean)}%{flag_mark(cell)}"


def _best(grid: Grid, configs: Sequence[Config]) -> str:
    """A lead counts if `compare` calls it so against the runner-up. A doubtful number is not ranked."""
    cells = {gist: {each: cell for each in configs if (cell := grid.cell(each, *gist.keys))} for gist in gists(grid)}
    if len(configs) == 1:
        shares = [f"{_percent(cell)} {gist.where}" for gist, own in cells.items() for cell in own.values()]
        return f"{configs[0].label} gets {_listed(shares)}" if shares else ""
    leads: dict[str, list[str]] = {}
    level, flagged, is_robust = [], [], False
    for gist, own in cells.items():
        ranked = sorted((each for each in own if not own[each].is_doubtful), key=lambda each: -own[each].mean)
        flagged += [f"{each.label} {gist.where}" for each in own if each not in ranked]
        if len(ranked) < 2:
            continue
        first, second = ranked[:2]
        shares = [f"{_percent(own[each])} for {each.label}" for each in (first, second)]
        if _is_clear(grid, first, second, gist.keys):
            leads.setdefault(first.label, []).append(f"{gist.where} ({_percent(own[first])} against {shares[1]})")
            is_robust |= gist.keys != (ACCURACY,) or len(cells) == 1
        else:
            level.append(f"{gist.where} ({', '.join(shares)})")
    clauses = [f"{name} leads {_listed(places)}" for name, places in leads.items()]
    clauses += [f"there is no clear leader {_listed(level, 'or')}"] * bool(level)
    clauses += [f"flagged numbers are not ranked ({some(flagged)})"] * bool(flagged)
    if len(leads) > 1:
        verdict = "No model holds up best everywhere"
    elif is_robust:
        verdict = f"{next(iter(leads))} holds up best"
    else:
        verdict = "No model is shown to hold up best"
    return f"{verdict}: {'; '.join(clauses)}" if clauses else ""


def _listed(parts: Sequence[str], word: str = "and") -> str:
    return f" {word} ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def _is_clear(grid: Grid, first: Config, second: Config, keys: tuple[Key, ...]) -> bool:
    """By the verdict of `compare`. A mean that it has no row for is adjusted together with its rows."""
    tests = {each.keys: each.test for each in reversed(compare_on_shared_conditions(grid, [first], [second]))}
    if keys not in tests and (one := grid.average(first, *keys)) and (other := grid.average(second, *keys)):
        tests[keys] = with_holm([*tests.values(), PairedTest.between(one, other)])[-1]
    return tests[keys].better("first", "second") == "first"


def _weak_spots(grid: Grid, config: Config) -> dict[str, str]:
    """Its hardest conditions, at most one of each aspect, and its hardest class, each with its numbers."""
    by_aspect = [_averages(grid, config, keys) for aspect, keys in aspects(grid).items() if aspect != CLEAN]
    hardest = [min(own.items(), key=lambda item: item[1].per_seed.mean()) for own in by_aspect if own]
    places = {}
    if sum(map(len, by_aspect)) > 1:
        for key, average in sorted(hardest, key=lambda item: item[1].per_seed.mean())[:HARDEST_NAMED]:
            favourite = _favourite(average.sources)
            remark = f", where it calls {favourite[0]:.0%} of all images {favourite[1]}" if favourite else ""
            places[_where(grid, key)] = _percent(average.cell()) + remark
    if (clean := grid.average(config, ACCURACY)) and len(classes := grouped(classes_of(clean.sources[0]))) > 1:
        parts = clean.by_group(classes)
        name = min(parts, key=lambda name: (parts[name].per_seed.mean(), -len(classes[name])))
        if parts[name].per_seed.mean() < clean.per_seed.mean():
            share = f"{_percent(parts[name].cell())} of {len(classes[name])} clean images"
            places[f"on the class {describe_class(name)}"] = share
    return places


# Confusions


def _predictions(results: Sequence[Result]) -> pd.DataFrame:
    """The `label` and `prediction` of each image of those results that have them, with the `result`'s place."""
    parts = [
        pd.DataFrame({"result": place, "label": columns["label"], "prediction": known_predictions(result)})
        for place, result in enumerate(results)
        if len(columns := result.columns("label", "prediction")) == 2 and not result.is_derived
    ]
    return pd.concat(parts) if parts else pd.DataFrame(columns=["result", "label", "prediction"])


def _errors(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[(rows["prediction"] != rows["label"]) & (rows["prediction"] >= 0)]


def _favourite(results: Sequence[Result]) -> tuple[float, str] | None:
    """The class that a model names for very many images of the others, after the share of all images that get it."""
    if (errors := _errors(rows := _predictions(results))).empty:
        return None
    counts = errors["prediction"].value_counts()
    output = counts.index[0]
    least = max(FAVOURITE_FROM, 1.5 / results[0].identity.outputs)
    if counts.iloc[0] < least * (rows["label"] != output).sum():
        return None
    named = results[errors["result"][errors["prediction"] == output].iloc[0]]
    return float((rows["prediction"] == output).mean()), describe_class(output_names(named)[output])


def confusion_table(grid: Grid) -> Table:
    caption = "Each model's commonest errors, as the share (%) of a class's images that it takes for another."
    table = Table.about(
        grid, "Confusions", caption, ("Model", "Condition", "Confusion"), "clean", "attack", "corruption"
    )
    table.legend.append("The true class stands before the arrow. Attacks, corruptions and seeds are pooled.")
    for config in grid.featured or grid.configs():
        for aspect, keys in aspects(grid).items():
            averages = _averages(grid, config, keys)
            results = [result for average in averages.values() for result in average.sources]
            flags = tuple(dict.fromkeys(flag for average in averages.values() for flag in average.flags))
            errors, sizes = _errors(rows := _predictions(results)), rows["label"].value_counts()
            pairs = errors.groupby(["label", "prediction"]).size().nlargest(CONFUSIONS_SHOWN)
            for (label, prediction), count in pairs.items():
                own = errors["result"][(errors["label"] == label) & (errors["prediction"] == prediction)].value_counts()
                worst = results[(own / [results[place].identity.sample.count for place in own.index]).idxmax()]
                names = output_names(worst)
                row = (config.label, aspect, f"{describe_class(names[label])} → {describe_class(names[prediction])}")
                share = Cell(100 * count / sizes[label], images=int(sizes[label]), flags=flags, config=config)
                table.set(row, ("", "Share"), replace(share, sources=tuple(results), part="records of that class"))
                table.say(row, "Times", f"{count:,} of {sizes[label]:,}", NUMERALS)
                table.say(row, "Most under", "" if aspect == CLEAN else condition_title(worst.identity.condition))
    return table


# The wrong images, which a report has only when it is asked for them


@dataclass(frozen=True)
class WrongImages:
    result: Result
    rows: pd.DataFrame
    """Their file, classes and confidence, the surest first. Those that are wrong when clean too come last."""
    paths: Sequence[Path | None]

    def thumbnails(self, count: int) -> Iterator[tuple[dict[str, object], bytes | None]]:
        return zip(self.rows[:count].to_dict("records"), map(_thumbnail, self.paths), strict=False)


def wrong_images(grid: Grid, facts: ImageFacts) -> Iterator[WrongImages]:
    """For one run of each model, those that it gets wrong under the hardest condition of each aspect."""
    for config in grid.configs():
        wrong_anyway: set[str] = set()
        for aspect, keys in aspects(grid).items():
            averages = [each for each in _averages(grid, config, keys).values() if not each.sources[0].is_derived]
            if not averages:
                continue
            result = min(averages, key=lambda average: average.per_seed.mean()).sources[0]
            if (predicted := predicted_classes(result)) is None:
                continue
            columns, paths = result.columns("image", "correct", "confidence"), facts.paths(result)
            files = zip(facts.of(result).files, columns["image"], strict=True)
            rows = pd.DataFrame(
                {
                    "file": [_without_private_folders(file or image) for file, image in files],
                    "class": classes_of(result),
                    "predicted_class": predicted,
                    "confidence": np.where(predicted.isna(), np.nan, columns.get("confidence", np.nan)),
                }
            )
            order = np.lexsort([-rows["confidence"], pd.Index(columns["image"]).isin(wrong_anyway)])
            rows = rows.iloc[order[~columns["correct"][order]]]
            if aspect == CLEAN:
                wrong_anyway = set(columns["image"][rows.index])
            yield WrongImages(result, rows, [paths[place] if paths else None for place in rows.index])


def _without_private_folders(file: str) -> str:
    path = PureWindowsPath(file)  # which reads both kinds of separator
    return path.name if path.anchor or file.startswith(("~", "..")) else file


def _thumbnail(path: Path | None) -> bytes | None:
    """As a JPEG without the photo's metadata. None if it cannot be read here."""
    if path is None:
        return None
    with suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(path) as stored:
        stored.draft("RGB", (THUMBNAIL_SIDE, THUMBNAIL_SIDE))
        photo = ImageOps.exif_transpose(stored)
        if photo.mode.startswith(("I", "F")):  # which would be clipped to 8 bits
            values = np.asarray(photo, dtype=float)
            photo = Image.fromarray((255 * values / max(values.max(), 1e-9)).astype(np.uint8))
        photo = ImageOps.contain(photo.convert("RGBA"), (THUMBNAIL_SIDE, THUMBNAIL_SIDE))
        small = Image.new("RGB", photo.size, "white")
        small.paste(photo, mask=photo)
        small.save(content := io.BytesIO(), "JPEG", quality=80)
        return content.getvalue()
    return None
