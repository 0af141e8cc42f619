import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from tiny import WORDS

from resift import Reranker, ResiftError
from resift.models.checkpoint import MERGER_FILE, save_tensors


def copy_with_settings(source, directory, **settings):
    shutil.copytree(source, directory)
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"resift": {"version": 1, **settings}}))
    return directory


@pytest.mark.parametrize("engine", ["native", "openvino", "torch"])
def test_attention_over_equal_windows_follows_its_formula(tiny_model, tmp_path, engine):
    merger = {"kind": "attention", "size": 6}
    directory = copy_with_settings(
        tiny_model, tmp_path / "model", max_length=11, long="learned", merger=merger
    )
    projection, bias, context = (
        torch.randn(size, generator=torch.manual_seed(0)) for size in ((6, 32), (6,), (1, 6))
    )
    weights = {"describe.weight": projection, "describe.bias": bias, "weigh.weight": context}
    save_tensors({f"merger.{name}": x.numpy() for name, x in weights.items()}, directory / MERGER_FILE)

    windows = [" ".join(WORDS[start : start + 6]) for start in (0, 5, 10)]  # Neighbors overlap by one word.
    model = transformers.AutoModelForSequenceClassification.from_pretrained(directory).requires_grad_(False)
    inputs = transformers.AutoTokenizer.from_pretrained(directory)(["tea"] * 3, windows, return_tensors="pt")
    pooled = model.bert(**inputs).last_hidden_state[:, 0]
    merged = (torch.tanh(pooled @ projection.T + bias) @ context.T).softmax(0).T @ pooled
    expected = model.classifier(model.bert.pooler(merged[None])).item()

    [hit] = Reranker(directory, precision="fp32", engine=engine).rerank("tea", [" ".join(WORDS[:16])])
    assert hit.logit == pytest.approx(expected, abs=1e-4) and not hit.truncated
    assert hit.text[slice(*hit.span)] == windows[np.argmax(model(**inputs).logits.numpy())]
    with pytest.raises(ResiftError, match=r"cannot run the merger.*engine"):
        Reranker(directory, engine="transformers")


def test_saved_options_are_defaults_that_arguments_override(tiny_model, tmp_path):
    directory = copy_with_settings(tiny_model, tmp_path / "model", max_length=20, long="truncate")
    info = Reranker(directory, precision="fp32").info
    assert (info.max_length, info.long) == (20, "truncate")
    info = Reranker(directory, precision="fp32", max_length=99, long="mean").info
    assert (info.max_length, info.long) == (99, "mean")
    with pytest.raises(ResiftError, match="no learned merger"):
        Reranker(directory, long="learned")


def test_a_newer_format_version_is_rejected(tiny_model, tmp_path):
    with pytest.raises(ResiftError, match="Upgrade resift"):
        Reranker(copy_with_settings(tiny_model, tmp_path / "model", version=2))
