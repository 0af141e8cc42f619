"""Runs and judgments: their types, their files, and the order of hits."""

from collections.abc import Iterable, Mapping, MutableMapping
from dataclasses import replace
from math import isfinite
from pathlib import Path

from resift.data.columns import QRELS_SCHEMA, RUN_SCHEMA, ColumnMapping, RowReader
from resift.data.labels import QrelsBuilder, convert_grades, resolve_clicks
from resift.data.lines import open_bytes, open_text_output
from resift.data.nested import validate_query_mapping
from resift.data.options import ColumnNames, LabelMap, TableOptions
from resift.data.query_store import QueryStore
from resift.data.records import Record, parse_number
from resift.data.spreadsheet import RUN_COLUMNS
from resift.data.tables.base import Table
from resift.data.tables.opening import TableSource, open_table
from resift.data.tables.sources import TableData
from resift.data.tables.text import TextTable
from resift.data.trec_lines import (
    BEIR_HEADER,
    ESCAPED_RUN_TAG,
    TREC_RUN_LAYOUT,
    format_run_line,
    make_score_error,
    parse_qrels_lines,
    parse_run_lines,
)
from resift.data.trec_lines import RUN_TAG as RUN_TAG
from resift.errors import ResiftError

Run = dict[str, dict[str, float]]
RunView = Mapping[str, dict[str, float]]
"""A run that is only read. It may be a `QueryStore`, so look up each query once."""
Qrels = dict[str, dict[str, int]]

RunSource = str | Path | RunView | TableData
"""A file, {query id: {passage id: score}}, or a table in memory."""

RUN_TAGS = (RUN_TAG, ESCAPED_RUN_TAG)
"""The last fields of the lines that `write_run` writes."""

_ID_ROLES = ("query_id", "passage_id")


def rank_passages(hits: Mapping[str, float]) -> list[str]:
    """Passage ids, best first: by score, then by id, both descending, as trec_eval orders them."""
    return [passage_id for _, passage_id in sorted(zip(hits.values(), hits, strict=True), reverse=True)]


def group_by_query[T](triples: Iterable[tuple[str, str, T]]) -> dict[str, dict[str, T]]:
    """A run or judgments from (query id, passage id, value). The last value of a repeated pair is kept."""
    table: dict[str, dict[str, T]] = {}
    for query_id, passage_id, value in triples:
        table.setdefault(query_id, {})[passage_id] = value
    return table


def read_run(
    source: RunSource, *, columns: ColumnNames | None = None, encoding: str | None = None, name: str = "run"
) -> Run:
    """Read a TREC run (`qid Q0 docid rank score tag`), an MS MARCO run (`qid docid rank`), a table or a dict.

    `name` identifies a dict in messages.
    """
    options = TableOptions.from_keywords(columns, None, encoding, is_shared=True)
    run = read_run_source(source, options, name)
    return run if isinstance(run, dict) else dict(run)  # A copy would lose the record of a `RecordedRun`.


def read_run_source(source: RunSource, options: TableOptions, name: str = "run") -> RunView:
    if isinstance(source, Mapping):
        return validate_query_mapping(source, name)
    if isinstance(source, str | Path) and options.encoding != TableOptions.encoding and _is_own_run(source):
        options = replace(options, encoding=TableOptions.encoding)
    table = open_table(source, RUN_SCHEMA, options, required_roles=set(_ID_ROLES))
    if _has_beir_header(table):
        raise ResiftError(f"{table.name}, line 1: this is the header of judgments. Pass a run instead.")
    if isinstance(table, TextTable) and table.is_headerless:
        run: MutableMapping[str, dict[str, float]] = QueryStore() if options.spills_runs else {}
        parse_run_lines(table.name, table.lines, run)
    else:
        run = _parse_run_records(table.stream_records(_resolve_run_roles))
    if not run:
        raise ResiftError(f"{table.name} has no hits. Expected a table, or lines of {TREC_RUN_LAYOUT}.")
    return run


def _is_own_run(path: str | Path) -> bool:
    """Whether the first line is as resift writes it, in UTF-8. A spreadsheet saves CSV with CRLF."""
    if not Path(path).is_file():
        return False
    with open_bytes(path) as file:
        line = file.readline(1 << 16).decode(errors="replace")
    has_own_header = line.startswith(",".join(RUN_COLUMNS)) and not line.endswith("\r\n")
    return has_own_header or line.rstrip().rpartition(" ")[2] in RUN_TAGS


