"""Tiny random models, saved by the real libraries, and transformers' logits as the oracle."""

import json
import string

import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import pre_tokenizers

WORDS = "the a of tea kite red green safe code is wind river stone lamp bread salt north winter".split()  # noqa: SIM905

SIZES = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 48}
SPECIFIC = {
    "bert": SIZES,
    "electra": {**SIZES, "embedding_size": 16},
    "roberta": {**SIZES, "max_position_embeddings": 514, "type_vocab_size": 1},
    "xlm-roberta": {**SIZES, "max_position_embeddings": 514, "type_vocab_size": 1},
    "distilbert": {"dim": 32, "n_layers": 3, "n_heads": 2, "hidden_dim": 48},
    "modernbert": {
        **SIZES,
        "local_attention": 8,
        "global_attn_every_n_layers": 2,
        **dict.fromkeys(["bos_token_id", "cls_token_id"], 2),
        **dict.fromkeys(["eos_token_id", "sep_token_id"], 3),
    },
    **{family: {**SIZES, "num_key_value_heads": 1, "head_dim": 16} for family in ("llama", "qwen3")},
    "qwen2": {**SIZES, "num_attention_heads": 4, "num_key_value_heads": 2},
    "mpnet": {**SIZES, "max_position_embeddings": 514},  # Only transformers runs it.
    "deberta-v2": {
        **SIZES,
        "pooler_hidden_size": 32,
        "relative_attention": True,
        "pos_att_type": ["p2c", "c2p"],
        "position_buckets": 16,
        "norm_rel_ebd": "layer_norm",
        "share_att_key": True,
        "position_biased_input": False,
    },
    "gte": SIZES,
}


