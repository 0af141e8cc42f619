"""GPU training speed beside sentence-transformers' CrossEncoderTrainer in bf16.

Both get the same batches, binary cross-entropy, dropout, fused AdamW, warm-up and clipping. Tokenization is
timed. The contenders alternate, and the first steps of each run are timed separately. The peer needs
`pip install datasets`. `--packed` takes the directory that `gpu.py --pack` wrote.
"""

import argparse
import random
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import transformers
from datasets import Dataset
from gpu import describe_environment, prepare_model
from sentence_transformers.cross_encoder import (
    CrossEncoder,
    CrossEncoderTrainer,
    CrossEncoderTrainingArguments,
    losses,
)
from torch.utils.data import BatchSampler, SequentialSampler

import resift
from resift.models.loading import load_model
from resift.models.options import ModelOptions
from resift.training.options import TrainingOptions
from resift.training.trainer import Trainer

NEGATIVE_COUNT = 7
LEARNING_RATE = 2e-5
WARMUP = 0.1
MAX_LENGTH = 256


class StepTimer(transformers.TrainerCallback):
    """Synchronizes only after the last warm-up step and after the last step."""

    def __init__(self, args):
        self.args = args
        self.step_count = 0
        self.timestamps = [time.perf_counter()]

    def on_step_end(self, *_, **__):
        self.step_count += 1
        if self.step_count in (self.args.warmup_steps, self.args.steps):
            torch.get_device_module(self.args.device).synchronize()
            self.timestamps.append(time.perf_counter())


def train_resift(args, model_directory, batches, timer):
    options = ModelOptions(
        str(model_directory), device=args.device, precision="bf16", max_length=MAX_LENGTH, long="truncate"
    )
    training_options = TrainingOptions(loss="pointwise", learning_rate=LEARNING_RATE, warmup=WARMUP)
    trainer = Trainer(load_model(options), options, training_options, len(batches), 0)
    assert trainer.module.bf16, "The gradient check fell back to fp32."
    step_losses = []
    for step, batch in enumerate(batches):
        step_losses.append(trainer.train_step(step, batch))
        timer.on_step_end()
    return statistics.fmean(step_losses)


def train_peer(args, model_directory, batches, timer, cudnn_attention=False, compiled=False):
    def make_sequential_sampler(dataset, batch_size, **_):
        return BatchSampler(SequentialSampler(dataset), batch_size, drop_last=False)

    rows = [
        {"query": group.query, "passage": passage.text, "label": float(passage is group.positive)}
        for batch in batches
        for group in batch
        for passage in group.passages
    ]
    torch.backends.cuda.enable_cudnn_sdp(cudnn_attention)
    model = CrossEncoder(
        str(model_directory), max_length=MAX_LENGTH, device=args.device, model_kwargs={"dtype": torch.float32}
    )
    if compiled:
        for layer in model.transformers_model.base_model.encoder.layer:  # They share one compiled graph.
            layer.compile(dynamic=True)
    with tempfile.TemporaryDirectory() as output_directory:
        settings = CrossEncoderTrainingArguments(
            output_directory,
            per_device_train_batch_size=len(rows) // len(batches),
            batch_sampler=make_sequential_sampler,
            num_train_epochs=1,
            learning_rate=LEARNING_RATE,
            warmup_steps=WARMUP,
            weight_decay=0.01,
            bf16=True,
            optim="adamw_torch_fused",
            use_cpu=args.device == "cpu",
            logging_nan_inf_filter=False,  # It would synchronize at every step.
            logging_strategy="no",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        loss = losses.BinaryCrossEntropyLoss(model)
        trainer = CrossEncoderTrainer(model, settings, Dataset.from_list(rows), loss=loss, callbacks=[timer])
        trainer.remove_callback(transformers.PrinterCallback)
        return trainer.train().training_loss


CONTENDERS = {
    "resift": train_resift,
    "peer": train_peer,
    "peer-cudnn": partial(train_peer, cudnn_attention=True),
    "peer-compiled": partial(train_peer, compiled=True),
}


def sample_batches(collection, batch_size, step_count):
    sample = resift.sample(collection, split="test", num_positives=100, num_negatives=NEGATIVE_COUNT)
    groups = [group for group in sample.groups if len(group.negatives) == NEGATIVE_COUNT]
    generator = random.Random(0)
    return [generator.sample(groups, batch_size) for _ in range(step_count)]


def compare_speed(args, title, model_directory, batch_size):
    batches = sample_batches(args.packed / "collection", batch_size, args.steps)
    results = {name: [] for name in args.contenders}
    for _ in range(args.rounds):
        for name, runs in results.items():
            timer = StepTimer(args)
            loss = CONTENDERS[name](args, model_directory, batches, timer)
            start, warm, end = timer.timestamps
            runs.append(((end - warm) / (args.steps - args.warmup_steps), warm - start, loss))
    pair_count = batch_size * (1 + NEGATIVE_COUNT)
    medians = {name: [*map(statistics.median, zip(*runs, strict=True))] for name, runs in results.items()}
    print(f"{title}, {pair_count} pairs per step")
    for name, (seconds, startup_seconds, loss) in medians.items():
        print(
            f"  {name}: {1000 * seconds:.1f} ms per step, {pair_count / seconds:,.0f} pairs/s, "
            f"{seconds / next(iter(medians.values()))[0]:.2f}x the time; "
            f"loading and warm-up {startup_seconds:.1f} s; mean loss {loss:.3f}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--packed", type=Path, required=True)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--models", nargs="+", choices=["minilm", "base"], default=["minilm", "base"])
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=["resift", "peer"])
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[8, 32], help="groups per step")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--warmup-steps", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    print(describe_environment(args.device))
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name in args.models:
            model_directory = prepare_model(name, args.packed, Path(temporary_directory))
            for batch_size in args.batch_sizes:
                compare_speed(args, name, model_directory, batch_size)


if __name__ == "__main__":
    main()
