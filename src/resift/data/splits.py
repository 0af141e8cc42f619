"""The rules for split names, default splits and held-out queries.

Queries are compared by normalized text, so that copies under different ids stay in the same partition.
The hashes that select queries decide stored samples and resumable jobs, so they must not change.
"""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from resift.data.collection import Collection, Splits
from resift.errors import ResiftError
from resift.hashing import stable_hash
from resift.progress import log

Purpose = Literal["evaluate", "train", "validate", "tune"]

SPLIT_ALIASES = {
    "validation": "dev",
    "valid": "dev",
    "val": "dev",
    "development": "dev",
    "training": "train",
    "testing": "test",
}
_DEFAULT_SPLITS: dict[Purpose, tuple[str, ...]] = {
    "evaluate": ("test",),
    "train": ("train",),
    "validate": ("dev",),
    "tune": ("dev", "train", "test"),
}
_HELD_OUT_FRACTION = 0.2
_MAX_DEV_QUERIES = 500


def canonicalize_split(name: str) -> str:
    """`dev` for `validation`, `valid` and `val`, and so on. Any other name is returned unchanged."""
    lowered = name.lower()
    return lowered if lowered in SPLIT_ALIASES.values() else SPLIT_ALIASES.get(lowered, name)


def canonicalize_splits[T](splits: Mapping[str, T]) -> dict[str, T]:
    """Key each split by its canonical name. On a collision, the second split keeps its original name."""
    renamed: dict[str, T] = {}
    for name, value in splits.items():
        canonical = canonicalize_split(name)
        renamed[name if canonical in splits or canonical in renamed else canonical] = value
    return renamed


def is_test_split(name: str) -> bool:
    return name.startswith("test")


def is_dev_split(name: str) -> bool:
    """Whether `name` is `dev` or a variant of it, such as `dev.small`, `dev2` or `validation_2`."""
    return bool(re.match(r"(dev|development|val|valid|validation)(?![a-z])", name.lower()))


def _is_evaluation_split(name: str) -> bool:
    return is_dev_split(name) or name.lower().startswith(("test", "eval"))


def choose_split(
    source_name: str, available: Sequence[str], requested: str | None, purpose: Purpose = "evaluate"
) -> str:
    """The requested split, else the default for `purpose`, else the only split."""
    preferred = (requested, canonicalize_split(requested)) if requested else _DEFAULT_SPLITS[purpose]
    if name := next((name for name in preferred if name in available), None):
        return name
    # `test` is also the default value of --split.
    if len(available) == 1 and requested in (None, "", "test"):
        log.info("%s has one split, %s, which is used.", source_name, available[0])
        return available[0]
    if purpose == "validate" and not requested:
        raise ResiftError(f"{source_name} has no judged dev split. Omit dev to hold out training queries.")
    raise ResiftError(
        f"{source_name} has no split {preferred[0]!r}. Use --split with one of: {', '.join(available)}."
    )


def normalize_text(text: str) -> str:
    """Texts that differ only in case or white space have the same normalized form."""
    return " ".join(text.casefold().split())


def make_query_key(text: str) -> str:
    """`normalize_text` that also ignores the Unicode form. It is for comparisons, and is never hashed."""
    return normalize_text(unicodedata.normalize("NFKC", normalize_text(text)))


def select_held_out_texts(
    texts: Iterable[str], max_count: int | None = None, fraction: float = _HELD_OUT_FRACTION
) -> set[str]:
    """The normalized texts to hold out: `fraction` of the distinct ones, rounded down, up to `max_count`.

    The result is empty if there are too few texts. The caller reports that in terms of its own options.
    """
    distinct = sorted(set(map(normalize_text, texts)), key=stable_hash)
    return set(distinct[: int(len(distinct) * fraction)][:max_count])


def select_fold_texts(texts: Iterable[str], fold_index: int, fold_count: int) -> set[str]:
    """The normalized texts of one cross-validation fold."""
    distinct = sorted(set(map(normalize_text, texts)), key=lambda text: stable_hash("fold", text))
    return set(distinct[fold_index::fold_count])


def partition_queries(collection: Collection, texts: Iterable[str]) -> tuple[Collection, Collection]:
    """The queries that match one of `texts` after normalization, and the rest. Either part may be empty."""
    keys = set(map(make_query_key, texts))
    matching: list[str] = []
    remaining: list[str] = []
    for query_id, text in collection.queries.items():
        (matching if make_query_key(text) in keys else remaining).append(query_id)
    return collection.select_queries(matching), collection.select_queries(remaining)


def hold_out_queries(
    collection: Collection, max_count: int | None = None, fraction: float = _HELD_OUT_FRACTION
) -> tuple[Collection, Collection]:
    """The held-out queries, as `select_held_out_texts` chooses them, and the rest."""
    return partition_queries(
        collection, select_held_out_texts(collection.queries.values(), max_count, fraction)
    )


def exclude_queries(collection: Collection, texts: Iterable[str]) -> Collection:
    """The collection without the queries that match one of `texts`. At least one query must remain."""
    _, remaining = partition_queries(collection, texts)
    if not remaining.queries:
        raise ResiftError(
            f"Every query of {collection.name} is also in dev or test. Split the data by query, not by row."
        )
    return remaining


def exclude_evaluation_queries(collection: Collection, splits: Splits) -> Collection:
    """Drop the training queries whose text is also a judged query of a dev, eval or test split."""
    if is_test_split(collection.split):
        return collection
    texts: list[str] = []
    for name, read_split in splits.items():
        if name == collection.split or not _is_evaluation_split(name):
            continue
        try:
            other = read_split()
        except ResiftError as error:
            raise ResiftError(
                f"The {name} split of {collection.name} cannot be read, so its queries cannot be "
                f"excluded from training. {error}"
            ) from error
        # Judgments name a query by its id or by its text.
        texts += (
            text for query_id, text in other.queries.items() if query_id in other.qrels or text in other.qrels
        )
    remaining = exclude_queries(collection, texts)
    if excluded_count := len(collection.queries) - len(remaining.queries):
        log.warning("%d training queries are also in dev or test, and are left out.", excluded_count)
    return remaining


def find_dev_queries(collection: Collection) -> Collection | None:
    """Up to 500 judged `dev` queries that are not in `collection` and have the same kind of first stage.

    If `dev` has none, its variants are tried. None means that the caller must hold out queries instead.
    """
    names = sorted(filter(is_dev_split, collection.splits), key=lambda name: (name != "dev", name))
    return next(filter(None, (_read_dev_queries(collection, name) for name in names)), None)


def _read_dev_queries(collection: Collection, name: str) -> Collection | None:
    if collection.split in ("dev", name) or not collection.read_other:
        return None
    try:
        dev = collection.read_other(name)
    except ResiftError as error:
        log.warning("The %s split cannot be used, so other queries are held out instead. %s", name, error)
        return None
    if bool(dev.candidates) != bool(collection.candidates):
        log.warning("The %s split has another first stage, so other queries are held out instead.", name)
        return None
    _, dev = partition_queries(dev, collection.queries.values())
    usable_ids = [query_id for query_id in dev.qrels if query_id in (dev.candidates or dev.queries)]
    return dev.select_queries(sorted(usable_ids, key=stable_hash)[:_MAX_DEV_QUERIES]) if usable_ids else None