def make_decoder_tokenizer():
    """Byte-level BPE with Qwen's special tokens. `yes`, `no` and each of `WORDS` after a space are tokens."""
    words = ["yes", "no", *(f"Ġ{word}" for word in WORDS)]
    merges = list(dict.fromkeys((word[:i], word[i]) for word in words for i in range(1, len(word))))
    merges.sort(key=lambda merge: not merge[0].startswith("Ġ"))
    special_tokens = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    tokens = [*special_tokens, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    return transformers.Qwen2Tokenizer(
        vocab={token: i for i, token in enumerate(tokens)},
        merges=merges,
        extra_special_tokens=special_tokens[1:],
    )


def make_tokenizer(family):
    if family == "qwen2":
        return make_decoder_tokenizer()
    letters = string.ascii_lowercase + string.digits + string.punctuation
    if family == "roberta":
        tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
        return transformers.RobertaTokenizer(vocab={token: i for i, token in enumerate(tokens)}, merges=[])
    if family in ("xlm-roberta", "gte"):
        pieces = [
            (piece, -2.0) for piece in ["▁", *letters, *(f"▁{word}" for word in WORDS if len(word) > 1)]
        ]
        special_pieces = [(token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>", "<mask>")]
        return transformers.XLMRobertaTokenizer(vocab=special_pieces + pieces)
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{c}" for c in letters), *WORDS]
    vocab = {token: i for i, token in enumerate(dict.fromkeys(tokens))}
    lacks_token_types = family in ("distilbert", "modernbert", "mpnet", "llama", "qwen3")
    return (transformers.DistilBertTokenizer if lacks_token_types else transformers.BertTokenizer)(
        vocab=vocab
    )


def save_tiny_model(
    directory,
    family,
    kind=transformers.AutoModelForSequenceClassification,
    edit=None,
    noise=0.2,
    tokenizer=None,
    **settings,
):
    tokenizer = tokenizer or make_tokenizer(family)
    settings = {"num_labels": 1, **SPECIFIC[family], **settings}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=len(tokenizer), pad_token_id=tokenizer.pad_token_id, **settings
    )
    torch.manual_seed(0)
    model = kind.from_config(config)
    with torch.no_grad():
        # Initial biases are 0 and initial attention is uniform, which would hide bugs.
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * noise)
        if edit:
            edit(model)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


def save_tiny_language_model(directory, family, **settings):
    """A `*ForCausalLM` with the tokenizer of `make_decoder_tokenizer`, and no chat template."""
    kind = transformers.AutoModelForCausalLM
    return save_tiny_model(directory, family, kind, tokenizer=make_decoder_tokenizer(), **settings)


def update_config(directory, removed_keys=(), **changes):
    config = json.loads((directory / "config.json").read_text()) | changes
    kept = {key: value for key, value in config.items() if key not in removed_keys}
    (directory / "config.json").write_text(json.dumps(kept))


def save_custom_code_model(directory, layout):
    """Save in the layout of jina-reranker-v2 (`jina`) or gte-multilingual-reranker (`gte`).

    Returns the transformers model whose weights were renamed.
    """
    save_tiny_model(directory, {"jina": "xlm-roberta", "gte": "gte"}[layout])
    model = transformers.AutoModelForSequenceClassification.from_pretrained(directory)
    if layout == "jina":
        fused_modules = {"mixer.Wqkv": [f"attention.self.{name}" for name in ("query", "key", "value")]}
        renames = {
            "embeddings.LayerNorm": "emb_ln",
            "encoder.layer": "encoder.layers",
            "attention.output.dense": "mixer.out_proj",
            "attention.output.LayerNorm": "norm1",
            "intermediate.dense": "mlp.fc1",
            "output.dense": "mlp.fc2",
            "output.LayerNorm": "norm2",
        }
        auto_map = {
            "AutoConfig": "configuration_xlm_roberta.XLMRobertaFlashConfig",
            "AutoModel": "modeling_xlm_roberta.XLMRobertaModel",
            "AutoModelForSequenceClassification": "modeling_xlm_roberta.XLMRobertaForSequenceClassification",
        }
        update_config(directory, ["model_type"], auto_map=auto_map, position_embedding_type="absolute")
    else:
        fused_modules = {
            "attention.qkv_proj": [f"self_attn.{name}_proj" for name in "qkv"],
            "mlp.up_gate_proj": ["mlp.up_proj", "mlp.gate_proj"],
        }
        renames = {
            "gte.layers": "gte.encoder.layer",
            "gte.": "new.",
            "self_attn.o_proj": "attention.o_proj",
            "post_attention_layernorm": "attn_ln",
            "post_mlp_layernorm": "mlp_ln",
        }
        repository = "Alibaba-NLP/new-impl"
        update_config(
            directory,
            ["rope_parameters"],
            model_type="new",
            architectures=["NewForSequenceClassification"],
            auto_map={
                "AutoConfig": f"{repository}--configuration.NewConfig",
                "AutoModelForSequenceClassification": f"{repository}--modeling.NewForSequenceClassification",
            },
            position_embedding_type="rope",
            rope_theta=20_000,
            rope_scaling={"type": "ntk", "factor": 8.0},
        )
        # The frequencies of the custom code's NTKScalingRotaryEmbedding, for a head size of 16.
        frequencies = (20_000 * 8.0) ** -(torch.arange(0, 16, 2) / 16) / 8.0 ** (2 / 16)
        model.gte.rotary_emb.inv_freq.copy_(frequencies)
    weights = model.state_dict()
    for fused, parts in fused_modules.items():
        for name in [name for name in weights if parts[0] in name]:
            tensors = [weights.pop(name.replace(parts[0], part)) for part in parts]
            weights[name.replace(parts[0], fused)] = torch.cat(tensors)
    for old, new in renames.items():
        weights = {name.replace(old, new): weight for name, weight in weights.items()}
    save_file(weights, directory / "model.safetensors")
    return model


def compute_reference_outputs(directory, pairs, max_length=512, model=None):
    """transformers' fp32 outputs, [pairs, labels], one pair at a time."""
    model = model or transformers.AutoModelForSequenceClassification.from_pretrained(
        directory, dtype=torch.float32
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        directory, config=model.config, trust_remote_code=False
    )
    inputs = (
        tokenizer([query], [passage], truncation=True, max_length=max_length, return_tensors="pt")
        for query, passage in pairs
    )
    with torch.no_grad():
        return torch.cat([model(**batch).logits for batch in inputs]).numpy()


def make_random_pairs(lengths=(0, 1, 3, 7, 8, 20, 21, 45, 90), seed=0):
    rng = np.random.default_rng(seed)
    return [(" ".join(rng.choice(WORDS, 3)), " ".join(rng.choice(WORDS, length))) for length in lengths]
