"""Selecting validation queries, which never include a training query of the starting model."""

from collections.abc import Iterable

from resift.data.collection import Collection
from resift.data.splits import find_dev_queries, partition_queries, select_held_out_texts
from resift.errors import ResiftError
from resift.models.training_queries import TrainingQueries
from resift.progress import log


def select_validation_queries(
    collection: Collection, dev: Collection | None, max_count: int, start_queries: TrainingQueries
) -> tuple[str, Collection]:
    """`dev`, else the dev split, else up to `max_count` held-out queries, with the source's name."""
    if dev:
        return "dev", require_untrained_queries(dev, start_queries)
    if (dev_split := find_dev_queries(collection)) and (
        untrained := _drop_trained_queries(dev_split, start_queries)
    ).queries:
        return "dev", untrained
    texts = select_validation_texts(collection.queries.values(), max_count, start_queries)
    return "held-out", partition_queries(collection, texts)[0]


def require_untrained_queries(dev: Collection, start_queries: TrainingQueries) -> Collection:
    """`dev` without the queries that the starting model was trained on. At least one must remain."""
    if not (remaining := _drop_trained_queries(dev, start_queries)).queries:
        raise _build_all_trained_error(dev.title)
    return remaining


def select_validation_texts(texts: Iterable[str], max_count: int, start_queries: TrainingQueries) -> set[str]:
    """The normalized query texts to hold out. Others replace those that the starting model was trained on."""
    distinct_texts = set(texts)
    if not (count := len(select_held_out_texts(distinct_texts, max_count))):
        raise ResiftError(
            f"{len(distinct_texts)} queries are too few to train on and to validate. Add more, or give --dev."
        )
    untrained = [text for text in distinct_texts if not start_queries.was_trained_on(text)]
    if not untrained:
        raise _build_all_trained_error("the data")
    return select_held_out_texts(untrained, count, fraction=1)


def _drop_trained_queries(dev: Collection, start_queries: TrainingQueries) -> Collection:
    query_ids = [query_id for query_id, text in dev.queries.items() if not start_queries.was_trained_on(text)]
    if dropped_count := len(dev.queries) - len(query_ids):
        log.warning(
            "The starting model was trained on %d of %d dev queries, so validation leaves them out.",
            dropped_count,
            len(dev.queries),
        )
    return dev.select_queries(query_ids)


def _build_all_trained_error(source: str) -> ResiftError:
    return ResiftError(
        f"The starting model was trained on every query of {source}, so none can validate. "
        "Give other queries with --dev, or start from another model."
    )
