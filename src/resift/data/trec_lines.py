"""The lines of TREC, MS MARCO and BEIR files of runs and judgments."""

import re
from collections.abc import Iterable, Mapping, MutableMapping
from math import isfinite
from urllib.parse import quote, unquote

from resift.data.columns import QRELS_SCHEMA, find_named_roles
from resift.data.labels import add_judgment
from resift.data.options import TableOptions
from resift.data.records import parse_grade, parse_number
from resift.data.tables.text import split_tsv_line
from resift.errors import ResiftError

RUN_TAG = "resift"
"""The last field of each line that `format_run_line` returns."""
ESCAPED_RUN_TAG = "resift-escaped"
"""It replaces `RUN_TAG` in a line whose ids are percent-encoded."""

BEIR_HEADER = ["query-id", "corpus-id", "score"]

TREC_RUN_LAYOUT = "`qid Q0 docid rank score tag`, with a number as the score"
_MARCO_RUN_LAYOUT = (
    "`qid docid rank` (the rank is 1 or more), or `qid Q0 docid rank score tag`, on every line"
)
_QRELS_LAYOUT = (
    "`qid 0 docid grade`, or `qid docid grade`, on every line, with an integer grade (see --label-map)"
)
_WHITESPACE = re.compile(r"\s")
_ESCAPED_CHARACTER = re.compile(r"[\s%]|^#")


def format_run_line(query_id: str, passage_id: str, rank: int, score: float) -> str:
    """White space would split a field and `#` would start a comment, so such ids are percent-encoded."""
    if query_id.startswith("#") or _WHITESPACE.search(query_id + passage_id):
        return f"{_escape_id(query_id)} Q0 {_escape_id(passage_id)} {rank} {score!r} {ESCAPED_RUN_TAG}\n"
    return f"{query_id} Q0 {passage_id} {rank} {score!r} {RUN_TAG}\n"


def _escape_id(text: str) -> str:
    return _ESCAPED_CHARACTER.sub(lambda match: quote(match[0]), text)


def parse_run_lines(path: str, lines: Iterable[str], run: MutableMapping[str, dict[str, float]]) -> None:
    """Add each query's hits to `run`, once its lines end."""
    scattered: dict[str, dict[str, float]] = {}  # The queries whose lines are not consecutive.
    hits: dict[str, float] = {}
    query_id = None
    is_marco = False
    field_count = 0
    # A run has millions of lines, so the per-query work is done only when the query id changes.
    for number, line in enumerate(lines, 1):
        if not (fields := line.split()):
            continue
        if len(fields) != field_count or fields[-1] == ESCAPED_RUN_TAG:
            if fields[0].startswith("#"):
                continue
            fields = _split_run_line(line, fields)
        elif fields[0] != query_id and fields[0].startswith("#"):
            continue
        if fields[0] != query_id:
            if query_id is None:
                is_marco = len(fields) == 3
                field_count = len(fields)
            elif query_id not in scattered:
                run[query_id] = hits
            query_id = fields[0]
            if query_id in run and query_id not in scattered:
                scattered[query_id] = run[query_id]
            hits = scattered.get(query_id, {})
        try:
            passage_id, score = _parse_marco_hit(fields) if is_marco else (fields[2], float(fields[4]))
        except IndexError, ValueError:
            raise _make_line_error(
                path, number, line, _MARCO_RUN_LAYOUT if is_marco else TREC_RUN_LAYOUT
            ) from None
        if not isfinite(score) or hits.setdefault(passage_id, score) != score:
            raise make_score_error(f"{path}, line {number}", query_id, passage_id, score)
    run.update(scattered if query_id is None else scattered | {query_id: hits})
    if is_marco and not _has_valid_ranks(run):
        raise ResiftError(
            f"{path}: the third column has no ranks: its values repeat within a query, or none is 1. "
            "If they are scores, name the columns in a header: query_id, passage_id, score."
        )


def _split_run_line(line: str, words: list[str]) -> list[str]:
    """The fields of a line whose ids may be percent-encoded or, between tabs, contain spaces."""
    if words[-1] == ESCAPED_RUN_TAG:
        return list(map(unquote, words))
    cells = [cell.strip() for cell in line.strip().split("\t")]
    is_trec = len(cells) == 6 and " " not in cells[1] + cells[3] + cells[4]
    is_marco = len(cells) == 3 and cells[2].isdecimal() and "Q0" not in words
    return cells if (is_trec or is_marco) and all(cells) else words


