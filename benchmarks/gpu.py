"""GPU scoring against sentence-transformers: parity, then speed in bulk and per query.

`--pack DIR` saves the pairs, a collection and a half-precision copy of the model. With `--packed DIR`,
the benchmark needs no network and no other data.
"""

import argparse
import json
import shutil
import tempfile
import time
import traceback
from functools import partial
from pathlib import Path

import numpy as np
import sentence_transformers
import torch
import transformers
from workload import DATA_DIRECTORY, load_requests

import resift
from resift.models.options import DEFAULT_MODEL

RANDOM_MODEL_CONFIGS = {
    "base": transformers.BertConfig(num_labels=1),
    "qwen3": transformers.Qwen3Config(
        vocab_size=30522,
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=28,
        num_attention_heads=16,
        num_key_value_heads=8,
        num_labels=1,
        pad_token_id=0,
        use_cache=False,
    ),
}
"""The layers of BERT-base and of Qwen3-0.6B. Both use MiniLM's vocabulary."""


def pack_inputs(directory):
    model_class = transformers.AutoModelForSequenceClassification
    model_class.from_pretrained(DEFAULT_MODEL, dtype=torch.float16).save_pretrained(directory)
    transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL).save_pretrained(directory)
    queries = [query for year in (2019, 2020) for query in load_requests(f"trec-dl-{year}", 100).values()]
    (directory / "jobs.json").write_text(json.dumps(queries))
    shutil.copytree(DATA_DIRECTORY / "trec-dl-2020", directory / "collection", dirs_exist_ok=True)


def prepare_model(name, packed_directory, output_directory):
    """The model's directory. Except for MiniLM, the weights are random, which does not affect the time."""
    if name == "minilm":
        return packed_directory
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForSequenceClassification.from_config(RANDOM_MODEL_CONFIGS[name])
    model.save_pretrained(output_directory / name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(packed_directory)
    if name == "qwen3":  # This tokenizer returns no token_type_ids.
        tokenizer = transformers.DistilBertTokenizer(vocab=tokenizer.get_vocab())
    tokenizer.save_pretrained(output_directory / name)
    return output_directory / name


def measure_seconds(function):
    start = time.perf_counter()
    function()  # Both libraries return arrays on the host, so the GPU has finished.
    return time.perf_counter() - start


def load_peer(args, model_directory, dtype):
    return sentence_transformers.CrossEncoder(
        str(model_directory),
        device=args.device,
        max_length=512,
        activation_fn=torch.nn.Identity(),
        model_kwargs={"dtype": dtype},
    )


def check_logits(args, model_directory, reranker, peer, queries):
    pairs = [(query, passage) for query, passages in queries for passage in passages]
    expected = load_peer(args, model_directory, torch.float32).predict(pairs, batch_size=128)
    peer_error = np.abs(peer.predict(pairs, batch_size=128) - expected).mean()
    for _ in range(3):  # Eager execution, graph capture and replay.
        rankings = [sorted(reranker.rerank(*query), key=lambda hit: hit.index) for query in queries]
        logits = [[hit.logit for hits in rankings for hit in hits], reranker.logits(pairs)]
        error = np.abs(logits - expected).mean(axis=1).max()
        assert error < 2 * peer_error, f"The mean logit error is {error}, and the peer's is {peer_error}."
    print(f"  mean logit error against fp32: resift {error:.4f}, sentence-transformers {peer_error:.4f}")


def select_peer_settings(run_peer, batch_sizes):
    """The fastest batch size. cuDNN attention is left enabled only if it is faster at that size."""

    def measure_settings(batch_size, cudnn_attention=False):
        torch.backends.cuda.enable_cudnn_sdp(cudnn_attention)
        return min(measure_seconds(partial(run_peer, batch_size)) for _ in range(2))

    seconds, batch_size = min((measure_settings(size), size) for size in batch_sizes)
    torch.backends.cuda.enable_cudnn_sdp(measure_settings(batch_size, cudnn_attention=True) < seconds)
    return batch_size


def compare_speed(args, name, model_directory, queries):
    # Random weights give almost constant logits, for which `auto` would select fp32.
    precision = "auto" if name == "minilm" else "bf16"
    reranker = resift.Reranker(model_directory, device=args.device, precision=precision, engine="torch")
    peer = load_peer(args, model_directory, torch.bfloat16)
    print(f"{name}: resift in {reranker.info.precision} on {reranker.info.device}")
    torch.backends.cuda.enable_cudnn_sdp(False)
    check_logits(args, model_directory, reranker, peer, queries[:10])
    pairs = [(query, passage) for query, passages in queries for passage in passages]
    cases = {
        "bulk": (
            lambda: list(reranker.rerank_many(queries)),
            lambda batch_size: peer.predict(pairs, batch_size=batch_size),
            (64, 128, 256) if name == "qwen3" else (128, 256, 512, 1024),
        ),
        "per-query": (
            lambda: [reranker.rerank(*query) for query in queries],
            lambda batch_size: [peer.rank(*query, batch_size=batch_size) for query in queries],
            (50, 100),
        ),
    }
    for case in args.cases:
        run_resift, run_peer, batch_sizes = cases[case]
        first_seconds, _ = (measure_seconds(run_resift) for _ in range(2))
        batch_size = select_peer_settings(run_peer, batch_sizes)
        functions = (run_resift, partial(run_peer, batch_size))
        rounds = [[measure_seconds(function) for function in functions] for _ in range(args.rounds)]
        seconds, peer_seconds = np.median(rounds, axis=0)
        print(
            f"  {case}: resift {len(pairs) / seconds:,.0f} pairs/s ({1000 * seconds / len(queries):.1f} ms "
            f"per query; first pass {len(pairs) / first_seconds:,.0f} pairs/s), sentence-transformers "
            f"{len(pairs) / peer_seconds:,.0f} pairs/s ({1000 * peer_seconds / len(queries):.1f} ms; "
            f"batch_size={batch_size}, cuDNN attention={torch.backends.cuda.cudnn_sdp_enabled()}): "
            f"{peer_seconds / seconds:.1f}x",
            flush=True,
        )


def describe_environment(device):
    device_name = torch.cuda.get_device_name() if device == "cuda" else device
    libraries = (torch, transformers, sentence_transformers)
    return ", ".join([device_name, *(f"{library.__name__} {library.__version__}" for library in libraries)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("--pack", type=Path)
    mode.add_argument("--packed", type=Path)
    parser.add_argument("--device", default="cuda")
    parser.add_argument(
        "--models", nargs="+", choices=["minilm", *RANDOM_MODEL_CONFIGS], default=["minilm", "base"]
    )
    parser.add_argument("--cases", nargs="+", choices=["bulk", "per-query"], default=["bulk", "per-query"])
    parser.add_argument("--queries", type=int, help="number of queries of 100 passages; by default all")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    if args.pack:
        pack_inputs(args.pack)
        return
    queries = json.loads((args.packed / "jobs.json").read_text())[: args.queries]
    print(f"{describe_environment(args.device)}; {len(queries)} queries of 100 passages")
    has_failed = False
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name in args.models:
            try:
                compare_speed(
                    args, name, prepare_model(name, args.packed, Path(temporary_directory)), queries
                )
            except Exception:
                has_failed = True
                print(f"FAILED {name}: {traceback.format_exc(-3)}", flush=True)
    raise SystemExit(has_failed)


if __name__ == "__main__":
    main()
