"""The collection types: what a reader returns, and what `load` builds from it."""

from collections.abc import Callable, Container, Iterable, Sequence, Set
from dataclasses import dataclass, field, replace
from pathlib import Path

from resift.data.corpus import Corpus
from resift.data.lines import find_location
from resift.data.trec import Qrels, Run, RunView
from resift.errors import ResiftError


@dataclass(frozen=True)
class Collection:
    """One split of a collection. `resift.load` creates it."""

    name: str
    corpus: Corpus = field(repr=False)
    queries: dict[str, str] = field(repr=False)
    qrels: Qrels = field(default_factory=dict, repr=False)
    """Empty if nothing is judged. It may name passages that the corpus lacks."""
    candidates: RunView | None = field(default=None, repr=False)
    """The first-stage run to re-rank. None means that BM25 retrieves it."""
    relevance_level: int = 1
    language: str = "en"
    split: str = "test"
    splits: tuple[str, ...] = ("test",)
    candidates_file: Path | None = field(default=None, repr=False)
    path: Path | None = field(default=None, repr=False)
    """The file or directory that it was read from."""
    read_other: Callable[[str], Collection] | None = field(default=None, repr=False, compare=False)
    """Reads another of `splits`, with the options that this one was read with."""
    own_candidates_file: Path | None = field(default=None, repr=False, compare=False)
    """The collection's own run file, even if the caller passed other candidates."""

    @property
    def input_paths(self) -> tuple[Path | None, ...]:
        """The paths that an output must not replace."""
        return self.path, self.candidates_file, self.own_candidates_file

    @property
    def title(self) -> str:
        return f"{self.name} ({self.split})"

    def select_queries(self, query_ids: Sequence[str]) -> Collection:
        return replace(
            self,
            queries={query_id: self.queries[query_id] for query_id in query_ids},
            qrels={query_id: self.qrels[query_id] for query_id in query_ids if query_id in self.qrels},
        )

    def passages(self, ids: Iterable[str]) -> dict[str, str]:
        """The text of each id. A call may scan the whole corpus, so request many ids at once."""
        requested = dict.fromkeys(ids)
        texts = self.corpus.find_texts(requested.keys())
        self.check_passages_found(requested.keys(), texts)
        return {passage_id: texts[passage_id] for passage_id in requested}

    def check_passages_found(self, requested: Set[str], existing: Container[str]) -> None:
        if missing := [passage_id for passage_id in requested if passage_id not in existing]:
            location = find_location(missing[0], self.candidates_file) or self.name
            raise ResiftError(
                f"{location}: the passage {missing[0]!r} is "
                f"not in {self.corpus.name} ({len(missing):,} of {len(requested):,} are missing). "
                "Use candidates that were retrieved from this corpus."
            )


@dataclass(frozen=True)
class Split:
    """One split as a reader parses it. `load` validates it and applies the caller's overrides."""

    corpus: Corpus
    queries: dict[str, str]
    qrels: Qrels
    candidates: Path | RunView | Callable[[], Run] | None = None
    """A run, its file or a function that returns it. It is not read if the caller passes other candidates."""
    relevance_level: int = 1
    language: str = "en"
    qrels_file: Path | None = None


type Splits = dict[str, Callable[[], Split]]
"""What a reader returns: each split's name, and the function that reads it."""
