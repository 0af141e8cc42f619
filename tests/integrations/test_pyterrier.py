import pandas as pd
import pyterrier as pt
import pytest

from resift.integrations.pyterrier import ResiftReranker

TOPICS = pd.DataFrame({"qid": ["2", "1"], "query": ["tea", "kite"]})
TEXTS = ["red kite", "green tea", "salt"]
RESULTS = pd.DataFrame(
    [
        {"qid": qid, "query": query, "docno": str(rank), "text": text, "score": -rank, "rank": rank}
        for rank, text in enumerate(TEXTS)
        for qid, query in TOPICS.itertuples(index=False)
    ],
    index=[7] * 6,
)


@pytest.fixture(scope="module")
def adapter(adapter_kwargs):
    return ResiftReranker(**adapter_kwargs)


def test_it_sorts_each_query_and_ranks_from_zero(adapter, reranker):
    inputs = RESULTS.copy()
    assert list(adapter(inputs)[["qid", "docno", "rank", "score"]].itertuples(index=False, name=None)) == [
        (qid, str(hit.index), rank, pytest.approx(hit.logit, abs=1e-5))
        for qid, query in TOPICS.itertuples(index=False)
        for rank, hit in enumerate(reranker.rerank(query, TEXTS))
    ]
    assert inputs.equals(RESULTS)


def test_in_an_experiment(adapter, reranker):
    second = [str(reranker.rerank(query, TEXTS)[1].index) for query in TOPICS["query"]]
    qrels = pd.DataFrame({"qid": TOPICS["qid"], "docno": second, "label": 1})
    pipeline = pt.Transformer.from_df(RESULTS.drop(columns="query")) >> adapter
    assert pt.Experiment([pipeline], TOPICS, qrels, ["recip_rank"])["recip_rank"].tolist() == [0.5]


def test_an_empty_frame_and_one_without_text(adapter):
    empty = adapter(RESULTS.iloc[:0].drop(columns=["score", "rank"]))
    assert (len(empty), set(empty.columns)) == (0, set(RESULTS.columns))
    with pytest.raises(pt.validate.InputValidationError, match="text"):
        adapter(RESULTS.drop(columns="text"))


@pytest.mark.parametrize("dtype", [object, "str", "string", "category"])
def test_a_missing_passage_is_ranked_as_empty_text(adapter, dtype):
    texts = pd.Series([None, "red kite", float("nan"), pd.NA, "salt", "tea"], dtype=dtype).array
    ranked = adapter(RESULTS.assign(text=texts))
    expected = adapter(RESULTS.assign(text=["", "red kite", "", "", "salt", "tea"]))
    assert ranked.drop(columns="text").equals(expected.drop(columns="text"))
    assert ranked["text"].isna().sum() == 3


def test_top_k_equals_a_rank_cutoff(adapter, adapter_kwargs):
    expected = (adapter % 2)(RESULTS).reset_index(drop=True)
    pd.testing.assert_frame_equal(ResiftReranker(**adapter_kwargs, top_k=2)(RESULTS), expected)
