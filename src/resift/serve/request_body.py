"""Reading and parsing request bodies, in bounded memory and time."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request

from resift.serve.errors import make_limit_error, make_overload_error

MAX_OPEN_BODIES = 8
"""The bodies of all open requests may total this many times `max_body_mb`."""
MAX_JSON_VALUES = 1_000_000
UPLOAD_TIMEOUT_SECONDS = 120


class BodyReader:
    """FastAPI's own size limit is not used: it does not bound the total, and its error is not JSON."""

    def __init__(self, max_mb: int) -> None:
        self._max_bytes = max_mb * 2**20
        self._open_byte_count = 0
        self._uploads: dict[asyncio.Timeout, bytearray] = {}
        """The incomplete bodies by their timeouts, in the order of their latest chunks."""

    @asynccontextmanager
    async def read_json(self, request: Request) -> AsyncIterator[dict[str, Any]]:
        """Yield the parsed body, whatever its content type. Its bytes count as open until the block ends."""
        self._check_size(int(request.headers.get("content-length", 0)))
        body = bytearray()
        parsed_size = 0
        try:
            await self._receive_body(request, body)
            parsed = _parse_json(body)
            parsed_size = len(body)
            body.clear()
            yield parsed
        finally:
            self._open_byte_count -= parsed_size + len(body)

    async def _receive_body(self, request: Request, body: bytearray) -> None:
        timeout = asyncio.timeout(UPLOAD_TIMEOUT_SECONDS)
        self._uploads[timeout] = body
        try:
            async with timeout:
                async for chunk in request.stream():
                    if timeout not in self._uploads:  # It was evicted, and its timeout has not fired yet.
                        raise TimeoutError
                    self._uploads[timeout] = self._uploads.pop(timeout)
                    self._check_size(len(body) + len(chunk))
                    self._reserve_bytes(len(chunk))
                    body += chunk
        except TimeoutError:
            if timeout not in self._uploads:
                raise make_overload_error(1) from None
            raise HTTPException(408, f"The body upload timed out after {UPLOAD_TIMEOUT_SECONDS} s.") from None
        finally:
            self._uploads.pop(timeout, None)

    def _reserve_bytes(self, size: int) -> None:
        """For the most recent upload. To make room, evict the uploads that have been idle for longest."""
        while self._open_byte_count + size > MAX_OPEN_BODIES * self._max_bytes:
            timeout = next((timeout for timeout in list(self._uploads)[:-1] if self._uploads[timeout]), None)
            if timeout is None:
                raise make_overload_error(1)
            body = self._uploads.pop(timeout)
            self._open_byte_count -= len(body)
            body.clear()
            if not timeout.expired():
                timeout.reschedule(0)
        self._open_byte_count += size

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise make_limit_error(
                f"The body exceeds the limit of {self._max_bytes // 2**20} MB", "--max-body-mb"
            )


def _parse_json(body: bytearray) -> dict[str, Any]:
    if len(body) > MAX_JSON_VALUES and _exceeds_value_limit(bytes(body)):
        raise HTTPException(413, f"The body has over {MAX_JSON_VALUES:,} JSON values. Omit unused fields.")
    try:
        # Not a faster parser: those reject the lone surrogates that slicing a JavaScript string leaves.
        parsed = json.loads(body.decode("utf-8-sig"))
    except RecursionError:
        raise HTTPException(400, "The body is nested too deeply. Send a query and a flat list.") from None
    except ValueError as error:
        raise HTTPException(400, f"The body is not JSON in UTF-8: {error}.") from None
    if not isinstance(parsed, dict):
        raise HTTPException(
            422, 'The body must be an object, such as {"query": "...", "documents": ["..."]}.'
        )
    return parsed


def _exceeds_value_limit(body: bytes) -> bool:
    """Parsing `[[],[],...]` would take thirty times its size, and block the event loop."""
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    if unescaped.count(b'"') > 4 * MAX_JSON_VALUES:
        return True
    outside_strings = b"".join(unescaped.split(b'"')[::2])
    return sum(map(outside_strings.count, b",[{")) > MAX_JSON_VALUES
