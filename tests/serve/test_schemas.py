import json

import pytest
import torch
from scipy.special import expit
from starlette.testclient import TestClient
from tiny import make_random_pairs, save_tiny_model

from resift import Reranker
from resift.serve.app import create_app
from resift.serve.options import ServerOptions

QUERY = "green tea"
PASSAGES = ["red kite", "the green tea of the north", "", "a lamp", "salt", "red kite"]
ROUTES = ["/v2/rerank", "/v1/rerank", "/rerank"]
LONG_PASSAGE = "stone " * 600 + "the safe code is 4417"


@pytest.fixture
def post_rerank(server):
    def send_request(route="/v1/rerank", **body):
        return server.http.post(route, content=json.dumps({"query": QUERY, **body}))

    return send_request


def parse_scores(response):
    assert response.status_code == 200, response.text
    reply = response.json()
    if isinstance(reply, list):
        return [(row["index"], row["score"]) for row in reply]
    return [(row["index"], row["relevance_score"]) for row in reply["results"]]


@pytest.mark.parametrize("route", [*ROUTES, "/", "/invocations", "/reranking", "/v1/rerank/"])
def test_the_body_selects_the_format_on_every_route(post_rerank, compute_expected, route):
    cohere = post_rerank(route, documents=PASSAGES)
    tei = post_rerank(route, texts=PASSAGES, documents=None)
    assert parse_scores(cohere) == parse_scores(tei) == compute_expected(QUERY, PASSAGES)
    assert set(cohere.json()) == {"id", "model", "results", "meta", "usage"}
    assert set(cohere.json()["results"][0]) == {"index", "relevance_score"}
    assert set(tei.json()[0]) == {"index", "score"}


def test_unknown_fields_nulls_models_and_keys_are_ignored(server, compute_expected, tiny_model):
    nulls = dict.fromkeys(["top_n", "return_documents", "rank_fields", "max_tokens_per_doc", "texts"])
    body = {"query": QUERY, "documents": PASSAGES, "model": "no/such-model", "user": {"id": 1}, **nulls}
    response = server.http.post("/v2/rerank", json=body, headers={"Authorization": "Bearer None"})
    assert parse_scores(response) == compute_expected(QUERY, PASSAGES)
    assert response.json()["model"] == str(tiny_model)


@pytest.mark.parametrize("name", ["documents", "texts"])
@pytest.mark.parametrize(("top_n", "count"), [(0, 6), (2, 2), (7, 6)])
def test_top_n(post_rerank, compute_expected, name, top_n, count):
    assert (
        parse_scores(post_rerank(top_n=top_n, **{name: PASSAGES}))
        == compute_expected(QUERY, PASSAGES)[:count]
    )


@pytest.mark.parametrize("name", ["documents", "texts"])
def test_no_documents_and_a_thousand(post_rerank, reranker, name):
    assert parse_scores(post_rerank(**{name: []})) == []
    passages = [passage for _, passage in make_random_pairs([*range(1, 51)] * 20)]
    ranking = parse_scores(post_rerank(**{name: passages}))
    assert dict(ranking) == pytest.approx(
        {h.index: h.score for h in reranker.rerank(QUERY, passages)}, abs=1e-5
    )
    assert ranking == sorted(ranking, key=lambda row: -row[1])


def test_documents_are_returned_as_objects_and_texts_as_strings(post_rerank):
    documents = ["a\ud800\0[SEP]é", {"text": "tea", "id": "d1", "tags": [1]}]
    results = post_rerank("/v2/rerank", documents=documents, return_documents=True).json()["results"]
    assert {row["index"]: row["document"] for row in results} == {
        0: {"text": documents[0]},
        1: {"text": "tea", "id": "d1"},
    }
    results = post_rerank(texts=documents, return_text=True).json()
    assert {row["index"]: row["text"] for row in results} == {0: documents[0], 1: "tea"}


def test_rank_fields_are_read_in_their_order(post_rerank, compute_expected):
    documents = [
        {"body": "green tea", "title": "north", "year": 1999},
        {"title": "kite", "text": "unread"},
        "salt",
    ]
    response = post_rerank(documents=documents, rank_fields=["title", "body", "year"], return_documents=True)
    assert parse_scores(response) == compute_expected(QUERY, ["north\ngreen tea\n1999", "kite", "salt"])
    assert all("text" in row["document"] for row in response.json()["results"])


@pytest.mark.parametrize("name", ["documents", "texts"])
def test_a_title_is_read_before_the_text(post_rerank, compute_expected, name):
    documents = [{"text": "green tea", "title": "north"}, {"text": "kite", "title": None}]
    assert parse_scores(post_rerank(**{name: documents})) == compute_expected(
        QUERY, ["north green tea", "kite"]
    )
    without_titles = post_rerank(**{name: documents}, rank_fields=["text"])
    assert parse_scores(without_titles) == compute_expected(QUERY, ["green tea", "kite"])


