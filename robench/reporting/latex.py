"""A table as LaTeX. It is split, and never shrunk, so that no number prints below 7 pt in a 10 pt paper.

A comment above it gives the full settings. Greek letters, accents and common symbols in a name are spelt for pdflatex.
For any other character it prints the number, as in `[U+732B]`, where XeLaTeX and LuaLaTeX set the character.
"""

# ruff: noqa: RUF001, SIM905 - characters that look like others are this file's subject
import math
import re
import textwrap
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import groupby, product

from robench.core.flags import ADAPTED, FLAG
from robench.reporting.formats import MARK, column_groups, footnote, image_counts, suffix
from robench.reporting.table import WORDS, Column, Row, Table

ESCAPES = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    FLAG: r"\dag{}",
    ADAPTED: r"\ddag{}",
}
# pdflatex stops at most other characters, unless the paper loads packages for them. These spellings need none.
MATH = "×times ÷div ·cdot ≤leq ≥geq ≠neq ≈approx ∼sim ∞infty →rightarrow ←leftarrow ↑uparrow ↓downarrow ℓell ∇nabla"
MATH += " ∂partial ∈in ∑sum √surd ★star ∘circ ⊕oplus ⊗otimes ‖Vert ϵepsilon εvarepsilon ϕphi φvarphi ςvarsigma"
MATH += " αalpha βbeta γgamma δdelta ζzeta ηeta θtheta ιiota κkappa λlambda μmu νnu ξxi πpi ρrho σsigma τtau υupsilon"
MATH += " χchi ψpsi ωomega ΓGamma ΔDelta ΘTheta ΛLambda ΞXi ΠPi ΣSigma ΥUpsilon ΦPhi ΨPsi ΩOmega"
ESCAPES |= {word[0]: rf"$\{word[1:]}$" for word in MATH.split()}
ESCAPES |= {word[0]: rf"\{word[1:]}{{}}" for word in "ßss æae ÆAE œoe ŒOE øo ØO łl ŁL ıi §S ©copyright".split()}
ESCAPES |= {"–": "--", "—": "---", "−": "$-$", "‘": "`", "’": "'", "“": "``", "”": "''", "°": r"$^\circ$"}
ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0323\u0327", "`'^~=u.\"rHvdc", strict=True)
)
ESCAPES |= dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧο", "ABEZHIKMNOPTXo", strict=True))

# Lengths are in points, for Computer Modern at the 8 pt of \footnotesize. Times is narrower.
LINE_WIDTH = 345  # of the class `article`, the narrowest that is common
COLUMN_GAP = 6
DIGIT_WIDTH = 4.3
LINES_ON_A_PAGE = 46  # of 9.5 pt in the 550 pt of `article`, beside the caption
LETTERS_IN_A_LINE = 85  # of the note under a table
NOT_MEASURED = "--"


@dataclass(frozen=True)
class Layout:
    """How readily things go on a further line, to spare a table from being split."""

    widest_name: float
    widest_remark: float
    longest_heading: int
    """In letters."""
    stacks_deviation: bool = False

    def holds_the_words_of(self, table: Table) -> bool:
        def widest_word(texts: Iterable[str]) -> float:
            return max((_text_width(word) for text in texts for word in re.split(r"[ /_-]", text)), default=0)

        names = (name for row in table.rows for name in row)
        return widest_word(names) <= self.widest_name and widest_word(table.texts.values()) <= self.widest_remark


LAYOUTS = (Layout(110, 115, 12), Layout(80, 85, 12), Layout(62, 62, 9), Layout(54, 54, 9, stacks_deviation=True))


def latex_text(text: str) -> str:
    """In ASCII, for any engine."""
    return "".join(map(_spelt, unicodedata.normalize("NFC", " ".join(text.splitlines()))))


def _spelt(character: str) -> str:
    if character in ESCAPES or (character.isascii() and character.isprintable()):
        return ESCAPES.get(character, character)
    if unicodedata.category(character) in ("Cc", "Cf", "Zs"):  # a tab, or another kind of space
        return " "
    parts = unicodedata.normalize("NFKD", character)
    first, rest = parts[0], parts[1:]
    if rest and first.isascii() and first.isalpha() and all(mark in ACCENTS for mark in rest):
        return reduce(lambda inner, mark: rf"\{ACCENTS[mark]}{{{inner}}}", rest, first)
    if all(part.isascii() or part in ESCAPES for part in parts):  # such as ², ﬁ or µ
        shift = {"<super>": "textsuperscript", "<sub>": "textsubscript"}.get(
            unicodedata.decomposition(character).split()[0]
        )
        return rf"\{shift}{{{latex_text(parts)}}}" if shift else latex_text(parts)
    # XeLaTeX and LuaLaTeX can set it. pdflatex prints its number, so that two names still differ.
    return rf'\ifdefined\Umathchar\char"{ord(character):04X}{{}}\else{{[}}U+{ord(character):04X}]\fi{{}}'


def _comment(text: str) -> str:
    return "% " + "".join(each if each.isascii() else _spelt(each) for each in " ".join(text.splitlines()))


def to_latex(table: Table, label: str) -> str:
    """One float, or several with one number. It needs booktabs and graphicx."""
    has_gaps = 0 < len(table.cells) < len(table.rows) * len(table.number_columns)
    note = " ".join([*table.legend, footnote(table), *["A dash was not measured."] * has_gaps])
    layouts = [each for each in LAYOUTS if each.holds_the_words_of(table)] or LAYOUTS[:1]
    layout = min(layouts, key=lambda layout: len(_column_parts(table, layout)))
    parts = product(_column_parts(table, layout), _row_parts(table, layout, note))
    blocks = [_Block(table, layout, rows, columns) for columns, rows in parts]
    floats: list[list[_Block]] = [[]]
    for block in blocks:
        if floats[-1] and sum(each.lines for each in (*floats[-1], block)) > _lines_beside(note):
            floats.append([])
        floats[-1].append(block)

    title = latex_text(re.sub(r"^Table [0-9]+[.] ", "", table.title))
    lines = [r"% \usepackage{booktabs,graphicx}", *map(_comment, table.settings)]
    for index, own in enumerate(floats):
        lines += [r"\begin{table*}[tp]", r"\centering"]
        if index == 0:
            lines += [rf"\caption{{{title}. {latex_text(table.caption)}}}", rf"\label{{tab:{label.replace('_', '-')}}}"]
        else:
            lines += [r"\addtocounter{table}{-1}", rf"\caption[]{{{title}, continued.}}"]
        lines += [r"\smallskip", rf"\footnotesize\setlength{{\tabcolsep}}{{{COLUMN_GAP / 2:g}pt}}"]
        lines += [line for block in own for line in block.source()]
        lines += [rf"\parbox{{\linewidth}}{{{latex_text(note)}}}", r"\end{table*}"]
    return "\n".join(lines) + "\n"


def _lines_beside(note: str) -> int:
    return max(LINES_ON_A_PAGE // 2, LINES_ON_A_PAGE - math.ceil(len(note) / LETTERS_IN_A_LINE))


def _text_width(text: str) -> float:
    def width(character: str) -> float:
        if character in " .,:;!|'()[]fijlt":
            return 3.2
        return 7.2 if character in "mwMW%±" else 6.4 if character.isupper() or character in "+-=<>" else 4.5

    return sum(DIGIT_WIDTH if character.isdigit() else width(character) for character in text)


def _heading_lines(name: str, layout: Layout) -> list[str]:
    return textwrap.wrap(name, layout.longest_heading, break_long_words=False, break_on_hyphens=False) or [""]


def _cell_lines(table: Table, layout: Layout, row: Row, column: Column) -> list[tuple[str, float]]:
    """The source and the width of each line of a number. Its interval stands under it."""
    cell, digits, is_best = table.cells[row, column], table.columns[column], (row, column) in table.best
    mean, deviation = digits.mean(cell.mean), digits.deviation(cell.mean, cell.std)
    marks = MARK * ((row, column) in table.significant) + suffix(table, row, cell)
    number = rf"$\mathbf{{{mean}}}$" if is_best else f"${mean}$"
    width = _text_width(mean) * (1.15 if is_best else 1) + _text_width(marks)
    spread = deviation and rf"{{\scriptsize$\pm{deviation}$}}"
    spread_width = 0.93 * _text_width(deviation and f"±{deviation}")
    if spread and layout.stacks_deviation:
        lines = [(number + latex_text(marks), width), (spread, spread_width)]
    else:
        lines = [(number + spread + latex_text(marks), width + spread_width)]
    if column in table.with_intervals and (interval := table.interval(row, column)):
        low, _, high = interval.partition(" to ")
        parts = [(f"${low}$ to ${high}$", interval)]
        if layout.stacks_deviation:
            parts = [(f"${low}$ to", f"{low} to"), (f"${high}$", high)]
        lines += [(rf"{{\scriptsize {source}}}", 0.93 * _text_width(text)) for source, text in parts]
    return lines


def _column_width(table: Table, layout: Layout, column: Column) -> float:
    if table.is_text(column):
        texts = (table.texts.get((row, column), "") for row in table.rows)
        return min(max(map(_text_width, [column[1], *texts])), layout.widest_remark) + COLUMN_GAP
    widths = [_text_width(line) for line in _heading_lines(column[1], layout)]
    widths += [width for row in table.cells_of(column) for _, width in _cell_lines(table, layout, row, column)]
    return max(widths) + COLUMN_GAP


def _name_widths(table: Table) -> list[float]:
    return [max(map(_text_width, names)) for names in zip(table.row_titles, *table.rows, strict=True)]


def _column_parts(table: Table, layout: Layout) -> list[list[Column]]:
    """In as few parts as fit across the page. A group stays together if it can."""
    room = LINE_WIDTH - sum(min(width, layout.widest_name) + COLUMN_GAP for width in _name_widths(table))
    widths = {column: _column_width(table, layout, column) for column in table.columns}
    pieces: list[tuple[list[Column], float]] = []
    for _, run in groupby(table.columns, lambda column: column[0] or column):
        group = list(run)
        width = max(sum(widths[column] for column in group), _text_width(group[0][0]) + COLUMN_GAP)
        if pieces and table.is_text(group[0]):  # it stays beside the numbers that it speaks of
            pieces[-1] = pieces[-1][0] + group, pieces[-1][1] + width
            continue
        pieces += [(group, width)] if width <= room else [([column], widths[column]) for column in group]

    parts: list[list[Column]] = [[]]
    used = 0.0
    for columns, width in pieces:
        if parts[-1] and used + width > room:
            parts.append([])
            used = 0
        parts[-1] += columns
        used += width
    return parts


def _row_lines(table: Table, layout: Layout, row: Row, columns: Collection[Column]) -> float:
    """How many lines a row takes, where long texts wrap."""
    wrapped = [_text_width(name) / layout.widest_name for name in row]
    wrapped += [_text_width(table.texts.get((row, column), "")) / layout.widest_remark for column in columns]
    stacked = [len(_cell_lines(table, layout, row, column)) for column in columns if (row, column) in table.cells]
    return max([1 if share <= 1 else math.ceil(1.25 * share) for share in wrapped] + stacked)


def _row_parts(table: Table, layout: Layout, note: str) -> list[list[Row]]:
    """In as few parts as fit on a page. Rows that share their first name stay together if they can."""
    room = _lines_beside(note) - _Block.HEAD_LINES
    parts: list[list[Row]] = [[]]
    used = 0.0
    for _, run in groupby(table.rows, lambda row: row[0]):
        group = list(run)
        rule = _Block.RULE_LINES * (len(table.row_titles) > 1)
        fits_whole = sum(_row_lines(table, layout, row, table.columns) for row in group) <= room
        for rows in [group] if fits_whole else [[row] for row in group]:
            lines = sum(_row_lines(table, layout, row, table.columns) for row in rows) + rule * fits_whole
            if parts[-1] and used + lines > room:
                parts.append([])
                used = 0
            parts[-1] += rows
            used += lines
    return parts


class _Block:
    """One tabular, of some of a table's rows and columns."""

    HEAD_LINES = 6.0
    RULE_LINES = 0.55

    def __init__(self, table: Table, layout: Layout, rows: Sequence[Row], columns: Sequence[Column]) -> None:
        self._table = table
        self._layout = layout
        self._rows = rows
        self._columns = columns

    @property
    def lines(self) -> float:
        rules = len({row[0] for row in self._rows}) if len(self._table.row_titles) > 1 else 0
        body = sum(_row_lines(self._table, self._layout, row, self._columns) for row in self._rows)
        return self.HEAD_LINES + body + self.RULE_LINES * rules

    def source(self) -> Iterator[str]:
        table = self._table
        alignment = "l" * len(table.row_titles) + "".join(
            "l" if table.columns[each] is WORDS else "r" for each in self._columns
        )
        yield rf"\sbox0{{\begin{{tabular}}{{{alignment}}}"
        yield r"\toprule"
        yield from self._head()
        for index, row in enumerate(self._rows):
            continues = index > 0 and len(row) > 1 and row[0] == self._rows[index - 1][0]
            if index == 0 or (len(row) > 1 and not continues):
                yield r"\midrule"
            names = [_wrapped(name, self._layout.widest_name) for name in ("" if continues else row[0], *row[1:])]
            yield " & ".join([*names, *(self._cell(row, column) for column in self._columns)]) + r" \\"
        if table.counts_images:
            yield r"\midrule"
            yield " & ".join(image_counts(table, self._columns)) + r" \\"
        yield r"\bottomrule"
        yield r"\end{tabular}}"
        # Only a narrower page than any that is common, or a name that cannot be broken, comes to this.
        yield r"\ifdim\wd0>\linewidth\resizebox{\linewidth}{!}{\usebox0}\else\usebox0\fi\par\medskip"

    def _head(self) -> Iterator[str]:
        left = len(self._table.row_titles)
        if groups := column_groups(self._columns):
            spans, rules, start = [], "", left + 1
            for group, width in groups:
                spans.append(rf"\multicolumn{{{width}}}{{c}}{{{latex_text(group)}}}")
                if group:
                    rules += rf"\cmidrule(lr){{{start}-{start + width - 1}}}"
                start += width
            yield " & ".join([""] * left + spans) + r" \\"
            yield rules
        headings = [_stacked([*map(latex_text, _heading_lines(name, self._layout))], "b") for _, name in self._columns]
        yield " & ".join([*map(latex_text, self._table.row_titles), *headings]) + r" \\"

    def _cell(self, row: Row, column: Column) -> str:
        table = self._table
        if (row, column) in table.cells:
            return _stacked([source for source, _ in _cell_lines(table, self._layout, row, column)], "t")
        if table.is_text(column):
            return _wrapped(table.texts.get((row, column), ""), self._layout.widest_remark)
        return NOT_MEASURED


def _stacked(lines: Sequence[str], anchor: str) -> str:
    if len(lines) == 1:
        return lines[0]
    return rf"\begin{{tabular}}[{anchor}]{{@{{}}r@{{}}}}" + r"\\".join(lines) + r"\end{tabular}"


def _wrapped(text: str, widest: float) -> str:
    if _text_width(text) <= widest:
        return latex_text(text)
    breakable = re.sub(r"(/|\\_)", r"\1\\allowbreak{}", latex_text(text))
    return rf"\parbox[t]{{{widest}pt}}{{\raggedright {breakable}\strut}}"
