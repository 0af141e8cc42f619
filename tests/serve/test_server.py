"""The server process: concurrency, overload and shutdown."""

import json
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from random_cascade import save_random_cascade
from tiny import make_random_pairs
from typer.testing import CliRunner

from resift import Reranker, ResiftError
from resift.cli.app import app

# With one pair per batch, it stays in the queue long enough to observe.
LARGE_BODY = {"query": "secret-query", "documents": [f"secret-passage {number}" for number in range(3000)]}
SMALL_BODY = {"query": "tea", "documents": ["kite"]}


def get_metrics(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {
        " ".join([row.name, *row.labels.values()]): row.value for family in families for row in family.samples
    }


def wait_for_queue_length(server, request_count):
    for _ in range(20_000):
        if get_metrics(server)["resift_queue_requests"] == request_count:
            return
    pytest.fail(f"The queue length never reached {request_count}")


def test_concurrent_requests_each_get_their_own_scores(server, reranker):
    pairs = make_random_pairs([5, 2000, 1, 40, 500] * 40)
    bodies = [{"query": query, "texts": [passage, f"salt {n}"]} for n, (query, passage) in enumerate(pairs)]
    with ThreadPoolExecutor(32) as clients:
        replies = list(clients.map(lambda body: server.http.post("/rerank", json=body).json(), bodies))
    for body, reply in zip(bodies, replies, strict=True):
        expected = {hit.index: hit.score for hit in reranker.rerank(body["query"], body["texts"])}
        assert {row["index"]: row["score"] for row in reply} == pytest.approx(expected, abs=1e-5)


def test_overload_returns_retry_after_and_a_disconnect_cancels_the_request(start_server):
    with start_server("--batch-tokens", 1, "--max-wait", 0) as server:
        url = httpx.URL(server.url)
        body = json.dumps(LARGE_BODY)
        with socket.create_connection((url.host, url.port)) as connection:
            head = f"POST /rerank HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
            connection.sendall((head + body).encode())
            wait_for_queue_length(server, 1)
            rejected = server.http.post("/rerank", json=SMALL_BODY)
            health = server.http.get("/health")
        assert (rejected.status_code, rejected.json()["error_type"]) == (429, "Overloaded")
        assert int(rejected.headers["Retry-After"]) >= 1
        assert health.json() == {"status": "ok"}

        wait_for_queue_length(server, 0)
        assert server.http.post("/rerank", json=SMALL_BODY).status_code == 200
        metrics = get_metrics(server)
        assert [metrics[f"resift_requests_total {status}"] for status in (200, 429, 499)] == [1, 1, 1]
        assert metrics["resift_pairs_total"] < len(LARGE_BODY["documents"])


def test_sigterm_finishes_accepted_requests_and_logs_no_request_data(start_server):
    with start_server("--batch-tokens", 1) as server, ThreadPoolExecutor(1) as client:
        headers = {"X-User": "secret-name"}
        server.http.post("/rerank?secret-parameter", json={"query": ["secret-query"]}, headers=headers)
        reply = client.submit(server.http.post, "/rerank", json=LARGE_BODY, headers=headers)
        wait_for_queue_length(server, 1)
        server.process.terminate()
        assert not reply.done()
        assert len(reply.result().json()["results"]) == len(LARGE_BODY["documents"])
        assert server.process.communicate(timeout=60)[0] == ""
        assert server.process.returncode == -signal.SIGTERM


def test_sigterm_ends_the_process_despite_stalled_clients(start_server):
    body = json.dumps(
        {"query": "a", "documents": [{"text": "a", "id": "a" * 20_000_000}], "return_documents": True}
    )
    head = f"POST /rerank HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    with start_server("--shutdown-timeout", 1) as server:
        url = httpx.URL(server.url)
        with (
            socket.create_connection((url.host, url.port), timeout=60) as uploader,
            socket.create_connection((url.host, url.port), timeout=60) as reader,
        ):
            uploader.sendall((head + body[:10]).encode())
            reader.sendall((head + body).encode())
            assert reader.recv(12) == b"HTTP/1.1 200"
            server.process.terminate()
            assert "Traceback" not in server.process.communicate(timeout=60)[0]
            assert uploader.recv(12) == b"HTTP/1.1 503"


def test_the_model_field_selects_among_several_models(two_model_server, reranker, second_model):
    http = two_model_server.http
    names = [model["id"] for model in http.get("/v1/models").json()["data"]]
    assert names == ["first", "<b>second</b>"]
    assert http.get("/info", params={"model": names[1]}).json()["model_id"] == str(second_model)
    second = Reranker(second_model, precision="fp32")
    for name, expected_name, ranker in (
        (None, "first", reranker),
        ("first", "first", reranker),
        (names[1], names[1], second),
    ):
        reply = http.post("/rerank", json=SMALL_BODY | {"model": name}).json()
        expected_score = pytest.approx(ranker.rerank("tea", ["kite"])[0].score, abs=1e-5)
        assert (reply["model"], reply["results"][0]["relevance_score"]) == (expected_name, expected_score)
    for name in (str(second_model), ["first"]):
        assert http.post("/rerank", json=SMALL_BODY | {"model": name}).status_code == 404
    assert get_metrics(two_model_server)[f"resift_model_busy_seconds_total {names[1]}"] > 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model a --model a", "distinct"),
        ("--model a --model b --served-model-name c", "1 times for 2 models"),
        ("--model a --model b --revision c", "applies to one --model"),
    ],
)
def test_ambiguous_model_flags_are_refused(flags, message):
    with pytest.raises(ResiftError, match=message):
        CliRunner().invoke(app, ["serve", *flags.split()], catch_exceptions=False)


