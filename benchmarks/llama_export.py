"""Writes a Llama or Qwen3 model with tied embeddings and SmolLM2's tokenizer as an f16 GGUF file.

It runs in sentence-transformers' environment. conda-forge's llama.cpp does not include the converter.
"""

import json
import sys
from pathlib import Path

import gguf
from safetensors.torch import load_file


def add_vocabulary(writer: gguf.GGUFWriter, directory: Path, config: dict) -> None:
    tokenizer = json.loads((directory / "tokenizer.json").read_text())
    tokens = [f"[PAD{index}]" for index in range(config["vocab_size"])]
    token_types = [gguf.TokenType.UNUSED] * len(tokens)
    for token, index in tokenizer["model"]["vocab"].items():
        tokens[index] = token
        token_types[index] = gguf.TokenType.NORMAL
    for token in tokenizer["added_tokens"]:
        token_types[token["id"]] = gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(token_types)
    writer.add_token_merges([" ".join(merge) for merge in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def save_gguf(directory: Path, path: Path) -> None:
    config = json.loads((directory / "config.json").read_text())
    head_size = config["head_dim"]
    writer = gguf.GGUFWriter(path, config["model_type"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    add_vocabulary(writer, directory, config)

    tensor_names = gguf.get_tensor_name_map(
        gguf.MODEL_ARCH[config["model_type"].upper()], config["num_hidden_layers"]
    )
    weights = load_file(directory / "model.safetensors")
    del weights["score.weight"]
    for name, weight in weights.items():
        if config["model_type"] == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp's Llama rotates adjacent channels; transformers rotates the two halves of a head.
            weight = weight.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)
        array = (weight.half() if weight.ndim == 2 else weight.float()).numpy()
        writer.add_tensor(tensor_names.get_name(name, try_suffixes=[".weight"]), array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


if __name__ == "__main__":
    save_gguf(Path(sys.argv[1]), Path(sys.argv[2]))
