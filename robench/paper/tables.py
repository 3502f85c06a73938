"""The paper's Tables 1-8. docs/protocol.md defines each."""

from collections.abc import Sequence
from functools import partial

from robench.core.condition import (
    ALL_ATTACKS,
    ALL_CORRUPTIONS,
    ATTACK_SUITE,
    CORRUPTION_SUITE,
    FAMILIES,
    SEVERITIES,
    Key,
)
from robench.paper.difficulty import THIRDS
from robench.paper.lineup import baseline_of, by_budget, by_size, gain, headline, main_size
from robench.reporting.leaderboard import accuracies
from robench.reporting.table import Row, Table, TableKind
from robench.results.grid import GMACS, Cell, Config, Grid
from robench.results.number_formats import CHANGE, COST, RATIO

FIXATION: Key = ("fixation",)
ATTACK_ROWS: dict[str, Sequence[Key]] = {name: [("attack", name)] for name in ("clean", *ATTACK_SUITE)}
ATTACK_ROWS["mean"] = ALL_ATTACKS
ABBREVIATIONS = (
    "Acc. is the clean accuracy, Adv. the mean over 13 fixed attacks, which is no worst case, and Corr. the mean over "
    "15 corruptions at 5 severities."
)


def _accuracies(grid: Grid, config: Config | None) -> dict[str, Cell | None]:
    return dict(zip(("Acc.", "Adv.", "Corr.", "Shct."), accuracies(grid, config).values(), strict=True))


def corruption_rows(grid: Grid) -> list[tuple[str, str]]:
    """Family and name of the standard corruptions, and then of any that a user added."""
    added = sorted({str(key[1]) for key in grid.keys("corruption")} - {*CORRUPTION_SUITE, "clean"})
    return [(family, name) for family, names in FAMILIES.items() for name in names] + [
        ("added", name) for name in added
    ]


def table1(grid: Grid) -> Table:
    about = "Accuracy (%) at severities 1 to 5."
    table = Table.about(grid, "Table 1. Natural corruptions", about, ("Family", "Corruption"), "corruption")
    for family, name in [*corruption_rows(grid), ("", "average")]:
        for config in headline(grid):
            for level in SEVERITIES:
                keys = [("corruption", each, level) for each in ([name] if family else CORRUPTION_SUITE)]
                table.set((family, name), (config.label, str(level)), grid.cell(config, *keys))
    return table


def table2(grid: Grid) -> Table:
    has_zoo = main_size(grid) is not None
    has_tinted = has_zoo or bool(grid.configs(tinted=True))  # pretrained models have no tinted run
    title = "Effect of the budget" if has_zoo else "Accuracy, robustness and compute"
    caption = "Accuracy (%) on clean, attacked and corrupted images, and the cost of a clean image."
    table = Table.about(grid, f"Table 2. {title}", caption, ("Model",), "clean", "attack", "corruption")
    table.legend.append(ABBREVIATIONS)
    if has_tinted:
        table.legend.append("Shct. is the clean accuracy after training on tinted images.")
    if has_zoo or grid.keys("fixation"):
        table.legend.append("Eff. fix. is the share of patches on which the model does its full work.")
    if has_zoo:
        table.legend.append(
            "Gains (%) are relative to DeiT of the same size and training. That in Acc. is the mean gain of all four "
            "accuracies, so it can be positive where the clean one is lower."
        )
    for config in by_budget(grid):
        row, own, baseline = (config.label,), _accuracies(grid, config), baseline_of(grid, config)
        for name, cell in own.items():
            if name != "Shct." or has_tinted:
                table.set(row, ("Accuracy", name), cell)
        if has_zoo or grid.keys("fixation"):
            table.set(row, ("", "Eff. fix."), grid.cell(config, FIXATION), RATIO)
        table.set(row, ("", "GMACs"), grid.cell(config, GMACS), COST)
        if has_zoo:
            table.set(row, ("Gain", "Acc."), gain([*own.values()], [*_accuracies(grid, baseline).values()]), CHANGE)
            table.set(row, ("Gain", "GMACs"), gain([grid.cell(config, GMACS)], [grid.cell(baseline, GMACS)]), CHANGE)
    return table


