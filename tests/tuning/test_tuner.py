"""`tune` on a real tiny model. Labels follow from its logits, and latency from the number of pairs."""

import csv
import json
import math
import random
from collections import Counter
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
from scipy.stats import zscore
from tiny import WORDS, save_tiny_language_model, save_tiny_model

import resift
from resift import Reranker, ResiftError
from resift.cascade.policy import ExitRule
from resift.pipeline import calibration, scoring
from resift.ranking.settings import RankingSettings
from resift.ranking.tuned import SETTINGS_FILE
from resift.tuning import latency
from resift.tuning.trials import _has_only_ranks

pytest.importorskip("ir_measures")

DEV_COUNT = 50
TEST_COUNT = 12
PASSAGE_COUNT = 20
FIRST_STAGE_SCORES = [30 / (rank + 8) for rank in range(1, PASSAGE_COUNT + 1)]


def find_best_of_top_10(logits):
    return int(logits[:10].argmax())


def find_best_fused(logits):
    return int((zscore(logits) + zscore(FIRST_STAGE_SCORES)).argmax())


def find_first(logits):
    return 0


@pytest.fixture(scope="module")
def reranker(tiny_model):
    return Reranker(tiny_model, precision="fp32", max_length=48)


@pytest.fixture(scope="module")
def queries(reranker):
    """Each query's passages in first-stage order, and their logits."""
    rng = random.Random(0)
    passages = {
        f"tea {number}": [" ".join([*rng.choices(WORDS, k=4), str(rank)]) for rank in range(PASSAGE_COUNT)]
        for number in range(DEV_COUNT + TEST_COUNT)
    }
    logits = reranker.logits((query, text) for query, texts in passages.items() for text in texts)
    return dict(
        zip(passages, zip(passages.values(), logits.reshape(-1, PASSAGE_COUNT), strict=True), strict=True)
    )


@pytest.fixture(autouse=True)
def injected_latency(monkeypatch):
    """A pair takes 1 ms, or half of that with the cascade."""

    def compute_latency(reranker, task, settings, cascade):
        return len(list(task.passages)[: settings.depth]) * (0.5 if cascade else 1)

    monkeypatch.setattr(latency, "time_query", compute_latency)


