import asyncio
import json
import select
import socket
from contextlib import AsyncExitStack, ExitStack

import httpx
import pytest
from starlette.exceptions import HTTPException
from starlette.requests import Request

from resift.serve import request_body

AUTH_HEADERS = {"Authorization": "Bearer sesame"}


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b"", 400, "not JSON"),
        (b'{"query": "tea", ', 400, "not JSON"),
        (b'{"query": "\xff"}', 400, "UTF-8"),
        (b'{"top_n": ' + b"9" * 100_000 + b"}", 400, "not JSON"),
        (b"[" * 100_000, 400, "nested too deeply"),
        (b'{"a":' * 100_000, 400, "nested too deeply"),
        (b"[" + b"[]," * 2_000_000 + b"0]", 413, "JSON values"),
        (b'"' * 5_000_000, 413, "JSON values"),
        (b'["tea"]', 422, "must be an object"),
        (b'{"query": "tea", "documents": [], "top_n": NaN}', 422, "top_n is nan"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_malformed_bodies(server, body, status, message):
    response = server.http.post("/v2/rerank", content=body)
    assert response.status_code == status
    assert message in response.json()["message"]


def test_no_nesting_depth_causes_a_server_error(server):
    statuses = set()
    for depth in range(850, 1050):
        body = (
            '{"query": "a", "documents": [{"text": '
            + "[" * depth
            + "]" * depth
            + '}], "max_tokens_per_doc": 1}'
        )
        statuses.add(server.http.post("/v1/rerank", content=body).status_code)
    assert statuses <= {200, 400, 422}


def test_punctuation_inside_strings_is_not_counted_as_values(server):
    body = {"query": "tea", "documents": ["kite"], "unused": ["\\", '",[{' * 1_000_000]}
    assert server.http.post("/rerank", json=body).status_code == 200


@pytest.mark.parametrize(
    ("documents", "flag"),
    [(["tea"] * 6, "--max-documents"), (["tea " * 1000], "--max-tokens"), (["a" * 2**20], "--max-body-mb")],
    ids=lambda value: str(value)[:20],
)
def test_limits_are_checked_before_any_scoring(restricted_server, documents, flag):
    def get_pair_metric():
        lines = restricted_server.http.get("/metrics", headers=AUTH_HEADERS).text.splitlines()
        return [line for line in lines if line.startswith("resift_pairs_total")]

    initial_metric = get_pair_metric()
    # An iterator is sent in chunks, with no declared length.
    body = iter([json.dumps({"query": "tea", "documents": documents}).encode()])
    response = restricted_server.http.post("/rerank", content=body, headers=AUTH_HEADERS)
    assert response.status_code == 413
    assert flag in response.json()["message"]
    assert get_pair_metric() == initial_metric != []


def test_a_declared_size_is_rejected_without_waiting_for_the_body(server):
    url = httpx.URL(server.url)
    with socket.create_connection((url.host, url.port), timeout=30) as connection:
        connection.sendall(b"POST /rerank HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9999999999\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def make_request(body, stalls=False):
    async def receive():
        if stalls:
            await asyncio.Event().wait()
        return {"type": "http.request", "body": body}

    return Request({"type": "http", "headers": []}, receive)


def test_the_total_size_of_open_bodies_is_bounded():
    body = b'{"a":"' + b"a" * (2**20 - 8) + b'"}'
    reader = request_body.BodyReader(max_mb=1)

    async def exhaust_budget():
        async with AsyncExitStack() as stack:
            for _ in range(request_body.MAX_OPEN_BODIES):
                await stack.enter_async_context(reader.read_json(make_request(body)))
            with pytest.raises(HTTPException, match="429"):
                await stack.enter_async_context(reader.read_json(make_request(b"1")))

    asyncio.run(exhaust_budget())
    asyncio.run(exhaust_budget())  # The first run released all of its bytes.


def test_stalled_uploads_are_evicted_for_other_requests(restricted_server):
    url = httpx.URL(restricted_server.url)
    head = b"POST /rerank HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer sesame\r\n"
    with ExitStack() as stack:
        connections = []
        for _ in range(request_body.MAX_OPEN_BODIES):
            connections.append(
                stack.enter_context(socket.create_connection((url.host, url.port), timeout=60))
            )
            connections[-1].sendall(head + b"Content-Length: %d\r\n\r\n" % 2**20 + b" " * (2**20 - 1))
        # An upload is evicted only after the server has read all of them.
        for _ in range(1000):
            body = {"query": "tea", "documents": ["kite"]}
            assert restricted_server.http.post("/rerank", json=body, headers=AUTH_HEADERS).status_code == 200
            if answered := select.select(connections, [], [], 0)[0]:
                break
        assert [connection.recv(12) for connection in answered] == [b"HTTP/1.1 429"]


def test_a_stalled_upload_times_out(monkeypatch):
    monkeypatch.setattr(request_body, "UPLOAD_TIMEOUT_SECONDS", 0.01)
    with pytest.raises(HTTPException, match="408"):
        asyncio.run(request_body.BodyReader(1).read_json(make_request(b"", stalls=True)).__aenter__())
