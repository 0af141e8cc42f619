"""Any model can start training, and other libraries read the output."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer
from tiny import SPECIFIC, compute_reference_outputs, make_random_pairs, save_tiny_model

from resift import Reranker, ResiftError
from resift.models.options import ModelOptions
from resift.training.export import export_baseline

PAIRS = make_random_pairs()


def assert_libraries_agree(directory, check_transformers=True):
    ranker = Reranker(directory, precision="fp32", long="truncate")
    logits = ranker.logits(PAIRS)
    np.testing.assert_allclose(CrossEncoder(str(directory)).predict(PAIRS), logits, atol=1e-4)
    if check_transformers:
        np.testing.assert_allclose(
            compute_reference_outputs(directory, PAIRS, max_length=None)[:, 0], logits, atol=1e-4
        )
    return logits


@pytest.mark.parametrize("family", SPECIFIC)
def test_all_libraries_agree_on_a_model_trained_from_a_bare_encoder(train_tiny, tmp_path, family):
    bare_encoder = save_tiny_model(tmp_path / "bare_encoder", family, transformers.AutoModel)
    result = train_tiny(tmp_path / "out", model=bare_encoder, num_queries=8, epochs=1, max_length=48)
    assert result.start.new_head and result.kept == "trained"
    assert assert_libraries_agree(result.output).std() > 0


def test_other_libraries_score_the_first_window_of_a_model_with_a_merger(train_tiny, tmp_path):
    result = train_tiny(tmp_path / "out", num_queries=8, epochs=1, max_length=12, long="learned")
    assert_libraries_agree(result.output)
    assert "without its merger" in (result.output / "README.md").read_text()
    retrained = train_tiny(tmp_path / "retrained", model=result.output, num_queries=8, epochs=1)
    assert [retrained.settings[name] for name in ("long", "merger", "merger_size")] == [
        "learned",
        "attention",
        192,
    ]
    assert retrained.scores["start"] == pytest.approx(result.scores["trained"])


def test_two_labels_become_one_with_the_same_logits(tmp_path):
    directory = save_tiny_model(tmp_path / "two", "bert", num_labels=2)
    assert not export_baseline(ModelOptions(str(directory)), tmp_path / "one", 0).new_head
    np.testing.assert_allclose(
        assert_libraries_agree(tmp_path / "one"),
        np.diff(compute_reference_outputs(directory, PAIRS))[:, 0],
        atol=1e-4,
    )


def update_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def test_the_relevant_label_of_a_start_is_chosen_by_name(tmp_path):
    model = save_tiny_model(tmp_path / "two", "bert", id2label={0: "relevant", 1: "irrelevant"}, num_labels=2)
    export_baseline(ModelOptions(str(model)), tmp_path / "one", 0)
    expected = -np.diff(compute_reference_outputs(model, PAIRS))[:, 0]
    np.testing.assert_allclose(assert_libraries_agree(tmp_path / "one"), expected, atol=1e-4)
    update_json(model / "config.json", id2label={0: "cat", 1: "dog"}, label2id={"cat": 0, "dog": 1})
    with pytest.raises(ResiftError, match="--label"):
        export_baseline(ModelOptions(str(model)), tmp_path / "one", 0)


@pytest.mark.parametrize("is_declared", [False, True])
def test_a_quantized_start_is_refused(train_tiny, tmp_path, is_declared):
    model = save_tiny_model(tmp_path / "start", "bert")
    tensors = load_file(model / "model.safetensors")
    name = "bert.encoder.layer.0.output.dense.weight"
    tensors |= {name: (tensors[name] * 100).astype(np.int8), f"{name}_scale": np.full(1, 0.01, np.float32)}
    save_file(tensors, model / "model.safetensors")
    if is_declared:
        update_json(model / "config.json", quantization_config={"quant_method": "compressed-tensors"})
    with pytest.raises(ResiftError, match="quantized"):
        train_tiny(tmp_path / "out", model=model)
    assert [path.name for path in tmp_path.iterdir()] == ["start"]


def test_a_start_keeps_the_lower_casing_of_sentence_transformers(tmp_path):
    model = save_tiny_model(tmp_path / "cased", "bert")
    update_json(model / "tokenizer_config.json", do_lower_case=False)
    update_json(model / "sentence_bert_config.json", do_lower_case=True)
    export_baseline(ModelOptions(str(model)), tmp_path / "exported", 0)
    logits = Reranker(tmp_path / "exported", precision="fp32").logits([("TEA", "KITE"), ("tea", "kite")])
    assert logits[0] == pytest.approx(logits[1], abs=1e-6)


def test_an_embedding_model_gets_a_seeded_head(encoder, tmp_path):
    SentenceTransformer(modules=[Transformer(str(encoder)), Pooling(32)]).save_pretrained(
        str(tmp_path / "embeds"), create_model_card=False
    )
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        assert export_baseline(ModelOptions(str(tmp_path / "embeds")), tmp_path / name, seed).new_head
    a, b, c = (assert_libraries_agree(tmp_path / name) for name in "abc")
    assert (a == b).all() and (a != c).all()


@pytest.mark.parametrize("in_modules", [False, True])
def test_a_prompt_and_a_head_in_modules_are_kept(train_tiny, encoder, tiny_model, tmp_path, in_modules):
    head = Dense(32, 1, activation_function=torch.nn.Identity(), module_output_name="scores")
    source = (
        {"modules": [Transformer(str(encoder)), Pooling(32), head]}
        if in_modules
        else {"model_name_or_path": str(tiny_model)}
    )
    CrossEncoder(**source, prompts={"ask": "north: "}, default_prompt_name="ask").save_pretrained(
        str(tmp_path / "start"), create_model_card=False
    )
    result = train_tiny(tmp_path / "out", model=tmp_path / "start", epochs=4, max_length=48)
    assert result.scores["trained"] > result.scores["start"]
    assert_libraries_agree(result.output, check_transformers=False)
    assert CrossEncoder(str(result.output)).default_prompt_name == "ask"
