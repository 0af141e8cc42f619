"""The cascade: its scores against the full model's, its recall of the top k, and its entry points."""

import json
import shutil
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import WORDS, make_random_pairs, save_tiny_model
from toy import save_toy_collection
from typer.testing import CliRunner

import resift
from resift import Reranker, ResiftError
from resift.cascade.fitting import fit_cascade, record_query, select_exits
from resift.cascade.policy import Cascade, ExitRule
from resift.cascade.store import load_cascade
from resift.cli.app import app
from resift.data.trec import rank_passages, read_run
from resift.engines.native.engine import HiddenStates
from resift.engines.native.graph import Binding
from resift.engines.native.kernels.features import SUMMARY_COUNT, ProbeFeatures
from resift.engines.native.ops import TracingOps
from resift.hashing import stable_hash
from resift.inputs.sequences import PackedSequences

TEXTS = [text for _, text in make_random_pairs(range(60))]


def make_random_cascade(reranker, margin=0.0):
    """Random probes stop many candidates, including some of the true top k."""
    exits = select_exits(reranker.scorer.model.architecture.num_layers)
    probes = np.random.default_rng(0).normal(size=(len(exits), 4 * 32 + SUMMARY_COUNT + 1)).astype(np.float32)
    return Cascade("none", 20, 60, 0.95, exits, [ExitRule(5, [margin] * len(exits), 1, 1)], probes)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """A model whose layers change the residual little, so that probes are accurate; its data; its cascade."""

    def shrink_outputs(model):
        for name, weight in model.bert.encoder.named_parameters():
            if "output.dense" in name:
                weight.mul_(0.1)

    directory = save_tiny_model(
        tmp_path_factory.mktemp("model"), "bert", edit=shrink_outputs, num_hidden_layers=6
    )
    data = save_toy_collection(tmp_path_factory.mktemp("data"), {"dev": 300, "test": 30}, others=29, words=12)
    reranker = Reranker(directory, precision="fp32")
    return reranker, data, resift.calibrate(data, model=reranker, depth=30, keep=0.9)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("bert", {"precision": "int8", "engine": "native"}),
        ("bert", {"precision": "fp32", "engine": "native"}),
        ("electra", {"precision": "fp32", "engine": "openvino"}),
        ("roberta", {"precision": "fp32", "max_length": 40}),
        ("modernbert", {"precision": "fp32", "max_length": 24, "long": "mean"}),
    ],
)
def test_hits_have_the_scores_of_the_full_model(tmp_path, family, options):
    reranker = Reranker(save_tiny_model(tmp_path, family), **options)
    full = reranker.rerank("red kite", TEXTS)
    expected = {hit.index: (pytest.approx(hit.logit, abs=1e-4), hit.span) for hit in full}
    for margin, is_same in ((0, False), (np.inf, True)):
        hits = reranker.rerank("red kite", TEXTS, 5, cascade=make_random_cascade(reranker, margin))
        assert [(hit.logit, hit.span) for hit in hits] == [expected[hit.index] for hit in hits]
        assert len(hits) == 5
        assert ([hit.index for hit in hits] == [hit.index for hit in full[:5]]) is is_same


def test_edge_case_inputs_and_a_k_with_no_rule(tiny_model):
    reranker = Reranker(tiny_model, precision="fp32")
    cascade = make_random_cascade(reranker)
    assert reranker.rerank("tea", [], 3, cascade=cascade) == []
    assert len(reranker.rerank("", [*TEXTS, *TEXTS, " ", "\ud800"] * 3, 5, cascade=cascade)) == 5
    assert reranker.rerank("tea", TEXTS, 6, cascade=cascade) == reranker.rerank("tea", TEXTS, 6)
    native = Reranker(tiny_model, precision="fp32", engine="native")
    assert reranker.rerank("tea", TEXTS[:4], 5, cascade=cascade) == native.rerank("tea", TEXTS[:4], 5)
    on_torch = Reranker(tiny_model, precision="fp32", engine="torch")
    assert on_torch.rerank("tea", TEXTS, 5, cascade=True) == on_torch.rerank("tea", TEXTS, 5)


def test_probe_features_match_values_computed_on_paper(tiny_model):
    def trace_features(ops):
        operands = ops.add_input(2), Binding("query_ends", pooled=True)
        ops.add_output("features", ops.add_node(ProbeFeatures(2), operands, 8 + SUMMARY_COUNT, True))

    # [CLS], the query a b, [SEP], the passage a c, [SEP]. A longer sequence follows it.
    vectors = np.array([[9, 9], [1, 0], [0, 2], [7, 7], [3, 0], [3, 4], [5, 5]], np.float32)
    states = HiddenStates(vectors, np.tile(np.arange(7), 3))
    reranker = Reranker(tiny_model, precision="fp32", engine="native")
    engine = reranker.scorer.engine
    sequences = PackedSequences.from_lengths(np.int32([7, 14]))
    query_ends = np.int32([3, 5])
    function = engine.trace_function(trace_features, TracingOps)
    features, _ = function(sequences, engine.plan_batches(sequences), states, query_ends=query_ends)[
        "features"
    ]
    assert features[:8] == pytest.approx([9, 9, 3, 2, 0.5, 1, 0.5, 0.8])
    assert features[8:] == pytest.approx([0.9, 0.82, 0.7048, 0.3, 0.9, 0.6, 0.8, 1, 0.9])
    assert engine.run_blocks(sequences, query_ends, None, range(1))[1][:, -1] == pytest.approx(
        np.log([7, 14])
    )


