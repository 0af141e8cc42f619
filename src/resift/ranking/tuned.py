"""The settings file of a tuned model: a model directory that `resift tune` wrote."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from resift.errors import ResiftError
from resift.format_version import check_format_version
from resift.models.artifacts import ARTIFACT_DIRECTORY
from resift.models.checkpoint import Checkpoint
from resift.models.hub import find_local_directory
from resift.models.options import ModelOptions
from resift.progress import log
from resift.ranking.settings import RankingSettings

VERSION = 1
SETTINGS_FILE = f"{ARTIFACT_DIRECTORY}/tuned.json"
"""`Checkpoint.list_files` omits this subdirectory, so a model that is trained from a tuned one is untuned."""

_RANKING_KEYS = ("depth", "fuse_weight", "fuse_by", "cascade", "top_k", "min_score")
_OPTION_KEYS = ("precision", "max_length", "long", "label", "instruction", "prompt")
"""The model options that change scores. The device and the threads belong to the machine."""


@dataclass(frozen=True)
class TunedSettings:
    ranking: RankingSettings
    options: Mapping[str, Any]
    """The model options that tuning used. The precision is among them only if it was named."""
    fingerprint: str
    files: list[str]
    """The model's files, relative to the directory. Any other file there is the user's."""
    query_hashes: frozenset[str]
    """Of the queries that selected the settings, by `hash_query`. Measures on them are biased upward."""
    provenance: Mapping[str, Any]
    """The source model, the data and the budget, for the file's reader. Loading does not use them."""

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "ranking": {key: getattr(self.ranking, key) for key in _RANKING_KEYS},
            "options": dict(self.options),
            "fingerprint": self.fingerprint,
            "provenance": dict(self.provenance),
            "files": self.files,
            "query_hashes": sorted(self.query_hashes),
        }

    def fill_options(self, options: ModelOptions) -> ModelOptions:
        """`options`, with the tuned value of each option that is at its default."""
        return replace(options, **{**self.options, **select_scoring_options(options)})

    def list_changed_options(self, options: ModelOptions) -> list[str]:
        """The options, other than the precision, that differ from those that tuning used."""
        explicit_options = select_scoring_options(options).items()
        return [
            key for key, value in explicit_options if key != "precision" and value != self.options.get(key)
        ]

    def get_ranking(self, options: ModelOptions) -> RankingSettings:
        """Without the cascade if an option has changed, because it was fitted under the tuned options."""
        return self.ranking.override(cascade=False) if self.list_changed_options(options) else self.ranking


def select_scoring_options(options: ModelOptions) -> dict[str, Any]:
    """The options that change scores, where they are not the defaults."""
    values = {key: getattr(options, key) for key in _OPTION_KEYS}
    return {key: value for key, value in values.items() if value != getattr(ModelOptions, key)}


def read_tuned_settings(model: str | Path) -> TunedSettings | None:
    """None unless `model` is a directory with a settings file."""
    directory = find_local_directory(str(model))
    if directory is None or not (path := directory / SETTINGS_FILE).is_file():
        return None
    try:
        content = json.loads(path.read_bytes())
        version = content["version"]
    except (ValueError, KeyError, TypeError) as error:
        raise _make_invalid_file_error(path, error) from None
    check_format_version(version, VERSION, path)
    try:
        settings = TunedSettings(
            RankingSettings(**content["ranking"]),
            content["options"],
            content["fingerprint"],
            content["files"],
            frozenset(content["query_hashes"]),
            content["provenance"],
        )
        if unknown_keys := settings.options.keys() - _OPTION_KEYS:
            raise KeyError(min(unknown_keys))
        settings.fill_options(ModelOptions())
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise _make_invalid_file_error(path, error) from None
    return settings


def fill_tuned_options(options: ModelOptions) -> ModelOptions:
    """`TunedSettings.fill_options`, if `options.model` is tuned."""
    settings = read_tuned_settings(options.model)
    return settings.fill_options(options) if settings else options


def check_tuned_model(settings: TunedSettings | None, checkpoint: Checkpoint, options: ModelOptions) -> None:
    """Raise or warn if the settings of the loaded checkpoint cannot apply as they were tuned."""
    path = checkpoint.directory / SETTINGS_FILE
    if not settings:
        if path.is_file():
            raise ResiftError(
                f"{options.model} is a tuned model, and its settings load only from a local directory. "
                "Download the repository, and pass that directory."
            )
    elif settings.fingerprint != checkpoint.fingerprint:
        raise ResiftError(
            f"{options.model} has changed since it was tuned. Run `resift tune` again, or remove {path}."
        )
    elif changed_keys := settings.list_changed_options(options):
        log.warning(
            "%s was tuned with another %s, so its threshold and latency may not hold. Any cascade is off.",
            options.model,
            " and ".join(changed_keys),
        )


def write_tuned_settings(settings: TunedSettings, directory: Path) -> None:
    path = directory / SETTINGS_FILE
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(settings.to_dict(), indent=2) + "\n", encoding="utf-8")


def _make_invalid_file_error(path: Path, error: Exception) -> ResiftError:
    cause = str(error) if isinstance(error, ResiftError) else f"{error!r}."
    return ResiftError(f"{path} is invalid: {cause} Correct it, or run `resift tune` again.")
