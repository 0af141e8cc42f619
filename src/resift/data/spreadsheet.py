"""The escape that keeps a CSV cell from running as a spreadsheet formula, and its exact inverse."""

import re

RUN_COLUMNS = ("query_id", "query", "rank", "score", "passage_id", "passage")
"""The header of a run written as CSV. The cells of a table that has all of these are unescaped on reading."""

# Text that already looks escaped is escaped again, which makes the mapping reversible.
_FORMULA = re.compile(r"'*\s*[=+\-@]")


def escape_cell(text: str) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate."""
    return f"'{text}" if _FORMULA.match(text) else text


def unescape_cell(text: str) -> str:
    """The inverse of `escape_cell`."""
    return text.removeprefix("'") if _FORMULA.match(text) else text
