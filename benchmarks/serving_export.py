"""Exports a BERT cross-encoder for the peer servers. It runs in infinity-emb's environment."""

import sys
from pathlib import Path

import gguf
from onnxruntime.quantization import QuantType, quantize_dynamic
from optimum.onnxruntime import AutoOptimizationConfig, ORTModelForSequenceClassification, ORTOptimizer
from transformers import AutoModelForSequenceClassification, AutoTokenizer


def save_onnx(model: str, output_directory: Path) -> None:
    """Dynamic int8, of the graph as exported and of the graph with its attention and norms fused."""
    exported = ORTModelForSequenceClassification.from_pretrained(model, export=True)
    exported.save_pretrained(output_directory / "plain")
    fusion_config = AutoOptimizationConfig.O3()
    ORTOptimizer.from_pretrained(exported).optimize(fusion_config, output_directory / "fused", file_suffix="")
    for graph in ("plain", "fused"):
        AutoTokenizer.from_pretrained(model).save_pretrained(output_directory / graph)
        paths = (output_directory / graph / name for name in ("model.onnx", "model_quantized.onnx"))
        quantize_dynamic(
            *paths, per_channel=True, weight_type=QuantType.QInt8, extra_options={"DefaultTensorType": 1}
        )


def save_gguf(model: str, path: Path) -> None:
    module = AutoModelForSequenceClassification.from_pretrained(model)
    tokenizer = AutoTokenizer.from_pretrained(model)
    config = module.config
    writer = gguf.GGUFWriter(path, "bert")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_layer_norm_eps(config.layer_norm_eps)
    writer.add_causal_attention(False)

    # llama.cpp marks the pieces that start a word, where WordPiece marks the others.
    pieces = tokenizer.convert_ids_to_tokens(range(config.vocab_size))
    special_pieces = {piece for piece in pieces if piece[0] + piece[-1] == "[]"}
    writer.add_tokenizer_model("bert")
    writer.add_token_list(
        [
            piece if piece in special_pieces else piece[2:] if piece.startswith("##") else f"▁{piece}"
            for piece in pieces
        ]
    )
    writer.add_token_type_count(config.type_vocab_size)
    writer.add_bos_token_id(tokenizer.cls_token_id)
    writer.add_eos_token_id(tokenizer.sep_token_id)
    writer.add_add_bos_token(True)
    writer.add_add_eos_token(True)
    writer.add_add_sep_token(False)

    tensor_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config.num_hidden_layers)
    head_names = {"pooler.dense": "cls", "classifier": "cls.output"}
    for name, weight in module.named_parameters():
        module_name, suffix = name.removeprefix("bert.").rsplit(".", 1)
        writer.add_tensor(
            f"{head_names.get(module_name) or tensor_names.get_name(module_name)}.{suffix}",
            weight.detach().numpy(),
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


if __name__ == "__main__":
    save_onnx(sys.argv[1], Path(sys.argv[2]))
    save_gguf(sys.argv[1], Path(sys.argv[2], "f32.gguf"))
