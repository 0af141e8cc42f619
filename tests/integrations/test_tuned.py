"""Each adapter applies a tuned model's settings, with the scores that its framework carries."""

import haystack
import pandas as pd
import pytest
from langchain_core.documents import Document
from llama_index.core.schema import NodeWithScore, TextNode
from scipy.special import expit
from tuned_model import save_tuned_copy

from resift import Reranker, ResiftError
from resift.integrations import haystack as haystack_adapter
from resift.integrations import langchain, llama_index, pyterrier

TEXTS = ["red kite", "green tea", "salt bread", "north wind", "stone lamp"]
SCORES = [0.5, 9.0, -2.0, 3.0, 2.5]


def rank_langchain(adapter, scores):
    documents = [Document(text, metadata={"score": score}) for text, score in zip(TEXTS, scores, strict=True)]
    ranked = adapter.compress_documents(documents, "tea")
    return [(document.page_content, document.metadata["relevance_score"]) for document in ranked]


def rank_llama_index(adapter, scores):
    nodes = [
        NodeWithScore(node=TextNode(text=text), score=score)
        for text, score in zip(TEXTS, scores, strict=True)
    ]
    return [(node.text, node.score) for node in adapter.postprocess_nodes(nodes, query_str="tea")]


def rank_haystack(adapter, scores):
    documents = [
        haystack.Document(content=text, score=score) for text, score in zip(TEXTS, scores, strict=True)
    ]
    restored = haystack_adapter.ResiftReranker.from_dict(adapter.to_dict())
    return [(document.content, document.score) for document in restored.run("tea", documents)["documents"]]


def rank_pyterrier(adapter, scores):
    frame = pd.DataFrame({"qid": "1", "query": "tea", "docno": TEXTS, "text": TEXTS})
    ranked = adapter(frame if None in scores else frame.assign(score=scores)).sort_values("rank")
    return list(zip(ranked["text"], expit(ranked["score"]), strict=True))


RANK_FUNCTIONS = {
    langchain: rank_langchain,
    llama_index: rank_llama_index,
    haystack_adapter: rank_haystack,
    pyterrier: rank_pyterrier,
}


@pytest.fixture(scope="module")
def tuned(reranker, tmp_path_factory):
    return Reranker(save_tuned_copy(reranker, tmp_path_factory.mktemp("tuned"), depth=3, fuse_weight=0.4))


def approximate_hits(hits):
    return [(hit.text, pytest.approx(hit.score, abs=1e-5)) for hit in hits]


@pytest.mark.parametrize("module", RANK_FUNCTIONS, ids=lambda module: module.__name__)
def test_tuned_settings_apply_unless_a_field_is_set(module, tuned):
    rank_texts = RANK_FUNCTIONS[module]
    adapter = module.ResiftReranker(model=tuned.info.model)
    assert rank_texts(adapter, SCORES) == approximate_hits(
        tuned.rerank("tea", TEXTS, first_stage_scores=SCORES)
    )
    with pytest.raises(ResiftError, match="needs first_stage_scores"):
        rank_texts(adapter, [None] * 5)
    overrides = {"depth": 2, "fuse_weight": 0, "min_score": 1e-9}
    for name, value in overrides.items():
        setattr(adapter, name, value)
    assert rank_texts(adapter, [None] * 5) == approximate_hits(tuned.rerank("tea", TEXTS, **overrides))


def test_distances_are_refused_only_if_they_would_be_used(adapter_kwargs):
    distances = [0.1, 0.2, 0.3, 0.5, 0.8]
    adapter = langchain.ResiftReranker(**adapter_kwargs)
    assert len(rank_langchain(adapter, distances)) == 5
    adapter.depth = 2
    with pytest.raises(ResiftError, match=r"rise from 0\.1 to 0\.8.*Negate"):
        rank_langchain(adapter, distances)
    with pytest.raises(ResiftError, match="Negate"):
        adapter.compress_documents([Document("kite", metadata={"score": score}) for score in (1, 2)], "tea")
    adapter.score_key = "absent"
    assert {text for text, _ in rank_langchain(adapter, distances)[:2]} == set(TEXTS[:2])
