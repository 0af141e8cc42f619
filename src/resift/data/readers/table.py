"""Tables of query, passage and label, or of query, positive and negative."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from resift.data.collection import Split, Splits
from resift.data.columns import COLLECTION_SCHEMA, ColumnMapping, find_named_roles, has_essential_roles
from resift.data.corpus import Corpus
from resift.data.formats import detect_headerless_columns
from resift.data.labels import QrelsBuilder
from resift.data.options import TableOptions
from resift.data.passages import Entry, collect_texts, make_duplicate_error, validate_id
from resift.data.readers.directory import read_directory
from resift.data.readers.groups import is_empty_list, list_group_passages
from resift.data.readers.table_columns import resolve_roles
from resift.data.records import Record
from resift.data.tables.base import Table
from resift.data.tables.opening import TableSource, open_table
from resift.data.tables.text import TextTable, read_tsv
from resift.data.trec import Qrels, Run
from resift.errors import ResiftError
from resift.hashing import hash_file, hash_text
from resift.progress import log, track_progress

type _Candidate = tuple[str, str, float | None]
"""A passage's id, text and label."""

_PASSAGE_ROLES = ("passage_id", "title", "passage", "positive", "negative")


@dataclass
class _SplitBuilder:
    """Accumulates the rows of one split."""

    queries: list[Entry] = field(default_factory=list)
    query_texts: dict[str, str] = field(default_factory=dict)
    labels: QrelsBuilder = field(default_factory=QrelsBuilder)
    run: Run = field(default_factory=dict)

    def add_row(self, query_id: str, query: str, record: Record, candidates: list[_Candidate]) -> None:
        if self.query_texts.get(query_id) != query:
            self.query_texts[query_id] = query
            self.queries.append((query_id, query, record.location))
        hits = self.run.setdefault(query_id, {})
        score = record.get_score()
        for passage_id, _, label in candidates:
            if hits.setdefault(passage_id, score) < score and "clicks" in record.fields:
                hits[passage_id] = score
            if label is not None:
                self.labels.add_label(query_id, passage_id, label, record)

    def build_split(self, corpus: Corpus) -> Split:
        qrels = self.labels.build_qrels()
        grades = {
            qrels.get(query_id, {}).get(passage_id, 0)
            for query_id, hits in self.run.items()
            for passage_id in hits
        }
        has_only_positives = len(grades) == 1 and min(grades) > 0
        return Split(corpus, collect_texts(self.queries), qrels, None if has_only_positives else self.run)


class _CorpusBuilder:
    """Validates the passages of all rows. The texts of Parquet and Arrow files stay on disk."""

    def __init__(self, tables: list[Table]) -> None:
        self._name = tables[0].source_name
        self._files = [file for table in tables for file in table.streamed_files]
        self._is_streamed = all(table.streamed_files for table in tables)
        self._mappings: list[tuple[Table, ColumnMapping]] = []
        self._texts: dict[str, str] = {}
        self._text_hashes: dict[str, int] = {}
        self._blank_ids: set[str] = set()

    def add_table(self, table: Table, mapping: ColumnMapping) -> None:
        mapping = copy(mapping)
        mapping.roles = {role: names for role, names in mapping.roles.items() if role in _PASSAGE_ROLES}
        self._mappings.append((table, mapping))

    def add_passage(self, passage_id: str, text: str, location: str) -> None:
        """A passage that is blank in one row takes its text from another row with the same id."""
        if text and passage_id in self._blank_ids:
            self._blank_ids.remove(passage_id)
            self._texts.pop(passage_id, None)
        elif (earlier_hash := self._text_hashes.get(passage_id)) is not None:
            if text and earlier_hash != hash(text):
                raise make_duplicate_error(location, passage_id)
            return
        if not passage_id.isprintable():
            validate_id(passage_id, location)
        self._text_hashes[passage_id] = hash(text)
        if not text:
            self._blank_ids.add(passage_id)
        if not self._is_streamed:
            self._texts[passage_id] = text

    def build_corpus(self) -> Corpus:
        if not (self._name and self._is_streamed):
            return Corpus.from_texts(self._name, self._texts)
        files = self._files
        roles = [mapping.roles for _, mapping in self._mappings]
        return Corpus(
            self._name,
            partial(_stream_entries, self._mappings, self._blank_ids),
            lambda: [*(hash_file(file).hex() for file in files), *roles],
        )


