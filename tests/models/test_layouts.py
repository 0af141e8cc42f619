"""Checkpoints in the layouts of jina-reranker-v2 and gte-multilingual-reranker run without their code."""

import numpy as np
import pytest
from tiny import compute_reference_outputs, make_random_pairs, save_custom_code_model, update_config
from tiny_prompts import compute_cross_encoder_logits

from resift import Reranker, ResiftError
from resift.models.options import ModelOptions
from resift.training.export import export_baseline

PAIRS = make_random_pairs()


@pytest.fixture(scope="module", params=["jina", "gte"])
def case(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param)
    reference = save_custom_code_model(directory, request.param)
    return directory, compute_reference_outputs(directory, PAIRS, model=reference)[:, 0]


@pytest.mark.parametrize("engine", ["native", "openvino", "torch", "transformers"])
def test_layout_matches_the_transformers_model_that_it_was_renamed_from(case, engine):
    directory, expected = case
    reranker = Reranker(directory, engine=engine, device="cpu", precision="fp32")
    assert expected.std() > 0.01
    np.testing.assert_allclose(reranker.logits(PAIRS), expected, atol=1e-4)
    np.testing.assert_allclose([reranker.logits([pair])[0] for pair in PAIRS], expected, atol=1e-4)


def test_training_exports_a_model_that_needs_no_custom_code(case, tmp_path):
    directory, expected = case
    assert not export_baseline(ModelOptions(str(directory)), tmp_path, 0).new_head
    assert "auto_map" not in (tmp_path / "config.json").read_text()
    np.testing.assert_allclose(compute_cross_encoder_logits(tmp_path, PAIRS), expected, atol=1e-4)
    reranker = Reranker(tmp_path, engine="torch", device="cpu", precision="fp32")
    np.testing.assert_allclose(reranker.logits(PAIRS), expected, atol=1e-4)


def test_jina_positions_start_after_the_padding_id(tmp_path):
    save_custom_code_model(tmp_path, "jina")
    with pytest.raises(ResiftError, match="512 tokens"):
        Reranker(tmp_path, max_length=513)


@pytest.mark.parametrize(
    ("layout", "changes"),
    [
        ("jina", {"position_embedding_type": "rotary"}),
        ("jina", {"lora_adaptations": ["retrieval"]}),
        ("jina", {"auto_map": {"AutoModelForSequenceClassification": "modeling.Other"}}),
        ("gte", {"logn_attention_scale": True}),
        ("gte", {"layer_norm_type": "rms_norm"}),
        ("gte", {"rope_scaling": {"type": "ntk", "factor": 8.0, "mixed_b": 0.625}}),
    ],
)
def test_another_variant_of_the_custom_code_is_refused(tmp_path, layout, changes):
    save_custom_code_model(tmp_path, layout)
    update_config(tmp_path, **changes)
    with pytest.raises(ResiftError, match="code from its repository"):
        Reranker(tmp_path)
