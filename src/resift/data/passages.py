"""Files of texts with ids: passages and queries."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from resift.data.columns import PASSAGE_SCHEMA, QUERY_SCHEMA, RUN_SCHEMA, Schema
from resift.data.lines import get_suffix
from resift.data.options import ColumnNames, TableOptions
from resift.data.records import Record
from resift.data.tables.opening import TableSource, open_table
from resift.errors import ResiftError

type Entry = tuple[str, str, str]
"""An id, its text, and the location where it was read."""

_DEFAULT_COLUMNS = ("id", "text")
_INVALID_ID_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def read_passages(
    path: TableSource, *, columns: ColumnNames | None = None, encoding: str | None = None
) -> list[tuple[str, str]]:
    """The (id, text) of each passage in a file, or on standard input for `-`.

    The file is a table, or has one passage per line. Ids default to line or row numbers.
    """
    return _read_passage_file(path, PASSAGE_SCHEMA, TableOptions.from_keywords(columns, None, encoding))[0]


def read_scored_passages(
    path: str | Path, *, columns: ColumnNames | None = None, encoding: str | None = None
) -> tuple[list[tuple[str, str]], list[float] | None]:
    """`read_passages`, and each passage's first-stage score. None if no column has the role `score`."""
    schema = {**PASSAGE_SCHEMA, "score": RUN_SCHEMA["score"]}
    return _read_passage_file(path, schema, TableOptions.from_keywords(columns, None, encoding))


def _read_passage_file(
    path: TableSource, schema: Schema, options: TableOptions
) -> tuple[list[tuple[str, str]], list[float] | None]:
    if other_roles := sorted(options.columns.keys() - schema.keys()):
        raise ResiftError(
            f"A file of passages has no role {other_roles[0]!r}. "
            f"Use --column with one of: {', '.join(schema)}."
        )
    is_tsv = isinstance(path, str | Path) and get_suffix(path) == ".tsv"
    table = open_table(path, schema, options, default_columns=_DEFAULT_COLUMNS if is_tsv else ("text",))
    records = list(table.stream_records(lambda mapping: mapping.require_roles("passage")))
    for count, record in enumerate(records, 1):
        # Row numbers restart in each shard, and item numbers in each array.
        is_counted = table.is_columnar or ", item " in record.location
        record.fields.setdefault(
            "passage_id", str(count) if is_counted else record.location.rpartition(" ")[2]
        )
    passages = list(deduplicate_entries(map(_make_entry, records)))
    return passages, _collect_scores(records) if any("score" in record.fields for record in records) else None


def _collect_scores(records: Iterable[Record]) -> list[float]:
    """One score per distinct passage id."""
    scores: dict[str, float] = {}
    for record in records:
        record.fields.setdefault("score", None)
        passage_id = record.get_required("passage_id")
        if scores.setdefault(passage_id, score := record.get_score()) != score:
            raise ResiftError(
                f"{record.location}: the id {passage_id!r} came earlier with another score. Keep one row."
            )
    return list(scores.values())


def _make_entry(record: Record) -> Entry:
    return record.get_required("passage_id"), record.get_passage(), record.location


def read_corpus_entries(source: TableSource, options: TableOptions) -> Iterator[Entry]:
    """The passages of a corpus file, where each requires an id."""
    records = open_table(source, PASSAGE_SCHEMA, options, default_columns=_DEFAULT_COLUMNS).stream_records(
        lambda mapping: mapping.require_roles("passage", "passage_id")
    )
    return map(_make_entry, records)


def read_queries(source: TableSource, options: TableOptions) -> dict[str, str]:
    """The text of each query in a queries file, by id."""
    records = open_table(source, QUERY_SCHEMA, options, default_columns=_DEFAULT_COLUMNS).stream_records(
        lambda mapping: mapping.require_roles("query", "query_id")
    )
    return collect_texts(
        (record.get_required("query_id"), record.get_text("query"), record.location) for record in records
    )


def collect_texts(entries: Iterable[Entry]) -> dict[str, str]:
    """The text of each id, validated and deduplicated."""
    return dict(deduplicate_entries(validate_ids(entries)))


def deduplicate_entries(entries: Iterable[Entry]) -> Iterator[tuple[str, str]]:
    """Merge exact duplicates, and reject an id with two texts. No text is kept in memory."""
    text_hashes: dict[str, int] = {}
    for entry_id, text, location in entries:
        if entry_id not in text_hashes:
            text_hashes[entry_id] = hash(text)
            yield entry_id, text
        elif text_hashes[entry_id] != hash(text):
            raise make_duplicate_error(location, entry_id)


def make_duplicate_error(location: str, entry_id: str) -> ResiftError:
    return ResiftError(
        f"{location}: the id {entry_id!r} came earlier with another text. Give each text its own id."
    )


def validate_ids(entries: Iterable[Entry]) -> Iterator[Entry]:
    for entry in entries:
        if not entry[0].isprintable():
            validate_id(entry[0], entry[2])
        yield entry


def validate_id(entry_id: str, location: str) -> None:
    """Reject an id that cannot be written to a TSV file, before any passage is scored."""
    if match := _INVALID_ID_CHARACTER.search(entry_id):
        raise ResiftError(
            f"{location}: the id {entry_id!r:.80} contains {match[0]!r}, which is a control character or not "
            "valid Unicode. Replace it with a space."
        )
