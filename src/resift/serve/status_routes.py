"""The routes that describe the server: its models, its limits and its metrics."""

import math
import time
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.responses import PlainTextResponse

from resift.serve.errors import ErrorReply
from resift.serve.metrics import Metrics
from resift.serve.options import ServerOptions
from resift.serve.schemas.pairs import LABEL
from resift.serve.served_model import ServedModel, find_model
from resift.version import __version__


def add_status_routes(
    router: APIRouter, models: Mapping[str, ServedModel], options: ServerOptions, metrics: Metrics
) -> None:
    start_time = int(time.time())

    @router.get("/info", name="info", responses={404: {"model": ErrorReply, "description": "Unknown model"}})
    async def get_info(model: str | None = None) -> dict[str, Any]:
        """A model and the limits, under TEI's names where it has them. The default is the first model."""
        served = find_model(models, model)
        info = served.scorer.info
        return {
            "model_id": info.model,
            "served_model_name": served.name,
            "model_sha": info.revision,
            "model_dtype": info.precision,
            "model_type": {"reranker": {"id2label": {"0": LABEL}, "label2id": {LABEL: 0}}},
            "max_input_length": info.max_length,
            "max_batch_tokens": math.ceil(served.queue.compute_batch_tokens(math.inf)),
            "max_client_batch_size": options.max_documents,
            "max_request_tokens": options.max_tokens,
            "max_body_mb": options.max_body_mb,
            "version": __version__,
            "cascade": served.cascade and served.cascade.to_dict(),
            "settings": asdict(served.settings),
            "resift": asdict(info),
        }

    async def list_models() -> dict[str, Any]:
        """The names that a request's `model` can have, in OpenAI's format. The first is the default."""
        entries = [
            {"id": name, "object": "model", "created": start_time, "owned_by": "resift"} for name in models
        ]
        return {"object": "list", "data": entries}

    for path in ("/v1/models", "/models", "/vllm/v1/models", "/infinity/models"):
        router.get(path, name="models", include_in_schema=path == "/v1/models")(list_models)

    @router.get("/metrics", name="prometheus", response_class=PlainTextResponse)
    async def get_metrics() -> Response:
        """Counters and histograms for Prometheus."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)
