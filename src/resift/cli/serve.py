"""`resift serve`."""

from functools import partial
from typing import Annotated

from typer import Option

from resift.cli import flags
from resift.errors import ResiftError, require_extra
from resift.models.options import DEFAULT_MODEL, ModelOptions
from resift.serve.options import ServerOptions

_model_option = partial(Option, rich_help_panel="Model")
_limit_option = partial(Option, rich_help_panel="Limits")

EXAMPLES = ["resift serve", "resift serve --model ./model --port 9000"]


@flags.with_shared_model_options
def serve(
    models: Annotated[
        list[str] | None,
        _model_option(
            "--model", help=f"Hub name or directory of a model. Repeatable. Default: {DEFAULT_MODEL}."
        ),
    ] = None,
    names: Annotated[
        list[str] | None,
        _model_option("--served-model-name", help="Name that requests use, once for each --model in order."),
    ] = None,
    host: Annotated[
        str, Option(help="Address to listen on. Any but loopback needs RESIFT_API_KEY.")
    ] = ServerOptions.host,
    port: Annotated[int, Option(help="Port to listen on. 0 selects a free port.")] = ServerOptions.port,
    allow_no_key: Annotated[
        bool, Option("--allow-no-key", help="Allow a non-loopback --host without an API key.")
    ] = ServerOptions.allow_no_key,
    max_body_mb: Annotated[
        int, _limit_option(help="Maximum size of a request body, in MB.")
    ] = ServerOptions.max_body_mb,
    max_documents: Annotated[
        int, _limit_option(help="Maximum number of documents per request.")
    ] = ServerOptions.max_documents,
    max_tokens: Annotated[
        int, _limit_option(help="Maximum number of input tokens per request, counted over all windows.")
    ] = ServerOptions.max_tokens,
    max_wait: Annotated[
        float, _limit_option(help="Reject a request that would wait longer for others, in seconds.")
    ] = ServerOptions.max_wait,
    batch_tokens: Annotated[
        int | None, _limit_option(help="Tokens per batch. By default, derived from the measured throughput.")
    ] = ServerOptions.batch_tokens,
    shutdown_timeout: Annotated[
        int, _limit_option(help="Seconds that open requests get to finish after SIGTERM.")
    ] = ServerOptions.shutdown_timeout,
    cascade: flags.Cascade = None,
    depth: flags.Depth = None,
    fuse_weight: flags.FuseWeight = None,
    min_score: flags.MinScore = None,
    *,
    shared: ModelOptions,
) -> None:
    """Serve models over HTTP, to clients of Cohere, Jina, vLLM, infinity and TEI."""
    options = ServerOptions(
        host,
        port,
        allow_no_key,
        max_body_mb,
        max_documents,
        max_tokens,
        max_wait,
        batch_tokens,
        cascade,
        depth,
        fuse_weight,
        min_score,
        shutdown_timeout,
    )
    models_by_name = _name_models(flags.list_model_options(models, shared), names)
    with require_extra("serve", "Serving"):
        from resift.serve.server import run_server

    run_server(models_by_name, options)


def _name_models(models: list[ModelOptions], names: list[str] | None) -> dict[str, ModelOptions]:
    names = names or [options.model for options in models]
    if len(names) != len(models):
        raise ResiftError(
            f"--served-model-name was given {len(names)} times for {len(models)} models. Give one for each."
        )
    if len(set(names)) < len(names) or not all(names):
        raise ResiftError(f"The names of the models must be distinct and not empty, got {names}.")
    return dict(zip(names, models, strict=True))
