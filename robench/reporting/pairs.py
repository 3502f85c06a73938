"""Which model beats which: the paired tests of `robench compare`, on the results of a report."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from robench.core.condition import ACCURACY
from robench.core.keywords import group_by
from robench.reporting.table import Table
from robench.reporting.tables.built_in import title_in_metric, title_with_settings
from robench.results.grid import Cell, Config, Grid, number_format_for
from robench.results.metric import COUNT, P_VALUE, Metric, NumberFormat
from robench.results.paired_tests import NO_CLEAR_DIFFERENCE, Comparison, PairedTest, compare_on_shared_conditions
from robench.results.query import input_size

MOST_FOR_ALL_PAIRS = 4
DIFFERENCE = ("", "Difference")


@dataclass(frozen=True)
class Finding:
    """One row of a pair's tables."""

    name: str
    comparison: Comparison
    cells: tuple[Cell, Cell]
    verdict: str

    @property
    def test(self) -> PairedTest:
        return self.comparison.test

    def size(self, of_first: bool) -> str:
        """The first model's lead, or else the second's, with its interval."""
        found, sign = self.test.overall, 1 if of_first else -1
        signed = number_format_for(self.test.metric, self.cells).signed
        low, high = map(signed, sorted([sign * found.low, sign * found.high]))
        unit = " points" if self.test.metric.unit == "%" else ""
        return f"{self.name}: {signed(sign * found.mean)}{unit}, from {low} to {high}"

    @property
    def is_adaptive(self) -> bool:
        """Whether its attacks adapt to the model, which makes it the strongest evidence of adversarial robustness."""
        return self.comparison.measurement.adapts_to_the_model(self.cells[0].sources[0].identity.condition)

    @property
    def is_fixed_attack(self) -> bool:
        return self.comparison.measurement.adversarial and not self.is_adaptive


@dataclass(frozen=True)
class Pair:
    first: str
    second: str
    findings: list[Finding]
    tables: list[Table]
    """One for each metric."""

    @property
    def summary(self) -> str:
        """The verdicts in words. Those of adaptive attacks come first, and outweigh those of fixed ones."""
        adaptive = [each for each in self.findings if each.is_adaptive]
        others = [each for each in self.findings if not each.is_adaptive]
        sentences = []
        if adaptive:
            sentences.append(f"Under adaptive attacks, which are the strongest evidence: {_verdicts(adaptive, False)}")
        sentences += self._weigh_fixed_attacks(adaptive)
        if others:
            sentences.append(f"In the other comparisons: {_verdicts(others, False)}" if adaptive else _verdicts(others))
        sentences = sentences if adaptive else sentences[::-1]
        if any(each.test.excludes_zero and each.test.over_seeds is None for each in self.findings):
            sentences.append("Without two seeds a side, a lead holds for these weights only.")
        return " ".join(sentences)

    def _weigh_fixed_attacks(self, adaptive: Sequence[Finding]) -> Iterator[str]:
        for is_first, name in ((True, self.first), (False, self.second)):
            leads = [each for each in self.findings if each.test.excludes_zero and each.test.first_leads == is_first]
            if not (fixed := [each for each in leads if each.is_fixed_attack]):
                continue
            if not adaptive:
                yield (
                    f"The lead of {name} under fixed attacks may come from hidden gradients. "
                    "No adaptive attack was run on both; robench audit would tell."
                )
            elif not any(each.is_adaptive for each in leads):
                sizes = "; ".join(each.size(is_first) for each in adaptive)
                yield (
                    f"{name} leads under fixed attacks ({fixed[0].size(is_first)}), but the adaptive attacks do not "
                    f"confirm that lead ({sizes})."
                )


def _verdicts(findings: Sequence[Finding], starts_sentence: bool = True) -> str:
    groups = group_by(sorted(findings, key=lambda each: each.verdict == NO_CLEAR_DIFFERENCE), lambda each: each.verdict)
    sentences: list[str] = []
    for verdict, same in groups.items():
        names = "; ".join(each.name for each in same)
        is_capital = verdict == NO_CLEAR_DIFFERENCE and (sentences or starts_sentence)
        sentences.append(f"{verdict.capitalize() if is_capital else verdict} ({names}).")
    return " ".join(sentences)


def pairs(grid: Grid, baseline_of: Callable[[Grid, Config], Config | None]) -> list[Pair]:
    """Each against its baseline. The others against one another or, if they are many, against the first."""
    if grid.published:
        return []
    baselines = {config: baseline_of(grid, config) for config in grid.configs()}
    matched = [(config, baseline) for config, baseline in baselines.items() if baseline and baseline != config]
    rest = [config for config in baselines if config not in dict(matched)]
    others = [(b, a) for a, b in combinations(rest, 2) if len(rest) <= MOST_FOR_ALL_PAIRS or a == rest[0]]
    chosen = [*_planned(grid), *sorted(matched, key=lambda pair: pair[0] not in grid.featured), *others]
    once = [same[0] for same in group_by(chosen, frozenset).values()]
    return [pair for sides in once if (pair := _pair(grid, *sides)).findings]


