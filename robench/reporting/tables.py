"""The paper's Tables 1-8, and the tables that robench adds. docs/protocol.md defines each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from robench.core.suites import CORRUPTION_SUITE, FAMILIES, SEVERITIES
from robench.reporting.grid import (
    ALL_ATTACKS,
    ALL_CORRUPTIONS,
    ATTACK_ROWS,
    CLEAN,
    FIXATION,
    GMACS,
    THIRDS,
    Cell,
    Config,
    Grid,
    Key,
    tinted_twin,
)
from robench.results.mce import mce

Row = tuple[str, ...]
Column = tuple[str, str]  # a group, which may be empty, and a name


@dataclass
class Table:
    name: str
    title: str
    caption: str
    row_titles: Row
    rows: list[Row] = field(default_factory=list)
    columns: list[Column] = field(default_factory=list)
    cells: dict[tuple[Row, Column], Cell] = field(default_factory=dict)

    def set(self, row: Row, column: Column, cell: Cell | None) -> None:
        """An unmeasured cell still gets its row and column, and stays empty."""
        if row not in self.rows:
            self.rows.append(row)
        if column not in self.columns:
            self.columns.append(column)
        if cell:
            self.cells[row, column] = cell


def _table(grid: Grid, name: str, title: str, about: str, row_titles: Row, *kinds: str) -> Table:
    heading = f"Table {name.removeprefix('table')}. " if name.startswith("table") else ""
    protocols = [f"{kind.capitalize()}: {grid.protocols[kind]}." for kind in kinds if kind in grid.protocols]
    return Table(name, f"{heading}{title} ({grid.source})", " ".join([about, *protocols]), row_titles)


def corruption_rows(grid: Grid) -> list[tuple[str, str]]:
    """Family and name of the standard corruptions, and then of any that a user added."""
    added = sorted({str(key[1]) for key in grid.keys("corruption")} - {*CORRUPTION_SUITE, "clean"})
    return [(family, name) for family, names in FAMILIES.items() for name in names] + [
        ("added", name) for name in added
    ]


def table1(grid: Grid) -> Table:
    about = "Accuracy (%) at severities 1 to 5."
    table = _table(grid, "table1", "Natural corruptions", about, ("Family", "Corruption"), "corruption")
    for family, name in [*corruption_rows(grid), ("", "average")]:
        for config in grid.headline():
            for level in SEVERITIES:
                keys = [("corruption", each, level) for each in ([name] if family else CORRUPTION_SUITE)]
                table.set((family, name), (config.label, str(level)), grid.cell(config, *keys))
    return table


def accuracies(grid: Grid, config: Config | None) -> dict[str, Cell | None]:
    return {
        "Acc.": grid.cell(config, CLEAN),
        "Adv.": grid.cell(config, *ALL_ATTACKS),
        "Corr.": grid.cell(config, *ALL_CORRUPTIONS),
        "Shct.": grid.cell(tinted_twin(config), CLEAN),
    }


def gain(own: Sequence[Cell | None], baseline: Sequence[Cell | None]) -> Cell | None:
    """The mean of 100 * (own / baseline - 1). Empty unless every term is measured and defined."""
    pairs = [(mine, theirs) for mine, theirs in zip(own, baseline, strict=True) if mine and theirs and theirs.mean]
    if len(pairs) < len(own):
        return None
    flags = tuple(dict.fromkeys(flag for pair in pairs for cell in pair for flag in cell.flags))
    return Cell(fmean(100 * (mine.mean / theirs.mean - 1) for mine, theirs in pairs), flags=flags)


def table2(grid: Grid) -> Table:
    has_zoo = grid.main_size is not None
    has_tinted = has_zoo or bool(grid.configs(tinted=True))  # pretrained models have no tinted run
    about = (
        "Acc. is clean accuracy (%), Adv. the mean over the attacks, and Corr. the mean over the 75 corruption cells."
        + " Shct. is the clean accuracy after tinted training." * has_tinted
        + " Gains (%) are over DeiT of the same size." * has_zoo
    )
    title = "Effect of the budget" if has_zoo else "Accuracy, robustness and compute"
    table = _table(grid, "table2", title, about, ("Model",), "clean", "attack", "corruption")
    for config in grid.by_budget():
        row, own, baseline = (config.label,), accuracies(grid, config), grid.baseline(config)
        for name, cell in own.items():
            if name != "Shct." or has_tinted:
                table.set(row, ("Accuracy", name), cell)
        if has_zoo or grid.keys("fixation"):
            table.set(row, ("", "Eff. fix."), grid.cell(config, FIXATION))
        table.set(row, ("", "GMACs"), grid.cell(config, GMACS))
        if has_zoo:
            table.set(row, ("Gain", "Acc."), gain([*own.values()], [*accuracies(grid, baseline).values()]))
            table.set(row, ("Gain", "GMACs"), gain([grid.cell(config, GMACS)], [grid.cell(baseline, GMACS)]))
    return table


def table3(grid: Grid) -> Table:
    about = "Accuracies (%) as in Table 2."
    about += " The gain (%) is the mean over the three, against DeiT of the same size." * bool(grid.main_size)
    table = _table(grid, "table3", "Effect of model size", about, ("Model",), "clean", "attack", "corruption")
    names = ("Acc.", "Adv.", "Corr.")
    for config in grid.by_size():
        row, own, baseline = (config.label,), accuracies(grid, config), accuracies(grid, grid.baseline(config))
        table.set(row, ("", "GMACs"), grid.cell(config, GMACS))
        for name in names:
            table.set(row, ("Accuracy", name), own[name])
        if grid.main_size:
            table.set(row, ("Gain", "Acc."), gain([own[name] for name in names], [baseline[name] for name in names]))
    return table


def table4(grid: Grid) -> Table:
    about = (
        "Accuracy (%) on the thirds of each row's images with the fewest (easy) to the most (hard) fixations. "
        "A corruption's severities are pooled."
    )
    table = _table(
        grid, "table4", "Accuracy by difficulty", about, ("Family", "Condition"), "clean", "attack", "corruption"
    )
    rows = [("", "clean"), ("attack", "pgdl2"), *((family, n) for family, names in FAMILIES.items() for n in names)]
    gated = [config for config in grid.by_size() if config.budget is not None or grid.keys("difficulty", [config])]
    for family, name in rows:
        for config in [config for config in gated if config in grid.headline()] or gated:
            for third in THIRDS:
                table.set((family, name), (config.label, third), grid.cell(config, ("difficulty", name, third)))
    return table


def _attack_table(grid: Grid, number: int, tinted: bool) -> Table:
    title = f"Attacks, {'tinted' if tinted else 'plain'} training"
    table = _table(
        grid, f"table{number}", title, "Accuracy (%). The mean covers the preset's attacks.", ("Attack",), "attack"
    )
    configs = grid.configs(tinted)
    rows = ATTACK_ROWS | {str(key[1]): [key] for key in grid.keys("attack", configs)}
    for name, keys in rows.items():
        for config in configs:
            table.set((name,), ("", config.label), grid.cell(config, *keys))
    return table


def _corruption_table(grid: Grid, number: int, tinted: bool) -> Table:
    title = f"Corruptions, {'tinted' if tinted else 'plain'} training"
    about = "Accuracy (%). Severity 0 is the same crop, untouched."
    table = _table(grid, f"table{number}", title, about, ("Corruption", "Severity"), "corruption")
    cells = [("clean", 0), *((name, level) for _, name in corruption_rows(grid) for level in SEVERITIES)]
    rows: dict[Row, list[Key]] = {(name, str(level)): [("corruption", name, level)] for name, level in cells}
    for row, keys in (rows | {("mean", "1-5"): ALL_CORRUPTIONS}).items():
        for config in grid.configs(tinted):
            table.set(row, ("", config.label), grid.cell(config, *keys))
    return table


def full_label(config: Config) -> str:
    return config.label + ", tinted" * config.tinted


def worst_case_table(grid: Grid) -> Table:
    about = (
        "Accuracy (%) when an image must survive every attack of the audit. The compute attack tries to open the "
        "gates within the same bound."
    )
    table = _table(grid, "worst_case", "Worst case", about, ("Threat model", "Model"))
    for key in grid.keys("audit"):
        for config in [*grid.configs(), *grid.configs(tinted=True)]:
            if cell := grid.cell(config, key):
                row = (f"{key[1]}; {key[2]}", full_label(config))
                table.set(row, ("Accuracy", "Clean"), grid.cell(config, ("audit detail", *key[1:], "clean")))
                table.set(row, ("Accuracy", "Worst case"), cell)
                for group, quantity in (("Fixation", "fixation"), ("GMACs", "gmacs")):
                    for when in ("clean", "attacked"):
                        if detail := grid.cell(config, ("audit detail", *key[1:], f"{when}_{quantity}")):
                            table.set(row, (group, when.capitalize()), detail)
    return table


def corruption_error_table(grid: Grid, normalizable: Callable[[Config], bool]) -> Table:
    about = (
        "Raw error (%) is 100 minus Corr. mCE divides each corruption's error by AlexNet's, and relative mCE first "
        "subtracts the clean errors. Both exist only for ImageNet's 1000 classes in the imagenet-c flavor."
    )
    table = _table(grid, "corruption_error", "Corruption error", about, ("Model",), "corruption")
    for config in grid.configs():
        if not (mean := grid.cell(config, *ALL_CORRUPTIONS)):
            continue
        low, high = (None if bound is None else 100 - bound for bound in (mean.high, mean.low))
        error = Cell(100 - mean.mean, mean.std, mean.seeds, mean.images, low, high, mean.flags)
        table.set((config.label,), ("", "Raw error"), error)
        if normalizable(config):
            cells = {(str(k[1]), int(k[2])): cell.mean for k in ALL_CORRUPTIONS if (cell := grid.cell(config, k))}
            clean = grid.cell(config, ("corruption", "clean", 0)) or grid.cell(config, CLEAN)
            table.set((config.label,), ("", "mCE"), Cell(mce(cells), seeds=mean.seeds, flags=mean.flags))
            table.set((config.label,), ("", "Relative mCE"), clean and Cell(mce(cells, clean.mean), flags=mean.flags))
    return table


def leaderboard(grid: Grid) -> Table:
    table = _table(grid, "leaderboard", "Leaderboard", "Accuracy (%).", ("Model",), "clean", "attack", "corruption")
    names = {"Acc.": "Clean", "Adv.": "Attacks", "Corr.": "Corruptions", "Shct.": "Tinted training"}
    audits = grid.keys("audit")
    for config in grid.configs():
        row = (config.label,)
        for name, cell in accuracies(grid, config).items():
            table.set(row, ("", names[name]), cell)
        for key in audits:
            twins = sum(other[1] == key[1] for other in audits) > 1
            table.set(row, ("", f"Worst case, {key[1]}" + f" ({key[2]})" * twins), grid.cell(config, key))
        table.set(row, ("", "GMACs"), grid.cell(config, GMACS))
    table.columns = [column for column in table.columns if any((row, column) in table.cells for row in table.rows)]
    return table


def paper_tables(grid: Grid) -> list[Table]:
    return [
        *(build(grid) for build in (table1, table2, table3, table4)),
        *(_attack_table(grid, number, tinted) for number, tinted in ((5, False), (6, True))),
        *(_corruption_table(grid, number, tinted) for number, tinted in ((7, False), (8, True))),
    ]
