"""`resift calibrate`."""

from typing import Annotated

from typer import Option

from resift.cli import flags
from resift.models.options import ModelOptions
lazy from resift.pipeline import calibration

EXAMPLES = ["resift calibrate nfcorpus", "resift calibrate pairs.csv --depth 50 --keep 0.9"]


@flags.with_model
def calibrate(
    data: flags.Data,
    keep: Annotated[float, Option(help="Minimum fraction of the true top k to find.")] = 0.95,
    queries: Annotated[int, Option(help="Maximum number of queries to fit on.")] = 100,
    depth: Annotated[int, Option(help="Candidates per query. Use the depth that you will re-rank.")] = 100,
    as_json: flags.Json = False,
    split: Annotated[
        str | None,
        Option(help="Split to fit on. Default: the first of dev, train and test.", rich_help_panel="Data"),
    ] = None,
    candidates: flags.Candidates = None,
    language: flags.Language = None,
    columns: flags.Columns = None,
    label_map: flags.LabelMap = None,
    encoding: flags.Encoding = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace the cascade that is already fitted to this model.")
    ] = False,
    *,
    model: ModelOptions,
) -> None:
    """Fit --cascade to a collection and a model. It needs no labels."""
    cascade = calibration.calibrate(
        data,
        model=model,
        keep=keep,
        queries=queries,
        depth=depth,
        split=split,
        candidates=candidates,
        language=language,
        columns=flags.parse_columns(columns),
        label_map=flags.parse_label_map(label_map),
        encoding=encoding,
        overwrite=overwrite,
    )
    flags.print_result(cascade, as_json)
