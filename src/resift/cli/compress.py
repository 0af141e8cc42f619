"""`resift compress`."""

from dataclasses import asdict
from typing import Annotated

from typer import Argument

from resift.cli import flags
from resift.cli.train import Dev, ModelOutput, OverwriteModel
from resift.compression.options import CompressionOptions
from resift.models.options import ModelOptions
from resift.progress import log

EXAMPLES = [
    "resift compress medquad -o fast",
    "resift compress medquad -o faster --speedup 3 --no-judgments",
]


@flags.with_model
@flags.expand_options("compression_options", CompressionOptions, "Compression")
def compress(
    data: Annotated[str, Argument(help="A collection with queries. Judgments are optional.")],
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
    compression_options: CompressionOptions,
    model: ModelOptions,
) -> None:
    """Prune and distill a re-ranker into a faster one for a collection. A stopped job resumes."""
    from resift.compression.pipeline import compress

    result = compress(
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
        **(asdict(compression_options) | asdict(model)),
    )
    flags.print_result(result, as_json)
    log.info("Wrote %s.", output)
