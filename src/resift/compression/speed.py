"""Measuring the scoring time of pruned models on this CPU."""

import math
import shutil
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from resift.compression.structure import (
    Plan,
    get_group_count,
    list_blocks,
    save_pruned_model,
    select_channels,
)
from resift.engines.base import FP32
from resift.engines.registry import ENGINES
from resift.inputs.sequences import FloatArray
from resift.inputs.windows import Pair
from resift.models.loading import load_model
from resift.models.options import ModelOptions
from resift.scorer import PairScorer

_ROUND_COUNT = 5


def load_timing_scorer(options: ModelOptions) -> PairScorer:
    """The model as `Reranker` runs it by default on this CPU, on one thread."""
    return PairScorer.from_options(replace(options, device="cpu", precision="auto", threads=1))


def measure_seconds(scorers: Sequence[PairScorer], pairs: Sequence[Pair]) -> list[float]:
    """The CPU time in which each scorer tokenizes and scores `pairs`: the minimum of interleaved rounds."""
    seconds = [math.inf] * len(scorers)
    for _ in range(_ROUND_COUNT):
        for index, scorer in enumerate(scorers):
            start_time = time.process_time()
            list(scorer.score_pairs(pairs))
            seconds[index] = min(seconds[index], time.process_time() - start_time)
    return [max(value, 1e-9) for value in seconds]


def measure_plan_costs(
    original: PairScorer, plans: Sequence[Plan], pairs: Sequence[Pair], directory: Path
) -> list[float]:
    """Each plan's scoring time as a fraction of the original's. `directory` is for temporary files."""
    try:
        scorers = [_build_probe(original, plan, directory / str(index)) for index, plan in enumerate(plans)]
        original_seconds, *seconds = measure_seconds([original, *scorers], pairs)
    finally:
        shutil.rmtree(directory, ignore_errors=True)
    return [value / original_seconds for value in seconds]


def _build_probe(original: PairScorer, plan: Plan, directory: Path) -> PairScorer:
    """A model with the sizes of `plan`, in the original's engine and precision. Its scores mean nothing."""
    weights: dict[str, FloatArray] = {}
    for block in list_blocks(original.model):
        channels = np.arange(get_group_count(plan, block) * block.group_size)
        weights |= select_channels(original.model, block, channels)
    save_pruned_model(original.model, plan, weights, directory)
    options = replace(original.options, model=str(directory))
    info = original.info
    backend = ENGINES[info.engine].create_backend(info.engine, load_model(options), "cpu", options.threads)
    config = FP32 if info.precision == "fp32" else next(backend.iterate_configs(info.precision))
    return PairScorer(options, backend.build_engine(config), info)
