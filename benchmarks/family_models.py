"""Builds the models of families.py, one subdirectory each, and the fp32 reference logits of the trained ones.

Two stand in for published re-rankers of the same architecture, and two have a published model's shape and
layout with random weights. `NAME.reference.json` lists {"query", "passages", "logits"} on TREC DL 2019.
"""

import argparse
import json
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from workload import Request, load_collection, load_requests, select_evenly
lazy import torch
lazy import transformers
lazy from sentence_transformers import CrossEncoder
lazy from sentence_transformers.base.modules import Dense, Transformer
lazy from sentence_transformers.cross_encoder.modules import LogitScore
lazy from sentence_transformers.sentence_transformer.modules import LayerNorm, Pooling
lazy from sklearn.linear_model import LogisticRegression

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODERNBERT = "answerdotai/ModernBERT-base"
MXBAI = "mixedbread-ai/mxbai-rerank-xsmall-v1"
INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
CHAT_TEMPLATE = """\
{%- set instruction = messages | selectattr("role", "eq", "system") | map(attribute="content") | first -%}
{%- set query = messages | selectattr("role", "eq", "query") | map(attribute="content") | first -%}
{%- set document = messages | selectattr("role", "eq", "document") | map(attribute="content") | first -%}
<|im_start|>system
Judge whether the Document meets the requirements based on the Query and the Instruct provided. \
Note that the answer can only be "yes" or "no".<|im_end|>
<|im_start|>user
<Instruct>: {{ instruction }}
<Query>: {{ query }}
<Document>: {{ document }}<|im_end|>
<|im_start|>assistant
<think>

</think>


"""
"""Qwen3-Reranker's prompt. Jinja drops the last newline."""


def save_decoder(model: str, output_directory: Path) -> None:
    """Save the causal language model `model` as a re-ranker whose logit is `yes` minus `no`."""
    output_config = {"method": "forward", "method_output_name": "logits"}
    transformer = Transformer(
        model,
        transformer_task="text-generation",
        model_kwargs={"dtype": torch.bfloat16},
        modality_config={"text": output_config, "message": output_config | {"format": "flat"}},
        module_output_name="causal_logits",
    )
    transformer.tokenizer.chat_template = CHAT_TEMPLATE
    head = LogitScore(*transformer.tokenizer.convert_tokens_to_ids(["yes", "no"]))
    save_modules(
        [transformer, head], output_directory, prompts={"query": INSTRUCTION}, default_prompt_name="query"
    )


def save_modules(modules: list, output_directory: Path, **options: object) -> None:
    encoder = CrossEncoder(modules=modules, device="cpu", activation_fn=torch.nn.Identity(), **options)
    encoder.save_pretrained(str(output_directory), create_model_card=False)


def build_smollm2(output_directory: Path) -> None:
    save_decoder(SMOLLM2, output_directory)


