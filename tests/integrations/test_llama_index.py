import pytest
from llama_index.core import SummaryIndex
from llama_index.core.llms import MockLLM
from llama_index.core.schema import NodeWithScore, TextNode

from resift import ResiftError
from resift.integrations.llama_index import ResiftReranker

NODES = [
    TextNode(text="red kite", metadata={"title": "wind", "id": "7"}, excluded_embed_metadata_keys=["id"]),
    TextNode(text="green tea"),
    TextNode(text="salt"),
]
EMBED_TEXTS = ["title: wind\n\nred kite", "green tea", "salt"]


def test_in_a_query_engine(adapter_kwargs, reranker):
    engine = SummaryIndex(NODES).as_query_engine(
        llm=MockLLM(), node_postprocessors=[ResiftReranker(**adapter_kwargs)]
    )
    assert [(node.node_id, node.score) for node in engine.query("tea").source_nodes] == [
        (NODES[hit.index].node_id, pytest.approx(hit.score)) for hit in reranker.rerank("tea", EMBED_TEXTS)
    ]


def test_it_is_saved_and_loaded_and_does_not_mutate_its_input(adapter_kwargs, reranker):
    adapter = ResiftReranker.from_json(ResiftReranker(**adapter_kwargs, top_n=1).to_json())
    inputs = [NodeWithScore(node=node, score=5) for node in NODES]
    [best] = adapter.postprocess_nodes(inputs, query_str="tea")
    assert best.score == pytest.approx(reranker.rerank("tea", EMBED_TEXTS)[0].score)
    assert [node.score for node in inputs] == [5, 5, 5]


def test_no_nodes_and_no_query(adapter_kwargs):
    adapter = ResiftReranker(**adapter_kwargs)
    assert adapter.postprocess_nodes([], query_str="tea") == []
    with pytest.raises(ResiftError, match="needs a query"):
        adapter.postprocess_nodes([NodeWithScore(node=NODES[0])])
