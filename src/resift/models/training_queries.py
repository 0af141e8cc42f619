"""Hashes of the queries that a model has seen in training, stored in its directory."""

import json
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from resift.errors import ResiftError
from resift.format_version import check_format_version
from resift.hashing import hash_text

TRAINING_QUERIES_FILE = "training_queries.json"
_VERSION = 1


def hash_query(text: str) -> str:
    """64 bits of SHA-256 over the text after NFKC, case folding and whitespace collapsing.

    Models store these values, so any change to this function needs a new `_VERSION`.
    """
    return hash_text(" ".join(unicodedata.normalize("NFKC", text).casefold().split()))


def hash_queries(texts: Iterable[str]) -> frozenset[str]:
    return frozenset(map(hash_query, texts))


@dataclass(frozen=True, repr=False)
class TrainingQueries:
    """The queries on which a model's measures are biased upward. `text in queries` tests both sets."""

    train_hashes: frozenset[str] = frozenset()
    """Queries that produced gradients, for this model or for one that it was initialized from."""
    validation_hashes: frozenset[str] = frozenset()
    """Queries that selected a checkpoint."""

    def __contains__(self, text: str) -> bool:
        query_hash = hash_query(text)
        return query_hash in self.train_hashes or query_hash in self.validation_hashes

    def __bool__(self) -> bool:
        return bool(self.train_hashes or self.validation_hashes)

    def __or__(self, other: TrainingQueries) -> TrainingQueries:
        return TrainingQueries(
            self.train_hashes | other.train_hashes, self.validation_hashes | other.validation_hashes
        )

    def was_trained_on(self, text: str) -> bool:
        return bool(self.train_hashes) and hash_query(text) in self.train_hashes

    def to_dict(self) -> dict[str, object]:
        return {
            "version": _VERSION,
            "train": sorted(self.train_hashes),
            "validation": sorted(self.validation_hashes),
        }

    @classmethod
    def from_dict(cls, content: object) -> TrainingQueries:
        """Raises ValueError unless `content` is a result of `to_dict`."""
        match content:
            case {"train": [*train], "validation": [*validation]} if all(
                isinstance(query_hash, str) for query_hash in (*train, *validation)
            ):
                return cls(frozenset(train), frozenset(validation))
        raise ValueError("expected the keys train and validation, both lists of strings")


def read_training_queries(model_directory: Path) -> TrainingQueries:
    """Empty for a model without the file: one that resift did not train, or that 0.1.0 trained."""
    path = model_directory / TRAINING_QUERIES_FILE
    if not path.is_file():
        return TrainingQueries()
    try:
        content = json.loads(path.read_bytes())
        check_format_version(content.get("version") if isinstance(content, dict) else None, _VERSION, path)
        return TrainingQueries.from_dict(content)
    except ValueError as error:
        raise ResiftError(f"{path} cannot be read: {error}. Restore or download the file again.") from None


def write_training_queries(queries: TrainingQueries, model_directory: Path) -> None:
    (model_directory / TRAINING_QUERIES_FILE).write_text(json.dumps(queries.to_dict()) + "\n")
