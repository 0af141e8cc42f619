"""Training beside sentence-transformers' CrossEncoderTrainer: speed, peak memory and final quality.

All contenders get the same batches of 8 groups of 4 pairs, binary cross-entropy, AdamW, warmup and clipping.
Each has its own process, and they take turns on every step. The times include tokenization, and exclude the
first step. A GPU is used if there is one.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from contenders import COOLDOWN_SECONDS, RESIFT, print_header, print_row
from workload import DATA_DIRECTORY

import resift
from resift.hashing import stable_hash
from resift.models.options import DEFAULT_MODEL, ModelOptions
from resift.sampling.groups import Group

GROUPS_PER_BATCH = 8
NEGATIVE_COUNT = 3
PAIRS_PER_BATCH = GROUPS_PER_BATCH * (1 + NEGATIVE_COUNT)
LEARNING_RATE = 2e-5
WARMUP_FRACTION = 0.1
CONTENDERS = (RESIFT, "st-fp32", "st-bf16")


@dataclass(frozen=True)
class Worker:
    """The side of a contender that runs in its own process."""

    name: str
    args: argparse.Namespace
    groups: list[Group]
    output_directory: Path
    connection: Connection

    def finish_step(self) -> None:
        """Send the peak memory in MB, and block until the driver starts the next step."""
        if torch.cuda.is_available():
            torch.cuda.synchronize()
            self.connection.send(torch.cuda.max_memory_allocated() / 2**20)
        else:
            self.connection.send(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10)
        self.connection.recv()


def train_resift(worker: Worker) -> None:
    from resift.models.loading import load_model
    from resift.training.options import TrainingOptions
    from resift.training.trainer import Trainer

    args = worker.args
    model_options = ModelOptions(args.model, max_length=args.max_length, long="truncate")
    options = TrainingOptions(loss="pointwise", learning_rate=LEARNING_RATE, warmup=WARMUP_FRACTION)
    trainer = Trainer(load_model(model_options), model_options, options, args.steps, args.seed)
    for step_index in range(args.steps):
        start = step_index * GROUPS_PER_BATCH
        trainer.train_step(step_index, worker.groups[start : start + GROUPS_PER_BATCH])
        worker.finish_step()
    trainer.module.save_model(worker.output_directory)


def train_peer(worker: Worker) -> None:
    from datasets import Dataset
    from datasets.table import InMemoryTable
    from sentence_transformers.cross_encoder import (
        CrossEncoder,
        CrossEncoderTrainer,
        CrossEncoderTrainingArguments,
        losses,
    )
    from torch.utils.data import BatchSampler, SequentialSampler
    from transformers import PrinterCallback, TrainerCallback

    class StepCallback(TrainerCallback):
        def on_step_end(self, *_, **__):
            worker.finish_step()

    def create_sequential_sampler(dataset, batch_size, **_):
        return BatchSampler(SequentialSampler(dataset), batch_size, drop_last=False)

    rows = [
        {"query": group.query, "passage": passage.text, "label": float(passage is group.positive)}
        for group in worker.groups
        for passage in group.passages
    ]
    model = CrossEncoder(worker.args.model, max_length=worker.args.max_length)
    training_arguments = CrossEncoderTrainingArguments(
        worker.output_directory,
        per_device_train_batch_size=PAIRS_PER_BATCH,
        batch_sampler=create_sequential_sampler,
        num_train_epochs=1,
        learning_rate=LEARNING_RATE,
        warmup_steps=WARMUP_FRACTION,
        weight_decay=0.01,
        bf16=worker.name == "st-bf16",
        use_cpu=not torch.cuda.is_available(),
        seed=worker.args.seed,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    loss = losses.BinaryCrossEntropyLoss(model)
    # Without a fingerprint, datasets hashes the table with dill, which fails on Python 3.15.
    dataset = Dataset(InMemoryTable.from_pylist(rows), fingerprint="benchmark")
    trainer = CrossEncoderTrainer(model, training_arguments, dataset, loss=loss, callbacks=[StepCallback()])
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    model.save_pretrained(str(worker.output_directory), create_model_card=False)


def sample_groups(args: argparse.Namespace) -> list[Group]:
    """Exactly one epoch of complete groups, in a shuffled order."""
    group_count = GROUPS_PER_BATCH * args.steps
    training_set = resift.sample(
        DATA_DIRECTORY / args.data,
        seed=args.seed,
        num_queries=2 * group_count,
        num_positives=10,
        num_negatives=NEGATIVE_COUNT,
    )
    groups = [group for group in training_set.groups if len(group.negatives) == NEGATIVE_COUNT]
    if len(groups) < group_count:
        sys.exit(f"--steps={args.steps} needs {group_count} groups, but {args.data} has {len(groups)}.")
    return sorted(groups, key=stable_hash)[:group_count]


def run_workers(args: argparse.Namespace, directory: Path) -> dict[str, tuple[float, float]]:
    """Per contender, the total seconds of its timed steps and its peak memory in MB."""
    groups = sample_groups(args)
    context = multiprocessing.get_context("spawn")
    connections = {}
    processes = {}
    for name in args.only:
        connections[name], worker_connection = context.Pipe()
        worker = Worker(name, args, groups, directory / name, worker_connection)
        processes[name] = context.Process(
            target=train_resift if name == RESIFT else train_peer, args=[worker]
        )
        processes[name].start()
        worker_connection.close()
        connections[name].recv()
    results = dict.fromkeys(args.only, (0.0, 0.0))
    for _ in range(args.steps - 1):
        for name, connection in connections.items():
            time.sleep(COOLDOWN_SECONDS)
            start_time = time.perf_counter()
            connection.send(None)
            peak_megabytes = connection.recv()
            results[name] = (results[name][0] + time.perf_counter() - start_time, peak_megabytes)
    for name, connection in connections.items():
        connection.send(None)
        processes[name].join()
    return results


def evaluate_model(args: argparse.Namespace, directory: Path) -> float:
    options = ModelOptions(str(directory), precision="fp32", max_length=args.max_length, long="truncate")
    result = resift.run(DATA_DIRECTORY / args.test, model=options, depth=20, measures="nDCG@10")
    return result.comparison.means["re-ranked"]["nDCG@10"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--data", default="trec-dl-2020", help="A name in the data directory.")
    parser.add_argument("--max-length", type=int, default=256)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--test", help="A collection on whose top 20 to evaluate each trained model.")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as directory:
        results = run_workers(args, Path(directory))
        print_header("Contender", "Pairs/s", f"{args.only[0]}'s speedup", "Peak MB", "nDCG@10")
        for name, (seconds, peak_megabytes) in results.items():
            print_row(
                name,
                f"{(args.steps - 1) * PAIRS_PER_BATCH / seconds:,.2f}",
                f"{seconds / results[args.only[0]][0]:.2f}x",
                f"{peak_megabytes:,.0f}",
                f"{evaluate_model(args, Path(directory, name)):.4f}" if args.test else "",
            )


if __name__ == "__main__":
    main()
