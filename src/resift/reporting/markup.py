"""HTML fragments in which a user's text stays text."""

import html
from collections.abc import Sequence

from resift.reporting.tables import Cell, Table, escape_control_characters, format_cell


def escape_html(text: str) -> str:
    """For an element's content or a quoted attribute. Control characters and surrogates become escapes."""
    return html.escape(escape_control_characters(text))


def render_html_table(table: Table) -> str:
    def render_row(cells: Sequence[Cell], tag: str) -> str:
        elements = (
            f"<{tag}{' class=number' * (index >= table.labels)}>{escape_html(format_cell(cell))}</{tag}>"
            for index, cell in enumerate(cells)
        )
        return f"<tr>{''.join(elements)}</tr>"

    body = "".join(render_row(row, "td") for row in table.rows)
    caption = " ".join(map(escape_html, table.caption.splitlines()))
    return (
        f'<div class="scroll"><table><thead>{render_row(table.header, "th")}</thead><tbody>{body}</tbody>'
        f'</table></div><p class="note">{caption}</p>'
    )
