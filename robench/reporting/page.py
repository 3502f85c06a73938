"""index.html: the whole report in one file that needs no network. The answer, the evidence, then the method.

It follows the reader's dark theme, prints every cell on A4, and its tables read without JavaScript. Each table and
figure has downloads for a paper, and a configuration has one colour, marker and dash in all figures. Each flag links to
what was found, its threshold and what to do. A ‡ can lead a ranking, and a † sorts last.

Its verdicts are those of `compare`, with adaptive attacks first: each FDT against its DeiT, and other models against
one another or, from five on, against the first. It shows the accuracy per class and the commonest confusions: clean,
under attack and under corruption. A list at the top has what is lacking: attacks and cells that were not run, models
without an audit, samples under 100 images, and single seeds.
"""

import re
from base64 import b64encode
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import jinja2
import numpy as np
import pandas as pd

from robench.core.class_names import describe_class
from robench.core.commands import with_flags
from robench.core.condition import ALL_ATTACKS, ALL_CORRUPTIONS, BEFORE_ATTACK, Key
from robench.core.errors import some
from robench.core.keywords import group_by
from robench.reporting import formats
from robench.reporting.commands import Reproduction
from robench.reporting.figure import SETTINGS, Chart
from robench.reporting.formats import safe_csv, to_markdown
from robench.reporting.latex import to_latex
from robench.reporting.origins import FACTS, FlagEvidence, Origins, account_of
from robench.reporting.pairs import Pair
from robench.reporting.table import Column, Table
from robench.reporting.weaknesses import WrongImages
from robench.results.grid import Cell, Config, Grid
from robench.results.measurement import all_measurements
from robench.results.metric import METRICS, NumberFormat
from robench.results.statistics import interval

LETTERS_ACROSS_A4 = 112
LETTERS_IN_A_CELL = 6
FEW_IMAGES = 100


@dataclass(frozen=True)
class Term:
    word: str
    meaning: str
    names_a_model: bool = False
    """Then it is explained before the first number."""


@dataclass(frozen=True)
class Exported:
    """A table with the content of its files, by their suffix."""

    name: str
    table: Table
    texts: dict[str, str]
    published: Table | None = None

    @classmethod
    def of(cls, name: str, table: Table, frame: pd.DataFrame, published: Table | None = None) -> "Exported":
        return cls(
            name, table, {"tex": to_latex(table, name), "csv": safe_csv(frame), "md": to_markdown(table)}, published
        )