def _resolve_run_roles(mapping: ColumnMapping) -> None:
    mapping.require_roles(*_ID_ROLES)
    if mapping.is_explicit("score") or mapping.is_explicit("rank"):
        mapping.choose_order("score", "rank")
    if "score" not in mapping and "rank" not in mapping:
        raise mapping.make_error(
            "no column gives the order",
            "Name it with --column score=NAME if higher is better, or --column rank=NAME if lower is",
        )


def _parse_run_records(records: Iterable[Record]) -> Run:
    """The scores give the order, unless they tie within every query and the ranks do not."""
    run: Run = {}
    rank_run: Run = {}
    uses_ranks = True
    for record in records:
        query_id, passage_id = map(record.get_required, _ID_ROLES)
        score = record.get_score()
        hits = run.setdefault(query_id, {})
        if hits.setdefault(passage_id, score) != score:
            raise make_score_error(record.location, query_id, passage_id, score)
        rank = parse_number(str(record.fields.get("rank"))) if uses_ranks else None
        if rank is not None and isfinite(rank) and score == next(iter(hits.values())):
            rank_run.setdefault(query_id, {}).setdefault(passage_id, -rank)
        else:
            uses_ranks = False
    has_distinct_ranks = any(len(set(hits.values())) > 1 for hits in rank_run.values())
    return rank_run if uses_ranks and has_distinct_ranks else run


def read_qrels(
    source: str | Path | Qrels | TableData,
    *,
    columns: ColumnNames | None = None,
    label_map: LabelMap | None = None,
    encoding: str | None = None,
) -> Qrels:
    """Read TREC judgments (`qid 0 docid grade`), BEIR's (`qid docid grade`), a table or a dict."""
    return read_qrels_source(source, TableOptions.from_keywords(columns, label_map, encoding, is_shared=True))


def read_qrels_source(source: TableSource, options: TableOptions) -> Qrels:
    if isinstance(source, Mapping):
        return convert_grades(validate_query_mapping(source, "judgments", options.label_map))
    table = open_table(source, QRELS_SCHEMA, options, required_roles=set(_ID_ROLES))
    is_beir = _has_beir_header(table) and not options.columns.get("clicks")
    if isinstance(table, TextTable) and (table.is_headerless or is_beir):
        return parse_qrels_lines(table.name, table.lines, options)
    builder = QrelsBuilder()
    for record in table.read_records(_resolve_qrels_roles):
        if (label := record.get_label(options.label_map)) is not None:
            query_id, passage_id = map(record.get_required, _ID_ROLES)
            builder.add_label(query_id, passage_id, label, record)
    return builder.build_qrels()


def _resolve_qrels_roles(mapping: ColumnMapping, read_rows: RowReader) -> None:
    """`score` is the label unless another column could be."""
    mapping.require_roles(*_ID_ROLES)
    if "score" in mapping and "label" not in mapping and not mapping.is_explicit("label"):
        mapping.reject_unused("label", mapping.find_possible_labels(read_rows))
        mapping.roles["label"] = mapping.roles["score"]
    mapping.roles.pop("score", None)
    mapping.require_roles("label")
    resolve_clicks(mapping)


def _has_beir_header(table: Table) -> bool:
    return isinstance(table, TextTable) and bool(table.head) and table.head[0].split() == BEIR_HEADER


def check_ids(run: Mapping[str, Iterable[str]]) -> None:
    """Reject an empty id, which cannot be written to a run file."""
    for query_id, passage_ids in run.items():
        if not query_id or "" in passage_ids:
            raise ResiftError(f"The query {query_id!r} or one of its passages has an empty id. Give it one.")


def write_run(run: RunView, path: str | Path) -> None:
    """Write a TREC run, gzipped if the name ends in `.gz`. Scores keep every digit, to add no ties."""
    check_ids(run)
    with open_text_output(Path(path)) as file:
        file.writelines(
            format_run_line(query_id, passage_id, rank, float(hits[passage_id]))
            for query_id, hits in run.items()
            for rank, passage_id in enumerate(rank_passages(hits), 1)
        )
