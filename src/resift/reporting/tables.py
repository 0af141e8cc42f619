"""A table as plain text, Markdown, CSV or LaTeX. In each, a user's text stays text."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from rich import get_console
from rich.cells import cell_len
lazy from rich.text import Text

from resift.data.spreadsheet import escape_cell

Format = Literal["text", "markdown", "csv", "latex"]
Cell = str | int | float | None

_LATEX_ESCAPES = {char: f"\\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # At the start of a row, these would be read as options of the line break before it.
    "[": "{[}",
    "*": "{*}",
}

# With graphicx, a table that is too wide shrinks to the line. Without it, this does nothing.
_LATEX_RESIZE = (
    r"{\providecommand\resizebox[3]{#3}\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
)
_MIN_WRAP_WIDTH = 20


@dataclass(frozen=True)
class Table:
    """The first `labels` columns are left-aligned, and the rest are right-aligned."""

    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    caption: str = ""
    labels: int = 1

    def render(self, format: Format = "text") -> str:
        renderers = {
            "text": _render_text,
            "markdown": _render_markdown,
            "csv": _render_csv,
            "latex": _render_latex,
        }
        return renderers[format](self)

    def render_wrapped(self) -> str:
        """Plain text in which the last column is prose: left-aligned, and wrapped to the terminal's width."""
        console = get_console()
        leading_columns = Table(self.header[:-1], [row[:-1] for row in self.rows], labels=self.labels)
        header, *rows = _pad_cells(leading_columns)
        indent = cell_len("  ".join(header)) + 2
        width = max(console.width - indent, _MIN_WRAP_WIDTH)
        lines = _join_cells([*header, self.header[-1]], [])
        for cells, row in zip(rows, self.rows, strict=True):
            wrapped = (line.plain.rstrip() for line in Text(format_cell(row[-1])).wrap(console, width))
            lines.append("  ".join([*cells, f"\n{' ' * indent}".join(wrapped)]))
        return "\n".join(lines)


def escape_control_characters(text: str) -> str:
    """The text on one line, with control characters escaped."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _pad_cells(table: Table, escape: Callable[[str], str] = str) -> list[list[str]]:
    """The header and the rows as text, padded to the width of each column."""
    rows = [[escape(format_cell(cell)) for cell in row] for row in (table.header, *table.rows)]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return [
        [
            cell + " " * (width - cell_len(cell))
            if index < table.labels
            else " " * (width - cell_len(cell)) + cell
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        for row in rows
    ]


def format_cell(cell: Cell) -> str:
    if isinstance(cell, float):
        return f"{cell:.4f}"
    return "" if cell is None else escape_control_characters(str(cell))


def _join_cells(header: list[str], rows: list[list[str]]) -> list[str]:
    """The lines of a plain text table, with a rule under the header."""
    return ["  ".join(row).rstrip() for row in (header, ["-" * cell_len(cell) for cell in header], *rows)]


def _render_text(table: Table) -> str:
    header, *rows = _pad_cells(table)
    return "\n".join([*_join_cells(header, rows), *table.caption.splitlines()])


def _render_markdown(table: Table) -> str:
    escape = partial(re.sub, r"[\\`*_\[\]<>|&~$]", r"\\\g<0>")
    header, *rows = _pad_cells(table, escape)
    rule = ["-" * (cell_len(cell) - 1) + ("-" if i < table.labels else ":") for i, cell in enumerate(header)]
    lines = "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))
    return f"{lines}\n\n{escape(table.caption)}".rstrip()


def _render_latex(table: Table) -> str:
    header, *rows = (" & ".join(row) + r" \\" for row in _pad_cells(table, _escape_latex))
    columns = "l" * table.labels + "r" * (len(table.header) - table.labels)
    caption = [f"% {line}" for line in table.caption.splitlines()]
    body = [r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([*caption, _LATEX_RESIZE, rf"\begin{{tabular}}{{{columns}}}", *body, r"\end{tabular}}}"])


def _escape_latex(text: str) -> str:
    return "".join(_LATEX_ESCAPES.get(char, char) for char in text)


def _render_csv(table: Table) -> str:
    """Numbers keep every digit. Text that starts like a formula is prefixed with an apostrophe."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [escape_cell(cell) if isinstance(cell, str) else cell for cell in row]
        for row in (table.header, *table.rows)
    )
    return text.getvalue().removesuffix("\n")
