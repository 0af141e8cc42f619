"""The routes that run a model: ranking, and scoring pairs."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from resift.errors import ResiftError
from resift.ranking.request import check_first_stage_used
from resift.serve.errors import ErrorReply
from resift.serve.metrics import Metrics
from resift.serve.options import ServerOptions
from resift.serve.request_body import BodyReader
from resift.serve.responses import make_json_response
from resift.serve.scheduler import Scheduler, ScoringResult
from resift.serve.schemas.base import RouteDefaults, ScoringRequest, check_document_count
from resift.serve.schemas.pairs import (
    DOCUMENT_FIELDS,
    QUERY_FIELDS,
    PairsRequest,
    PredictReply,
    PredictRequest,
    ScoreReply,
    ScoreRequest,
)
from resift.serve.schemas.rerank import CohereRequest, RerankReply, TeiRequest, parse_rerank_request
from resift.serve.served_model import ServedModel, find_model

_ERROR_DESCRIPTIONS = {
    400: "The body is not valid JSON",
    401: "The API key is missing or wrong",
    403: "The request is cross-origin, or its Host header is not allowed",
    404: "The server has several models, and none has this name",
    408: "The upload of the body timed out",
    413: "The request exceeds a size limit",
    422: "A field is missing or invalid",
    429: "The server is overloaded: see Retry-After",
    503: "The server shut down before the request finished",
}
_CLIENT_CLOSED_REQUEST = 499

_RERANK_ROUTES = {
    "/v2/rerank": RouteDefaults(max_tokens_per_doc=4096),
    "/v1/rerank": RouteDefaults(),
    "/rerank": RouteDefaults(),
}
_UNLISTED_RERANK_ROUTES = {
    **dict.fromkeys(["/", "/invocations", "/reranking", "/v1/reranking"], RouteDefaults()),
    # The clients of these APIs send equal requests, and expect different replies.
    **{
        f"{prefix}{version}/rerank": defaults
        for prefix, defaults in {
            "/vllm": RouteDefaults(return_documents=True),
            "/infinity": RouteDefaults(string_documents=True),
        }.items()
        for version in ("", "/v1", "/v2")
    },
}

type _BodyHandler = Callable[[dict[str, Any]], Coroutine[Any, Any, tuple[object, ScoringResult]]]
"""From a request's body to its reply, and the result that the reply is made from."""