def read_tables(sources: Mapping[str, TableSource], options: TableOptions) -> Splits:
    """One collection from the table of each split. A `split` column overrides the table's split.

    A query's rows are its candidates, unless all are positives: then BM25 searches every row's passage.
    Without a rank or a score the candidates tie. Row order is not used, as it often follows the labels.
    """
    tables = {split: _open_collection_table(source, options) for split, source in sources.items()}
    generated_ids: dict[str, str] = {}
    corpus_builder = _CorpusBuilder(list(tables.values()))
    builders: dict[str, _SplitBuilder] = defaultdict(_SplitBuilder)
    for table_split, table in tables.items():
        if not (mapping := table.resolve_mapping(resolve_roles)):
            continue
        corpus_builder.add_table(table, mapping)
        for record, candidates in _read_candidates(table, mapping):
            split = record.get_text("split").strip().lower() or table_split
            query = record.get_required("query")
            query_id = record.get_id("query_id") or generated_ids.get(query)
            if not query_id:
                query_id = generated_ids[query] = f"q{len(generated_ids) + 1}"
            builders[split].add_row(query_id, query, record, candidates)
            for passage_id, text, _ in candidates:
                corpus_builder.add_passage(passage_id, text, record.location)
    if not builders:
        name = next(iter(tables.values())).name
        raise ResiftError(f"{name} has no rows. Add rows of query, passage and label.")
    corpus = corpus_builder.build_corpus()
    return {split: partial(builders[split].build_split, corpus) for split in sorted(builders)}


def has_texts(source: TableSource, options: TableOptions) -> bool:
    """Whether the table names a column of queries and one of passages."""
    table = open_table(source, COLLECTION_SCHEMA, options, required_roles={"query"})
    return not table.is_headerless and has_essential_roles(
        find_named_roles(table.head_names, table.schema, options), table.schema
    )


def read_id_triples(path: Path, options: TableOptions) -> Splits:
    """MS MARCO's `qidpidtriples`, whose texts are in the files beside it."""
    if not (read_train := read_directory(path.parent, options).get("train")):
        raise ResiftError(f"{path} contains only ids. Put queries.train.tsv and collection.tsv beside it.")
    qrels: Qrels = {}
    for _, row in read_tsv(path, ("query", "positive", "negative")):
        grades = qrels.setdefault(row["query"], {})
        grades[row["positive"]] = 1
        grades.setdefault(row["negative"], 0)
    run = {query_id: dict.fromkeys(grades, 0.0) for query_id, grades in qrels.items()}
    return {"train": lambda: replace(read_train(), qrels=qrels, qrels_file=path, candidates=run)}


def _open_collection_table(source: TableSource, options: TableOptions) -> Table:
    table = open_table(source, COLLECTION_SCHEMA, options)
    if isinstance(table, TextTable):
        table.default_columns = detect_headerless_columns(table.head, options)
    return table


def _stream_entries(mappings: list[tuple[Table, ColumnMapping]], blank_ids: set[str]) -> Iterator[Entry]:
    for table, mapping in mappings:
        for record in table.read_mapped_records(mapping):
            for passage_id, text, _ in _parse_candidates(record, table.options):
                if text or passage_id in blank_ids:
                    yield passage_id, text, record.location


def _read_candidates(table: Table, mapping: ColumnMapping) -> Iterator[tuple[Record, list[_Candidate]]]:
    """Each record and its passages. A row whose passage has no text and no id is skipped."""
    first_skipped = None
    skipped_count = 0
    for record in track_progress(table.read_mapped_records(mapping), "Reading rows"):
        if candidates := _parse_candidates(record, table.options):
            yield record, candidates
        else:
            first_skipped = first_skipped or record.location
            skipped_count += 1
    if skipped_count:
        log.warning("%s: the passage is blank. %d such row(s) are left out.", first_skipped, skipped_count)


def _parse_candidates(record: Record, options: TableOptions) -> list[_Candidate]:
    fields = record.fields
    if "positive" in fields:
        positives = _parse_group(record, "positive", 1)
        # An empty list of positives is deliberate; a blank cell is not.
        return (
            positives + _parse_group(record, "negative", 0)
            if positives or is_empty_list(fields["positive"])
            else []
        )
    if not (passage := _parse_passage(record)):
        return []
    if "label" in fields or "clicks" in fields:
        return [(*passage, record.get_label(options.label_map))]
    # Unlabeled pairs are relevant, unless a rank or a score shows that they are search results.
    return [(*passage, None if "rank" in fields or "score" in fields else 1)]


def _parse_group(record: Record, role: str, grade: int) -> list[_Candidate]:
    passages = map(_parse_passage, list_group_passages(record, role))
    return [(*passage, grade) for passage in passages if passage]


def _parse_passage(record: Record) -> tuple[str, str] | None:
    """The id and the text, or None if both are blank."""
    text = record.get_passage()
    passage_id = record.get_id("passage_id")
    if not text or text.isspace():
        return (passage_id, "") if passage_id else None
    # A hash gives equal texts one id, and breaks ties between candidates independently of the label.
    return passage_id or hash_text(text), text
