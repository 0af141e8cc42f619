"""How the server applies ranking settings. The application runs in this process."""

import math
from contextlib import contextmanager

import pytest
from fastapi.testclient import TestClient
from tiny import WORDS
from tuned_model import save_tuned_copy

from resift import Reranker
from resift.serve.app import create_app
from resift.serve.options import ServerOptions

TEXTS = ["red kite", "green tea", "salt bread", "north wind", "stone lamp"]
SCORES = [0.5, 9.0, -2.0, 3.0, 2.5]


@contextmanager
def open_client(reranker, **options):
    with TestClient(create_app(reranker, ServerOptions(**options)), base_url="http://localhost") as client:
        yield client


def post_query(client, documents=TEXTS, **fields):
    return client.post("/v2/rerank", json={"query": "tea", "documents": documents, **fields})


def get_ranking(response):
    return [(result["index"], result["relevance_score"]) for result in response.json()["results"]]


def approximate_hits(hits):
    return [(hit.index, pytest.approx(hit.score, abs=1e-5)) for hit in hits]


@pytest.fixture(scope="module")
def tuned(reranker, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tuned")
    return Reranker(save_tuned_copy(reranker, directory, depth=3, fuse_weight=0.4, min_score=1e-9))


@pytest.fixture(scope="module")
def client(tuned):
    with open_client(tuned) as client:
        yield client


@pytest.mark.parametrize(
    ("fields", "result_count"),
    [({}, 3), ({"min_score": 0}, 5), ({"depth": 0}, 5), ({"depth": 4, "fuse_weight": 1}, 4)],
)
def test_a_request_gets_the_hits_of_the_library(client, tuned, fields, result_count):
    hits = tuned.rerank("tea", TEXTS, first_stage_scores=SCORES, **fields)
    assert len(hits) == result_count
    response = post_query(client, first_stage_scores=SCORES, return_details=True, **fields)
    assert get_ranking(response) == approximate_hits(hits)
    assert [result["scored"] for result in response.json()["results"]] == [hit.scored for hit in hits]
    body = {"query": "tea", "texts": TEXTS, "raw_scores": True, "first_stage_scores": SCORES, **fields}
    logits = [result["score"] for result in client.post("/rerank", json=body).json()]
    assert logits == pytest.approx([hit.logit for hit in hits], abs=1e-5)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "needs first_stage_scores"),
        ({"first_stage_scores": [1]}, "1 values for 5 passages"),
        ({"first_stage_scores": [1, "high"]}, "first_stage_scores[1] is 'high'"),
        ({"first_stage_scores": [1, 2, 3, 4, str(math.inf)]}, "first_stage_scores[4] is inf"),
        ({"fuse_weight": 2}, "fuse_weight=2"),
    ],
)
def test_a_bad_field_gets_422(client, fields, message):
    response = post_query(client, **fields)
    assert (response.status_code, message in response.json()["message"]) == (422, True)


def test_server_options_override_tuned_settings(reranker, tuned):
    with open_client(tuned, fuse_weight=0, depth=5) as client:
        assert get_ranking(post_query(client)) == approximate_hits(reranker.rerank("tea", TEXTS))
        assert client.get("/info").json()["settings"]["depth"] == 5


def test_an_untuned_model_does_not_ignore_first_stage_scores(reranker):
    with open_client(reranker) as client:
        assert "would be ignored" in post_query(client, first_stage_scores=SCORES).json()["message"]
        assert get_ranking(post_query(client, first_stage_scores=SCORES, fuse_weight=1))[0][0] == 1


def test_a_tuned_cascade_applies_unless_all_results_are_requested(reranker, tmp_path):
    tuned = Reranker(save_tuned_copy(reranker, tmp_path, cascade=True, top_k=5))
    texts = [f"{first} {second}" for first in WORDS[:6] for second in WORDS[6:11]]
    with open_client(tuned) as client:
        assert get_ranking(post_query(client, texts)) == approximate_hits(tuned.rerank("tea", texts))
        assert get_ranking(post_query(client, texts, top_n=0)) == approximate_hits(
            reranker.rerank("tea", texts)
        )


def test_the_example_of_the_api_reference_is_accepted(reranker):
    with open_client(reranker) as client:
        operation = client.get("/openapi.json").json()["paths"]["/v2/rerank"]["post"]
        content = operation["requestBody"]["content"]["application/json"]
        assert client.post("/v2/rerank", json=content["example"]).status_code == 200
    assert "$defs" not in str(content["schema"])
