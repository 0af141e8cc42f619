"""The fields of the adapters for LangChain and LlamaIndex, whose components are pydantic models."""

from collections.abc import Iterable, Sequence
from typing import Any

from pydantic import BaseModel, Field, NonNegativeInt, PrivateAttr

from resift.errors import ResiftError
from resift.hits import Hit
from resift.integrations.adapter import get_rerank_arguments, refresh_reranker, rerank_texts
from resift.models.options import DEFAULT_MODEL
from resift.reranker import Reranker


class PydanticAdapter(BaseModel):
    """A field that is None takes its value from the model's tuned settings."""

    model: str = DEFAULT_MODEL
    top_n: NonNegativeInt | None = None
    options: dict[str, Any] = Field(default_factory=dict, description="Keyword arguments of resift.Reranker.")
    cascade: bool | None = Field(default=None, description="Find the top_n with the model's cascade.")
    instruction: str | None = Field(default=None, description="For a model whose prompt has a slot for one.")
    depth: NonNegativeInt | None = Field(default=None, description="Top first-stage results to score.")
    fuse_weight: float | None = Field(default=None, ge=0, le=1, description="Weight of the first stage.")
    min_score: float | None = Field(default=None, ge=0, le=1, description="Omit results with a lower score.")
    _reranker: Reranker | None = PrivateAttr(None)

    def model_post_init(self, context: Any, /) -> None:
        self._refresh_reranker()

    def _refresh_reranker(self) -> Reranker:
        self._reranker = refresh_reranker(self._reranker, self.model, self.options, self.instruction)
        if self.cascade and self.top_n is None and self._reranker.settings.top_k is None:
            raise ResiftError("cascade=True finds only the best results, but top_n is None. Set top_n.")
        return self._reranker

    def _rerank_texts(self, query: str, texts: Iterable[Any], scores: Sequence[Any]) -> list[Hit]:
        return rerank_texts(
            self._refresh_reranker(), query, texts, scores, self.top_n, get_rerank_arguments(self)
        )
