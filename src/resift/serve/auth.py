"""Access checks: the API key, cross-origin requests and DNS rebinding."""

import hashlib
import hmac
import ipaddress
import os
import re

from starlette.exceptions import HTTPException
from starlette.requests import Request

from resift.errors import ResiftError

KEY_VARIABLE = "RESIFT_API_KEY"

# Public DNS does not resolve these names. Docker calls its host `host.docker.internal`.
_PRIVATE_HOST_PATTERN = re.compile(r"(.+\.)?localhost|.+\.internal")


def read_api_key() -> str | None:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise ResiftError(f"{KEY_VARIABLE} must be printable ASCII, because clients send it in a header.")
    return key or None


def check_api_key(token: str, key: str) -> None:
    """Digests have a fixed length, so the comparison's duration does not reveal the key's length."""
    if not hmac.compare_digest(*(hashlib.sha256(text.encode()).digest() for text in (token, key))):
        raise HTTPException(
            401,
            f"The key is missing or wrong. Send the server's {KEY_VARIABLE} as 'Authorization: Bearer KEY'.",
            {"WWW-Authenticate": "Bearer"},
        )


def check_origin(request: Request) -> None:
    """Reject a cross-origin POST, which a browser can send with no CORS preflight."""
    fetch_site = request.headers.get("sec-fetch-site")
    origin = request.headers.get("origin")
    if fetch_site:  # Unlike the comparison below, it works behind a proxy that rewrites the host.
        is_cross_origin = fetch_site not in ("same-origin", "none")
    else:
        is_cross_origin = origin is not None and origin.partition("://")[2] != request.headers.get("host")
    if is_cross_origin and request.method == "POST":
        raise HTTPException(403, "Cross-origin requests are not allowed. Call the server from a back end.")


def check_host(request: Request, *, browsers_only: bool) -> None:
    """Reject public host names: by DNS rebinding, a site can resolve to this address and be same-origin."""
    if browsers_only and "origin" not in request.headers:
        return
    name = re.sub(r":\d*$", "", request.headers.get("host", "localhost")).strip("[]").lower()
    try:
        ipaddress.ip_address(name)
    except ValueError:
        if not _PRIVATE_HOST_PATTERN.fullmatch(name):
            raise HTTPException(
                403,
                f"The Host {name[:60]!r} is not allowed without an API key. "
                f"Use localhost or an IP address, or start the server with {KEY_VARIABLE} set.",
            ) from None
