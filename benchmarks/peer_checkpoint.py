"""Copying a checkpoint into the form that the peers score fastest, and that transformers 4 can read."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

lazy from safetensors.torch import load_file, save_file

LOGIT_SCORE_CONFIG = "1_LogitScore/config.json"


def is_decoder(directory: Path) -> bool:
    return (directory / LOGIT_SCORE_CONFIG).exists()


def ensure_peer_checkpoint(directory: Path) -> Path:
    """The copy beside `directory`. It is written unless it exists."""
    if not (output_directory := directory.with_name(f"{directory.name}.peer")).exists():
        with tempfile.TemporaryDirectory(dir=directory.parent) as staging_directory:
            copy = Path(shutil.copytree(directory, Path(staging_directory, "copy")))
            add_transformers4_settings(copy)
            if is_decoder(copy):
                convert_to_classifier(copy)
            copy.rename(output_directory)
    return output_directory


@contextmanager
def edit_json(path: Path) -> Iterator[Any]:
    value = json.loads(path.read_text())
    yield value
    path.write_text(json.dumps(value, indent=2))


def add_transformers4_settings(directory: Path) -> None:
    """transformers 4 ignores `rope_parameters`, and would silently use its default frequencies."""
    with edit_json(directory / "config.json") as config:
        match config.pop("rope_parameters", None):
            case {"rope_theta": theta}:
                config["rope_theta"] = theta
            case {"full_attention": full, "sliding_attention": sliding}:
                config |= {"global_rope_theta": full["rope_theta"], "local_rope_theta": sliding["rope_theta"]}
    with edit_json(directory / "tokenizer_config.json") as config:
        config.pop("extra_special_tokens", None)
        if config["tokenizer_class"] == "TokenizersBackend":
            config["tokenizer_class"] = "PreTrainedTokenizerFast"


def convert_to_classifier(directory: Path) -> None:
    """Replace the output embedding by `score.weight`, as the `-seq-cls` conversions of Qwen3-Reranker do.

    The logit is unchanged. An exported language model would compute the whole vocabulary at every position.
    """
    token_ids = json.loads((directory / LOGIT_SCORE_CONFIG).read_text())
    weights = load_file(directory / "model.safetensors")
    rows = weights["model.embed_tokens.weight"][
        [token_ids["true_token_id"], token_ids["false_token_id"]]
    ].float()
    weights["score.weight"] = rows[:1] - rows[1:]
    (directory / "model.safetensors").unlink()  # `weights` may map the file.
    save_file(weights, directory / "model.safetensors", {"format": "pt"})
    with edit_json(directory / "config.json") as config:
        config["architectures"] = [config["architectures"][0].replace("CausalLM", "SequenceClassification")]
        config |= {"id2label": {0: "LABEL_0"}, "pad_token_id": config["eos_token_id"], "dtype": "float32"}
    with edit_json(directory / "sentence_bert_config.json") as config:
        config |= {"transformer_task": "sequence-classification", "module_output_name": "scores"}
    with edit_json(directory / "modules.json") as modules:
        modules.pop()
