"""Calls of the Hugging Face client, and the cause and remedy of each way in which they fail."""

import errno
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

lazy from huggingface_hub import constants, errors, get_cached_repo_tree, model_info, snapshot_download

from resift.progress import log

MAX_TIMEOUT_SECONDS = 24 * 60 * 60
"""The HTTP client raises OverflowError for a timeout above about 24 days."""
_PROBE_TIMEOUT_SECONDS = 10
_IGNORED_DIRECTORIES = ("onnx/", "openvino/")
_STORAGE_ERRORS = (errno.EACCES, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENOTDIR)

_client_lock = threading.Lock()


class DownloadError(Exception):
    """The message gives the cause and the remedy."""


def download_files(name: str, revision: str | None, patterns: list[str]) -> Path:
    """Fetch the files that match `patterns` into the hub cache, and return the snapshot directory."""
    with _configure_client(name, revision):
        snapshot = Path(
            snapshot_download(
                name,
                revision=revision,
                allow_patterns=patterns,
                ignore_patterns=[f"{directory}*" for directory in _IGNORED_DIRECTORIES],
            )
        )
    if list_repository_files(name, snapshot.name) is None:
        # With no list of files, the client hides a failed request and returns whatever is cached.
        check_hub_reachable(name, revision)
    return snapshot


def check_hub_reachable(name: str, revision: str | None) -> None:
    """One request with a short timeout, so that a cached model loads promptly without a network."""
    with _configure_client(name, revision):
        model_info(name, revision=revision, timeout=_PROBE_TIMEOUT_SECONDS)


def list_repository_files(name: str, commit: str) -> list[str] | None:
    """The files of a commit, if an earlier download has cached their list. Opens no connection."""
    try:
        files = get_cached_repo_tree(name, revision=commit)
    except errors.CachedRepoTreeNotFoundError:
        return None
    return [file.path for file in files if not file.path.startswith(_IGNORED_DIRECTORIES)]


@contextmanager
def _configure_client(name: str, revision: str | None) -> Iterator[None]:
    """Disable telemetry and cap the timeouts, for this block only, and translate errors.

    The client reads these settings from module constants, and has no per-call argument for them.
    """
    with _client_lock:
        overrides = {
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_ETAG_TIMEOUT": min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS),
            "HF_HUB_DOWNLOAD_TIMEOUT": min(constants.HF_HUB_DOWNLOAD_TIMEOUT, MAX_TIMEOUT_SECONDS),
        }
        original = {setting: getattr(constants, setting) for setting in overrides}
        vars(constants).update(overrides)
        try:
            yield
        except Exception as error:  # The client raises errors of its own, of its HTTP library and of the OS.
            log.debug("The request for %s failed", name, exc_info=True)
            raise DownloadError(_describe_failure(error, revision)) from error
        finally:
            vars(constants).update(original)


def _describe_failure(error: BaseException, revision: str | None) -> str:
    while isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    token_remedy = "set HF_TOKEN to a token that can read it, or run `hf auth login`."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "offline mode is on. Unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE to download it."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"it has no revision {revision or 'main'!r}. Pass an existing branch, tag or commit."
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        cause = f"the hub returned HTTP {status}"
        if error.server_message:
            cause += f" ({_get_first_line(error.server_message)})"
        if isinstance(error, errors.GatedRepoError):
            return f"{cause}. The model is gated: accept its terms on its hub page, then {token_remedy}"
        if status in (401, 403, 404):
            return f"{cause}. Check the name. If the model is private or gated, {token_remedy}"
        return f"{cause}. Try again later."
    if isinstance(error, OSError) and error.errno in _STORAGE_ERRORS:
        return (
            f"it cannot be saved in {constants.HF_HUB_CACHE} ({error.strerror}). "
            "Set HF_HOME to a writable directory with free space."
        )
    return (
        f"{type(error).__name__}: {_get_first_line(str(error))}. "
        "Check the network, the proxy settings and HF_ENDPOINT."
    )


def _get_first_line(text: str) -> str:
    return text.strip().partition("\n")[0][:300].rstrip(".")
