"""`resift train`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from resift.cli import flags
from resift.models.options import ModelOptions
from resift.progress import log
from resift.sampling.options import SamplingOptions
from resift.training.options import TrainingOptions

EXAMPLES = [
    "resift train pairs.csv -o mine",
    "resift train set.jsonl -o mine --dev medquad --loss pairwise --epochs 1",
]

ModelOutput = Annotated[Path, Option("--output", "-o", help="The model directory to write.")]
Dev = Annotated[str | None, Option(help="A collection to validate on, instead of the data's dev split.")]
OverwriteModel = Annotated[
    bool, Option("--overwrite", help="Replace an existing model, or an unfinished job with other inputs.")
]


@flags.with_model
@flags.expand_options("training_options", TrainingOptions, "Training")
@flags.expand_options("sampling_options", SamplingOptions, "Training set")
def train(
    data: Annotated[str, Argument(help="A collection, or a file that `resift sample` wrote.")],
    output: ModelOutput,
    dev: Dev = None,
    overwrite: OverwriteModel = False,
    as_json: flags.Json = False,
    split: flags.TrainingSplit = None,
    candidates: flags.Candidates = None,
    relevance_level: flags.RelevanceLevel = None,
    language: flags.Language = None,
    columns: flags.Columns = None,
    label_map: flags.LabelMap = None,
    encoding: flags.Encoding = None,
    *,
    sampling_options: SamplingOptions,
    training_options: TrainingOptions,
    model: ModelOptions,
) -> None:
    """Fine-tune a re-ranker or a bare encoder, and keep the best checkpoint. A stopped job resumes."""
    from resift.training.fine_tuning import train

    result = train(
        data,
        output,
        dev=dev,
        split=split,
        candidates=candidates,
        relevance_level=relevance_level,
        language=language,
        columns=flags.parse_columns(columns),
        label_map=flags.parse_label_map(label_map),
        encoding=encoding,
        overwrite=overwrite,
        **(asdict(sampling_options) | asdict(training_options) | asdict(model)),
    )
    flags.print_result(result, as_json)
    log.info("Wrote %s.", output)