class ScoringRoutes:
    def __init__(
        self,
        models: Mapping[str, ServedModel],
        options: ServerOptions,
        scheduler: Scheduler,
        metrics: Metrics,
    ) -> None:
        self._models = models
        self._max_documents = options.max_documents
        self._scheduler = scheduler
        self._metrics = metrics
        self._body_reader = BodyReader(options.max_body_mb)

    # A route's `name` is a part of its OpenAPI operation id, from which generated clients name their methods.
    def add_routes(self, router: APIRouter) -> None:
        query = "something to drink"
        documents = ["Red kite", "Green tea"]
        rerank_docs = _describe_route(
            "rerank",
            "Rank passages for a query. `documents` gets Cohere's reply and `texts` gets TEI's.",
            [CohereRequest, TeiRequest],
            RerankReply,
            {"query": query, "documents": documents},
        )
        for path, defaults in (_RERANK_ROUTES | _UNLISTED_RERANK_ROUTES).items():
            endpoint = self._make_endpoint(partial(self._rank_passages, defaults))
            router.post(path, include_in_schema=path in _RERANK_ROUTES, **rerank_docs)(endpoint)
        score_docs = _describe_route(
            "score",
            "Score pairs in input order, as vLLM does.",
            [ScoreRequest],
            ScoreReply,
            {"queries": query, "documents": documents},
        )
        for path in ("/v1/score", "/score", "/vllm/v1/score", "/vllm/score"):
            endpoint = self._make_endpoint(partial(self._score_pairs, ScoreRequest))
            router.post(path, include_in_schema=path == "/v1/score", **score_docs)(endpoint)
        predict_docs = _describe_route(
            "predict",
            "Score pairs in input order, as TEI does.",
            [PredictRequest],
            PredictReply,
            {"inputs": [[query, document] for document in documents]},
        )
        router.post("/predict", **predict_docs)(
            self._make_endpoint(partial(self._score_pairs, PredictRequest))
        )

    async def _rank_passages(
        self, defaults: RouteDefaults, body: dict[str, Any]
    ) -> tuple[object, ScoringResult]:
        parsed = parse_rerank_request(body, self._max_documents)
        model = find_model(self._models, parsed.model)
        ranking = parsed.make_ranking_request(model.settings)
        settings = ranking.settings
        if (
            parsed.first_stage_scores is not None
            and not model.accepts_first_stage
            and parsed.fuse_weight is None
        ):
            check_first_stage_used(settings, model.name)
        result = await self._scheduler.score_pairs(
            model,
            [(parsed.query, passage) for passage in ranking.texts_to_score],
            parsed.get_input_limits(defaults),
            parsed.get_instruction(),
            settings.top_k if settings.cascade else None,
        )
        return parsed.make_reply(ranking.make_hits(result.scores), result, defaults), result

    async def _score_pairs(
        self, request_type: type[PairsRequest], body: dict[str, Any]
    ) -> tuple[object, ScoringResult]:
        check_document_count(body, ("inputs", *QUERY_FIELDS, *DOCUMENT_FIELDS), self._max_documents)
        parsed = request_type.parse_body(body)
        result = await self._scheduler.score_pairs(
            find_model(self._models, parsed.model),
            parsed.get_pairs(),
            parsed.get_input_limits(RouteDefaults()),
            parsed.get_instruction(),
        )
        return parsed.make_reply(result), result

    def _make_endpoint(self, handle_body: _BodyHandler) -> Callable[[Request], Awaitable[Response]]:
        async def handle_request(request: Request) -> Response:
            start = time.perf_counter()
            status = 500
            try:
                response = await self._compute_response(request, handle_body)
                self._metrics.request_seconds.observe(time.perf_counter() - start)
                status = 200
                return response
            except ClientDisconnect:
                status = _CLIENT_CLOSED_REQUEST
                return Response(status_code=status)
            except HTTPException as error:
                status = error.status_code
                raise
            finally:
                self._metrics.requests.labels(status).inc()

        return handle_request

    async def _compute_response(self, request: Request, handle_body: _BodyHandler) -> Response:
        try:
            async with self._body_reader.read_json(request) as body:
                reply, result = await _cancel_on_disconnect(request, handle_body(body))
                return make_json_response(reply, headers={"X-Truncated": str(result.truncated_count)})
        except ResiftError as error:  # The scheduler turns an error of the model into a 500.
            raise HTTPException(422, str(error)) from None
        except asyncio.CancelledError:  # Uvicorn cancels the remaining requests after `shutdown_timeout`.
            raise HTTPException(503, "The server is shutting down. Retry the request.") from None


def _describe_route(
    name: str, description: str, request_types: list[type[ScoringRequest]], reply_type: Any, example: object
) -> dict[str, Any]:
    """A route's OpenAPI arguments. Without `example`, the API reference fills in every optional field."""
    schema = {"anyOf": [request_type.model_json_schema() for request_type in request_types]}
    content = {"application/json": {"schema": schema, "example": example}}
    return {
        "name": name,
        "description": description,
        "response_model": reply_type,
        "responses": {
            status: {"model": ErrorReply, "description": text} for status, text in _ERROR_DESCRIPTIONS.items()
        },
        "openapi_extra": {"requestBody": {"required": True, "content": content}},
    }


async def _cancel_on_disconnect[T](request: Request, coroutine: Coroutine[Any, Any, T]) -> T:
    """Await `coroutine`, or raise ClientDisconnect. After the body, ASGI sends only `http.disconnect`."""
    task = asyncio.create_task(coroutine)
    disconnect = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([task, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        task.cancel()
        disconnect.cancel()
        # A failed task and its traceback form a cycle, which would keep the request until a full collection.
        del task
