"""The first stage: BM25 candidates."""

from collections.abc import Iterator
from pathlib import Path

from resift.data.collection import Collection
from resift.data.loading import load
from resift.data.options import ColumnNames, LabelMap
from resift.data.readers.detect import Source
from resift.data.trec import Run
from resift.errors import ResiftError
from resift.pipeline.output import claim_run, remove_record, save_run
from resift.progress import log, track_progress


def retrieve(
    data: Source,
    depth: int = 100,
    *,
    output: str | Path | None = None,
    overwrite: bool = False,
    columns: ColumnNames | None = None,
    label_map: LabelMap | None = None,
    encoding: str | None = None,
) -> Run:
    """BM25's best `depth` passages for each query, best first. A query that matches nothing has no hits.

    `data` and its options are those of `load`. The run is written to `output`, which needs `overwrite`
    if it is a file that resift did not write.
    """
    if depth < 1:
        raise ResiftError(f"depth={depth} must be 1 or more.")
    collection = load(data, columns=columns, label_map=label_map, encoding=encoding)
    if not output:
        return dict(search_queries(collection, depth))
    output_path = Path(output).expanduser()
    with claim_run(output_path, collection.input_paths, overwrite):
        run = dict(search_queries(collection, depth))
        save_run(run, output_path, collection)
        remove_record(output_path)
    return run


def search_queries(collection: Collection, depth: int) -> Iterator[tuple[str, dict[str, float]]]:
    if collection.candidates:
        log.info("%s has candidates of its own, so its corpus may hold only their passages.", collection.name)
    index = collection.corpus.open_index(collection.language)
    unmatched_ids = []
    for key, query in track_progress(collection.queries.items(), "Searching", len(collection.queries)):
        hits = index.search(query, depth + 1)
        # In ArguAna and Quora a query is itself in the corpus, and is not an answer. Ids alone may collide.
        has_unjudged_same_id = key in hits and key not in collection.qrels.get(key, {})
        if has_unjudged_same_id and index.passages({key})[key].strip().endswith(query.strip()):
            del hits[key]
        if not hits:
            unmatched_ids.append(key)
        yield key, dict(list(hits.items())[:depth])
    if unmatched_ids:
        log.warning(
            "%d of %d queries match no passage, such as %r.",
            len(unmatched_ids),
            len(collection.queries),
            unmatched_ids[0],
        )
