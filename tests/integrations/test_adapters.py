"""Behavior common to all adapters: copies, reassigned fields, missing text and the cascade."""

import copy
import math
import pickle
import shutil

import haystack
import pandas as pd
import pyterrier as pt
import pytest
from langchain_core.documents import Document
from llama_index.core.schema import NodeWithScore, TextNode
from random_cascade import save_random_cascade
from scipy.special import expit
from tiny import make_random_pairs, save_tiny_model
from tiny_prompts import save_tiny_cross_encoder

from resift import Reranker, ResiftError
from resift.integrations import haystack as haystack_adapter
from resift.integrations import langchain, llama_index, pyterrier

QUERY = "tea"
TEXTS = ["red kite", "the green tea of the north and the salt of the river"]


def score_langchain(adapter, texts):
    documents = [Document("").model_copy(update={"page_content": text}) for text in texts]
    return [document.metadata["relevance_score"] for document in adapter.compress_documents(documents, QUERY)]


def score_llama_index(adapter, texts):
    nodes = [NodeWithScore(node=TextNode().model_copy(update={"text": text})) for text in texts]
    return [node.score for node in adapter.postprocess_nodes(nodes, query_str=QUERY)]


def score_haystack(adapter, texts):
    # Haystack itself rejects NaN as content.
    contents = [text if isinstance(text, str) else None for text in texts]
    documents = [haystack.Document(id=str(index), content=text) for index, text in enumerate(contents)]
    return [document.score for document in adapter.run(QUERY, documents)["documents"]]


def score_pyterrier(adapter, texts):
    frame = pd.DataFrame({"qid": "1", "query": QUERY, "docno": map(str, range(len(texts))), "text": texts})
    return expit(adapter(frame)["score"]).tolist()


SCORE_FUNCTIONS = {
    langchain: score_langchain,
    llama_index: score_llama_index,
    haystack_adapter: score_haystack,
    pyterrier: score_pyterrier,
}
TOP_K_FIELDS = {langchain: "top_n", llama_index: "top_n", haystack_adapter: "top_k", pyterrier: "top_k"}
for_each_adapter = pytest.mark.parametrize("module", SCORE_FUNCTIONS, ids=lambda module: module.__name__)


@pytest.fixture(scope="module")
def other_reranker(tmp_path_factory):
    directory = save_tiny_model(tmp_path_factory.mktemp("other"), "bert", num_hidden_layers=1)
    return Reranker(directory, precision="fp32")


def compute_expected(reranker, texts=TEXTS, **kwargs):
    return pytest.approx([hit.score for hit in reranker.rerank(QUERY, texts, **kwargs)], abs=1e-5)


@for_each_adapter
def test_a_pickle_and_a_deep_copy_score_the_same(module, adapter_kwargs, reranker):
    adapter = module.ResiftReranker(**adapter_kwargs)
    score = SCORE_FUNCTIONS[module]
    assert score(adapter, TEXTS) == compute_expected(reranker)
    for duplicate in (copy.deepcopy(adapter), pickle.loads(pickle.dumps(adapter)), adapter):
        assert score(duplicate, TEXTS) == compute_expected(reranker)


@pytest.fixture(scope="module")
def prompted_reranker(tmp_path_factory):
    return Reranker(save_tiny_cross_encoder(tmp_path_factory.mktemp("prompted")), precision="fp32")


@for_each_adapter
def test_an_instruction_takes_effect_or_is_rejected(module, adapter_kwargs, prompted_reranker):
    model = prompted_reranker.info.model
    adapter = module.ResiftReranker(model=model, options={"precision": "fp32"}, instruction="red kite")
    score = SCORE_FUNCTIONS[module]
    assert score(adapter, TEXTS) == compute_expected(prompted_reranker, instruction="red kite")
    assert score(adapter, TEXTS) != compute_expected(prompted_reranker)
    with pytest.raises(ValueError, match="no slot"):
        score(module.ResiftReranker(**adapter_kwargs, instruction="red kite"), TEXTS)