@pytest.fixture
def write_table(queries, tmp_path):
    """`find_answer` gives the index of a query's relevant passage, from its logits."""

    def write_rows(find_answer, columns=("score", "split"), inverted_queries=(), query_count=None):
        with (tmp_path / "pairs.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, ["query", "passage", "label", *columns], extrasaction="ignore")
            writer.writeheader()
            for number, (query, (texts, logits)) in enumerate(list(queries.items())[:query_count]):
                answer = find_answer(logits)
                writer.writerows(
                    {
                        "query": query,
                        "passage": text,
                        "label": int((index == answer) != (query in inverted_queries)),
                        "score": FIRST_STAGE_SCORES[index],
                        "rank": index + 1,
                        "split": "dev" if number < DEV_COUNT else "test",
                    }
                    for index, text in enumerate(texts)
                )
        return tmp_path / "pairs.csv"

    return write_rows


@pytest.fixture
def run_tune(reranker, tmp_path):
    def call_tune(table, **options):
        defaults = {
            "model": reranker,
            "cascade": False,
            "fusion": "none",
            "min_recall": 0.8,
            "overwrite": True,
        }
        return resift.tune(table, tmp_path / "tuned", **defaults | options)

    return call_tune


def test_the_tuned_model_reproduces_the_reported_measures(write_table, run_tune, queries, tmp_path):
    table = write_table(find_best_fused)
    result = run_tune(table, fusion="scores", report=tmp_path / "report.html")
    settings = result.settings
    assert (settings.fuse_by, 0.3 <= settings.fuse_weight <= 0.7, settings.min_score > 0) == (
        "scores",
        True,
        True,
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["pairs.csv", "report.html", "tuned"]
    assert "Each call needs first_stage_scores" in (tmp_path / "report.html").read_text()

    tuned = Reranker(tmp_path / "tuned")
    assert (tuned.settings, tuned.info.max_length, tuned.info.precision) == (settings, 48, "fp32")
    relevance = [
        [
            hit.index == find_best_fused(logits)
            for hit in tuned.rerank(query, texts, 10, first_stage_scores=FIRST_STAGE_SCORES)
        ]
        for query, (texts, logits) in list(queries.items())[DEV_COUNT:]
    ]
    found_count = sum(map(sum, relevance))
    assert result.thresholds[1].precision == found_count / sum(map(len, relevance))
    assert result.thresholds[1].recall == found_count / TEST_COUNT
    ndcg = sum(1 / math.log2(row.index(True) + 2) for row in relevance if any(row)) / TEST_COUNT
    assert result.comparison.means["tuned"] == {"nDCG@10": pytest.approx(ndcg)}
    assert resift.run(table, model=tmp_path / "tuned").comparison.means["filtered"][
        "nDCG@10"
    ] == pytest.approx(ndcg)


@pytest.mark.parametrize("columns", [("score", "split"), ("score",)], ids=["dev", "held-out"])
def test_test_labels_cannot_change_the_selection(write_table, run_tune, tmp_path, columns):
    table = write_table(find_best_fused, columns)
    first = run_tune(table, fusion="scores", budget_ms=25)
    stored_settings = (tmp_path / "tuned" / SETTINGS_FILE).read_bytes()
    assert first.settings.fuse_weight and first.settings.min_score

    texts = resift.load(table).queries
    reported_queries = {texts[query_id] for query_id in first.comparison.queries}
    second = run_tune(write_table(find_best_fused, columns, reported_queries), fusion="scores", budget_ms=25)
    assert second.comparison.means != first.comparison.means
    assert second.to_dict()["trials"] == first.to_dict()["trials"]
    assert (tmp_path / "tuned" / SETTINGS_FILE).read_bytes() == stored_settings


def test_run_does_not_measure_the_held_out_queries_that_tuned_the_model(write_table, run_tune, tmp_path):
    table = write_table(find_best_of_top_10, ["rank"], query_count=20)
    result = run_tune(table)
    assert (result.tuning_source, len(result.tuning_queries)) == ("held-out", 10)
    assert "Too few queries" in str(result)
    rerun = resift.run(table, model=tmp_path / "tuned")
    assert set(rerun.seen_queries) == set(result.tuning_queries)
    assert rerun.comparison.queries == result.comparison.queries


@pytest.mark.parametrize(
    ("budget_ms", "expected_depth", "expected_trials"),
    [(None, 10, [0, 5, 10, 20]), (11.1, 10, [0, 5, 10, 20]), (10.9, 5, [0, 5, 10]), (5, 0, [0, 5])],
)
def test_the_depth_is_the_best_that_fits_the_budget_with_its_margin(
    write_table, run_tune, budget_ms, expected_depth, expected_trials
):
    result = run_tune(write_table(find_best_of_top_10), budget_ms=budget_ms)
    assert (result.settings.depth, result.selected.p95_ms) == (expected_depth, expected_depth)
    assert [trial.settings.depth for trial in result.trials] == expected_trials
    assert ("No model fits the budget" in str(result)) == (expected_depth == 0)
    assert "Too few queries" not in str(result)


def test_a_setting_that_is_slower_when_it_is_timed_again_is_rejected(write_table, run_tune, monkeypatch):
    call_numbers = count()

    def compute_latency(reranker, task, settings, cascade):
        """4% of the calls are three times slower. That is under 5%, but within the sampling error."""
        return settings.depth * (3 if next(call_numbers) % 25 == 0 else 1)

    monkeypatch.setattr(latency, "time_query", compute_latency)
    result = run_tune(write_table(find_best_of_top_10), budget_ms=25)
    assert result.settings.depth == 5
    assert [trial.fits_budget for trial in result.trials] == [True, True, False, False]


def test_no_reranking_keeps_the_first_stage_order(write_table, run_tune, tmp_path):
    table = write_table(find_first)
    result = run_tune(table, fusion="scores", report=tmp_path / "report.html")
    assert result.settings == RankingSettings(depth=0)
    assert "Selected: no re-ranking." in str(result)
    assert result.to_dict()["means"] == {"first stage": {"nDCG@10": 1}}
    hits = Reranker(tmp_path / "tuned").rerank("tea", ["kite", "tea", "lamp"])
    assert [(hit.index, hit.scored) for hit in hits] == [(0, False), (1, False), (2, False)]
    rerun = resift.run(
        table, tmp_path / "out.trec", model=tmp_path / "tuned", report=tmp_path / "report.html"
    )
    assert (rerun.work.pairs, rerun.comparison.means["re-ranked"]["nDCG@10"]) == (0, 1)


def test_ranks_are_fused_by_position(write_table, run_tune, queries, tmp_path):
    def find_answer(logits):
        return int((zscore(logits) - zscore(range(PASSAGE_COUNT))).argmax())

    from_ranks = run_tune(write_table(find_answer, ("rank", "split")), fusion="scores")
    from_scores = run_tune(write_table(find_answer), fusion="ranks")
    assert from_ranks.settings == from_scores.settings
    assert (from_ranks.settings.fuse_by, from_ranks.settings.fuse_weight > 0) == ("ranks", True)
    tuned = Reranker(tmp_path / "tuned")
    query, (texts, _) = next(iter(queries.items()))
    assert tuned.rerank(query, texts) == tuned.rerank(query, texts, first_stage_scores=FIRST_STAGE_SCORES)


def test_the_better_model_is_copied_and_each_pair_is_scored_once(
    write_table, run_tune, reranker, tmp_path, monkeypatch
):
    other_model = save_tiny_model(tmp_path / "other", "bert", num_hidden_layers=1)
    table = write_table(find_best_of_top_10)
    pair_counts = Counter()
    score_chunk = scoring.score_chunk

    def count_pairs(scorer, tasks, cascade_request):
        if scorer is reranker and len(tasks[0].passages) == 10 and "interrupted" not in pair_counts:
            pair_counts["interrupted"] = 1
            raise KeyboardInterrupt
        pair_counts.update((scorer.info.model, task.query, key) for task in tasks for key in task.passages)
        return score_chunk(scorer, tasks, cascade_request)

    monkeypatch.setattr(scoring, "score_chunk", count_pairs)
    with pytest.raises(KeyboardInterrupt):
        run_tune(table, model=[other_model, reranker])
    assert not (tmp_path / "tuned").exists()
    result = run_tune(table, model=[other_model, reranker])
    assert result.model == reranker.info.model
    assert Reranker(tmp_path / "tuned").info.fingerprint == reranker.info.fingerprint
    assert set(pair_counts.values()) == {1}
    assert len(pair_counts) == 1 + 2 * DEV_COUNT * PASSAGE_COUNT + TEST_COUNT * 10


def test_the_cascade_brings_a_greater_depth_within_the_budget(
    write_table, run_tune, reranker, queries, tmp_path, monkeypatch
):
    if not calibration.can_stop_early(reranker):
        pytest.skip("The native engine does not support this CPU.")
    fit_to_tasks = calibration.fit_to_tasks

    def fit_with_wide_margins(*args):
        """No margin is safe for a random model."""
        cascade = fit_to_tasks(*args)
        return replace(cascade, rules=[ExitRule(3, [1e3] * len(cascade.exits), 1, 0.5)])

    monkeypatch.setattr(calibration, "fit_to_tasks", fit_with_wide_margins)
    result = run_tune(write_table(np.argmax), cascade=True, top_k=3, budget_ms=12, min_recall=1)
    assert result.settings == RankingSettings(depth=20, cascade=True, top_k=3)
    assert result.comparison.means["tuned"] == {"nDCG@10": 1}
    tuned = Reranker(tmp_path / "tuned")
    query, (texts, logits) = next(iter(queries.items()))
    assert tuned.cascade.queries == DEV_COUNT
    assert [hit.index for hit in tuned.rerank(query, texts)] == np.argsort(-logits)[:3].tolist()


def test_candidates_with_no_order_are_all_scored(write_table, run_tune):
    table = write_table(find_first, [], query_count=8)
    result = run_tune(table, fusion="scores", max_depth=5)
    assert [trial.settings for trial in result.trials] == [RankingSettings()]
    assert "BM25 order" in str(result)
    with pytest.raises(ResiftError, match=r"budget_ms=10 .* 20\.0 ms.* rank column"):
        run_tune(table, budget_ms=10)


def test_a_tuned_model_is_replaced_only_with_overwrite_and_no_foreign_file(write_table, run_tune, tmp_path):
    table = write_table(find_first, ["rank"], query_count=2)
    run_tune(table)
    with pytest.raises(ResiftError, match=r"holds a tuned model.*--overwrite"):
        run_tune(table, overwrite=False)
    with pytest.raises(ResiftError, match="contains the input"):
        run_tune(table, model=tmp_path / "tuned")
    (tmp_path / "tuned/notes.txt").write_text("mine")
    with pytest.raises(ResiftError, match=r"notes\.txt .* would be lost"):
        run_tune(table)
    assert json.loads((tmp_path / "tuned" / SETTINGS_FILE).read_text())["version"] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget_ms": 0}, "budget_ms=0"),
        ({"budget_ms": math.nan}, "budget_ms=nan"),
        ({"max_depth": 0}, "max_depth=0"),
        ({"top_k": None}, "top_k=None"),
        ({"measure": "nope"}, "'nope' is unknown"),
        ({"measure": ["AP", "RR"]}, "one measure"),
        ({"fusion": "rrf"}, "fusion='rrf'"),
        ({"min_recall": 0}, "min_recall=0"),
        ({"model": []}, "empty list"),
        ({"report": "tuned/report.html"}, "inside output"),
        ({"output": "."}, "working directory"),
        ({"output": "pairs.csv"}, "not a directory"),
        ({"data": "unjudged.csv"}, "needs judgments"),
    ],
)
def test_bad_input_is_refused_before_a_model_loads(write_table, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    write_table(find_first, ["rank"], query_count=2)
    (tmp_path / "unjudged.csv").write_text("query,passage,rank\ntea,green tea,1\n")
    with pytest.raises(ResiftError, match=message):
        resift.tune(**{"data": "pairs.csv", "output": "tuned", "model": "./absent"} | options)
    assert not (tmp_path / "tuned").exists()


@pytest.mark.parametrize(
    ("scores", "expected"),
    [([-1, -2, -5], True), ([1000, 999, 998], True), ([12, 9, 8], False), ([-0.1, -0.2, -0.4], False)],
)
def test_scores_that_are_only_ranks_are_recognized(scores, expected):
    assert _has_only_ranks({"q": dict(zip("abc", scores, strict=True))}) is expected


def test_a_prompt_that_the_model_name_selected_is_stored(write_table, run_tune, tmp_path):
    directory = save_tiny_language_model(tmp_path / "Qwen3-Reranker", "qwen3", num_hidden_layers=1)
    source = Reranker(directory, precision="fp32", instruction="the north wind")
    run_tune(write_table(find_first, ["rank"], query_count=2), model=source, max_depth=1)
    pairs = [("tea", "green tea"), ("tea", "red kite")]
    assert Reranker(tmp_path / "tuned").logits(pairs) == pytest.approx(source.logits(pairs), abs=1e-5)
