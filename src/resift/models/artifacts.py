"""Data fitted to a model, such as a cascade. It cannot be rebuilt from the model, so it is never cached.

An artifact is an .npz file of arrays with a JSON `header` that holds its format version. It is stored in a
subdirectory of the model, which `Checkpoint.fingerprint` does not cover, or in the user's data directory.
"""

import json
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from numpy.typing import NDArray

from resift.errors import ResiftError
from resift.fileio import atomic_write
from resift.format_version import check_format_version
from resift.models.hub import find_local_directory

ARTIFACT_DIRECTORY = "resift"
"""The subdirectory of a model that holds its artifacts."""


def get_data_home() -> Path:
    return Path(os.environ.get("RESIFT_DATA") or platformdirs.user_data_dir("resift"))


@dataclass(frozen=True)
class Artifact:
    """Where one artifact of a model is stored."""

    kind: str
    key: str
    """A hash of the model's fingerprint and of the settings that the artifact depends on."""
    model: str | None = None
    """A directory or a hub name. With None, only the data directory is used."""

    def list_paths(self) -> list[Path]:
        """The paths to search, in order. The first is the one to write, so that a new artifact is found."""
        name = f"{self.kind}-{self.key}.npz"
        data_path = get_data_home() / "artifacts" / name
        directory = find_local_directory(self.model) if self.model else None
        if directory is None or _is_hub_snapshot(directory):
            return [data_path]
        model_path = directory / ARTIFACT_DIRECTORY / name
        return [model_path, data_path] if _is_writable(model_path.parent) else [data_path, model_path]

    def find_path(self) -> Path | None:
        return next((path for path in self.list_paths() if path.is_file()), None)

    def get_output_path(self) -> Path:
        path = self.list_paths()[0]
        if not _is_writable(path.parent):
            raise ResiftError(
                f"Cannot store the {self.kind} in {path.parent}. Set RESIFT_DATA to a writable directory."
            )
        return path

    def write(self, header: Mapping[str, Any], arrays: Mapping[str, Any]) -> Path:
        """`header` must hold the format's `version`."""
        with atomic_write(path := self.get_output_path()) as temporary_path:
            np.savez(temporary_path, header=json.dumps(header), **arrays)
        return path

    def import_file(self, source: Path) -> None:
        with atomic_write(self.get_output_path()) as temporary_path:
            shutil.copyfile(source, temporary_path)


def read_artifact(path: Path, latest_version: int) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
    """Return the header, without its `version` key, and the arrays."""
    with path.open("rb") as file:
        try:
            with np.load(file) as archive:
                arrays = dict(archive)
            header = json.loads(str(arrays.pop("header")))
            version = header.pop("version")
        except Exception as error:  # zip, numpy and JSON report damage under many types.
            raise ResiftError(
                f"{path} is damaged ({error!r:.100}). Restore it, or fit it again with --overwrite."
            ) from error
    check_format_version(version, latest_version, path)
    return header, arrays


def _is_hub_snapshot(directory: Path) -> bool:
    """Users delete the hub cache freely, so no artifact is stored there."""
    return directory.match("models--*/snapshots/*")


def _is_writable(directory: Path) -> bool:
    """Whether files can be created in `directory`, which need not exist yet."""
    ancestor = next(path for path in (directory, *directory.parents) if path.exists())
    return ancestor.is_dir() and os.access(ancestor, os.W_OK)