def table3(grid: Grid) -> Table:
    caption = "Accuracy (%) and the cost of a clean image, for each size of model."
    table = Table.about(grid, "Table 3. Effect of model size", caption, ("Model",), "clean", "attack", "corruption")
    table.legend.append(ABBREVIATIONS)
    if main_size(grid):
        table.legend.append("The gain (%) is the mean over the three, against DeiT of the same size and training.")
    names = ("Acc.", "Adv.", "Corr.")
    for config in by_size(grid):
        row, own, baseline = (config.label,), _accuracies(grid, config), _accuracies(grid, baseline_of(grid, config))
        table.set(row, ("", "GMACs"), grid.cell(config, GMACS), COST)
        for name in names:
            table.set(row, ("Accuracy", name), own[name])
        if main_size(grid):
            table.set(
                row, ("Gain", "Acc."), gain([own[name] for name in names], [baseline[name] for name in names]), CHANGE
            )
    return table


def table4(grid: Grid) -> Table:
    caption = "Accuracy (%) on the thirds of each row's images with the fewest (easy) to the most (hard) fixations."
    kinds = ("clean", "attack", "corruption")
    table = Table.about(grid, "Table 4. Accuracy by difficulty", caption, ("Family", "Condition"), *kinds)
    table.legend.append(
        "A fixation is a patch on which the model does its full work. A corruption's severities are pooled."
    )
    rows = [("", "clean"), ("attack", "pgdl2"), *((family, n) for family, names in FAMILIES.items() for n in names)]
    gated = [config for config in by_size(grid) if config.budget is not None or grid.keys("difficulty", [config])]
    for family, name in rows:
        for config in [config for config in gated if config in headline(grid)] or gated:
            for third in THIRDS:
                table.set((family, name), (config.label, third), grid.cell(config, ("difficulty", name, third)))
    return table


def _attack_table(grid: Grid, number: int, tinted: bool) -> Table:
    title = f"Attacks, {'tinted' if tinted else 'untinted'} training"
    table = Table.about(grid, f"Table {number}. {title}", "Accuracy (%) under each attack.", ("Attack",), "attack")
    table.legend.append("The mean is of the 13 standard attacks at the preset's own settings. It is no worst case.")
    configs = grid.configs(tinted)
    rows = ATTACK_ROWS | {str(key[1]): [key] for key in grid.keys("attack", configs)}
    for name, keys in rows.items():
        for config in configs:
            table.set((name,), ("", config.label), cell := grid.cell(config, *keys))
            if cell and cell.sources and len(keys) == 1:
                table.remark_title = "Settings"
                table.remarks[name,] = cell.sources[0].measurement.method(cell.sources[0])
    return table


def _corruption_table(grid: Grid, number: int, tinted: bool) -> Table:
    title = f"Corruptions, {'tinted' if tinted else 'untinted'} training"
    about = "Accuracy (%), where severity 0 is the same crop untouched."
    table = Table.about(grid, f"Table {number}. {title}", about, ("Corruption", "Severity"), "corruption")
    cells = [("clean", 0), *((name, level) for _, name in corruption_rows(grid) for level in SEVERITIES)]
    rows: dict[Row, Sequence[Key]] = {(name, str(level)): [("corruption", name, level)] for name, level in cells}
    for row, keys in (rows | {("mean", "1-5"): ALL_CORRUPTIONS}).items():
        for config in grid.configs(tinted):
            table.set(row, ("", config.label), grid.cell(config, *keys))
    return table


PAPER_TABLES = (
    TableKind("table1", table1),
    TableKind("table2", table2, headline=True),
    TableKind("table3", table3, headline=True),
    TableKind("table4", table4, "It needs a model with gates, such as FDT."),
    TableKind("table5", partial(_attack_table, number=5, tinted=False)),
    TableKind(
        "table6",
        partial(_attack_table, number=6, tinted=True),
        "It needs attacks on a model trained with a tint.",
    ),
    TableKind("table7", partial(_corruption_table, number=7, tinted=False)),
    TableKind(
        "table8",
        partial(_corruption_table, number=8, tinted=True),
        "It needs corruptions on a model trained with a tint.",
    ),
)
