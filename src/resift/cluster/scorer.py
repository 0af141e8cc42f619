"""A model on a worker pool: sent as an asset, loaded once by each worker, and in one precision on all."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from resift.cluster.assets import AssetFiles, WorkerAsset, stored_assets
from resift.cluster.executor import WorkerPool
from resift.cluster.worker import get_thread_count
from resift.engines.info import ModelInfo
from resift.errors import ResiftError
from resift.models.hub import open_checkpoint
from resift.models.options import EngineName, ModelOptions, Precision
from resift.models.prompts import get_short_name
from resift.ranking.tuned import fill_tuned_options
from resift.reranker import Reranker


def create_model_asset(model: str, revision: str | None = None) -> WorkerAsset[str]:
    """A hub model is sent like a local directory, so that workers need no network access.

    The worker's directory has the model's name, which selects a built-in prompt.
    """
    name = re.sub(r"\W", "-", get_short_name(model), flags=re.ASCII) or "model"
    return WorkerAsset(model, partial(_read_model_files, model, revision, name), partial(_join_path, name))


class PoolScorer:
    """A `Reranker` for the tasks of `pool`. The first worker to load it selects the precision for all."""

    def __init__(self, model: ModelOptions | Reranker, pool: WorkerPool | None = None) -> None:
        self.pool = pool or WorkerPool()
        self._reranker = model if isinstance(model, Reranker) else None
        self._options = (
            _get_model_options(model) if isinstance(model, Reranker) else fill_tuned_options(model)
        )
        name = self._options.model
        self._asset = create_model_asset(name, self._options.revision)
        self._is_pinned = isinstance(model, Reranker)
        self.info = self.pool.run_task(self._load_info)
        if isinstance(model, Reranker) and not self.info.is_same_model(model.info):
            raise ResiftError(f"{name} has changed since the Reranker loaded it. Load it again.")
        if self.info.model != name:
            revision = open_checkpoint(name, self._options.revision).revision
            self.info = replace(self.info, model=name, revision=revision)
        self._is_pinned = True
        self._options = _pin_options(self._options, self.info)

    def load_reranker(self) -> Reranker:
        """Call this inside a task."""
        if self._reranker:
            return self._reranker
        threads = self._options.threads or get_thread_count()
        options = replace(self._options, model=self._asset.load(), threads=threads)
        loaded = stored_assets[self._asset.key].loaded if self._asset.is_remote else {}
        try:
            reranker = self._reranker = loaded.get(options) or Reranker.from_model(options)
        except ResiftError as error:
            if not self._is_pinned or options.precision == "fp32":
                raise
            raise ResiftError(
                f"All workers must use precision={options.precision} and engine={options.engine}, like the "
                f"first process to load the model. On mixed hardware, use --precision fp32. Cause: {error}"
            ) from None
        loaded[_pin_options(options, reranker.info)] = reranker
        return reranker

    def _load_info(self) -> ModelInfo:
        return self.load_reranker().info

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"pool": None, "_reranker": None}


def _pin_options(options: ModelOptions, info: ModelInfo) -> ModelOptions:
    """Each engine quantizes differently, so int8 also pins the engine. In a float precision they agree."""
    engine = cast(EngineName, info.engine) if info.precision == "int8" else options.engine
    return replace(options, precision=cast(Precision, info.precision), engine=engine)


def _get_model_options(reranker: Reranker) -> ModelOptions:
    """Without the driver's thread count and GPU index."""
    info = reranker.info
    options = replace(
        reranker.scorer.options, revision=info.revision, device=info.device.partition(":")[0], threads=None
    )
    return _pin_options(options, info)


def _join_path(subdirectory: str, directory: Path) -> str:
    return str(directory / subdirectory)


def _read_model_files(model: str, revision: str | None, subdirectory: str) -> AssetFiles:
    checkpoint = open_checkpoint(model, revision)
    return {
        f"{subdirectory}/{path.as_posix()}": (checkpoint.directory / path).read_bytes()
        for path in checkpoint.list_files()
    }