def test_without_the_extra_it_gives_the_install_command():
    code = "import sys; sys.modules['uvicorn'] = None; from resift.cli.app import main; main()"
    process = subprocess.run(
        [sys.executable, "-c", code, "serve"], capture_output=True, text=True, check=False
    )
    assert process.returncode == 2
    assert 'pip install "resift[serve]"' in process.stderr


def test_the_rerank_routes_have_one_schema_and_stable_operation_ids(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    assert {operation["operationId"] for path in paths.values() for operation in path.values()} == {
        "health_health_get",
        "info_info_get",
        "models_v1_models_get",
        "predict_predict_post",
        "score_v1_score_post",
        "prometheus_metrics_get",
        "rerank_rerank_post",
        "rerank_v1_rerank_post",
        "rerank_v2_rerank_post",
    }
    operations = [paths[path]["post"] for path in ("/rerank", "/v1/rerank", "/v2/rerank")]
    schemas = [(operation["requestBody"], list(operation["responses"])) for operation in operations]
    assert schemas[0] == schemas[1] == schemas[2]


def test_schemathesis_finds_no_server_error_and_no_schema_violation(server, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = [
        sys.executable,
        "-m",
        "schemathesis.cli",
        "run",
        f"{server.url}/openapi.json",
        "--checks",
        checks,
        "--exclude-path-regex",
        "^(/v1)?/rerank$",  # They have the handler and the schema of /v2/rerank.
    ]
    options = ["--max-examples", "50", "--seed", "0", "--phases", "examples,coverage,fuzzing"]
    process = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stdout + process.stderr


def test_the_cascade_applies_to_requests_with_a_calibrated_top_n(start_server, tiny_model, tmp_path):
    directory = shutil.copytree(tiny_model, tmp_path / "model")
    reranker = Reranker(directory, precision="fp32")
    save_random_cascade(reranker)
    texts = [text for _, text in make_random_pairs(range(90))]
    with (
        start_server("--cascade", "--batch-tokens", 50, model=directory) as server,
        ThreadPoolExecutor(4) as pool,
    ):

        def request_indices(top_n):
            reply = server.http.post("/v2/rerank", json={"query": "tea", "documents": texts, "top_n": top_n})
            return [result["index"] for result in reply.json()["results"]]

        top_five, repeated, top_six, full_ranking = pool.map(request_indices, (5, 5, 6, None))
        assert server.http.get("/info").json()["cascade"]["data"] == "random"
    assert top_five == repeated == [hit.index for hit in reranker.rerank("tea", texts, 5, cascade=True)]
    assert top_five != full_ranking[:5]
    assert full_ranking == [hit.index for hit in reranker.rerank("tea", texts)]
    assert top_six == full_ranking[:6]