def _parse_marco_hit(fields: list[str]) -> tuple[str, float]:
    _, passage_id, text = fields
    rank = parse_number(text)
    if rank is None or rank < 1 or not rank.is_integer():
        raise ValueError(text)
    return passage_id, -rank


def _has_valid_ranks(run: Mapping[str, dict[str, float]]) -> bool:
    """Grades and integer scores parse as ranks, and would reverse the order."""
    distinct = all(len(set(hits.values())) == len(hits) for hits in run.values())
    return distinct and any(-1 in hits.values() for hits in run.values())


def format_qrels_line(query_id: str, passage_id: str, grade: int) -> str:
    """A line under `BEIR_HEADER`. It is quoted as in CSV if it would be read as a comment or unquoted."""
    cells = [query_id, passage_id, str(grade)]
    if query_id.startswith(("#", '"')) or passage_id.startswith('"'):
        cells = ['"' + cell.replace('"', '""') + '"' for cell in cells]
    return "\t".join(cells) + "\n"


def parse_qrels_lines(path: str, lines: Iterable[str], options: TableOptions) -> dict[str, dict[str, int]]:
    qrels: dict[str, dict[str, int]] = {}
    is_beir = None
    for number, line in enumerate(lines, 1):
        if not (fields := line.split()) or fields[0].startswith("#"):
            continue
        if "\t" in line:
            fields = _split_qrels_line(line, fields, is_beir, options)
        if is_beir is None:
            is_beir = len(fields) == 3
            is_header = find_named_roles(fields[-1:], QRELS_SCHEMA, options) & {"label", "score"}
            if len(fields) <= 4 and is_header and fields[-1].casefold() not in options.label_map:
                continue
        try:
            query_id, passage_id, label = fields if is_beir else (fields[0], fields[2], fields[3])
        except IndexError, ValueError:
            raise _make_line_error(path, number, line, _QRELS_LAYOUT) from None
        if not label:
            continue
        if (grade := parse_grade(label, options.label_map)) is None or not (query_id and passage_id):
            raise _make_line_error(path, number, line, _QRELS_LAYOUT)
        if len(fields) >= 6 and parse_number(fields[4]) is not None:
            raise ResiftError(
                f"{path}, line {number}: {line.strip()[:80]!r} is a line of a run. Pass judgments instead."
            )
        add_judgment(qrels, query_id, passage_id, grade, f"{path}, line {number}")
    return qrels


def _split_qrels_line(line: str, words: list[str], is_beir: bool | None, options: TableOptions) -> list[str]:
    """The cells between tabs, which may contain spaces or an empty label, if they fit a layout."""
    cells = [cell.strip() for cell in split_tsv_line(line.rstrip("\r\n"))]
    if cells == words:
        return words
    if is_beir is None:
        # TREC files mix tabs with spaces, and a line may end in a tab.
        is_trec = len(words) == 4 and words[1] in ("0", "Q0")
        is_beir = not is_trec if len(cells) == 3 else not any(cells[3:])
    field_count = 3 if is_beir else 4
    if len(cells) < field_count or any(cells[field_count:]):
        return words
    label = cells[field_count - 1]
    is_label = not label or parse_grade(label, options.label_map) is not None
    return cells[:field_count] if is_label and (is_beir or all(cells[:3])) else words


def _make_line_error(path: str, number: int, line: str, layout: str) -> ResiftError:
    return ResiftError(
        f"{path}, line {number}: cannot read {line.strip()[:80]!r}. "
        f"Write {layout}. Separate the fields by spaces or, if an id contains a space, by tabs; "
        "or name the columns in a header: query_id, passage_id, and score or label (see --column)."
    )


def make_score_error(location: str, query_id: str, passage_id: str, score: float) -> ResiftError:
    problem = (
        "came earlier with another score or rank. Keep one of the lines"
        if isfinite(score)
        else f"has the score {score}. Give it a finite score, or remove the line"
    )
    return ResiftError(f"{location}: query {query_id!r}, passage {passage_id!r} {problem}.")
