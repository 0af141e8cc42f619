"""Requests that score pairs in input order: vLLM's `/score` and TEI's `/predict`."""

import time
import uuid
from abc import abstractmethod
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field
from starlette.exceptions import HTTPException
from typing_extensions import TypedDict

from resift.inputs.windows import Pair
from resift.serve.scheduler import ScoringResult
from resift.serve.schemas.base import ScoringRequest
from resift.serve.schemas.rerank import Usage

LABEL = "LABEL_0"
QUERY_FIELDS = ("queries", "text_1", "data_1")
DOCUMENT_FIELDS = ("documents", "text_2", "data_2", "items")

_Texts = str | Annotated[list[str], Field(fail_fast=True)]


class Score(TypedDict):
    index: int
    object: Literal["score"]
    score: float


class ScoreReply(TypedDict):
    id: str
    object: Literal["list"]
    created: int
    model: str
    data: list[Score]
    usage: Usage


class Prediction(TypedDict):
    score: float
    label: str


PredictReply = list[Prediction] | list[list[Prediction]]


class PairsRequest(ScoringRequest):
    @abstractmethod
    def get_pairs(self) -> list[Pair]: ...

    @abstractmethod
    def make_reply(self, result: ScoringResult) -> ScoreReply | PredictReply: ...

    def _list_scores(self, result: ScoringResult) -> Any:
        return (result.scores.logits if self.returns_logits else result.scores.scores).tolist()


class ScoreRequest(PairsRequest):
    """vLLM's: one query for all documents, or one for each."""

    queries: _Texts = Field(validation_alias=AliasChoices(*QUERY_FIELDS))
    documents: _Texts = Field(validation_alias=AliasChoices(*DOCUMENT_FIELDS))

    def get_pairs(self) -> list[Pair]:
        queries, documents = ([x] if isinstance(x, str) else x for x in (self.queries, self.documents))
        if len(queries) not in (1, len(documents)):
            raise HTTPException(
                422,
                f"There are {len(queries)} queries for {len(documents)} documents. "
                "Send one query, or one for each document.",
            )
        return list(zip(queries * len(documents) if len(queries) == 1 else queries, documents, strict=True))

    def make_reply(self, result: ScoringResult) -> ScoreReply:
        return ScoreReply(
            id=f"score-{uuid.uuid4().hex}",
            object="list",
            created=int(time.time()),
            model=result.model_name,
            data=[
                Score(index=index, object="score", score=score)
                for index, score in enumerate(self._list_scores(result))
            ],
            usage=Usage(prompt_tokens=result.token_count, total_tokens=result.token_count),
        )


class PredictRequest(PairsRequest):
    """TEI's: a pair of a query and a passage, or a list of pairs."""

    inputs: Annotated[list[Pair], Field(fail_fast=True)] | Pair

    def get_pairs(self) -> list[Pair]:
        return self.inputs if isinstance(self.inputs, list) else [self.inputs]

    def make_reply(self, result: ScoringResult) -> PredictReply:
        predictions = [[Prediction(score=score, label=LABEL)] for score in self._list_scores(result)]
        return predictions if isinstance(self.inputs, list) else predictions[0]
