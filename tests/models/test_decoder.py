"""The decoder's heads against sentence-transformers, and the settings that it reads."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder
from sentence_transformers.base.modules import Dense, Transformer
from sentence_transformers.sentence_transformer.modules import Pooling
from tiny import (
    compute_reference_outputs,
    make_random_pairs,
    save_tiny_language_model,
    save_tiny_model,
    update_config,
)
from tiny_prompts import compute_cross_encoder_logits, save_cross_encoder

from resift import Reranker, ResiftError
from resift.models.architectures import load_architecture
from resift.models.checkpoint import Checkpoint
from resift.models.loading import load_model
from resift.models.options import ModelOptions
from resift.sampling.groups import Group, Passage
from resift.training.export import export_baseline
from resift.training.module import TrainingModule
from resift.training.options import TrainingOptions

PAIRS = [("red kite", passage) for _, passage in make_random_pairs((1, 3, 8, 21))]
GROUP = Group("q", "red kite", Passage("p", PAIRS[0][1]), tuple(Passage("n", text) for _, text in PAIRS[1:]))


def save_pooling_model(base_model, directory):
    scorer = Dense(32, 1, activation_function=torch.nn.Identity(), module_output_name="scores")
    modules = [Transformer(str(base_model)), Pooling(32, "lasttoken"), scorer]
    CrossEncoder(modules=modules, device="cpu").save_pretrained(str(directory), create_model_card=False)
    return directory


@pytest.fixture(scope="module", params=["tied", "untied with one token", "pooling"])
def directory(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("decoder")
    is_tied = request.param == "tied"
    base_model = save_tiny_language_model(root / "base", "qwen3", tie_word_embeddings=is_tied)
    if request.param == "pooling":
        return save_pooling_model(base_model, root / "model")
    return save_cross_encoder(base_model, root / "model", tokens=("yes", "no") if is_tied else ("yes",))


def test_each_head_matches_sentence_transformers(directory):
    expected = compute_cross_encoder_logits(directory, PAIRS)
    assert expected.std() > 0.01
    for engine in ("native", "openvino", "torch"):
        reranker = Reranker(directory, engine=engine, device="cpu", precision="fp32")
        np.testing.assert_allclose(reranker.logits(PAIRS), expected, atol=1e-4, err_msg=engine)


def test_a_training_step_matches_sentence_transformers_and_is_saved(directory, tmp_path):
    reference = CrossEncoder(str(directory), device="cpu")
    logits = reference(reference.preprocess(PAIRS))["scores"][:, 0]
    (-logits.log_softmax(0)[0]).backward()
    torch.optim.SGD(reference.parameters(), 0.01).step()
    expected = reference.predict(PAIRS, activation_fn=torch.nn.Identity())
    assert np.abs(expected - logits.detach().numpy()).max() > 0.01

    export_baseline(ModelOptions(str(directory)), tmp_path / "start", 0)
    model = load_model(ModelOptions(str(tmp_path / "start")))
    module = TrainingModule(model, TrainingOptions(), torch.device("cpu"), "fp32")
    module.accumulate_gradients([GROUP])
    torch.optim.SGD(module.parameters(), 0.01).step()
    module.save_model(tmp_path / "saved")
    np.testing.assert_allclose(compute_cross_encoder_logits(tmp_path / "saved", PAIRS), expected, atol=1e-4)
    reranker = Reranker(tmp_path / "saved", engine="torch", device="cpu", precision="fp32")
    np.testing.assert_allclose(reranker.logits(PAIRS), expected, atol=1e-4)


@pytest.mark.parametrize("directory", ["tied"], indirect=True)
def test_a_tied_table_may_be_stored_as_the_output_embedding(directory, tmp_path):
    copy = shutil.copytree(directory, tmp_path / "copy")
    weights = load_file(directory / "model.safetensors")
    weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
    save_file(weights, copy / "model.safetensors")
    logits = [Reranker(x, engine="torch", precision="fp32").logits(PAIRS) for x in (directory, copy)]
    np.testing.assert_array_equal(*logits)


@pytest.mark.parametrize("directory", ["untied with one token"], indirect=True)
def test_only_rows_of_the_output_embedding_are_read(directory, monkeypatch):
    row_counts = set()
    read_stored = Checkpoint.read_stored

    def record_read(checkpoint, name, rows=None):
        tensor = read_stored(checkpoint, name, rows)
        if name == "lm_head.weight":
            row_counts.add(len(tensor))
        return tensor

    monkeypatch.setattr(Checkpoint, "read_stored", record_read)
    Reranker(directory, engine="torch", precision="fp32").logits(PAIRS)
    assert row_counts == {1}


@pytest.mark.parametrize("directory", ["tied"], indirect=True)
@pytest.mark.parametrize("token_id", [-1, 10_000, None, "yes"])
def test_an_invalid_score_token_is_refused(directory, tmp_path, token_id):
    copy = shutil.copytree(directory, tmp_path / "copy")
    (copy / "1_LogitScore/config.json").write_text(json.dumps({"true_token_id": token_id}))
    with pytest.raises(ResiftError, match=f"true_token_id={token_id!r}"):
        Reranker(copy)


def test_the_settings_of_transformers_4_are_read(tmp_path):
    directory = save_tiny_model(tmp_path, "qwen2")
    update_config(
        directory,
        ["rope_parameters", "layer_types"],
        rope_theta=50.0,
        rope_scaling={"type": "linear", "factor": 4.0},
        use_sliding_window=True,
        sliding_window=4,
        max_window_layers=2,
    )
    reranker = Reranker(directory, engine="torch", precision="fp32")
    expected = compute_reference_outputs(directory, PAIRS)[:, 0]
    np.testing.assert_allclose(reranker.logits(PAIRS), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}),
        ("llama", {"is_causal": False}),
        ("deberta-v2", {"conv_kernel_size": 3}),
        ("deberta-v2", {"pos_att_type": "c2p"}),
    ],
)
def test_another_variant_is_left_to_transformers(tmp_path, family, changes):
    save_tiny_model(tmp_path, family)
    assert load_architecture(Checkpoint(tmp_path, "model"))
    update_config(tmp_path, **changes)
    assert load_architecture(Checkpoint(tmp_path, "model")) is None
