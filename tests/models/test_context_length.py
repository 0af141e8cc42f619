"""The default `max_length` of a long-context model."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from tiny import compute_reference_outputs, make_random_pairs, save_tiny_model

from resift import Reranker
from resift.cascade.policy import Cascade
from resift.cascade.store import save_cascade
from resift.models.context_length import count_attention_work
from resift.models.loading import load_model
from resift.models.ops import AttentionConfig
from resift.models.options import ModelOptions


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [None, 3])
def test_attention_work_counts_the_unmasked_pairs(causal, window):
    config = AttentionConfig(2, 1, 8, window=window, causal=causal)
    expected = []
    for length in range(1, 10):
        distances = np.subtract.outer(np.arange(length), np.arange(length))
        mask = (abs(distances) <= (window or length)) & ((distances >= 0) | (not causal))
        expected.append(2 * 16 * mask.sum())
    architecture = SimpleNamespace(attention_configs=[config])
    assert count_attention_work(architecture, np.arange(1, 10)).tolist() == expected


def get_max_length(directory, **options):
    return load_model(ModelOptions(str(directory), **options)).max_length


def test_a_passage_is_read_in_one_pass_where_linear_layers_dominate(tmp_path):
    directory = save_tiny_model(tmp_path, "modernbert", intermediate_size=4096, noise=0.05)
    [pair] = make_random_pairs([700])
    reranker = Reranker(directory, precision="fp32")
    assert 768 <= reranker.info.max_length < 8192
    [hit] = reranker.rerank(pair[0], [pair[1]])
    assert hit.span == (0, len(pair[1]))
    assert hit.logit == pytest.approx(compute_reference_outputs(directory, [pair], 8192)[0, 0], abs=1e-4)

    save_cascade(
        Cascade("", 0, 0, 1, [], [], np.empty(0, np.float32)), replace(reranker.info, max_length=512)
    )
    assert reranker.rerank("tea", ["kite"], 1, cascade=True) == reranker.rerank("tea", ["kite"], 1)

    assert get_max_length(directory, max_length=512) == get_max_length(directory, long="truncate") == 512
    (directory / "sentence_bert_config.json").write_text('{"max_seq_length": 640}')
    assert get_max_length(directory) == 640
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"resift": {"max_length": 512}}))
    assert get_max_length(directory) == 512


def test_windows_are_kept_where_attention_dominates(tmp_path):
    assert get_max_length(save_tiny_model(tmp_path, "modernbert")) == 512