def test_the_keep_fraction_holds_on_new_queries(fitted):
    reranker, data, cascade = fitted
    assert "(dev)" in cascade.data
    assert cascade.find_rule(5).kept >= 0.9
    assert cascade.find_rule(5).work < 0.85
    dev = resift.load(data, split="dev")
    held_out = replace(
        dev,
        queries={query_id: dev.queries[query_id] for query_id in sorted(dev.queries, key=stable_hash)[100:]},
    )
    full = resift.run(held_out, model=reranker, depth=30)
    cascaded = resift.run(held_out, model=reranker, depth=30, cascade=True, top_k=5)
    assert cascaded.work.pairs == full.work.pairs
    kept = [
        len({*rank_passages(hits)[:5]} & {*rank_passages(full.run[query_id])[:5]}) / 5
        for query_id, hits in cascaded.run.items()
    ]
    assert np.mean(kept) >= 0.9
    for query, hits in cascaded.run.items():
        stopped = [
            doc_id
            for doc_id in rank_passages(hits)
            if hits[doc_id] != pytest.approx(full.run[query][doc_id], abs=1e-4)
        ]
        assert rank_passages(hits)[len(hits) - len(stopped) :] == stopped
        assert stopped == [
            passage for passage in rank_passages(cascaded.first_stage[query]) if passage in stopped
        ]


def test_uninformative_features_give_no_rules(tiny_model):
    reranker = Reranker(tiny_model, precision="fp32")
    rng = np.random.default_rng(0)
    trace = record_query(reranker.scorer, "tea", TEXTS)
    traces = [replace(trace, logits=rng.permutation(trace.logits)) for _ in range(40)]
    cascade = fit_cascade(traces, 3, 0.95, "noise")
    assert cascade.rules == []
    assert "every layer runs" in str(cascade)


@given(st.lists(st.integers(1, 30_000), min_size=1, max_size=300), st.integers(2, 200))
def test_partitions_hold_each_candidate_once_and_stay_near_the_depth(token_counts, depth):
    partitions = Cascade("", 20, depth, 0.95, [], [], np.empty(0)).partition_candidates(
        np.array(token_counts)
    )
    assert sorted(np.concatenate(partitions)) == list(range(len(token_counts)))
    assert all(1 <= len(partition) <= 1.5 * depth + 1 for partition in partitions)


def test_an_unfitted_or_misused_cascade_raises_with_the_remedy(fitted, tiny_model):
    with pytest.raises(ResiftError, match=r"resift calibrate DATA --model \S+ --max-length 64 --long max$"):
        Reranker(tiny_model, max_length=64).rerank("tea", TEXTS, 5, cascade=True)
    reranker, data, _ = fitted
    with pytest.raises(ResiftError, match="top_k"):
        reranker.rerank("tea", TEXTS, cascade=True)
    with pytest.raises(ResiftError, match="every candidate's score"):
        resift.run(data, model=reranker, cascade=True, fuse=True)


def test_stopped_passages_that_were_truncated_are_counted(tiny_model):
    reranker = Reranker(tiny_model, precision="fp32", max_length=20, long="truncate")
    [scores] = reranker.score_queries([("tea", TEXTS)], 5, make_random_cascade(reranker))
    assert not scores.is_scored.all()
    assert scores.truncated.sum() == sum(hit.truncated for hit in reranker.rerank("tea", TEXTS)) > 5


def test_two_layers_have_one_exit_and_one_layer_has_none(fitted, tmp_path):
    one_layer, two_layers = (
        Reranker(save_tiny_model(tmp_path / str(count), "bert", num_hidden_layers=count), precision="fp32")
        for count in (1, 2)
    )
    assert resift.calibrate(fitted[1], model=two_layers, queries=20, depth=10).exits == [1]
    with pytest.raises(ResiftError, match="nothing to fit"):
        resift.calibrate(fitted[1], model=one_layer)


def test_a_run_warns_when_the_cascade_does_not_apply_or_has_seen_the_queries(fitted, caplog):
    reranker, data, _ = fitted
    assert resift.run(data, model=reranker, depth=5, cascade=True, top_k=60).settings.cascade is None
    assert "no rule for the top 60" in caplog.text
    resift.run(data, model=reranker, depth=2, cascade=True, top_k=5, split="dev")
    assert "fitted on these queries" in caplog.text
    with pytest.raises(ResiftError, match="Add --cascade"):
        resift.run(data, model=reranker, top_k=5)


