"""A collection whose corpus, queries and judgments are separate sheets or separate objects in memory."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from resift.data.collection import Split, Splits
from resift.data.corpus import Corpus
from resift.data.options import TableOptions
from resift.data.passages import collect_texts, read_corpus_entries, read_queries
from resift.data.tables.opening import TableSource
from resift.data.trec import read_qrels_source
from resift.errors import ResiftError

_PART_NAMES = ("corpus", "queries", "qrels")


def read_parts(
    name: str | None,
    corpus_table: TableSource,
    queries_table: TableSource,
    qrels_tables: Mapping[str, TableSource],
    options: TableOptions,
) -> Splits:
    """`qrels_tables` is keyed by split. `name` identifies the corpus, and is None for data in memory."""
    options = replace(options, is_shared=True)
    corpus = Corpus.from_texts(name, collect_texts(read_corpus_entries(corpus_table, options)))
    queries = read_queries(queries_table, options)
    qrels = {split: read_qrels_source(table, options) for split, table in qrels_tables.items()}
    return {split: partial(Split, corpus, queries, qrels.get(split, {})) for split in qrels or ["test"]}


def read_part_mapping(parts: Mapping[str, Any], options: TableOptions) -> Splits:
    """{"corpus": ..., "queries": ..., "qrels": ...}, of which each is a table or a dict by id, as in BEIR."""
    if not {"corpus", "queries"} <= parts.keys() <= set(_PART_NAMES):
        raise ResiftError(
            f"data has the keys {', '.join(map(str, parts))}. Give it corpus, queries and optionally qrels."
        )
    qrels = {} if parts.get("qrels") is None else {"test": parts["qrels"]}
    return read_parts(None, _list_rows(parts["corpus"]), _list_rows(parts["queries"]), qrels, options)


def _list_rows(part: Any) -> Any:
    """The rows of {id: text} or {id: row}. Anything else is a table already."""
    if not isinstance(part, Mapping) or not isinstance(next(iter(part.values()), ""), str | Mapping):
        return part
    return [
        {"_id": key, **(value if isinstance(value, Mapping) else {"text": value})}
        for key, value in part.items()
    ]
