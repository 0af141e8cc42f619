"""Where a fitted cascade is stored, and the migration of those that 0.1.0 stored in the cache."""

import shlex
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from resift.cache import get_cache_home
from resift.cascade.inference import supports_early_exit
from resift.cascade.policy import VERSION, Cascade
from resift.engines.info import ModelInfo
from resift.errors import ResiftError
from resift.hashing import stable_hash
from resift.models.artifacts import Artifact, read_artifact
from resift.models.builtin_prompts import BUILTIN_PROMPTS
from resift.models.loading import DEFAULT_MAX_LENGTH
from resift.progress import log

_KIND = "cascade"
_MIGRATED_KIND = "migrated-cascade"
"""Kept apart, so that it never takes precedence over a cascade that was fitted later."""


def get_artifact(info: ModelInfo, location: str | None = None) -> Artifact:
    """One cascade serves every precision. `location` is `Checkpoint.location`; by default `info.model`."""
    # The leading 1 is part of the names of stored files. The format version is in the header.
    key = stable_hash(
        1, info.fingerprint, info.label, info.max_length, info.long, *info.prompt_settings.items()
    )
    return Artifact(_KIND, key, location or info.model)


def save_cascade(cascade: Cascade, info: ModelInfo, location: str | None = None) -> Path:
    return get_artifact(info, location).write(cascade.to_dict(), {"probes": cascade.probes})


def load_cascade(info: ModelInfo, location: str | None = None) -> Cascade:
    """If the model cannot stop early as it runs here, the result has no rules."""
    if not supports_early_exit(info):
        log.info("The cascade cannot stop %s early as it runs here, so every layer runs.", info.model)
        return Cascade("", 0, 0, 1, [], [], np.empty(0, np.float32))
    path = find_cascade_file(get_artifact(info, location))
    if path is None and info.max_length > DEFAULT_MAX_LENGTH:  # The default of every model in 0.1.0.
        path = find_cascade_file(get_artifact(replace(info, max_length=DEFAULT_MAX_LENGTH), location))
        if path:
            log.info(
                "The cascade is fitted to max_length=%d, not %d. If many pairs are longer, calibrate again.",
                *(DEFAULT_MAX_LENGTH, info.max_length),
            )
    if path is None:
        flags = ["--model", info.model, "--max-length", str(info.max_length), "--long", info.long]
        flags += ["--label", info.label] if info.label else []
        flags += ["--prompt", info.prompt] if info.prompt in BUILTIN_PROMPTS else []
        flags += [f"--instruction={info.instruction}"] if info.instruction else []
        raise ResiftError(
            f"The cascade is not fitted to {info.model} with these settings and revision. "
            f"Fit it to your collection, which needs no labels: resift calibrate DATA {shlex.join(flags)}"
        )
    header, arrays = read_artifact(path, VERSION)
    return Cascade.from_dict(header, arrays["probes"], info.fingerprint)


def find_cascade_file(artifact: Artifact) -> Path | None:
    """A cascade of 0.1.0 is used if there is no other, and is copied to the artifact's path if possible."""
    if path := artifact.find_path():
        return path
    migrated_path = Artifact(_MIGRATED_KIND, artifact.key).find_path()
    old_path = migrated_path or get_cache_home() / _KIND / f"{artifact.key}.npz"
    if not old_path.is_file():
        return None
    with suppress(OSError, ResiftError):
        artifact.import_file(old_path)
    return artifact.find_path() or old_path


def migrate_cached_cascades() -> int:
    """Copy each cascade in the cache to the data directory, unless it is there. Return how many were copied.

    The originals stay, so that an installation of 0.1.0 still finds them.
    """
    copied_count = 0
    for cached_file in sorted((get_cache_home() / _KIND).glob("[0-9a-f]" * 32 + ".npz")):
        artifact = Artifact(_MIGRATED_KIND, cached_file.stem)
        if not artifact.find_path():
            artifact.import_file(cached_file)
            copied_count += 1
    return copied_count