@for_each_adapter
def test_an_assigned_model_or_option_takes_effect(module, adapter_kwargs, other_reranker):
    adapter = module.ResiftReranker(**copy.deepcopy(adapter_kwargs))
    score = SCORE_FUNCTIONS[module]
    assert score(adapter, TEXTS) != compute_expected(other_reranker)
    adapter.model = other_reranker.info.model
    assert score(adapter, TEXTS) == compute_expected(other_reranker)
    adapter.options["max_length"] = 8
    assert score(adapter, TEXTS) == compute_expected(Reranker(adapter.model, precision="fp32", max_length=8))


@pytest.mark.parametrize("module", [langchain, llama_index])
@pytest.mark.parametrize("deep", [False, True])
def test_model_copy_changes_only_the_copy(module, deep, adapter_kwargs, reranker, other_reranker):
    adapter = module.ResiftReranker(**adapter_kwargs)
    duplicate = adapter.model_copy(update={"model": other_reranker.info.model}, deep=deep)
    assert SCORE_FUNCTIONS[module](duplicate, TEXTS) == compute_expected(other_reranker)
    assert SCORE_FUNCTIONS[module](adapter, TEXTS) == compute_expected(reranker)


def test_set_parameter_takes_effect(adapter_kwargs, other_reranker):
    adapter = pyterrier.ResiftReranker(**adapter_kwargs)
    adapter.set_parameter("model", other_reranker.info.model)
    assert score_pyterrier(adapter, TEXTS) == compute_expected(other_reranker)


@for_each_adapter
def test_none_and_nan_are_empty_text(module, adapter_kwargs, reranker):
    scores = SCORE_FUNCTIONS[module](module.ResiftReranker(**adapter_kwargs), [None, "red kite", math.nan])
    assert scores == compute_expected(reranker, ["", "red kite", ""])


def serialize_and_restore(module, adapter):
    """By the framework's own mechanism."""
    if module is haystack_adapter:
        pipeline = haystack.Pipeline()
        pipeline.add_component("adapter", adapter)
        restored = haystack.Pipeline.loads(pipeline.dumps(), allowed_modules=[module.__name__])
        return restored.get_component("adapter")
    if module is llama_index:
        return module.ResiftReranker.from_json(adapter.to_json())
    if module is langchain:
        return module.ResiftReranker.model_validate_json(adapter.model_dump_json())
    return pt.inspect.transformer_apply_attributes(adapter)


@pytest.fixture(scope="module")
def cascade_reranker(tiny_model, tmp_path_factory):
    directory = shutil.copytree(tiny_model, tmp_path_factory.mktemp("cascade") / "model")
    reranker = Reranker(directory, precision="fp32")
    save_random_cascade(reranker)
    return reranker


@for_each_adapter
def test_the_cascade_is_used_and_serialized(module, adapter_kwargs, cascade_reranker):
    texts = [text for _, text in make_random_pairs(range(1, 60))]
    kwargs = adapter_kwargs | {"model": cascade_reranker.info.model, TOP_K_FIELDS[module]: 5}
    adapter = module.ResiftReranker(**kwargs, cascade=True)
    score = SCORE_FUNCTIONS[module]
    expected = compute_expected(cascade_reranker, texts, top_k=5, cascade=True)
    assert score(adapter, texts) == expected
    assert score(pickle.loads(pickle.dumps(adapter)), texts) == expected
    assert score(serialize_and_restore(module, adapter), texts) == expected
    assert score(adapter, []) == []
    adapter.cascade = False
    assert score(adapter, texts) == compute_expected(cascade_reranker, texts, top_k=5)
    assert score(adapter, texts) != expected


@for_each_adapter
def test_the_cascade_needs_a_cutoff_and_a_calibration(module, adapter_kwargs):
    score = SCORE_FUNCTIONS[module]
    # pydantic wraps the ResiftError of a constructor in its own ValueError.
    with pytest.raises(ValueError, match=f"Set {TOP_K_FIELDS[module]}"):
        score(module.ResiftReranker(**adapter_kwargs, cascade=True), TEXTS)
    with pytest.raises(ResiftError, match="resift calibrate"):
        score(module.ResiftReranker(**adapter_kwargs, cascade=True, **{TOP_K_FIELDS[module]: 1}), TEXTS)
