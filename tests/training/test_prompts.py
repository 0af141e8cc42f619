"""A trained model keeps its prompt and its instruction, for resift and for sentence-transformers."""

import numpy as np
import pytest
from tiny import make_decoder_tokenizer, make_random_pairs, save_tiny_language_model, save_tiny_model
from tiny_prompts import TEMPLATE, compute_cross_encoder_logits

from resift import Reranker, ResiftError
from resift.models.options import ModelOptions
from resift.training.export import export_baseline

PAIRS = make_random_pairs((0, 3, 20))


def test_training_keeps_a_builtin_prompt_and_the_instruction(train_tiny, tmp_path):
    start = save_tiny_language_model(tmp_path / "Qwen3-Reranker", "qwen3", num_hidden_layers=1, noise=0.05)
    output = tmp_path / "trained"
    result = train_tiny(
        output,
        model=start,
        instruction="red kite",
        max_length=384,
        num_queries=4,
        epochs=1,
        dev_depth=3,
        precision="fp32",
    )
    assert result.settings["instruction"] == "red kite"
    reranker = Reranker(output, precision="fp32")
    assert reranker.info.prompt_settings == {"prompt": "qwen3-reranker", "instruction": "red kite"}
    np.testing.assert_allclose(reranker.logits(PAIRS), compute_cross_encoder_logits(output, PAIRS), atol=1e-4)


@pytest.mark.parametrize("prompt", [None, "qwen3-reranker"])
def test_an_exported_classifier_scores_as_before(tmp_path, prompt):
    tokenizer = make_decoder_tokenizer()
    tokenizer.chat_template = TEMPLATE
    start = save_tiny_model(tmp_path / "start", "qwen3", tokenizer=tokenizer)
    export_baseline(ModelOptions(str(start), prompt=prompt), output := tmp_path / "exported", 0)
    expected = Reranker(start, precision="fp32", prompt=prompt).logits(PAIRS)
    np.testing.assert_allclose(Reranker(output, precision="fp32").logits(PAIRS), expected, atol=1e-4)
    np.testing.assert_allclose(compute_cross_encoder_logits(output, PAIRS), expected, atol=1e-4)


def test_training_rejects_an_instruction_that_the_model_cannot_take(train_tiny, tmp_path):
    with pytest.raises(ResiftError, match="no slot for an instruction"):
        train_tiny(tmp_path / "trained", instruction="red kite")
