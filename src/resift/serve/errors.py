"""HTTP errors, and the JSON body that reports them."""

import math

from starlette.exceptions import HTTPException
from typing_extensions import TypedDict


class ErrorReply(TypedDict):
    """Cohere's clients read `message`, Jina's `detail`, and TEI's `error` and `error_type`."""

    message: str
    detail: str
    error: str
    error_type: str


def make_error_reply(error: HTTPException) -> ErrorReply:
    """One body for every API, because some errors occur before the request's format is known."""
    error_type = {429: "Overloaded", 500: "Backend", 503: "Unhealthy"}.get(error.status_code, "Validation")
    return ErrorReply(message=error.detail, detail=error.detail, error=error.detail, error_type=error_type)


def make_limit_error(cause: str, flag: str) -> HTTPException:
    return HTTPException(413, f"{cause}. Split the request, or start the server with a higher {flag}.")


def make_overload_error(seconds: float) -> HTTPException:
    # Clients ignore a Retry-After of more than 60 seconds.
    retry_after = min(max(math.ceil(seconds), 1), 60)
    return HTTPException(
        429, f"The server is overloaded. Retry in {retry_after} s.", {"Retry-After": str(retry_after)}
    )