def _planned(grid: Grid) -> Iterator[tuple[Config, Config]]:
    """The pairs for which a study has primary comparisons."""
    by_name = {config.name: replace(config, tinted=False) for config in grid.all_configs()}
    for primary in (each for study in grid.studies for each in study.primary):
        if primary.first in by_name and primary.second in by_name and by_name[primary.first] != by_name[primary.second]:
            yield by_name[primary.first], by_name[primary.second]


def _pair(grid: Grid, first: Config, second: Config) -> Pair:
    findings = list(_findings(grid, first, second))
    for finding in _findings(grid, first.tinted_twin, second.tinted_twin):
        if finding.comparison.keys == (ACCURACY,):
            findings.append(replace(finding, name=_name(finding.comparison, grid, "Tinted training")))
        elif finding.test.is_primary:
            findings.append(replace(finding, name=f"{finding.name}, after tinted training"))
    findings.sort(key=lambda finding: not finding.test.is_primary)

    def metric_and_norm(finding: Finding) -> tuple[Metric, object]:
        """Radii in different norms have different units."""
        metric, settings = finding.test.metric, finding.cells[0].sources[0].identity.condition.settings
        return metric, None if metric.unit else settings.get("norm")

    tables = [_table(grid, first, second, same) for same in group_by(findings, metric_and_norm).values()]
    return Pair(first.label, second.label, findings, tables)


def _findings(grid: Grid, first: Config, second: Config) -> Iterator[Finding]:
    """All but the parts of a mean that is shown."""
    comparisons = compare_on_shared_conditions(grid, [first], [second])
    for comparison in comparisons:
        test, keys = comparison.test, comparison.keys
        if test.is_primary or not any(set(keys) < set(other.keys) for other in comparisons):
            one, other = (grid.cell(side, *keys, metric=test.metric) for side in (first, second))
            assert one is not None and other is not None
            yield Finding(_name(comparison, grid), comparison, (one, other), test.verdict(first.label, second.label))


def _name(comparison: Comparison, grid: Grid, title: str = "") -> str:
    measurement, keys = comparison.measurement, comparison.keys
    title = title_in_metric(title or measurement.title, comparison.test.metric)
    if not measurement.is_suite:
        return title_with_settings(title, keys[0], grid)
    is_whole_suite = keys == next(iter(measurement.means.values()), keys)
    return title if is_whole_suite else comparison.name


def _table(grid: Grid, first: Config, second: Config, findings: Sequence[Finding]) -> Table:
    metric = findings[0].test.metric
    caption = f"{metric.heading} on the same images, and the difference with its 95% interval."
    table = Table(
        f"{first.label} against {second.label} ({grid.source})", caption, ("Condition",), with_intervals=[DIFFERENCE]
    )
    table.legend = list(
        _legend([finding.test for finding in findings], has_study=any(each.primary for each in grid.studies))
    )
    digits = number_format_for(metric, [cell for finding in findings for cell in finding.cells])
    signed = NumberFormat(digits.signed)
    for finding in findings:
        row, test, (one, other) = (finding.name,), finding.test, finding.cells
        sources = one.sources + other.sources
        flags = tuple(dict.fromkeys(one.flags + other.flags))
        table.set(row, ("", first.label), replace(one, sample=None), digits)
        table.set(row, ("", second.label), replace(other, sample=None), digits)
        found = test.overall
        difference = Cell(found.mean, images=one.images, low=found.low, high=found.high, flags=flags, sources=sources)
        table.set(row, DIFFERENCE, difference, signed)
        table.set(row, ("", "p"), Cell(test.p, sources=sources), P_VALUE)
        table.set(row, ("", "Images"), Cell(one.images or 0, sources=sources), COUNT)
        caveats = {
            "primary": test.is_primary,
            "exploratory": not test.is_primary and any(each.primary for each in grid.studies),
            "these weights only": test.over_seeds is None and test.excludes_zero,
            "input sizes differ": len(set(map(input_size, sources))) > 1,
        }
        noted = ", ".join(caveat for caveat, holds in caveats.items() if holds)
        table.say(row, "Verdict", f"{finding.verdict} ({noted})" if noted else finding.verdict)
    return table


def _legend(tests: Sequence[PairedTest], has_study: bool) -> Iterator[str]:
    if any(test.over_seeds for test in tests):
        yield "The interval and p allow for other images and for other trainings together."
    else:
        yield "The interval and p allow for other images, with these weights."
    if any(test.is_primary for test in tests):
        yield "The study named its primary comparisons in advance, so their p is not adjusted."
    if adjusted := max((test.family_size for test in tests if test.family_size > 1), default=0):
        whose = "An exploratory row's p" if has_study else "p"
        yield (
            f"{whose} is adjusted by Holm's method for up to {adjusted} comparisons of these two models, which "
            "robench compare lists. A lead whose adjusted p is over 0.05 may be chance."
        )
