"""Format detection. Every inference of a file's kind, header and delimiter is made here."""

import re
from collections.abc import Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from resift.data.columns import Schema, find_named_roles, normalize_name
from resift.data.lines import JSON_SUFFIXES, get_suffix, open_bytes
from resift.data.options import TableOptions
from resift.data.tables.sources import is_columnar_file, is_workbook

HEAD_LINE_COUNT = 10
"""How many lines `detect_format` needs."""

SourceKind = Literal[
    "archive", "webap", "nfl6", "wikipassageqa", "run", "training_set", "id_triples", "table"
]

_SIGNATURES: dict[SourceKind, bytes] = {
    "webap": rb"<TARGET_QID>",
    "nfl6": rb'"nbestanswers"',
    "wikipassageqa": rb"\tRelevantPassages",
    "run": rb"^\S+[ \t]+Q?0[ \t]+\S+[ \t]+\d+[ \t]+[-+.\deE]+[ \t]+\S+\r?\n",
    "training_set": rb'^\{"version": \d+, "query_id"',
    "id_triples": rb"^\d+\t\d+\t\d+(\r|\n|$)",
}
"""The pattern that identifies each kind in the first 64 KiB of a file, in order of precedence."""

_JSON_START = re.compile(r'(\[\s*)?\{\s*"([^"\\]|\\.)*"\s*:')


@dataclass(frozen=True)
class Format:
    """The syntax of a text file. `header_index` and `delimiter` apply to `delimited`."""

    kind: Literal["json", "delimited", "headerless"]
    header_index: int = 0
    delimiter: str = "\t"


def detect_format(
    path: str | Path,
    head: Sequence[str],
    schema: Schema,
    options: TableOptions,
    required_roles: Set[str] = frozenset(),
) -> Format:
    """The format of a file that starts with the lines `head`.

    The header is the first line that names the most roles of `schema`, and all of `required_roles`.
    With `required_roles`, a file may be a TREC file under any name, so its suffix does not make it JSON.
    """
    start = "".join(head).lstrip()
    suffix = get_suffix(path)
    if _JSON_START.match(start) or (suffix == ".json" and start.startswith(("[", "{"))):
        return Format("json")
    is_tabular = suffix in (".csv", ".tsv")
    explicit_names = {normalize_name(name) for role in schema for name in options.columns.get(role, ())}
    role_counts: dict[Format, int] = {}
    for index, line in enumerate(head if is_tabular else head[:1]):
        for delimiter in "\t" if suffix == ".tsv" else ",\t;|":
            # Unless the suffix indicates a table, "title, text" is prose.
            cells = [cell.strip('" \r\n') for cell in line.split(delimiter) if is_tabular or cell[:1] != " "]
            roles = find_named_roles(cells, schema, options)
            accepts_one_role = (
                suffix == ".csv"
                or not explicit_names.isdisjoint(map(normalize_name, cells))
                # In a TSV file, "q1<TAB>question" is a row.
                or (is_tabular and index == 0 and not re.search(r"\d", line))
            )
            if roles >= required_roles and len(roles) >= (1 if accepts_one_role else 2):
                role_counts[Format("delimited", index, delimiter)] = len(roles)
    if role_counts:
        return max(role_counts, key=role_counts.__getitem__)
    return Format("json" if suffix in JSON_SUFFIXES and not required_roles else "headerless")


def detect_headerless_columns(head: Sequence[str], options: TableOptions) -> tuple[str, ...]:
    """The columns of a collection table without a header, whose third field is a label or a negative."""
    rows = [line.split("\t") for line in head if line.strip()][:2]
    third_fields = [row[2].strip('" \r\n').casefold() for row in rows if len(row) > 2]
    has_label = any(
        text in options.label_map or re.fullmatch(r"true|false|yes|no|-?[\d.,]+(e[-+]\d+)?", text)
        for text in third_fields
    )
    return ("query", "passage", "label") if has_label else ("query", "positive", "negative")


def detect_source_kind(path: Path) -> SourceKind:
    """The kind of a file that was passed as a collection."""
    if re.search(r"\.(zip|tar|tgz|tar\.gz)$", path.name.lower()):
        return "archive"
    if is_workbook(path) or is_columnar_file(path):
        return "table"
    with open_bytes(path) as file:
        head = file.read(1 << 16)
    return next((kind for kind, pattern in _SIGNATURES.items() if re.search(pattern, head)), "table")
