"""Requests that rank passages for one query, and their replies."""

import json
import reprlib
import uuid
from abc import abstractmethod
from dataclasses import replace
from typing import Annotated, Any, Literal, NotRequired

from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from typing_extensions import TypedDict

from resift.data.records import prepend_title
from resift.hits import Hit
from resift.ranking.request import RankingRequest
from resift.ranking.settings import RankingSettings
from resift.serve.scheduler import ScoringResult
from resift.serve.schemas.base import (
    Count,
    RouteDefaults,
    ScoringRequest,
    check_document_count,
    inline_schema,
    merge_aliases,
)

Document = str | dict[str, Any]
Documents = Annotated[
    list[Document],
    Field(
        fail_fast=True,
        description="Strings, or objects with `text` and optionally `title`.",
        examples=[["Red kite", "Green tea"]],
    ),
]

_VLLM_FIELDS = {"use_activation", "truncate_prompt_tokens", "truncation_side", "max_tokens_per_query"}
_DEFAULT_SPAN_THRESHOLD = 0.1


class RelevantSpan(TypedDict):
    start: int
    end: int
    score: float


class Result(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[dict[str, str] | str]
    relevant_spans: NotRequired[list[RelevantSpan]]
    logit: NotRequired[float]
    span: NotRequired[tuple[int, int]]
    truncated: NotRequired[bool]
    scored: NotRequired[bool]


class Meta(TypedDict):
    api_version: dict[str, str]
    billed_units: dict[str, int]
    tokens: dict[str, int]
    warnings: list[str]


class Usage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class CohereReply(TypedDict):
    id: str
    model: str
    results: list[Result]
    meta: Meta
    usage: Usage


class TeiResult(TypedDict):
    index: int
    score: float
    text: NotRequired[str]


RerankReply = CohereReply | list[TeiResult]


class RerankRequest(ScoringRequest):
    query: str = Field(examples=["something to drink"])
    top_n: Count | None = Field(None, description="Maximum number of results. By default, or with 0, all.")
    top_k: Count | None = Field(None, description="Another name for `top_n`.")
    rank_fields: list[str] | None = Field(
        None, max_length=100, description="Fields to read instead of `title` and `text`."
    )
    first_stage_scores: list[float] | None = Field(
        None, fail_fast=True, description="The retriever's score for each passage. Higher is better."
    )
    depth: Count | None = Field(None, description="Number of top first-stage passages to score.")
    fuse_weight: float | None = Field(None, description="Weight of the first stage, from 0 to 1.")
    min_score: float | None = Field(None, description="Omit results with a lower score, from 0 to 1.")

    def make_ranking_request(self, defaults: RankingSettings) -> RankingRequest:
        """`top_n` of 0 requests all results, which a cascade does not give."""
        top_n = merge_aliases({"top_n": self.top_n, "top_k": self.top_k})
        settings = defaults.override(
            top_k=top_n or None,
            depth=self.depth,
            fuse_weight=self.fuse_weight,
            cascade=False if top_n == 0 else None,
            min_score=self.min_score,
        )
        return RankingRequest(self.get_passages(), settings, self.first_stage_scores)

    def _remove_title(self, hit: Hit, document: Document) -> Hit:
        """The hit with the document's own `text`, and with its span counted from the start of that."""
        if isinstance(document, str) or self.rank_fields or not document.get("title"):
            return hit
        text = _format_value(document["text"])
        start, end = (max(index - len(hit.text) + len(text.rstrip()), 0) for index in hit.span)
        return replace(hit, text=text, span=(start, end))

    @abstractmethod
    def get_passages(self) -> list[str]: ...

    @abstractmethod
    def make_reply(self, hits: list[Hit], result: ScoringResult, defaults: RouteDefaults) -> RerankReply: ...


class SpanOptions(BaseModel):
    mode: Literal["enabled", "disabled"]
    threshold: float | None = Field(None, ge=0, le=1)


class CohereRequest(RerankRequest):
    """Cohere's v1 and v2, Jina, vLLM and infinity. The fields are the union of theirs."""

    documents: Documents
    return_documents: bool | None = None
    return_details: bool | None = Field(None, description="Add `logit`, `span`, `truncated` and `scored`.")
    relevant_spans: Annotated[SpanOptions, inline_schema(SpanOptions)] | None = Field(
        None, description="Add the best window of each result whose score exceeds `threshold` (0.1)."
    )

    def get_passages(self) -> list[str]:
        return _extract_texts("documents", self.documents, self.rank_fields)

    def make_reply(self, hits: list[Hit], result: ScoringResult, defaults: RouteDefaults) -> CohereReply:
        warning = (
            f"For {result.truncated_count} of the documents, "
            "the model did not read all of the document or the query."
        )
        hits = [self._remove_title(hit, self.documents[hit.index]) for hit in hits]
        results = _make_results(hits, self.returns_logits, "relevance_score")
        returns_documents = self._returns_documents(defaults)
        for row, hit in zip(results, hits, strict=True):
            if returns_documents:
                row["document"] = hit.text if defaults.string_documents else self._make_document(hit)
            if self.return_details:
                row |= {
                    "logit": hit.logit,
                    "span": hit.span,
                    "truncated": hit.truncated,
                    "scored": hit.scored,
                }
            if self._has_relevant_span(hit):
                row["relevant_spans"] = [RelevantSpan(start=hit.span[0], end=hit.span[1], score=hit.score)]
        return CohereReply(
            id=str(uuid.uuid4()),
            model=result.model_name,
            results=results,
            meta=Meta(
                api_version={"version": "2"},
                billed_units={"search_units": 1},
                tokens={"input_tokens": result.token_count},
                warnings=[warning] if result.truncated_count else [],
            ),
            usage=Usage(prompt_tokens=result.token_count, total_tokens=result.token_count),
        )

    def _returns_documents(self, defaults: RouteDefaults) -> bool:
        """Jina and vLLM return them by default. A strict parser of Cohere's reply rejects extra fields."""
        if self.return_documents is not None:
            return self.return_documents
        names_jina_model = isinstance(self.model, str) and self.model.startswith("jina-")
        has_vllm_field = any(getattr(self, name) is not None for name in _VLLM_FIELDS)
        return defaults.return_documents or names_jina_model or has_vllm_field

    def _make_document(self, hit: Hit) -> dict[str, str]:
        document = self.documents[hit.index]
        fields = document.items() if isinstance(document, dict) else ()
        return {"text": hit.text} | {name: value for name, value in fields if isinstance(value, str)}

    def _has_relevant_span(self, hit: Hit) -> bool:
        if not (options := self.relevant_spans) or options.mode == "disabled":
            return False
        threshold = _DEFAULT_SPAN_THRESHOLD if options.threshold is None else options.threshold
        return hit.score > threshold and hit.span[0] < hit.span[1]


class TeiRequest(RerankRequest):
    """Hugging Face's text-embeddings-inference."""

    texts: Documents
    return_text: bool | None = None

    def get_passages(self) -> list[str]:
        return _extract_texts("texts", self.texts, self.rank_fields)

    def make_reply(self, hits: list[Hit], result: ScoringResult, defaults: RouteDefaults) -> list[TeiResult]:
        results = _make_results(hits, self.returns_logits, "score")
        if self.return_text:
            for row, hit in zip(results, hits, strict=True):
                row["text"] = self._remove_title(hit, self.texts[hit.index]).text
        return results


def parse_rerank_request(body: dict[str, Any], max_documents: int) -> RerankRequest:
    """The body determines the format, because clients send each format to more than one route."""
    check_document_count(body, ("documents", "texts"), max_documents)
    is_tei = body.get("documents") is None and body.get("texts") is not None
    return (TeiRequest if is_tei else CohereRequest).parse_body(body)


def _make_results(hits: list[Hit], returns_logits: bool, score_key: str) -> list[Any]:
    return [{"index": hit.index, score_key: hit.logit if returns_logits else hit.score} for hit in hits]


def _extract_texts(name: str, documents: list[Document], rank_fields: list[str] | None) -> list[str]:
    fields = list(dict.fromkeys(rank_fields or ["text"]))
    texts = []
    for index, document in enumerate(documents):
        if isinstance(document, str):
            texts.append(document)
        elif values := [document[field] for field in fields if document.get(field) is not None]:
            title = None if rank_fields else document.get("title")
            texts.append(prepend_title(_format_value(title or ""), "\n".join(map(_format_value, values))))
        else:
            raise HTTPException(
                422,
                f"{name}[{index}] has no value for {reprlib.repr(fields)}. "
                "Add one, or list the fields to read in rank_fields.",
            )
    return texts


def _format_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
