"""`resift sample`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from resift.cli import flags
from resift.models.options import ModelOptions
from resift.progress import log
from resift.sampling.options import SamplingOptions

EXAMPLES = ["resift sample medquad -o set.jsonl --num-queries 1000 --num-negatives 3"]


@flags.with_teacher
@flags.expand_options("sampling_options", SamplingOptions, "Training set")
def sample(
    data: flags.Data,
    output: Annotated[Path, Option("--output", "-o", help="The JSON Lines file to write.")],
    overwrite: flags.Overwrite = False,
    cluster: flags.Cluster = None,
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
    scoring: ModelOptions,
) -> None:
    """Sample a training set: groups of one query, one positive and its negatives."""
    from resift.sampling.sampler import sample

    options = asdict(sampling_options) | asdict(scoring)
    del options["model"]
    with flags.connect_executor(cluster) as executor:
        training_set = sample(
            data,
            output,
            split=split,
            candidates=candidates,
            relevance_level=relevance_level,
            language=language,
            columns=flags.parse_columns(columns),
            label_map=flags.parse_label_map(label_map),
            encoding=encoding,
            overwrite=overwrite,
            executor=executor,
            **options,
        )
    flags.print_result(training_set, as_json)
    log.info("Wrote %s.", output)
