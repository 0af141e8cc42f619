"""The cache of precision selections, each with its int8 statistics."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from resift.cache import get_cache_directory, get_cache_home
from resift.engines.base import FP32, Backend, EngineConfig
from resift.engines.precision import TOLERANCE, Selection, select_precision
from resift.engines.self_check import tokenize_sample
from resift.fileio import atomic_write
from resift.hashing import stable_hash
from resift.models.loading import Model
from resift.progress import log
from resift.version import __version__

VERSION = 7
"""Raise it when the file's layout, the int8 arithmetic or the search changes."""


def load_or_select_precision(model: Model, backends: Sequence[Backend], precision: str) -> Selection:
    """`select_precision`, once per machine. Of two processes, the second waits for the first."""
    if precision == "fp32" and backends[-1].device == "cpu":
        return Selection(backends[-1].name, "cpu", FP32)
    name = f"{_compute_key(model, backends, precision)}.npz"
    if selection := _read_selection(get_cache_home() / "precision" / name):  # It may be read-only.
        return selection

    from filelock import FileLock  # Slow to import, and not needed for a cached start.

    path = get_cache_directory("precision") / name
    with FileLock(path.with_suffix(".lock")):
        if selection := _read_selection(path):
            return selection
        log.info(
            "Checking which precision suits %s on this machine. This is done once.", model.checkpoint.name
        )
        selection = select_precision(model, backends, precision)
        config = selection.config
        log.info("Using %s: %s.", config.precision, selection.reason)
        with suppress(OSError), atomic_write(path) as draft:  # A full disk costs only the next start's time.
            fields = asdict(replace(selection, config=replace(config, statistics={})))
            header = json.dumps([fields, list(config.statistics)])
            np.savez(draft, np.frombuffer(header.encode(), np.uint8), *config.statistics.values())
    return selection


def _compute_key(model: Model, backends: Sequence[Backend], precision: str) -> str:
    """It covers the weights and the token ids that they are checked on, and no other file of the model."""
    samples = tokenize_sample(model, "calibration"), tokenize_sample(model, "check")
    inputs = [
        x.tolist() for sample in samples for x in (sample.input_ids, sample.token_type_ids, sample.lengths)
    ]
    environments = [(backend.name, backend.device, backend.describe_environment()) for backend in backends]
    versions = VERSION, __version__, TOLERANCE
    return stable_hash(versions, model.checkpoint.weights_key, model.label, inputs, environments, precision)


def _read_selection(path: Path) -> Selection | None:
    try:
        with np.load(path) as stored:
            header, *arrays = stored.values()
        fields, names = json.loads(header.tobytes())
        settings = fields.pop("config")
        settings |= {key: tuple(value) for key, value in settings.items() if isinstance(value, list)}
        config = EngineConfig(**settings | {"statistics": dict(zip(names, arrays, strict=True))})
        return Selection(config=config, **fields)
    except Exception:  # Absent, or damaged in any of the ways that zip, numpy and JSON can report.
        return None