@pytest.mark.parametrize("name", ["documents", "texts"])
@pytest.mark.parametrize("fields", [{"raw_scores": True}, {"use_activation": False}, {"activation": False}])
def test_logits_and_top_k_under_each_name(post_rerank, reranker, name, fields):
    expected = [
        (hit.index, pytest.approx(hit.logit, abs=1e-4)) for hit in reranker.rerank(QUERY, PASSAGES, 2)
    ]
    assert parse_scores(post_rerank(**{name: PASSAGES}, top_k=2, **fields)) == expected


@pytest.mark.parametrize(
    ("route", "fields", "expected"),
    [
        ("/v1/rerank", {"model": "rerank-v3.5"}, None),
        ("/v1/rerank", {"model": "jina-reranker-v3"}, {"text": "kite"}),
        ("/v1/rerank", {"model": "jina-reranker-v3", "return_documents": False}, None),
        ("/rerank", {"use_activation": True}, {"text": "kite"}),
        ("/vllm/v1/rerank", {}, {"text": "kite"}),
        ("/infinity/rerank", {}, None),
        ("/infinity/rerank", {"return_documents": True}, "kite"),
    ],
)
def test_each_api_gets_its_own_default_for_documents(post_rerank, route, fields, expected):
    assert post_rerank(route, documents=["kite"], **fields).json()["results"][0].get("document") == expected


def test_spans_and_returned_texts_exclude_the_title(post_rerank):
    documents = [{"title": " north wind", "text": " green tea "}]
    spans = {"mode": "enabled", "threshold": 0}
    reply = post_rerank("/infinity/rerank", documents=documents, relevant_spans=spans, return_documents=True)
    [result] = reply.json()["results"]
    [span] = result["relevant_spans"]
    assert (result["document"], span["start"], span["end"]) == (" green tea ", 0, len(" green tea"))
    assert post_rerank(texts=documents, return_text=True).json()[0]["text"] == " green tea "


def test_a_trailing_slash_never_redirects(server):
    assert [server.http.get(path).status_code for path in ("/health/", "/playground/")] == [200, 404]


def test_v2_reads_4096_tokens_per_document_by_default(post_rerank, compute_expected):
    documents = ["stone " * 4096 + "green tea " * 200]
    limited = post_rerank("/v2/rerank", documents=documents)
    assert parse_scores(limited) == compute_expected(QUERY, ["stone " * 4096])
    assert limited.headers["X-Truncated"] == "1"
    unlimited = post_rerank("/v2/rerank", documents=documents, max_tokens_per_doc=0)
    assert parse_scores(unlimited) == compute_expected(QUERY, documents)


@pytest.mark.parametrize(
    ("body", "pairs"),
    [
        ({"queries": None, "text_1": "tea", "text_2": "kite"}, [("tea", "kite")]),
        (
            {"queries": ["tea"], "items": ["kite", "salt", "kite"]},
            [("tea", x) for x in ("kite", "salt", "kite")],
        ),
        ({"data_1": ["tea", "wind"], "data_2": ["kite", "salt"]}, [("tea", "kite"), ("wind", "salt")]),
    ],
)
def test_score_and_predict_keep_the_input_order(server, reranker, body, pairs):
    logits = reranker.logits(pairs)
    reply = server.http.post("/v1/score", json=body).json()
    assert [(row["index"], row["score"]) for row in reply["data"]] == [
        (index, pytest.approx(score, abs=1e-5)) for index, score in enumerate(expit(logits))
    ]
    predictions = [[{"label": "LABEL_0", "score": pytest.approx(logit, abs=1e-4)}] for logit in logits]
    for inputs, expected in ((pairs, predictions), (pairs[0], predictions[0])):
        assert server.http.post("/predict", json={"inputs": inputs, "raw_scores": True}).json() == expected


@pytest.mark.parametrize(
    ("route", "body", "status", "message"),
    [
        ("/score", {"text_1": ["a", "b"], "text_2": ["c"]}, 422, "2 queries for 1 documents"),
        ("/score", {"text_1": "a", "text_2": ["c"], "items": ["d"]}, 422, "text_2 and items"),
        ("/score", {"text_1": "a", "text_2": ["c", 1]}, 422, "text_2[1] is 1"),
        ("/score", {"text_2": ["c"]}, 422, "queries is missing"),
        ("/score", {"text_1": "a", "text_2": ["c"] * 10_001}, 413, "--max-documents"),
        ("/predict", {"inputs": "tea"}, 422, "inputs is 'tea'"),
        ("/predict", {"inputs": [["a", "b", "c"]]}, 422, "inputs[0] is"),
    ],
)
def test_invalid_pairs_are_rejected(server, route, body, status, message):
    response = server.http.post(route, json=body)
    assert (response.status_code, message in response.json()["message"]) == (status, True), response.text


def test_usage_counts_what_the_model_reads(post_rerank):
    # [CLS] green tea [SEP] red kite [SEP], and the same with salt.
    assert post_rerank(documents=["red kite", "salt"]).json()["usage"] == {
        "prompt_tokens": 13,
        "total_tokens": 13,
    }