def test_threads_share_a_cascade_from_its_first_call(tiny_model):
    reranker = Reranker(tiny_model, precision="fp32")
    rerank_query = partial(reranker.rerank, passages=TEXTS, top_k=5, cascade=make_random_cascade(reranker))
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(rerank_query, WORDS)) == list(map(rerank_query, WORDS))


def test_every_layer_runs_on_a_cpu_without_a_native_target(tiny_model, monkeypatch):
    monkeypatch.setattr("resift.engines.native.backend.find_host_target", lambda: None)
    reranker = Reranker(tiny_model, precision="fp32")
    for cascade in (True, make_random_cascade(reranker)):
        assert reranker.rerank("tea", TEXTS, 5, cascade=cascade) == reranker.rerank("tea", TEXTS, 5)


def test_too_few_queries_are_refused(toy, tiny_model):
    with pytest.raises(ResiftError, match="Only 12 dev queries"):
        resift.calibrate(toy, model=tiny_model)


def test_weights_that_change_under_a_loaded_model_are_not_mixed_in(tiny_model, tmp_path):
    reranker = Reranker(shutil.copytree(tiny_model, tmp_path / "model"), precision="fp32")
    save_tiny_model(tmp_path / "model", "bert", noise=0.3)
    with pytest.raises(ResiftError, match="has changed or gone"):
        reranker.rerank("tea", TEXTS, 5, cascade=make_random_cascade(reranker))


def test_the_commands_agree_with_python(fitted, tmp_path):
    def invoke_cli(*args, **kwargs):
        return CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False, **kwargs)

    reranker, data, cascade = fitted
    model = "--model", reranker.info.model, "--precision", "fp32"
    result = invoke_cli("calibrate", data, "--depth", 30, "--keep", 0.9, "--json", "--overwrite", *model)
    assert [rule["top_k"] for rule in json.loads(result.stdout)["rules"]] == [
        rule.top_k for rule in cascade.rules
    ]
    texts = [" ".join(np.random.default_rng(seed).choice(WORDS, 12)) for seed in range(30)]
    result = invoke_cli(
        "rerank", "101 code", "-", "-k", 3, "--cascade", "--json", *model, input="\n".join(texts)
    )
    hits = reranker.rerank("101 code", texts, 3, cascade=True)
    assert [hit["index"] for hit in json.loads(result.stdout)] == [hit.index for hit in hits]
    result = invoke_cli("run", data, "-o", tmp_path / "run", "--depth", 30, "--cascade", "-k", 5, *model)
    assert "The cascade found the top 5" in result.stdout
    expected = resift.run(data, model=reranker, depth=30, cascade=True, top_k=5).run
    assert {query_id: rank_passages(hits) for query_id, hits in read_run(tmp_path / "run").items()} == {
        query_id: rank_passages(hits) for query_id, hits in expected.items()
    }


def test_a_saved_cascade_serves_another_precision(fitted):
    reranker, _, cascade = fitted
    loaded = load_cascade(replace(reranker.info, precision="int8"))
    assert loaded.exits == cascade.exits
    assert np.allclose(loaded.probes, cascade.probes, atol=1e-3)


def test_minilm_keeps_its_top_ten_with_less_work(minilm, shared):
    reranker = Reranker(minilm, device="cpu")
    cascade = resift.calibrate(shared / "trec-dl-2020", model=reranker, queries=40, depth=50)
    assert cascade.find_rule(10).work < 0.75
    data = resift.load(shared / "trec-dl-2019")
    data = data.select_queries(list(data.queries)[::2])
    full, cascaded = (
        resift.run(data, model=reranker, depth=50, cascade=enabled).run for enabled in (False, True)
    )
    assert (
        np.mean(
            [
                len({*rank_passages(cascaded[query_id])[:10]} & {*rank_passages(full[query_id])[:10]}) / 10
                for query_id in full
            ]
        )
        >= 0.93
    )


def test_a_worker_with_its_own_cache_receives_the_cascade(fitted, tmp_path, monkeypatch):
    reranker, data, _ = fitted
    options = {"model": reranker, "depth": 30, "cascade": True, "top_k": 5}
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        with monkeypatch.context() as patch:
            patch.setenv("RESIFT_CACHE", str(tmp_path))
            pool.submit(int).result()  # Starts the worker.
        actual = resift.run(data, executor=pool, **options).run
    assert actual == {
        query_id: pytest.approx(hits, abs=1e-4) for query_id, hits in resift.run(data, **options).run.items()
    }


def test_another_model_refuses_a_cascade(fitted, tiny_model):
    reranker, _, _ = fitted
    with pytest.raises(ResiftError, match="another model"):
        Reranker(tiny_model, precision="fp32").rerank("tea", TEXTS, 3, cascade=reranker.cascade)
