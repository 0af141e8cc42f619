"""Checks scoring, training, mergers and the server on a GPU against fp32 on the CPU. It needs no network.

`--packed` takes the directory that `gpu.py --pack` wrote. Each check prints one line, and the exit status is
1 if any fails.
"""

import argparse
import json
import sys
import tempfile
import traceback
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers

import resift
from resift.engines.torch.attention import compute_attention
from resift.engines.torch.packed import PackedBatch
from resift.inputs.sequences import PackedSequences
from resift.models.loading import load_model
from resift.models.options import ModelOptions
from resift.sampling.groups import Group, Passage
from resift.training.export import export_baseline, export_step_zero
from resift.training.gradient_check import compute_relative_error
from resift.training.module import TrainingModule
from resift.training.options import TrainingOptions
from resift.training.trainer import Trainer

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from tiny import SPECIFIC, make_random_pairs, save_tiny_model

PAIRS = make_random_pairs()
TOLERANCES = {"fp32": 1e-3, "fp16": 0.02, "bf16": 0.15}
"""The maximum distance from the CPU's result, as a fraction of that result's norm."""


def make_groups(seed):
    pairs = make_random_pairs(seed=seed)
    passages = [Passage(str(index), text, index / 4) for index, (_, text) in enumerate(pairs)]
    return [Group(str(i), pairs[i][0], passages[i], tuple(passages[i + 1 : i + 3 + i])) for i in range(4)]


def assert_close(actual, expected, precision):
    error = compute_relative_error(torch.as_tensor(actual), torch.as_tensor(expected))
    assert error <= TOLERANCES[precision], f"the relative error in {precision} is {error:.3g}"
    return f"{precision} {error:.1e}"


def load_cpu_reranker(model_directory, engine="torch"):
    return resift.Reranker(model_directory, device="cpu", precision="fp32", engine=engine)


def check_scoring(args, model_directory, pairs=PAIRS, engine="torch"):
    expected = load_cpu_reranker(model_directory, engine).logits(pairs)
    errors = []
    for precision in TOLERANCES:
        reranker = resift.Reranker(model_directory, device=args.device, precision=precision, engine=engine)
        assert (reranker.info.device, reranker.info.precision) == (args.device, precision), (
            reranker.info.reason
        )
        for step in (1, -1, 1):  # Eager execution, graph capture, and a replay on other inputs.
            error = assert_close(reranker.logits(pairs[::step]), expected[::step].copy(), precision)
        errors.append(error)
    return ", ".join(errors)


def check_gradients(args, model_directory, training_options=None, get_groups=make_groups, **options):
    model = load_model(ModelOptions(str(model_directory), **options))
    training_options = training_options or TrainingOptions("pointwise")
    reference = TrainingModule(model, training_options, torch.device("cpu"), "fp32")
    errors = []
    for precision in ("fp32", "bf16"):
        module = TrainingModule(model, training_options, torch.device(args.device), precision)
        for seed in range(3):
            results = []
            for candidate in (module, reference):
                candidate.gradients.zero_()
                results.append(candidate.accumulate_gradients(get_groups(seed), dropout=False))
            assert_close(*results, precision)
            error = assert_close(module.gradients.cpu(), reference.gradients, precision)
        errors.append(error)
    return ", ".join(errors)


def check_attention_dropout(args):
    """One-hot values expose the dropout mask, from which the CPU computes the expected gradients."""
    lengths = [64, 7, 33]
    size = 64
    rate = 0.25
    batch = PackedBatch.from_sequences(
        PackedSequences.from_lengths(np.array(lengths, np.int32)), torch.device(args.device)
    )
    torch.manual_seed(0)
    query, key, output_gradient = torch.randn(3, sum(lengths), 4, size).bfloat16().float()
    value = torch.eye(size)[batch.position_ids.cpu()][:, None].repeat(1, 4, 1)
    inputs = [x.to(args.device, torch.bfloat16).requires_grad_() for x in (query, key, value)]
    output = compute_attention(batch, *inputs, (None, None), rate)
    actual = torch.autograd.grad(output, inputs, output_gradient.to(output))
    inputs = [x.requires_grad_() for x in (query, key, value)]
    outputs = []
    for tensors in zip(*(x.split(lengths) for x in (*inputs, output.detach().cpu())), strict=True):
        q, k, v, observed = (x.transpose(0, 1) for x in tensors)
        mask = observed[..., : k.shape[1]] != 0
        outputs.append((((q @ k.mT / size**0.5).softmax(-1) * mask / (1 - rate)) @ v).transpose(0, 1))
    expected = torch.autograd.grad(torch.cat(outputs), inputs, output_gradient)
    observed_rate = (output[:64] == 0).float().mean().item()
    assert abs(observed_rate - rate) < 0.02, f"the dropout rate is {observed_rate}"
    return assert_close(torch.stack(actual).float().cpu(), torch.stack(expected), "bf16")


def check_resume(args, model_directory):
    """A new trainer runs eagerly what the first replays from graphs, with the same dropout masks."""
    options = ModelOptions(str(model_directory), device=args.device, precision="bf16")
    first, second = (
        Trainer(load_model(options), options, TrainingOptions(learning_rate=1e-5), 9, 0) for _ in range(2)
    )
    losses = [first.train_step(step, make_groups(0)) for step in range(4)]
    assert abs(losses[2] - losses[3]) > 1e-3, "two steps drew the same dropout mask"
    second.load_state_dict(first.state_dict())
    expected, actual = (
        [trainer.train_step(step, make_groups(0)) for step in (4, 5)] for trainer in (first, second)
    )
    return assert_close(actual, expected, "fp32")


