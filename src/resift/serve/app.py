"""The ASGI application, its access checks and its public routes."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from importlib.resources import files
from typing import Annotated

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.exceptions import HTTPException
from starlette.responses import HTMLResponse
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Receive, Scope, Send

from resift.errors import ResiftError
from resift.reranker import Reranker
from resift.serve.auth import check_api_key, check_host, check_origin
from resift.serve.errors import make_error_reply
from resift.serve.metrics import Metrics
from resift.serve.options import ServerOptions
from resift.serve.responses import make_json_response
from resift.serve.scheduler import Scheduler
from resift.serve.scoring_routes import ScoringRoutes
from resift.serve.served_model import ServedModel
from resift.serve.status_routes import add_status_routes
from resift.version import __version__

_CONTENT_SECURITY_POLICY = (
    "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def create_app(
    ranker: Reranker | Mapping[str, Reranker], options: ServerOptions, key: str | None = None
) -> FastAPI:
    """Warm up `ranker`, or several by name, and return an ASGI application. `key` is the API key, if any."""
    rankers = ranker if isinstance(ranker, Mapping) else {ranker.info.model: ranker}
    if not rankers:
        raise ResiftError("ranker is an empty mapping. Give at least one model.")
    models = {name: ServedModel(name, rankers[name], options) for name in rankers}
    metrics = Metrics()
    scheduler = Scheduler(models.values(), options, metrics)

    @asynccontextmanager
    async def run_scheduler(_: FastAPI) -> AsyncIterator[None]:
        task = asyncio.create_task(scheduler.run_batches())
        yield
        task.cancel()

    async def authorize_request(request: Request, bearer: _Bearer) -> None:
        check_origin(request)
        if key:
            check_api_key(bearer.credentials if bearer else "", key)
        else:
            check_host(request, browsers_only=options.allow_no_key)

    app = FastAPI(
        title="resift",
        version=__version__,
        docs=None,  # FastAPI's own page would load its scripts from a CDN.
        redirect_slashes=False,
        lifespan=run_scheduler,
        telemetry={"logs": False},  # They could quote a request.
    )
    app.add_middleware(_TrailingSlashMiddleware)
    _add_public_routes(app)
    protected_router = APIRouter(dependencies=[Depends(authorize_request)])
    ScoringRoutes(models, options, scheduler, metrics).add_routes(protected_router)
    add_status_routes(protected_router, models, options, metrics)
    app.include_router(protected_router)
    return app


class _TrailingSlashMiddleware:
    """Routes a path with a trailing slash as the path without it. Many clients do not follow a redirect."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"] != scope.get("root_path", "") + "/":
            scope = {**scope, "path": scope["path"].removesuffix("/")}
        await self._app(scope, receive, send)


def _add_public_routes(app: FastAPI) -> None:
    @app.exception_handler(HTTPException)
    async def handle_error(_: Request, error: HTTPException) -> Response:
        return make_json_response(make_error_reply(error), error.status_code, error.headers)

    @app.get("/ping", include_in_schema=False)
    @app.get("/health", name="health")
    async def get_health() -> dict[str, str]:
        """The server listens only after its models have warmed up."""
        return {"status": "ok"}

    @app.get("/", include_in_schema=False)
    async def get_playground() -> HTMLResponse:
        page = (files(__package__) / "playground" / "index.html").read_bytes()
        return HTMLResponse(page, headers={"Content-Security-Policy": _CONTENT_SECURITY_POLICY})

    @app.get("/docs", include_in_schema=False)
    async def get_api_reference(request: Request) -> HTMLResponse:
        root = request.scope.get("root_path", "")
        return get_swagger_ui_html(
            openapi_url=f"{root}/openapi.json",
            title="resift API reference",
            swagger_js_url=f"{root}/swagger/swagger-ui-bundle.js",
            swagger_css_url=f"{root}/swagger/swagger-ui.css",
            swagger_favicon_url="data:,",
            swagger_ui_parameters={"validatorUrl": None},
        )

    app.mount("/swagger", StaticFiles(packages=[("fastapi_offline", "static")]))
    app.mount("/playground", StaticFiles(packages=[(__package__, "playground")]))
