"""A Haystack ranker."""

import math
import os
from dataclasses import replace
from typing import Any

from haystack import Document, component, default_from_dict, default_to_dict

from resift.integrations.adapter import get_rerank_arguments, refresh_reranker, rerank_texts
from resift.models.options import DEFAULT_MODEL
from resift.reranker import Reranker


@component
class ResiftReranker:
    """Returns copies of the `top_k` best documents with new scores.

    `options` are keyword arguments of `resift.Reranker`. `cascade` uses the model's calibrated cascade.
    `instruction` is for a model whose prompt has a slot for one, and `run` can override it.
    `depth`, `fuse_weight` and `min_score` are those of `Reranker.rerank`, with the retriever's scores.
    """

    def __init__(
        self,
        model: str = DEFAULT_MODEL,
        top_k: int | None = None,
        options: dict[str, Any] | None = None,
        cascade: bool | None = None,
        instruction: str | None = None,
        depth: int | None = None,
        fuse_weight: float | None = None,
        min_score: float | None = None,
    ) -> None:
        self.model = os.fspath(model)
        self.top_k = top_k
        self.options = options or {}
        self.cascade = cascade
        self.instruction = instruction
        self.depth = depth
        self.fuse_weight = fuse_weight
        self.min_score = min_score
        self._reranker: Reranker | None = None

    def warm_up(self) -> None:
        self._refresh_reranker()

    def _refresh_reranker(self) -> Reranker:
        self._reranker = refresh_reranker(self._reranker, self.model, self.options, self.instruction)
        return self._reranker

    @component.output_types(documents=list[Document])
    def run(
        self, query: str, documents: list[Document], top_k: int | None = None, instruction: str | None = None
    ) -> dict[str, Any]:
        top_k = self.top_k if top_k is None else top_k
        documents = _deduplicate_documents(documents)
        texts = (document.content for document in documents)
        scores = [document.score for document in documents]
        arguments = get_rerank_arguments(self) | {"instruction": instruction or self.instruction}
        hits = rerank_texts(self._refresh_reranker(), query, texts, scores, top_k, arguments)
        return {"documents": [replace(documents[hit.index], score=hit.score) for hit in hits]}

    def to_dict(self) -> dict[str, Any]:
        return default_to_dict(
            self, model=self.model, top_k=self.top_k, options=self.options, **get_rerank_arguments(self)
        )

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> ResiftReranker:
        return default_from_dict(cls, data)


def _deduplicate_documents(documents: list[Document]) -> list[Document]:
    """As Haystack's rankers do: for each id, the first document with the highest score."""
    by_id: dict[str, Document] = {}
    for document in documents:
        by_id[document.id] = max(by_id.get(document.id, document), document, key=_get_score)
    return list(by_id.values())


def _get_score(document: Document) -> float:
    return -math.inf if document.score is None else document.score