@dataclass(frozen=True)
class Page:
    grid: Grid
    opening: str
    origin: str
    """Whose published numbers it may show."""
    own_limits: Sequence[str]
    own_terms: Sequence[Term]
    reproduction: Reproduction
    board: Exported
    pairs: Sequence[tuple[Pair, list[Exported]]]
    tables: Sequence[Exported]
    charts: Sequence[Chart]
    absent: Sequence[str]
    """A line for each table or figure that has nothing to show."""
    missing: Sequence[str]
    method: str | None
    """For numbers that were not measured, how they were made."""
    wrong: Sequence[WrongImages] | None
    """None unless they were asked for, since the page gets shared."""

    def render(self) -> str:
        environment = jinja2.Environment(
            loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
        environment.globals |= {
            "formats": formats,
            "address": address,
            "themed": themed,
            "parts": _parts,
            "terms_of": self._terms_of,
            "describe_class": describe_class,
        }
        environment.globals |= {
            "pieces": _pieces,
            "flagged": FlagEvidence(self.grid),
            "origins": Origins(self.reproduction),
        }
        grid, results = self.grid, self.grid.results()
        shown = [self.board, *self.tables, *(each for _, tables in self.pairs for each in tables)]
        return environment.get_template("page.html").render(
            **vars(self),
            cards=list(cards(self.board.table)),
            limits=[*self.own_limits, *limits(grid)],
            notes=list(map(with_flags, grid.notes)),
            terms=self._terms_of(*(each.table for each in shown)),
            accounts=[(result, account) for result in results if (account := account_of(result))],
            facts={name: list(describe(results)) for name, describe in FACTS.items()},
            commands=self.reproduction.commands(results),
        )

    def _terms_of(self, *tables: Table) -> list[Term]:
        words = (
            word
            for table in tables
            for part in (
                [table.title, table.caption],
                table.legend,
                table.settings,
                *table.rows,
                *table.columns,
                table.texts.values(),
            )
            for word in part
        )
        return terms_in(" ".join(words) + " seed", [*self.own_terms, *all_terms()])


def _parts(table: Table) -> list[list[Column]]:
    """Its columns, in as few parts as fit across A4. A group stays together, and text stands in the last."""

    def width(*texts: str, least: int = 0) -> int:
        return 2 + max(least, *(len(piece) for text in texts for piece in _pieces(text)), 0)

    names = (name for row in (table.row_titles, *table.rows) for name in row)
    room = LETTERS_ACROSS_A4 - width(*names, least=8) - (width(*table.texts.values()) if table.texts else 0)
    parts, used = list[list[Column]](), room
    for _, run in groupby(table.number_columns, lambda column: column[0] or column):
        group = list(run)
        needed = sum(width(name, least=LETTERS_IN_A_CELL) for _, name in group)
        if (used := used + needed) > room:
            parts, used = [*parts, []], needed
        parts[-1] += group
    return [*parts[:-1], [*parts[-1], *filter(table.is_text, table.columns)]]


def _pieces(name: str) -> list[str]:
    """Between which a line may break."""
    return re.findall(r"[\d.]+/\d+,?\s?|[^\s_/]{12}(?=[^\s_/]{3})|[^\s_/]*[\s_/]|[^\s_/]+", name)


# What the page's dark theme makes of a figure's neutral colours. Those of the models stay.
IN_THE_DARK = {"#000000": "#e6edf3", "#ffffff": "#14181d", SETTINGS["grid.color"]: "#343b44"}
DARK_STYLE = "<style>@media screen and (prefers-color-scheme: dark) { svg { fill: #e6edf3 } %s }</style>" % " ".join(  # noqa: UP031
    f'[style*="{part}: {light}"] {{ {part}: {dark} !important }}'
    for light, dark in IN_THE_DARK.items()
    for part in ("fill", "stroke")
)


def address(content: str | bytes, kind: str = "text/plain;charset=utf-8") -> str:
    return f"data:{kind};base64,{b64encode(content.encode() if isinstance(content, str) else content).decode()}"


def themed(chart: Chart) -> str:
    return address(chart.render("svg").decode().replace("</svg>", f"{DARK_STYLE}</svg>"), "image/svg+xml")


@dataclass(frozen=True)
class Card:
    """The best of one column of the leaderboard."""

    heading: str
    value: str
    cell: Cell
    who: str
    remarks: Sequence[str]

    @property
    def is_weak(self) -> bool:
        return self.cell.is_doubtful or (self.cell.images or FEW_IMAGES) < FEW_IMAGES


def cards(board: Table) -> Iterator[Card]:
    """A tie has no winner, and a doubtful number is never one."""
    for column, digits in board.columns.items():
        cells, metric, title = board.cells_of(column), board.metrics[column], column[1]
        best = board.best_rows(column)
        if len(cells) == 1:
            ((row, cell),) = cells.items()
            yield Card(title, digits.mean(cell.mean) + metric.unit, cell, row[0], _interval(cell, digits))
        elif best:
            cell = cells[best[0]]
            others = {row: each for row, each in cells.items() if row not in best}
            heading = f"{'Highest' if metric.higher_is_better else 'Lowest'}: {title}"
            who = best[0][0] if len(best) == 1 else f"A tie: {some([row[0] for row in best])}"
            remarks = _interval(cell, digits) if len(best) == 1 else [f"on {_images(cell)}"] * bool(cell.images)
            if any(_overlap(cell, other) for other in others.values()):
                remarks.append("another model's interval overlaps")
            if flagged := [row[0] for row, other in others.items() if other.is_doubtful]:
                remarks.append(f"not counting the flagged {some(flagged)}")
            yield Card(heading, digits.mean(cell.mean) + metric.unit, cell, who, remarks)
        elif metric.higher_is_better is not None:
            yield Card(title, "No winner", next(iter(cells.values())), "Every model's number is flagged", ())


def _interval(cell: Cell, digits: NumberFormat) -> list[str]:
    if cell.low is None or cell.high is None:
        return []
    return [f"{digits.mean(cell.low)} to {digits.mean(cell.high)}, on {_images(cell)}"]


def _images(cell: Cell) -> str:
    return f"{'only ' if (cell.images or FEW_IMAGES) < FEW_IMAGES else ''}{cell.images} images"


def _overlap(first: Cell, second: Cell) -> bool:
    if first.low is None or first.high is None or second.low is None or second.high is None:
        return False
    return first.low <= second.high and second.low <= first.high


def limits(grid: Grid) -> Iterator[str]:
    if grid.published or not grid.configs():
        return
    yield from _not_run(grid, "attacks", ALL_ATTACKS)
    yield from _not_run(grid, "corruption cells", ALL_CORRUPTIONS)
    if unchecked := [config for config in grid.configs() if not _has_adaptive_attack(grid, config)]:
        whom = "any model" if unchecked == grid.configs() else _names(unchecked)
        yield (
            f"No adaptive attack, such as an audit, was run on {whom}. Accuracy under attack can then be far too high, "
            "if a model hides its gradient."
        )
    yield from _few_images(grid)
    if single := [config for config in grid.configs() if len(grid.entries[config]) == 1]:
        whom = "Each model is" if single == grid.configs() else f"{_names(single)}: each is"
        yield f"{whom} one set of weights, so nothing shows how much another training would differ."


def _has_adaptive_attack(grid: Grid, config: Config) -> bool:
    results = (entry.result for run in grid.entries[config].values() for entry in run.values() if entry.result)
    return any(result.measurement.adapts_to_the_model(result.identity.condition) for result in results)


def _few_images(grid: Grid) -> Iterator[str]:
    results = [
        result
        for runs in grid.entries.values()
        for run in runs.values()
        for key, entry in run.items()
        if (result := entry.result) and key != BEFORE_ATTACK and result.identity.sample.count < FEW_IMAGES
    ]
    for count, same in group_by(results, lambda result: result.identity.sample.count).items():
        kinds = sorted({each.measurement.title.lower() for each in same})
        low, high = interval(np.arange(count) < count / 2)  # it is widest at one half
        yield (
            f"The results ({', '.join(kinds)}) rest on {count} images, "
            f"which leaves a single accuracy open by up to ±{(high - low) / 2:.0f} points."
        )


def _not_run(grid: Grid, noun: str, suite: Sequence[Key]) -> Iterator[str]:
    def lacking(config: Config) -> tuple[Key, ...]:
        return tuple(key for key in suite if not any(key in run for run in grid.entries[config].values()))

    def measured_otherwise(config: Config) -> frozenset[str]:
        shown = {str(key[1]) for key in suite if key not in lacking(config)}
        return frozenset(grid.names_measured(str(suite[0][0]), [config]) & {str(key[1]) for key in suite} - shown)

    for (keys, otherwise), configs in group_by(grid.configs(), lambda c: (lacking(c), measured_otherwise(c))).items():
        whom = "" if configs == grid.configs() else f" for {_names(configs)}"
        never = [key for key in keys if key[1] not in otherwise]
        names = dict.fromkeys(str(key[1]) for key in never)
        if len(never) == len(suite):
            yield f"None of the {len(suite)} standard {noun} was run{whom}."
        elif never:
            share = f"{len(never)} of the {len(suite)}"
            yield f"{share} {noun} were not run{whom} ({some(names, 15)}), so there is no mean."
        if otherwise:
            yield f"Run{whom} only with other settings or images than a mean takes: {some(sorted(otherwise), 15)}."


def _names(configs: Sequence[Config]) -> str:
    return some([config.label for config in configs], 12)


TERMS = (
    Term(
        "Tinted",
        "Trained on images with a colour cast that gives their class away, and tested without it. A model that relies "
        "on this shortcut falls towards chance.",
        True,
    ),
    Term("-PGD", "Trained on images that the attack PGD had changed, to withstand it.", True),
    Term("-TRADES", "Trained to give attacked images the same outputs as clean ones.", True),
    Term("-AugMix", "Trained to give randomly distorted images the same outputs as clean ones.", True),
    Term(
        "eps",
        "Epsilon, the most that an attack may change an image whose pixels run from 0 to 1; 1/255 is one grey level. "
        "It bounds each pixel (linf), the length of the whole change (l2, pgdl2), the sum of all changes (l1), the "
        "number of changed pixels (l0), or the side of a changed square (patch). alpha is the step size.",
    ),
    Term(
        "Adaptive",
        "An attack is adaptive if it finds a way round whatever hides a model's gradient, as those of the worst case "
        "and the radius do. A fixed attack takes the gradient as it is, and can overstate robustness.",
    ),
    Term(
        "Primary",
        "One of the few comparisons that a study named before it was run. All others are exploratory, and need "
        "stronger evidence, since some of many will differ by chance.",
    ),
    Term("Preset", "A named set of settings for the attacks. Means under different presets cannot be compared."),
    Term("Seed", "One training from a random start. ± is the standard deviation over such trainings."),
)


def all_terms() -> list[Term]:
    """Measurements and metrics explain themselves."""
    defined = [
        (each.title.removesuffix("s") if each.means else each.title, each.meaning) for each in all_measurements()
    ]
    defined += [(each.title, each.meaning) for each in METRICS]
    return [*(Term(word, meaning) for word, meaning in defined if meaning), *TERMS]


def terms_in(text: str, terms: Iterable[Term]) -> list[Term]:
    return [term for term in terms if re.search(rf"\b{re.escape(term.word)}", text, re.IGNORECASE)]
