"""How `Reranker` applies ranking settings, whether they are tuned or explicit."""

import json
import math
import pickle
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import zscore
from tiny import WORDS, save_tiny_model
from tuned_model import save_tuned_copy

import resift
from resift import Reranker, ResiftError
from resift.pipeline.demo import COLLECTION
from resift.ranking.settings import RankingSettings
from resift.ranking.tuned import SETTINGS_FILE

TEXTS = ["red kite", "green tea", "salt bread", "north wind", "stone lamp"]
SCORES = [0.5, 9.0, -2.0, 3.0, 2.5]
TOP_3 = [1, 3, 4]


@pytest.fixture(scope="module")
def reranker(tiny_model):
    return Reranker(tiny_model, precision="fp32")


@pytest.fixture(scope="module")
def tuned(reranker, tmp_path_factory):
    return Reranker(save_tuned_copy(reranker, tmp_path_factory.mktemp("tuned"), depth=3, fuse_weight=0.4))


def get_indices(hits):
    return [hit.index for hit in hits]


def test_the_top_candidates_are_fused_and_the_rest_follow_unscored(reranker, tuned):
    logits = reranker.logits(("tea", TEXTS[index]) for index in TOP_3).astype(float)
    fused = logits.mean() + logits.std() * (0.6 * zscore(logits) + 0.4 * zscore([9, 3, 2.5]))
    hits = tuned.rerank("tea", TEXTS, first_stage_scores=np.array(SCORES, np.float32))
    assert get_indices(hits) == [*np.take(TOP_3, np.argsort(-fused)), 0, 2]
    assert [hit.text for hit in hits] == [TEXTS[hit.index] for hit in hits]
    assert [hit.logit for hit in hits[:3]] == pytest.approx(sorted(fused, reverse=True), abs=1e-5)
    assert [hit.score for hit in hits] == pytest.approx([expit(hit.logit) for hit in hits])
    assert [(hit.scored, hit.score, hit.span) for hit in hits[3:]] == [(False, 0, (0, 0))] * 2
    assert json.dumps(list(map(asdict, hits)), allow_nan=False)
    assert tuned.rerank("tea", TEXTS, 4, first_stage_scores=SCORES) == hits[:4]
    assert tuned.rerank("tea", TEXTS, min_score=hits[1].score, first_stage_scores=SCORES) == hits[:2]
    assert reranker.rerank("tea", TEXTS, first_stage_scores=SCORES, depth=3, fuse_weight=0.4) == hits
    assert pickle.loads(pickle.dumps(tuned)).rerank("tea", TEXTS, first_stage_scores=SCORES) == hits


def test_rerank_many_takes_scores_with_each_query(tuned):
    rankings = tuned.rerank_many([("tea", TEXTS, SCORES), ("kite", []), ("kite", TEXTS[:1], [1])])
    expected = get_indices(tuned.rerank("tea", TEXTS, first_stage_scores=SCORES))
    assert list(map(get_indices, rankings)) == [expected, [], [0]]


def test_explicit_arguments_override_tuned_settings(reranker, tuned):
    assert tuned.rerank("tea", TEXTS, depth=5, fuse_weight=0) == reranker.rerank("tea", TEXTS)
    assert get_indices(tuned.rerank("tea", TEXTS, fuse_weight=0))[3:] == [3, 4]
    assert get_indices(tuned.rerank("tea", TEXTS, depth=0, first_stage_scores=SCORES)) == [1, 3, 4, 0, 2]


