"""Finding a checkpoint: in a directory, in the Hugging Face cache, or on the hub."""

import os
import re
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path

lazy from huggingface_hub import try_to_load_from_cache
lazy from huggingface_hub.errors import HFValidationError
lazy from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from resift.errors import ResiftError
from resift.models.checkpoint import SETTINGS_SUFFIXES, Checkpoint, CheckpointConfig
from resift.models.download import DownloadError, check_hub_reachable, download_files, list_repository_files
from resift.models.snapshots import find_verified_snapshot, mark_snapshot_verified
from resift.models.support import check_supported
from resift.models.training_queries import TRAINING_QUERIES_FILE
from resift.progress import log

_SETTINGS_PATTERNS = [f"*{suffix}" for suffix in SETTINGS_SUFFIXES]
_REQUIRED_PATTERNS = (
    "*/config.json",
    "additional_chat_templates/*",
    "chat_template.*",
    "config_sentence_transformers.json",
    "model.safetensors.index.json",
    "modules.json",
    "sentence_bert_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    TRAINING_QUERIES_FILE,
)
"""Settings files whose absence changes scores or measures."""
_FIRST_VERSION_WITH_PROMPTS = (4, 41)
"""No sentence-transformers that saves a cross-encoder's prompt runs on an older transformers."""


def open_checkpoint(
    model: str,
    revision: str | None,
    check_config: Callable[[CheckpointConfig], None] | None = None,
) -> Checkpoint:
    """The hub is contacted only if the cache is not known to be complete.

    An unsupported model is rejected, and `check_config` is called, before any weights are downloaded.
    """
    if directory := find_local_directory(model):
        config = CheckpointConfig(directory, model)
    elif directory := find_verified_snapshot(model, revision):
        config = CheckpointConfig(directory, model, directory.name)
    else:
        _check_hub_name(model)
        snapshot = _fetch_settings(model, revision)
        config = CheckpointConfig(snapshot, model, snapshot.name)
    check_supported(config)
    if check_config:
        check_config(config)
    if config.revision:
        _fetch_weights(config)
        if not directory and _list_missing_settings(model, config.directory) == []:
            mark_snapshot_verified(config.directory)
    return Checkpoint(config.directory, model, config.revision)


def find_local_directory(model: str) -> Path | None:
    """The absolute directory that `model` names, if there is one."""
    path = os.path.expanduser(model)  # noqa: PTH111  Path.expanduser raises for an unknown user.
    return Path(path).absolute() if os.path.isdir(path) else None  # noqa: PTH112  Path("") is a directory.


def _check_hub_name(name: str) -> None:
    message = f"The model {name!r} is neither a directory nor a hub name such as owner/model."
    if Path(name).is_file():
        raise ResiftError(f"{message} It is a file: pass the directory that holds config.json.")
    try:
        validate_repo_id(name)
    except HFValidationError as error:
        raise ResiftError(f"{message} {error}") from None


def _fetch_settings(name: str, revision: str | None) -> Path:
    """The snapshot directory, with every settings file. A cached commit is completed, never replaced."""
    config_file = try_to_load_from_cache(name, "config.json", revision=revision)
    if not isinstance(config_file, str):
        try:
            return download_files(name, revision, _SETTINGS_PATTERNS)
        except DownloadError as error:
            raise ResiftError(
                f"The model {name!r} is not a directory, is not cached, and could not be downloaded: {error}"
            ) from error

    snapshot = Path(config_file).parent
    if _list_missing_settings(name, snapshot) == []:
        return snapshot
    try:
        check_hub_reachable(name, snapshot.name)
        download_files(name, snapshot.name, _SETTINGS_PATTERNS)
    except DownloadError as error:
        _check_usable_offline(name, snapshot, error)
        log.debug("Using the cached files of %s: %s", name, error)
    return snapshot


def _list_missing_settings(name: str, snapshot: Path) -> list[str] | None:
    """None if the cache has no list of the repository's files."""
    if (files := list_repository_files(name, snapshot.name)) is None:
        return None
    return [file for file in files if file.endswith(SETTINGS_SUFFIXES) and not (snapshot / file).is_file()]


def _check_usable_offline(name: str, snapshot: Path, error: DownloadError) -> None:
    missing = _list_missing_settings(name, snapshot)
    if required := [
        file for file in missing or () if any(fnmatch(file, pattern) for pattern in _REQUIRED_PATTERNS)
    ]:
        raise _make_incomplete_error(name, required, error) from error
    if missing is None and _may_lack_modules(name, snapshot):
        raise ResiftError(
            f"The download of {name!r} may be incomplete: transformers cached it, and does not fetch "
            f"sentence-transformers' files, which can change scores. They could not be downloaded: {error} "
            f"If the repository has no modules.json, pass the directory {snapshot} as the model."
        ) from error


def _may_lack_modules(name: str, snapshot: Path) -> bool:
    """Whether a client fetched single files, and never requested modules.json.

    The cache records in `.no_exist` each file that such a client requested and the repository lacks.
    """
    absent_files = snapshot.parents[1] / ".no_exist" / snapshot.name
    if not absent_files.is_dir() or any(
        (directory / "modules.json").exists() for directory in (snapshot, absent_files)
    ):
        return False
    version = CheckpointConfig(snapshot, name).config.get("transformers_version") or ""
    return tuple(map(int, re.findall(r"\d+", version))) >= _FIRST_VERSION_WITH_PROMPTS


def _fetch_weights(config: CheckpointConfig) -> None:
    """Files that the repository lacks are left for `Checkpoint` to report."""
    missing = [file for file in config.weight_files if not (config.directory / file).is_file()]
    if missing and (available := list_repository_files(config.name, config.directory.name)) is not None:
        missing = [file for file in missing if file in available]
    if missing:
        try:
            download_files(config.name, config.revision, missing)
        except DownloadError as error:
            raise _make_incomplete_error(config.name, missing, error) from error


def _make_incomplete_error(name: str, files: list[str], error: DownloadError) -> ResiftError:
    return ResiftError(
        f"The download of {name!r} is incomplete: the cache lacks {', '.join(files[:5])}, "
        f"which could not be downloaded: {error}"
    )
