import socket

import pytest
from starlette.testclient import TestClient

from resift import ResiftError
from resift.models.options import ModelOptions
from resift.serve.app import create_app
from resift.serve.options import ServerOptions
from resift.serve.server import run_server

BODY = {"query": "tea", "documents": ["green tea"]}


@pytest.mark.parametrize(
    "authorization", [None, b"Bearer", b"Bearer sesam", b"Bearer s\xe9same", b"Basic sesame"]
)
def test_a_wrong_key_is_rejected(restricted_server, authorization):
    headers = {b"Authorization": authorization} if authorization else {}
    response = restricted_server.http.post("/rerank", json=BODY, headers=headers)
    assert (response.status_code, response.headers["WWW-Authenticate"]) == (401, "Bearer")


def test_all_routes_but_health_and_static_pages_need_the_key(restricted_server):
    get = restricted_server.http.get
    assert [get(path).status_code for path in ("/health", "/", "/docs", "/openapi.json")] == [200] * 4
    for path in ("/info", "/metrics", "/v1/models", "/models/"):
        assert get(path).status_code == 401
        assert get(path, headers={"Authorization": "bearer sesame"}).status_code == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "http://site.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:8080", "Origin": "http://localhost:3000"}, 403),
        ({"Host": "localhost:8080", "Origin": "http://localhost:8080"}, 200),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Sec-Fetch-Site": "same-origin", "Origin": "https://proxy.example"}, 200),
        ({"Host": "site.example:8080", "Origin": "http://site.example:8080"}, 403),
        ({"Host": "localhost.site.example"}, 403),
        ({"Host": "host.docker.internal:8080"}, 200),
        ({"Host": "[::1]:8080"}, 200),
    ],
)
def test_origin_and_host_checks(server, headers, status):
    response = server.http.post("/rerank", json=BODY, headers=headers)
    assert response.status_code == status
    assert "Access-Control-Allow-Origin" not in response.headers


def test_any_host_is_allowed_with_a_key(restricted_server):
    headers = {"Host": "rerank.example", "Authorization": "Bearer sesame"}
    assert restricted_server.http.post("/rerank", json=BODY, headers=headers).status_code == 200


def test_allow_no_key_allows_any_host_except_from_browsers(reranker):
    app = create_app(reranker, ServerOptions(allow_no_key=True))
    with TestClient(app, base_url="http://reranker") as client:
        assert client.post("/rerank", json=BODY).status_code == 200
        assert client.post("/rerank", json=BODY, headers={"Origin": "http://reranker"}).status_code == 403


def test_it_listens_on_loopback_by_default(server):
    assert server.url.startswith("http://127.0.0.1:")


@pytest.mark.parametrize(
    ("allow_no_key", "key", "message"),
    [
        (False, "", "Set RESIFT_API_KEY, or pass --allow-no-key"),
        (False, " ", "Set RESIFT_API_KEY, or pass --allow-no-key"),
        (False, "clé", "must be printable ASCII"),
        # These two fail later, on the missing model, so the socket never listens.
        (False, "sesame", "config.json"),
        (True, "", "config.json"),
    ],
)
def test_a_non_loopback_host_needs_a_key_or_the_flag(monkeypatch, tmp_path, allow_no_key, key, message):
    monkeypatch.setenv("RESIFT_API_KEY", key)
    with pytest.raises(ResiftError, match=message):
        run_server({"model": ModelOptions(str(tmp_path))}, ServerOptions("0.0.0.0", 0, allow_no_key))


def test_a_port_in_use_is_a_usage_error(cli):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = cli("serve", "--allow-no-key", "--port", listener.getsockname()[1])
    assert process.returncode == 2
    assert "Pass another --port" in process.stderr


def test_every_post_route_needs_the_key(reranker):
    app = create_app(reranker, ServerOptions(), "sesame")
    paths = ["/", "/invocations", "/reranking", "/predict", "/score", "/vllm/v1/score", "/infinity/rerank/"]
    with TestClient(app) as client:
        assert {client.post(path, json=BODY).status_code for path in paths} == {401}
