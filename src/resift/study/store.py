"""Trial results, and the study directory that stores them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from resift.data.trec import Run
from resift.errors import ResiftError
from resift.fileio import atomic_write
from resift.format_version import check_format_version
from resift.outputs import OutputKind, check_output
from resift.version import __version__

FORMAT_VERSION = 1
_MANIFEST_NAME = "study.json"
_OUTPUT_KIND = OutputKind(
    "study",
    lambda directory: {"resift", "version"} <= set(json.loads((directory / _MANIFEST_NAME).read_bytes())),
    is_directory=True,
)


@dataclass(frozen=True)
class TestSetResult:
    per_query: dict[str, dict[str, float]]
    """Indexed by measure and query id. `Judged@10` is always included."""
    logits: Run
    truncated_fraction: float | None
    """The fraction of pairs that were truncated. None for the first stage."""


@dataclass(frozen=True)
class TrialResult:
    validation_score: float | None
    """The first measure of the selected checkpoint on the validation queries."""
    tests: dict[str, TestSetResult]
    training_set: dict[str, Any] | None
    settings: dict[str, Any]
    step_count: int
    seconds: float

    def to_dict(self) -> dict[str, Any]:
        """The stored form."""
        return {
            "validation": self.validation_score,
            "tests": {
                name: {"per_query": test.per_query, "logits": test.logits, "cut": test.truncated_fraction}
                for name, test in self.tests.items()
            },
            "training_set": self.training_set,
            "settings": self.settings,
            "steps": self.step_count,
            "seconds": self.seconds,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> TrialResult:
        return cls(
            validation_score=stored["validation"],
            tests={
                name: TestSetResult(test["per_query"], test["logits"], test["cut"])
                for name, test in stored["tests"].items()
            },
            training_set=stored["training_set"],
            settings=stored["settings"],
            step_count=stored["steps"],
            seconds=stored["seconds"],
        )


class TrialStore:
    """A mapping from trial keys to results, with one JSON file per trial."""

    def __init__(self, directory: Path, overwrite: bool = False) -> None:
        """With `overwrite`, previously stored trials count as absent until new results replace them."""
        check_output(directory, _OUTPUT_KIND)
        self.directory = directory
        self._overwrite = overwrite
        self._written_keys: set[str] = set()
        manifest = _read_json(path) if (path := directory / _MANIFEST_NAME).is_file() else None
        self.legacy_defaults = bool(manifest and manifest.get("legacy_defaults", True) and not overwrite)
        """Whether release 0.1.0 started the study. Keeping its defaults keeps the trials comparable."""

    def write_manifest(self, spec: dict[str, Any], keys_by_label: dict[str, str]) -> None:
        manifest = {"spec": spec, "legacy_defaults": self.legacy_defaults, "trials": keys_by_label}
        _write_json(self.directory / _MANIFEST_NAME, manifest)

    def __contains__(self, key: str) -> bool:
        return key in self._written_keys if self._overwrite else self._get_path(key).is_file()

    def __getitem__(self, key: str) -> TrialResult:
        return TrialResult.from_dict(_read_json(self._get_path(key))["outcome"])

    def __setitem__(self, key: str, result: TrialResult) -> None:
        _write_json(self._get_path(key), {"outcome": result.to_dict()})
        self._written_keys.add(key)

    def _get_path(self, key: str) -> Path:
        return self.directory / "trials" / f"{key}.json"


def _write_json(path: Path, content: dict[str, Any]) -> None:
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(
            json.dumps({"resift": __version__, "version": FORMAT_VERSION, **content}) + "\n"
        )


def _read_json(path: Path) -> Any:
    try:
        content = json.loads(path.read_bytes())
        version = content["version"]
    except ValueError, KeyError, TypeError:
        raise ResiftError(f"{path} is damaged. Delete it, and the study will create it again.") from None
    check_format_version(version, FORMAT_VERSION, path)
    return content
