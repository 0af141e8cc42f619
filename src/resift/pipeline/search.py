"""`resift.search`: BM25, then re-ranking, for one query."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from numbers import Integral
from pathlib import Path
from typing import Any

from resift.data.corpus_loading import load_corpus
from resift.data.documents.corpus import DocumentCorpus, SourcedPassage
from resift.data.loading import parse_language
from resift.data.options import ColumnNames, LabelMap
from resift.data.readers.detect import Source
from resift.errors import ResiftError
from resift.hits import Hit
from resift.models.options import DEFAULT_MODEL, ModelOptions
from resift.progress import log
from resift.reranker import Reranker

_DEFAULT_DEPTH = 30


@dataclass(frozen=True)
class SearchHit:
    """A passage and its source. `title` to `anchor` are None outside documents. The fields are JSON keys."""

    id: str
    score: float | None
    """The sigmoid of the logit. Both are None for a passage that was not re-ranked."""
    logit: float | None
    first_stage_rank: int
    """Its rank under BM25, from 1."""
    first_stage_score: float
    text: str
    span: tuple[int, int]
    """`text[start:end]` is the window that scored best."""
    truncated: bool
    title: str | None = None
    """The document's title and the headings above the passage."""
    file: str | None = None
    """The path from the working directory, if the source was given as a relative path."""
    offset: int | None = None
    """The index of its first character: in a Markdown or text file, or else in the extracted text."""
    line: int | None = None
    """In a Markdown or text file, from 1."""
    page: int | None = None
    """In a PDF, from 1."""
    anchor: str | None = None
    """In an HTML file, the id of the nearest heading that has one."""

    @property
    def location(self) -> str:
        """`file:line`, `file#page=N`, `file#anchor`, the file, or else the id."""
        if self.line:
            return f"{self.file}:{self.line}"
        fragment = f"page={self.page}" if self.page else self.anchor
        return f"{self.file}#{fragment}" if fragment else self.file or self.id


@dataclass(frozen=True)
class SearchResult:
    """Iteration, indexing and `len` apply to its hits."""

    query: str
    hits: list[SearchHit]
    """Best first."""
    unreadable_files: dict[str, str] = field(default_factory=dict)
    """For each file that was not read in full, the reason."""

    def __iter__(self) -> Iterator[SearchHit]:
        return iter(self.hits)

    def __len__(self) -> int:
        return len(self.hits)

    def __getitem__(self, index: int) -> SearchHit:
        return self.hits[index]

    def to_dict(self) -> dict[str, Any]:
        """What `resift search --json` prints."""
        return {"version": 1, **asdict(self)}


def search(
    source: Source,
    query: str,
    top_k: int = 10,
    *,
    model: str | Path | ModelOptions | Reranker = DEFAULT_MODEL,
    depth: int | None = None,
    min_score: float | None = None,
    language: str | None = None,
    columns: ColumnNames | None = None,
    label_map: LabelMap | None = None,
    encoding: str | None = None,
) -> SearchResult:
    """The `top_k` best passages for `query`, among BM25's best `depth`.

    `source` is a directory of Markdown, HTML, text and PDF files, one such file, a table of passages, or any
    collection. Its index is cached, and follows changes to the files. `depth` is by default 30, or `top_k` if
    that is greater. A `model` that `tune` wrote brings its own depth, fusion weight and `min_score`.
    The other options are those of `load`.
    """
    if not isinstance(query, str) or not query.strip():
        raise ResiftError(f"query={query!r:.60} must be a string with at least one word.")
    for name, value, minimum in (("top_k", top_k, 1), ("depth", depth or 0, 0)):
        if not (isinstance(value, Integral) and value >= minimum):
            raise ResiftError(f"{name}={value!r} must be an integer, {minimum} or more.")
    corpus, corpus_language = load_corpus(source, columns, encoding, label_map)
    index = corpus.open_index(parse_language(language or corpus_language))
    reranker = Reranker.from_model(model)
    if depth is None:
        depth = reranker.settings.depth
    if depth is None:
        depth = max(_DEFAULT_DEPTH, top_k)
    first_stage = index.search(query, max(depth, top_k))
    texts = index.passages(first_stage.keys())
    ids = list(first_stage)
    ranked = reranker.rerank(
        query,
        ids,
        top_k,
        key=texts.__getitem__,
        first_stage_scores=first_stage.values(),
        depth=depth,
        min_score=min_score,
    )
    if not ranked:
        log.warning("No passage %s.", "reaches the minimum score" if ids else "contains a term of the query")
    hits = [_make_hit(hit, ids[hit.index], first_stage[ids[hit.index]]) for hit in ranked]
    if not isinstance(corpus, DocumentCorpus):
        return SearchResult(query, hits)
    passages = corpus.find_passages({hit.id for hit in hits})
    return SearchResult(
        query,
        [_add_source(hit, passages[hit.id], corpus.directory) for hit in hits],
        {str(corpus.directory / name): reason for name, reason in corpus.unreadable_files.items()},
    )


def _make_hit(hit: Hit, passage_id: str, first_stage_score: float) -> SearchHit:
    score, logit = (hit.score, hit.logit) if hit.scored else (None, None)
    return SearchHit(
        passage_id, score, logit, hit.index + 1, first_stage_score, hit.text, hit.span, hit.truncated
    )


def _add_source(hit: SearchHit, item: SourcedPassage, directory: Path) -> SearchHit:
    """The model read the title and the text together. The hit has them apart."""
    prefix_length = len(hit.text) - len(item.passage.text)
    start, end = (max(offset - prefix_length, 0) for offset in hit.span)
    return replace(hit, **item.passage._asdict(), file=str(directory / item.file), span=(start, end))
