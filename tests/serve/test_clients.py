"""The real clients, against a real server."""

import os

import cohere
import pytest

QUERY = "green tea"
PASSAGES = ["red kite", "the green tea of the north", "salt"]


@pytest.fixture(scope="module")
def litellm():
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # Else the import downloads a price list.
    import litellm

    litellm.telemetry = False
    with pytest.MonkeyPatch.context() as patch:  # It would look the model's name up on the hub.
        patch.setattr(litellm.utils, "_get_max_position_embeddings", lambda model_name: 512)
        yield litellm


def test_cohere_v1(restricted_server, compute_expected):
    client = cohere.Client("sesame", base_url=restricted_server.url)
    documents = [{"title": passage} for passage in PASSAGES]
    reply = client.rerank(query=QUERY, documents=documents, rank_fields=["title"], return_documents=True)
    assert [(row.index, row.relevance_score) for row in reply.results] == compute_expected(QUERY, PASSAGES)
    assert all(row.document.text == row.document.title == PASSAGES[row.index] for row in reply.results)


def test_cohere_v2(restricted_server, compute_expected):
    client = cohere.ClientV2("sesame", base_url=restricted_server.url)
    reply = client.rerank(model="rerank-v3.5", query=QUERY, documents=PASSAGES, top_n=2)
    assert [(row.index, row.relevance_score) for row in reply.results] == compute_expected(QUERY, PASSAGES)[
        :2
    ]
    reply = client.rerank(model="rerank-v3.5", query=QUERY, documents=PASSAGES, max_tokens_per_doc=2)
    assert reply.meta.warnings[0].startswith("For 1 of the documents")


def test_cohere_gets_relevant_spans(server, reranker):
    passages = ["stone " * 600 + "green tea", "salt"]
    hits = reranker.rerank(QUERY, passages)
    options = cohere.RerankRelevantSpans(mode="enabled", threshold=(hits[0].score + hits[1].score) / 2)
    reply = cohere.ClientV2("none", base_url=server.url).rerank(
        model="any", query=QUERY, documents=passages, relevant_spans=options
    )
    assert [(span.start, span.end) for span in reply.results[0].relevant_spans] == [hits[0].span]
    assert reply.results[1].relevant_spans is None


def test_cohere_selects_a_model(two_model_server, compute_expected):
    client = cohere.ClientV2("none", base_url=two_model_server.url)
    reply = client.rerank(model="first", query=QUERY, documents=PASSAGES)
    assert [(row.index, row.relevance_score) for row in reply.results] == compute_expected(QUERY, PASSAGES)
    with pytest.raises(cohere.NotFoundError, match=r"rerank-v3.5.*first"):
        client.rerank(model="rerank-v3.5", query=QUERY, documents=PASSAGES)


def test_litellm_sends_the_truncation_fields_of_vllm(litellm, server, compute_expected):
    reply = litellm.rerank(
        model="hosted_vllm/any",
        query=f"{QUERY} salt",
        documents=["red kite green tea"],
        api_base=server.url,
        max_tokens_per_query=2,
        truncate_prompt_tokens=7,
        truncation_side="left",
    )
    assert [(0, reply.results[0]["relevance_score"])] == compute_expected(QUERY, ["green tea"])


def test_cohere_raises_its_own_errors(restricted_server):
    kwargs = {"model": "any", "query": QUERY, "documents": PASSAGES}
    with pytest.raises(cohere.UnauthorizedError):
        cohere.ClientV2("wrong", base_url=restricted_server.url).rerank(**kwargs)
    with pytest.raises(cohere.UnprocessableEntityError, match="top_n is -1"):
        cohere.ClientV2("sesame", base_url=restricted_server.url).rerank(**kwargs, top_n=-1)


@pytest.mark.parametrize(
    ("provider", "path"),
    [
        ("cohere", ""),
        ("cohere", "/v1/rerank"),
        ("jina_ai", ""),
        ("hosted_vllm", ""),
        ("hosted_vllm", "/v1"),
        ("hosted_vllm", "/vllm"),
        ("huggingface", ""),
        ("infinity", "/infinity"),
    ],
)
def test_litellm(litellm, restricted_server, compute_expected, provider, path):
    reply = litellm.rerank(
        model=f"{provider}/any",
        query=QUERY,
        documents=PASSAGES,
        top_n=2,
        return_documents=True,
        api_base=restricted_server.url + path,
        api_key="sesame",
    )
    assert [(row["index"], row["relevance_score"]) for row in reply.results] == compute_expected(
        QUERY, PASSAGES
    )[:2]
    assert all(row["document"]["text"] == PASSAGES[row["index"]] for row in reply.results)
