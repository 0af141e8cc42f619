"""`OUTPUT.partial`: the directory that holds an unfinished job until its result is renamed to the output."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from resift.errors import ResiftError
from resift.fileio import atomic_write, report_storage_limits
from resift.format_version import check_format_version
from resift.models.artifacts import ARTIFACT_DIRECTORY
from resift.models.checkpoint import TRAINING_RECORD_FILE
from resift.outputs import OutputKind, check_output, claim_output

STATE_FILE = "state.safetensors"
_INPUTS_FILE = "inputs.json"
_LEGACY_LOCK = "resift.lock"
_VERSION = 3
"""Of inputs.json. Release 0.1.0 wrote version 1, which has no `version` key. Jobs of version 3 train in int8
and use the defaults for small training sets."""


def _list_model_files(directory: Path) -> list[str]:
    return [*json.loads((directory / TRAINING_RECORD_FILE).read_bytes())["files"], ARTIFACT_DIRECTORY]


def _is_work_directory(directory: Path) -> bool:
    if (directory / _INPUTS_FILE).exists():
        keys = set(json.loads((directory / _INPUTS_FILE).read_bytes()))
        return {"loss", "num_negatives"} <= keys or {"speedup", "training_tokens"} <= keys
    # A job that was killed before it recorded its inputs leaves at most a lock or a temporary file.
    return all(path.name == _LEGACY_LOCK or path.match(f".*.{_INPUTS_FILE}") for path in directory.iterdir())


_MODEL = OutputKind(
    "trained model",
    lambda directory: {TRAINING_RECORD_FILE, "config.json"} <= set(_list_model_files(directory)),
    is_costly=True,
    is_directory=True,
    list_entries=_list_model_files,
)
_WORK_DIRECTORY = OutputKind("training job", _is_work_directory, is_directory=True)


@dataclass
class WorkDirectory:
    output: Path
    path: Path
    overwrite: bool

    @property
    def has_state(self) -> bool:
        """Whether steps were taken and saved."""
        return (self.path / STATE_FILE).exists()

    @property
    def has_legacy_state(self) -> bool:
        """Whether release 0.1.0 began the saved steps."""
        return self.has_state and "version" not in self._read_inputs()

    @property
    def predates_small_data_defaults(self) -> bool:
        """Whether the saved steps began without those defaults, and without int8."""
        return self.has_state and self._read_inputs().get("version", 1) < 3

    def _read_inputs(self) -> dict[str, Any]:
        file = self.path / _INPUTS_FILE
        inputs: dict[str, Any] = json.loads(file.read_bytes()) if file.exists() else {}
        check_format_version(inputs.get("version", 1), _VERSION, file)
        return inputs

    def record_inputs(self, inputs: Mapping[str, str | float | None]) -> None:
        """If saved steps used other inputs, discard them with `overwrite`, and raise without it."""
        stored_inputs = self._read_inputs()
        name = next((name for name, value in inputs.items() if stored_inputs.get(name) != value), None)
        if name and self.has_state:
            if not self.overwrite:
                # The keys of hashes are phrases, such as "the data".
                change = f"{name} has changed" if " " in name else f"{name} was {stored_inputs.get(name)!r}"
                raise ResiftError(
                    f"{self.path} holds an unfinished job with other inputs: {change}. "
                    "Use the previous inputs to resume it, or add --overwrite to start again."
                )
            (self.path / STATE_FILE).unlink(missing_ok=True)
        version = {} if self.has_state else {"version": _VERSION}
        with atomic_write(self.path / _INPUTS_FILE) as temporary_path:
            temporary_path.write_text(json.dumps(stored_inputs | version | dict(inputs), indent=2))

    def clear_subdirectory(self, name: str) -> Path:
        """Remove the subdirectory `name` if it exists, and return its path."""
        shutil.rmtree(self.path / name, ignore_errors=True)
        return self.path / name

    def clear_contents(self) -> None:
        """Remove everything except inputs.json, which identifies the directory as a job."""
        for path in self.path.iterdir():
            if path.is_dir():
                shutil.rmtree(path)
            elif path.name != _INPUTS_FILE:
                path.unlink()

    def move_to_output(self, model_directory: Path) -> None:
        if self.output.exists():
            check_output(self.output, _MODEL, overwrite=True)
            self.output.rename(self.clear_subdirectory("replaced"))
        model_directory.rename(self.output)
        self.clear_contents()


@contextmanager
def open_work_directory(
    output: Path, overwrite: bool, inputs: Iterable[Path | None] = ()
) -> Iterator[WorkDirectory]:
    """Lock the output and create its work directory, which is removed on exit unless it can be resumed."""
    output = output.expanduser().resolve()
    if output == Path.cwd() or os.path.ismount(output):
        raise ResiftError(
            f"output={output} is the working directory or a mount point, so it cannot be replaced by a "
            "rename. Use a subdirectory, such as ./model."
        )
    directory = output.with_name(f"{output.name}.partial")
    inputs = list(inputs)
    with claim_output(output, _MODEL, overwrite=overwrite, inputs=inputs):
        check_output(directory, _WORK_DIRECTORY, inputs=inputs)
        directory.mkdir(exist_ok=True)
        work_directory = WorkDirectory(output, directory, overwrite)
        try:
            with report_storage_limits(directory):
                yield work_directory
        finally:
            if not work_directory.has_state and not any(directory.glob("*.scores")):
                shutil.rmtree(directory, ignore_errors=True)