def check_merger(args, model_directory, kind):
    options = ModelOptions(str(model_directory), max_length=32)
    training_options = TrainingOptions("pointwise", merger=kind, learning_rate=1e-3)
    start, initial, trained = (
        model_directory.with_name(f"{kind}-{name}") for name in ("start", "initial", "trained")
    )
    export_baseline(options, start, 0)
    export_step_zero(start, initial, options, training_options, 0)
    trainer = Trainer(
        load_model(ModelOptions(str(initial))), replace(options, device=args.device), training_options, 5, 0
    )
    for step in range(5):  # Some merger weights start at zero, which would hide errors before them.
        trainer.train_step(step, make_groups(step))
    trainer.module.save_model(trained)
    return f"gradients {check_gradients(args, trained)}; scores {check_scoring(args, trained)}"


def check_server(args, queries):
    from starlette.testclient import TestClient

    from resift.serve.app import create_app
    from resift.serve.options import ServerOptions

    reranker = resift.Reranker(args.packed, device=args.device)
    reference = load_cpu_reranker(args.packed)
    actual = []
    expected = []
    with TestClient(create_app(reranker, ServerOptions()), "http://127.0.0.1") as client:
        for query, passages in queries:
            response = client.post("/v2/rerank", json={"query": query, "documents": passages})
            results = sorted(
                response.raise_for_status().json()["results"], key=lambda result: result["index"]
            )
            actual += [result["relevance_score"] for result in results]
            expected += (
                torch.tensor(reference.logits([(query, text) for text in passages])).sigmoid().tolist()
            )
    return assert_close(actual, expected, "fp16")


def check_training(args, directory):
    """MiniLM's encoder with a random head must learn to rank held-out queries."""
    torch.manual_seed(0)
    transformers.AutoModel.from_pretrained(args.packed, add_pooling_layer=False).save_pretrained(
        directory / "encoder"
    )
    transformers.AutoTokenizer.from_pretrained(args.packed).save_pretrained(directory / "encoder")
    result = resift.train(
        args.packed / "collection",
        directory / "trained",
        model=directory / "encoder",
        split="test",
        device=args.device,
    )
    first = np.mean(result.history.losses[:10])
    last = np.mean(result.history.losses[-10:])
    means = {stage: round(values["nDCG@10"], 3) for stage, values in result.comparison.means.items()}
    assert last < first / 2 and means["trained"] > means["first stage"], (first, last, means)
    return f"{len(result.history.losses)} steps, loss {first:.2f} to {last:.2f}, nDCG@10 {means}"


def list_checks(args, directory):
    for family in SPECIFIC:
        if family not in transformers.CONFIG_MAPPING:
            print(f"skipped {family}: transformers {transformers.__version__} cannot build it")
            continue
        model_directory = save_tiny_model(directory / family, family)
        engine = "torch" if load_model(ModelOptions(str(model_directory))).architecture else "transformers"
        yield f"scoring {family}", partial(check_scoring, args, model_directory, engine=engine)
        yield f"gradients {family}", partial(check_gradients, args, model_directory)
    bert = directory / "bert"
    for loss in ("infonce", "bertlets", "pairwise", "margin-mse"):
        yield f"gradients {loss}", partial(check_gradients, args, bert, TrainingOptions(loss))
    for long in ("max", "mean"):
        yield f"gradients long={long}", partial(check_gradients, args, bert, long=long, max_length=32)
    yield (
        "gradients checkpointed",
        partial(
            check_gradients,
            args,
            bert,
            TrainingOptions("pointwise", batch_tokens=100),
            long="mean",
            max_length=32,
        ),
    )
    for kind in ("attention", "transformer"):
        yield f"merger {kind}", partial(check_merger, args, bert, kind)
    yield "attention dropout", partial(check_attention_dropout, args)
    yield "resume", partial(check_resume, args, bert)
    queries = json.loads((args.packed / "jobs.json").read_text())[: args.queries]
    pairs = [(query, passage) for query, passages in queries for passage in passages]
    yield "scoring MiniLM", partial(check_scoring, args, args.packed, pairs)
    yield "gradients MiniLM", partial(check_gradients, args, args.packed)
    yield "server MiniLM", partial(check_server, args, queries)
    yield "train MiniLM", partial(check_training, args, directory)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--packed", type=Path, required=True)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--queries", type=int, default=4, help="queries of 100 passages for MiniLM")
    parser.add_argument(
        "--only", nargs="+", default=[""], help="run the checks whose name contains any of these"
    )
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    failure_count = 0
    with tempfile.TemporaryDirectory() as directory:
        for name, check in list_checks(args, Path(directory)):
            if any(pattern in name for pattern in args.only):
                try:
                    print(f"ok     {name}: {check()}", flush=True)
                except Exception:
                    failure_count += 1
                    print(f"FAILED {name}: {traceback.format_exc(-3)}", flush=True)
    sys.exit(bool(failure_count))


if __name__ == "__main__":
    main()
