"""Scoring with the current weights of a `TrainingModule`, without saving them."""

import copy
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from resift.engines.base import Engine, EngineConfig
from resift.engines.registry import ENGINES, load_engine
from resift.hashing import stable_hash
from resift.models.checkpoint import Checkpoint
from resift.pipeline.scoring import ScoringTask
from resift.scorer import PairScorer
from resift.training.backbones import TransformersBackbone
from resift.training.devices import make_scoring_options
from resift.training.module import TrainingModule


class _InMemoryCheckpoint(Checkpoint):
    """For building an engine only: its fingerprint is still that of the files."""

    def __init__(self, checkpoint: Checkpoint, weights: Mapping[str, Tensor]) -> None:
        vars(self).update(vars(checkpoint))
        vars(self).pop("weights_key", None)
        self._file_weights_key = checkpoint.weights_key
        self._live_weights = weights

    @cached_property
    def weights_key(self) -> str:
        """It keys the cache of the precision search."""
        digests = [hashlib.sha256(x.numpy(force=True)).hexdigest() for x in self._live_weights.values()]
        return stable_hash(self._file_weights_key, digests)

    def read_stored(self, name: str, rows: slice | None = None) -> NDArray[Any]:
        if name in self._live_weights:
            return self._live_weights[name][rows or ...].numpy(force=True).copy()
        return super().read_stored(name, rows)


class ModuleScorer:
    """It uses the engine and the windows of `Reranker`, whatever `max_windows` training has."""

    def __init__(self, module: TrainingModule, thread_count: int | None, allow_int8: bool = False) -> None:
        self._module = module
        self._options = make_scoring_options(
            module.model.checkpoint.directory, module.device, module.precision, thread_count, allow_int8
        )
        # An engine in a float precision is selected and checked once, on the initial weights.
        scorer = PairScorer.from_options(self._options)
        self._model = scorer.model
        self._info = scorer.info

    def score_tasks(self, tasks: Sequence[ScoringTask]) -> Iterator[tuple[str, dict[str, float]]]:
        """Each task's query id, and the logit of each of its passages."""
        scorer = PairScorer(self._options, self._build_engine(), self._info)
        results = scorer.score_queries((task.query, list(task.passages.values())) for task in tasks)
        for task, scores in zip(tasks, results, strict=True):
            yield task.query_id, dict(zip(task.passages, scores.logits.tolist(), strict=True))

    def _build_engine(self) -> Engine:
        if isinstance(self._module.backbone, TransformersBackbone):
            # This engine runs the very parameters that are being trained.
            engine = copy.copy(self._module.backbone.engine)
            engine.model = self._model
            engine.module.eval()
            return engine
        model = replace(
            self._model, checkpoint=_InMemoryCheckpoint(self._model.checkpoint, self._module.weights)
        )
        if self._options.precision == "auto":  # int8 is calibrated and checked for each set of weights.
            return load_engine(model, self._options)[0]
        name = self._info.engine
        backend = ENGINES[name].create_backend(name, model, self._info.device, self._options.threads)
        return backend.build_engine(EngineConfig(self._info.precision))