def test_long_text_is_read_in_windows(post_rerank, reranker):
    [hit] = reranker.rerank(QUERY, [LONG_PASSAGE])
    response = post_rerank(documents=[LONG_PASSAGE], return_details=True)
    [result] = response.json()["results"]
    assert (tuple(result["span"]), result["truncated"]) == (hit.span, False)
    assert response.json()["meta"]["warnings"] == []
    assert parse_scores(post_rerank(texts=[LONG_PASSAGE], truncate=False, raw_scores=True)) == [
        (0, pytest.approx(hit.logit, abs=1e-4))
    ]


@pytest.mark.parametrize(
    ("body", "kept_text"),
    [
        ({"documents": [LONG_PASSAGE], "max_tokens_per_doc": 3}, "stone " * 3),
        ({"documents": [LONG_PASSAGE], "max_chunks_per_doc": 1}, "stone " * 507),
        ({"texts": [LONG_PASSAGE], "truncate": True, "truncation_direction": "Right"}, "stone " * 507),
        (
            {"texts": [LONG_PASSAGE], "truncate": True, "truncation_direction": "left"},
            LONG_PASSAGE[101 * len("stone ") :],
        ),
        ({"texts": [LONG_PASSAGE], "truncation_direction": "Left"}, LONG_PASSAGE[101 * len("stone ") :]),
        ({"texts": [LONG_PASSAGE], "max_tokens_per_doc": 3}, "stone " * 3),
        ({"documents": [LONG_PASSAGE], "truncate": True}, "stone " * 507),
        ({"documents": [LONG_PASSAGE], "truncate_prompt_tokens": -1}, "stone " * 507),
        ({"documents": [LONG_PASSAGE], "truncate_prompt_tokens": 9999}, "stone " * 507),
        ({"documents": [LONG_PASSAGE], "truncate_prompt_tokens": 9}, "stone " * 4),
        ({"documents": [LONG_PASSAGE], "truncate_prompt_tokens": 9, "truncation_side": "left"}, "4417"),
        ({"documents": ["kite"], "query": f"{QUERY} salt", "max_tokens_per_query": 2}, "kite"),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else str(len(value)),
)
def test_requested_truncation_is_applied_and_reported(post_rerank, compute_expected, body, kept_text):
    response = post_rerank(**body)
    assert parse_scores(response) == compute_expected(QUERY, [kept_text])
    assert response.headers["X-Truncated"] == "1"
    if "documents" in body:
        assert "did not read all" in response.json()["meta"]["warnings"][0]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({}, "documents is missing"),
        ({"documents": "tea"}, "documents is 'tea'"),
        ({"documents": ["tea", None]}, "documents[1] is None"),
        ({"texts": ["tea", 4]}, "texts[1] is 4"),
        ({"documents": ["tea", {"title": "kite"}]}, "documents[1] has no value for ['text']"),
        ({"documents": ["tea"], "top_n": -1}, "top_n is -1"),
        ({"documents": ["tea"], "query": ["tea"]}, "query is ['tea']"),
        ({"texts": ["tea"], "truncation_direction": "\ud800"}, "truncation_direction is"),
        ({"documents": ["tea"], "relevant_spans": {}}, "relevant_spans.mode is missing"),
        ({"texts": ["tea"], "top_n": 1, "top_k": 2}, "top_n and top_k"),
        ({"texts": ["tea"], "raw_scores": True, "use_activation": True}, "raw_scores and use_activation"),
        ({"texts": ["tea"], "truncate_prompt_tokens": 4}, "truncate_prompt_tokens=4 leaves no room"),
        ({"texts": ["tea"], "chat_template": "{{ x }}"}, "chat_template is not supported"),
        ({"texts": ["tea"], "chat_template_kwargs": {"task": "a"}}, "chat_template_kwargs.task"),
    ],
)
def test_a_bad_field_is_named(post_rerank, body, message):
    response = post_rerank(**body)
    reply = response.json()
    assert (response.status_code, reply["error_type"]) == (422, "Validation")
    assert message in reply["message"] == reply["detail"] == reply["error"]


def test_high_logits_do_not_tie(tmp_path):
    def raise_logits(model):
        model.classifier.bias.copy_(torch.tensor([20.0]))

    reranker = Reranker(save_tiny_model(tmp_path, "bert", edit=raise_logits), precision="fp32")
    with TestClient(create_app(reranker, ServerOptions()), base_url="http://localhost") as client:
        ranking = parse_scores(
            client.post("/rerank", json={"query": QUERY, "documents": ["kite", "salt", "a lamp"]})
        )
    assert 1 > ranking[0][1] > ranking[1][1] > ranking[2][1] > 1 - 1e-7


def test_info_has_the_fields_that_tei_clients_read(server, tiny_model):
    info = server.http.get("/info").json()
    assert (info["model_id"], info["max_input_length"]) == (str(tiny_model), 512)
    assert list(info["model_type"]) == ["reranker"]
    assert info["max_client_batch_size"] >= 1000
    assert (info["served_model_name"], info["max_batch_tokens"] > 0) == (str(tiny_model), True)
    assert server.http.get("/ping").status_code == 200
