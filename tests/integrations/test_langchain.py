import asyncio

import pytest
from langchain_core.documents import Document

from resift.integrations.langchain import ResiftReranker

TEXTS = ["red kite", "the green tea of the north", "", "salt"]
DOCUMENTS = [Document(text, id=str(number), metadata={"page": number}) for number, text in enumerate(TEXTS)]


def test_it_scores_copies(adapter_kwargs, reranker):
    ranked = ResiftReranker(**adapter_kwargs, top_n=3).compress_documents(DOCUMENTS, "tea")
    assert [(document.id, document.page_content, document.metadata) for document in ranked] == [
        (str(hit.index), hit.text, {"page": hit.index, "relevance_score": pytest.approx(hit.score)})
        for hit in reranker.rerank("tea", TEXTS, 3)
    ]
    assert all(list(document.metadata) == ["page"] for document in DOCUMENTS)


def test_concurrent_async_calls(adapter_kwargs):
    compressor = ResiftReranker(**adapter_kwargs)
    queries = ["tea", "kite", "salt", "north"] * 2

    async def compress_concurrently():
        return await asyncio.gather(*(compressor.acompress_documents(DOCUMENTS, query) for query in queries))

    assert asyncio.run(compress_concurrently()) == [
        compressor.compress_documents(DOCUMENTS, query) for query in queries
    ]
    assert compressor.compress_documents([], "tea") == []


def test_truncation_is_logged(tiny_model, caplog):
    compressor = ResiftReranker(model=str(tiny_model), options={"precision": "fp32", "long": "truncate"})
    compressor.compress_documents([Document("stone " * 600)], "tea")
    assert "did not read all" in caplog.text


def test_an_unknown_field_is_rejected(adapter_kwargs):
    with pytest.raises(ValueError, match="top_k"):
        ResiftReranker(**adapter_kwargs, top_k=3)
