"""The `Corpus` of a directory of documents, whose passages know their sources."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Set
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from resift.data.corpus import Corpus
from resift.data.documents.discovery import DocumentFiles
from resift.data.documents.parsers import FORMATS
from resift.data.documents.splitting import Passage
from resift.data.documents.store import PassageStore, open_store
from resift.data.passages import Entry
from resift.errors import ResiftError
from resift.hashing import hash_text
from resift.progress import log

_MAX_LOGGED_REASON_COUNT = 20
_MAX_LOGGED_NAME_COUNT = 10


class SourcedPassage(NamedTuple):
    id: str
    file: str
    """Relative to the directory, with forward slashes."""
    passage: Passage

    @property
    def scored_text(self) -> str:
        """The title and the text, joined as in any other corpus with titles."""
        return f"{self.passage.title} {self.passage.text}"

    def to_beir_row(self) -> dict[str, object]:
        fields = {name: value for name, value in self.passage._asdict().items() if value is not None}
        title = fields.pop("title")
        text = fields.pop("text")
        return {"_id": self.id, "title": title, "text": text, "metadata": {"file": self.file, **fields}}


class DocumentCorpus(Corpus):
    """The files are parsed on first use. Those that cannot be read are then reported as warnings."""

    def __init__(self, path: Path, files: DocumentFiles, encoding: str) -> None:
        super().__init__(str(path.resolve()), self._read_entries, self._compute_fingerprint, self._find_texts)
        self.directory = path if path.is_dir() else path.parent
        """As it was given, so it may be relative."""
        self._files = files
        self._encoding = encoding

    @property
    def unreadable_files(self) -> dict[str, str]:
        """For each file that was not read in full, the reason."""
        return self._contents[1]

    def iterate_passages(self) -> Iterator[SourcedPassage]:
        for name in self._store.entries:
            yield from self._read_file(name)

    def find_passages(self, ids: Set[str]) -> dict[str, SourcedPassage]:
        names = {unquote(passage_id.rpartition("#")[0], errors="surrogatepass") for passage_id in ids}
        items = (
            item for name in sorted(names & self._store.entries.keys()) for item in self._read_file(name)
        )
        return {item.id: item for item in items if item.id in ids}

    @property
    def _store(self) -> PassageStore:
        return self._contents[0]

    @cached_property
    def _contents(self) -> tuple[PassageStore, dict[str, str]]:
        store, problems = open_store(self._files, self.name, self._encoding)
        _log_problems(problems)
        passage_counts = [entry.passage_count for entry in store.entries.values() if entry.passage_count]
        if not passage_counts:
            raise ResiftError(
                f"{self.name} has no readable text. Add files that end in: {', '.join(FORMATS)}."
            )
        log.info(
            f"Documents in %r: {len(passage_counts):,}. Passages: {sum(passage_counts):,}.",
            str(self.directory),
        )
        return store, problems

    def _read_file(self, name: str) -> Iterator[SourcedPassage]:
        """An id has a hash of the text, so that after an edit no judgment applies to another passage."""
        # Run files allow no white space, and a leading # would start a comment.
        prefix = re.sub(r"[^\w./-]", lambda match: quote(match[0], errors="surrogatepass"), name)
        counts: Counter[str] = Counter()
        for passage in self._store.read_passages(name):
            digest = hash_text(" ".join(passage.text.split()))[:10]
            counts[digest] += 1
            suffix = f"-{counts[digest]}" if counts[digest] > 1 else ""
            yield SourcedPassage(f"{prefix}#{digest}{suffix}", name, passage)

    def _read_entries(self) -> Iterable[Entry]:
        return ((item.id, item.scored_text, item.file) for item in self.iterate_passages())

    def _compute_fingerprint(self) -> list[str]:
        return [self._store.compute_fingerprint(), self._encoding]

    def _find_texts(self, ids: Set[str]) -> dict[str, str]:
        return {passage_id: item.scored_text for passage_id, item in self.find_passages(ids).items()}


def _log_problems(problems: dict[str, str]) -> None:
    """One warning per reason. `repr` escapes the control characters of a name."""
    names_by_reason = defaultdict(list)
    for name, reason in problems.items():
        names_by_reason[reason].append(name)
    groups = list(names_by_reason.items())
    for reason, names in groups[:_MAX_LOGGED_REASON_COUNT]:
        listed_names = ", ".join(map(repr, names[:_MAX_LOGGED_NAME_COUNT]))
        unlisted_count = len(names[_MAX_LOGGED_NAME_COUNT:])
        log.warning("%s%s: %s", listed_names, f" and {unlisted_count:,} more" * bool(unlisted_count), reason)
    if any(len(names) > _MAX_LOGGED_NAME_COUNT for _, names in groups) or groups[_MAX_LOGGED_REASON_COUNT:]:
        log.warning("%d files were not read in full. `resift search --json` lists them all.", len(problems))
