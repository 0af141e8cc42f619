"""Writing a run and the files beside it."""

import csv
import gzip
import json
import zlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from resift.data.collection import Collection
from resift.data.lines import open_text_output
from resift.data.spreadsheet import RUN_COLUMNS
from resift.data.trec import RUN_TAGS, RunView, rank_passages, write_run
from resift.evaluation.run_record import RUN_RECORD, get_record_path
from resift.fileio import atomic_write
from resift.hashing import stable_hash
from resift.models.hub import find_local_directory
from resift.models.options import ModelOptions
from resift.outputs import OutputKind, claim_output
from resift.pipeline.journal import claim_journal
from resift.reporting.tables import Cell, Table
from resift.text import replace_surrogates
lazy from resift.reranker import Reranker

_RERANKED_COLUMNS = (*RUN_COLUMNS, "label", "first_stage_rank")
_LABELS_KEY = "labels_hash"
"""The key in the record of a CSV run that identifies its label column."""


def _is_csv(path: Path) -> bool:
    return path.suffix.lower() == ".csv"


def _is_own_run(path: Path) -> bool:
    """Whether every line is as `save_run` writes it."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8", newline="") as file:
            if not _is_csv(path):
                return all(
                    iteration == "Q0" and tag in RUN_TAGS and _is_own_hit(rank, score)
                    for _, iteration, _, rank, score, tag in map(str.split, file)
                )
            csv.field_size_limit(2**31 - 1)
            return _is_own_table(csv.reader(file), get_record_path(path))
    except EOFError, zlib.error:
        return False


def _is_own_table(rows: Iterator[list[str]], record_path: Path) -> bool:
    """A table whose labels were edited holds the user's judgments, so it is no longer resift's."""
    header = tuple(next(rows))
    if header not in (RUN_COLUMNS, _RERANKED_COLUMNS):
        return False
    labels = []
    for row in rows:
        cells = dict(zip(header, row, strict=True))
        if not _is_own_hit(cells["rank"], cells["score"]):
            return False
        labels.append(cells.get("label", ""))
    return not any(labels) or json.loads(record_path.read_bytes())[_LABELS_KEY] == stable_hash(labels)


def _is_own_hit(rank: str, score: str) -> bool:
    return int(rank) >= 1 and repr(float(score)) == score


_RUN = OutputKind("run", _is_own_run)


def find_model_directory(model: ModelOptions | Reranker) -> Path | None:
    """The directory of a local model, which no output may replace."""
    return find_local_directory(
        model.model if isinstance(model, ModelOptions) else model.scorer.model.checkpoint.location
    )


def claim_run(output: Path, inputs: Sequence[Path | None], overwrite: bool) -> AbstractContextManager[None]:
    """`claim_output` for a run."""
    return claim_output(output, _RUN, overwrite=overwrite, inputs=inputs)


@contextmanager
def claim_run_files(output: Path, inputs: Sequence[Path | None], overwrite: bool) -> Iterator[Path]:
    """Claim a run, its record and its journal. Yields the journal's path."""
    with (
        claim_run(output, inputs, overwrite),
        claim_output(get_record_path(output), RUN_RECORD, overwrite=overwrite, inputs=inputs),
    ):
        yield claim_journal(output, overwrite=overwrite, inputs=inputs)


def save_run(run: RunView, output: Path, collection: Collection, first_stage: RunView | None = None) -> None:
    """As a TREC run or, under a name that ends in .csv, as a table with the texts.

    With `first_stage`, the table also has each passage's label and its rank there.
    """
    if not _is_csv(output):
        write_run(run, output)
        return
    texts = collection.corpus.find_texts({passage for hits in run.values() for passage in hits})
    rows: list[list[Cell]] = [
        [query, collection.queries[query], rank, float(hits[passage]), passage, texts.get(passage)]
        for query, hits in run.items()
        for rank, passage in enumerate(rank_passages(hits), 1)
    ]
    if first_stage:
        columns = zip(rows, _list_labels(run, collection), _list_ranks(run, first_stage), strict=True)
        rows = [[*row, label, rank] for row, label, rank in columns]
    table = Table(_RERANKED_COLUMNS if first_stage else RUN_COLUMNS, rows)
    with open_text_output(output) as file:
        print(replace_surrogates(table.render("csv")), file=file)


def _list_labels(run: RunView, collection: Collection) -> list[int | None]:
    """The grade of each row of the table, or None if it is not judged."""
    return [
        collection.qrels.get(query, {}).get(passage)
        for query, hits in run.items()
        for passage in rank_passages(hits)
    ]


def _list_ranks(run: RunView, first_stage: RunView) -> Iterator[int]:
    """The first-stage rank of each row of the table."""
    for query, hits in run.items():
        ranks = {passage: rank for rank, passage in enumerate(rank_passages(first_stage[query]), 1)}
        yield from (ranks[passage] for passage in rank_passages(hits))


def save_run_and_record(
    run: RunView, record: dict[str, Any], output: Path, collection: Collection, first_stage: RunView
) -> None:
    """The record is written first and renamed last, so a failed write leaves the earlier pair in place."""
    if _is_csv(output):
        labels = ["" if label is None else str(label) for label in _list_labels(run, collection)]
        record = record | {_LABELS_KEY: stable_hash(labels)}
    with atomic_write(get_record_path(output)) as temporary_path:
        temporary_path.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
        save_run(run, output, collection, first_stage)


def remove_record(output: Path) -> None:
    """Delete the record of a run that has been replaced by one without a record."""
    record_path = get_record_path(output)
    if record_path.is_file() and RUN_RECORD.matches(record_path):
        record_path.unlink()
