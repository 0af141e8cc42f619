"""JSON responses."""

import json
from collections.abc import Mapping

from starlette.responses import Response


def make_json_response(
    content: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """In ASCII, because a lone surrogate in a returned document has no UTF-8 form."""
    return Response(json.dumps(content, separators=(",", ":")), status, headers, "application/json")