def build_qwen3_shape(output_directory: Path) -> None:
    """Qwen3-Reranker-0.6B, with SmolLM2's tokenizer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2, model_max_length=40960)
    config = transformers.Qwen3Config(
        vocab_size=151669,
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=28,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        max_position_embeddings=40960,
        rope_theta=1e6,
        tie_word_embeddings=True,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    with tempfile.TemporaryDirectory() as directory:
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(directory)
        tokenizer.save_pretrained(directory)
        save_decoder(directory, output_directory)


def build_ettin_shape(output_directory: Path) -> None:
    """ettin-reranker-17m-v1, whose head is a chain of sentence-transformers modules."""
    size = 256
    config = transformers.ModernBertConfig(
        hidden_size=size,
        intermediate_size=384,
        num_hidden_layers=7,
        num_attention_heads=4,
        max_position_embeddings=7999,
        local_rope_theta=160000.0,
    )
    with tempfile.TemporaryDirectory() as directory:
        transformers.AutoModel.from_config(config).save_pretrained(directory)
        transformers.AutoTokenizer.from_pretrained(MODERNBERT).save_pretrained(directory)
        modules = [
            Transformer(directory),
            Pooling(size, "cls"),
            Dense(size, size, bias=False, activation_function=torch.nn.GELU()),
            LayerNorm(size),
            Dense(size, 1, activation_function=torch.nn.Identity(), module_output_name="scores"),
        ]
        save_modules(modules, output_directory)


def load_training_pairs() -> list[tuple[str, str, bool]]:
    """Per MS MARCO dev query: its positive, a BM25 negative, and a candidate of the previous query."""
    collection = load_collection("msmarco-top20")
    requests = load_requests("msmarco-top20", 20)
    query_ids = list(requests)
    pairs = []
    for index, query_id in enumerate(query_ids):
        query, passages = requests[query_id]
        positive_ids = {passage_id for passage_id, grade in collection.qrels[query_id].items() if grade}
        positives = sorted(collection.passages(positive_ids).values())
        negative = [passage for passage in passages if passage not in positives][-1]
        unrelated = requests[query_ids[index - 1]].passages[0]
        pairs += [(query, positives[0], True), (query, negative, False), (query, unrelated, False)]
    return pairs


def build_modernbert(output_directory: Path) -> None:
    """Only the last linear layer is fitted, by logistic regression on the frozen model's features."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODERNBERT)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODERNBERT, num_labels=1)
    pairs = load_training_pairs()
    features = []
    model.classifier.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0][0].numpy()))
    with torch.no_grad():
        for query, passage, _ in pairs:
            model(**tokenizer(query, passage, return_tensors="pt"))
        regression = LogisticRegression(C=0.1, max_iter=1000).fit(features, [label for *_, label in pairs])
        model.classifier.weight.copy_(torch.from_numpy(regression.coef_))
        model.classifier.bias.copy_(torch.from_numpy(regression.intercept_))
    model.save_pretrained(output_directory)
    tokenizer.save_pretrained(output_directory)


def copy_mxbai(output_directory: Path) -> None:
    snapshot = snapshot_download(MXBAI, allow_patterns=["*.json", "*.safetensors"])
    shutil.copytree(snapshot, output_directory, ignore=shutil.ignore_patterns("onnx"))


BUILDERS: dict[str, Callable[[Path], None]] = {
    "smollm2-135m": build_smollm2,
    "modernbert-base": build_modernbert,
    "mxbai-xsmall": copy_mxbai,
    "ettin-17m-shape": build_ettin_shape,
    "qwen3-0.6b-shape": build_qwen3_shape,
}
TRAINED_COUNTERPARTS = {"ettin-17m-shape": "modernbert-base", "qwen3-0.6b-shape": "smollm2-135m"}
"""For each model with random weights, the trained model of its family."""


def ensure_model(name: str, models_directory: Path) -> Path:
    """Build the model unless it exists. Return its directory."""
    if not (directory := models_directory / name).exists():
        models_directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=models_directory) as staging_directory:
            torch.manual_seed(0)
            BUILDERS[name](Path(staging_directory, name))
            Path(staging_directory, name).rename(directory)
    return directory


def load_reference(name: str, models_directory: Path) -> tuple[dict[str, Request], dict[str, np.ndarray]]:
    """For 10 queries: a request with 10 of its 100 candidates, and sentence-transformers' fp32 logits."""
    if not (path := models_directory / f"{name}.reference.json").exists():
        encoder = CrossEncoder(
            str(ensure_model(name, models_directory)),
            device="cpu",
            activation_fn=torch.nn.Identity(),
            model_kwargs={"dtype": torch.float32},
        )
        records = []
        for query, candidates in select_evenly(load_requests("trec-dl-2019", 100).values(), 10):
            passages = select_evenly(candidates, 10)
            logits = encoder.predict([(query, passage) for passage in passages], batch_size=1)
            records.append({"query": query, "passages": passages, "logits": logits.tolist()})
        path.write_text(json.dumps(records, indent=1))
    records = json.loads(path.read_text())
    requests = {record["query"]: Request(record["query"], record["passages"]) for record in records}
    return requests, {record["query"]: np.array(record["logits"]) for record in records}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models_directory", type=Path)
    parser.add_argument("models", nargs="*", choices=BUILDERS, help="Default: all.")
    args = parser.parse_args()
    for name in args.models or BUILDERS:
        print(ensure_model(name, args.models_directory), flush=True)
        if name not in TRAINED_COUNTERPARTS:
            load_reference(name, args.models_directory)


if __name__ == "__main__":
    main()
