"""The defaults of release 0.1.0, which its unfinished jobs and its studies need in order to continue.

Resume digests and trial names depend on them, so they must not change.
"""

from collections.abc import Callable
from dataclasses import replace

from resift.data.collection import Collection
from resift.data.splits import is_dev_split
from resift.pipeline import reorder
from resift.pipeline.candidates import has_unordered_candidates

LEGACY_MAX_WINDOWS = 8


def map_splits(collection: Collection, transform: Callable[[Collection], Collection]) -> Collection:
    """Apply `transform` to `collection`, and to every other split that is later read through it."""
    read_other = collection.read_other
    return replace(
        transform(collection),
        read_other=read_other and (lambda split: map_splits(read_other(split), transform)),
    )


def hide_dev_variants(collection: Collection) -> Collection:
    """Validate on the split `dev` or on held-out queries, never on a variant such as `dev.small`."""
    names = tuple(name for name in collection.splits if name == "dev" or not is_dev_split(name))
    return replace(collection, splits=names)


def order_as_legacy_job(collection: Collection) -> Collection:
    """Shuffle candidates that have no order."""
    if not collection.candidates or not has_unordered_candidates(collection):
        return collection
    return replace(collection, candidates=reorder.shuffle_run(collection.candidates))
