"""Writing a tuned model: a copy of the selected model, with its settings and its cascade."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from resift.cascade.policy import Cascade
from resift.cascade.store import save_cascade
from resift.errors import ResiftError
from resift.fileio import replace_directory
from resift.models.artifacts import ARTIFACT_DIRECTORY
from resift.models.builtin_prompts import BUILTIN_PROMPTS
from resift.models.checkpoint import TRAINING_RECORD_FILE
from resift.outputs import OutputKind, claim_output
from resift.pipeline.journal import claim_journal
from resift.ranking.tuned import (
    TunedSettings,
    read_tuned_settings,
    select_scoring_options,
    write_tuned_settings,
)
from resift.reranker import Reranker


def _list_own_entries(directory: Path) -> set[str]:
    settings = read_tuned_settings(directory)
    return {ARTIFACT_DIRECTORY, *(Path(file).parts[0] for file in (settings.files if settings else ()))}


_TUNED_MODEL = OutputKind(
    "tuned model",
    lambda directory: read_tuned_settings(directory) is not None,
    is_costly=True,
    is_directory=True,
    list_entries=_list_own_entries,
)


@contextmanager
def claim_tuned_model(output: Path, inputs: Iterable[Path | None], overwrite: bool) -> Iterator[Path]:
    """Claim the directory and its journal. Yields the journal's path."""
    if Path.cwd().is_relative_to(output.resolve()):
        raise ResiftError(
            f"output={output} contains the working directory, so it cannot be replaced by a rename. "
            "Use a subdirectory, such as ./tuned."
        )
    with claim_output(output, _TUNED_MODEL, overwrite=overwrite, inputs=inputs):
        yield claim_journal(output, overwrite=overwrite, inputs=inputs)


def get_model_options(reranker: Reranker) -> dict[str, Any]:
    """The options that reproduce its scores under another directory name, which could select a prompt."""
    info = reranker.info
    options = select_scoring_options(reranker.scorer.options) | {
        "max_length": info.max_length,
        "long": info.long,
    }
    if info.prompt in BUILTIN_PROMPTS:
        options["prompt"] = info.prompt
    return options


def list_model_files(reranker: Reranker) -> list[str]:
    checkpoint = reranker.scorer.model.checkpoint
    has_record = (checkpoint.directory / TRAINING_RECORD_FILE).is_file()
    return [path.as_posix() for path in checkpoint.list_files()] + [TRAINING_RECORD_FILE] * has_record


def save_tuned_model(
    reranker: Reranker, settings: TunedSettings, cascade: Cascade | None, output: Path
) -> None:
    """An earlier tuned model at `output` is removed only when the new one is complete."""
    source_directory = reranker.scorer.model.checkpoint.directory
    with replace_directory(output.resolve()) as temporary_path:
        for file in settings.files:
            (temporary_path / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source_directory / file, temporary_path / file)
        write_tuned_settings(settings, temporary_path)
        if cascade:
            save_cascade(cascade, reranker.info, str(temporary_path))