@pytest.mark.parametrize(
    ("tuned_settings", "arguments", "expected"),
    [
        ({"fuse_weight": 0.3}, {"cascade": True, "top_k": 2}, {"cascade": True, "top_k": 2}),
        ({"cascade": True, "top_k": 5}, {"fuse_weight": 0.3}, {"fuse_weight": 0.3}),
        ({"cascade": True, "top_k": 5}, {"cascade": False}, {}),
        ({"min_score": 0.2}, {"depth": 0}, {"depth": 0}),
        ({"min_score": 0.2}, {"min_score": 0}, {"min_score": 0}),
    ],
)
def test_a_tuned_setting_yields_to_a_conflicting_argument(tuned_settings, arguments, expected):
    assert RankingSettings(**tuned_settings).override(**arguments) == RankingSettings(**expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, r"fuse_weight=0\.4 needs first_stage_scores.*fuse_weight=0"),
        ({"first_stage_scores": SCORES[:2]}, "2 values for 5 passages"),
        ({"first_stage_scores": [1, 2, math.nan, 4, 5]}, r"first_stage_scores\[2\] is nan"),
        ({"first_stage_scores": [1, None, 3, 4, 5]}, r"first_stage_scores\[1\] is None"),
        ({"first_stage_scores": dict(enumerate(SCORES))}, "must be a list"),
        ({"fuse_weight": 1.5}, r"fuse_weight=1\.5"),
        ({"depth": -1}, "depth=-1"),
        ({"depth": 0, "min_score": 0.5}, "would remove every passage"),
        ({"cascade": True, "fuse_weight": 0.5, "top_k": 1}, "cascade"),
    ],
)
def test_bad_arguments_are_refused(tuned, arguments, message):
    with pytest.raises(ResiftError, match=message):
        tuned.rerank("tea", TEXTS, **arguments)


def test_an_untuned_model_does_not_ignore_first_stage_scores(reranker):
    with pytest.raises(ResiftError, match=r"would be ignored.*fuse_weight"):
        reranker.rerank("tea", TEXTS, first_stage_scores=SCORES)


def test_the_tuned_cascade_applies_only_under_the_tuned_options(reranker, tmp_path, caplog):
    save_tuned_copy(reranker, tmp_path, {"max_length": 64}, cascade=True, top_k=5)
    texts = [f"{first} {second}" for first in WORDS[:6] for second in WORDS[6:11]]
    expected = get_indices(reranker.rerank("tea", texts))
    tuned = Reranker(tmp_path)
    hits = tuned.rerank("tea", texts)
    assert hits == tuned.rerank("tea", texts, 5, cascade=True)
    assert get_indices(hits) != expected[:5]
    assert get_indices(tuned.rerank("tea", texts, cascade=False)) == expected
    assert "max_length" not in caplog.text
    assert get_indices(Reranker(tmp_path, max_length=32).rerank("tea", texts)) == expected
    assert "max_length" in caplog.text


def test_workers_use_the_tuned_options(reranker, tmp_path):
    save_tuned_copy(reranker, tmp_path, {"max_length": 24}, depth=1)
    with ProcessPoolExecutor(1) as executor:
        result = resift.run(COLLECTION, model=tmp_path, executor=executor)
    assert (result.settings.model["max_length"], result.settings.depth) == (24, 1)


def test_settings_of_other_weights_are_refused(reranker, tmp_path):
    save_tuned_copy(reranker, tmp_path, depth=1)
    save_tiny_model(tmp_path, "bert", num_hidden_layers=1)
    with pytest.raises(ResiftError, match=r"has changed since it was tuned.*tuned\.json"):
        Reranker(tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "format version 2.*Upgrade resift"),
        ('"version": 1,', "", "invalid.*version"),
        ('"depth": 1', '"depth": ', "invalid.*JSONDecodeError"),
        ('"depth": 1', '"dept": 1', "invalid.*dept"),
        ('"min_score": null', '"min_score": 7', "invalid.*min_score=7"),
        ('"precision": "fp32"', '"precision": "fp64"', "invalid.*precision='fp64'"),
        ('"precision": "fp32"', '"model": "other"', "invalid.*model"),
    ],
)
def test_an_invalid_settings_file_is_refused(reranker, tmp_path, old, new, message):
    path = save_tuned_copy(reranker, tmp_path, depth=1) / SETTINGS_FILE
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ResiftError, match=rf"tuned\.json.*{message}"):
        Reranker(tmp_path)
