"""`resift tune`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from resift.cli import flags
from resift.models.options import DEFAULT_MODEL, ModelOptions
from resift.progress import log
from resift.tuning.options import FusionMode, TuningOptions
lazy from resift.tuning import tuner

EXAMPLES = [
    "resift tune pairs.csv -o tuned --budget-ms 100 --report tuned.html",
    "resift tune nfcorpus -o tuned --model ./small --model ./large",
]


@flags.with_shared_model_options
def tune(
    data: flags.Data,
    output: Annotated[Path, Option("--output", "-o", help="Directory to write. It loads as a model.")],
    models: Annotated[
        list[str] | None,
        Option(
            "--model", help=f"Model to try. Repeatable. Default: {DEFAULT_MODEL}.", rich_help_panel="Model"
        ),
    ] = None,
    budget_ms: Annotated[
        float | None, Option(help="Maximum p95 latency of one query on this machine, in milliseconds.")
    ] = None,
    max_depth: Annotated[int, Option(help="Largest depth to try.")] = TuningOptions.max_depth,
    measure: Annotated[str, Option("--measure", "-m", help="Measure to maximize.")] = TuningOptions.measure,
    top_k: Annotated[
        int,
        Option("--top-k", "-k", help="Number of results that you use, for the cascade and the threshold."),
    ] = TuningOptions.top_k,
    fusion: Annotated[
        FusionMode, Option(help="What callers can supply of the first stage, for fusion.")
    ] = TuningOptions.fusion,
    cascade: Annotated[bool, Option(help="Whether to try the cascade.")] = TuningOptions.cascade,
    min_recall: Annotated[
        float, Option(help="Fraction of the relevant results that the threshold keeps. 1 sets no threshold.")
    ] = TuningOptions.min_recall,
    report: flags.Report = None,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
    split: Annotated[str, Option(help="Split to report on.", rich_help_panel="Data")] = "test",
    candidates: flags.Candidates = None,
    relevance_level: flags.RelevanceLevel = None,
    language: flags.Language = None,
    columns: flags.Columns = None,
    label_map: flags.LabelMap = None,
    encoding: flags.Encoding = None,
    *,
    shared: ModelOptions,
) -> None:
    """Select a model, depth, fusion weight, cascade and threshold within a latency budget."""
    result = tuner.tune(
        data,
        output,
        model=flags.list_model_options(models, shared),
        budget_ms=budget_ms,
        max_depth=max_depth,
        measure=measure,
        top_k=top_k,
        fusion=fusion,
        cascade=cascade,
        min_recall=min_recall,
        report=report,
        split=split,
        candidates=candidates,
        relevance_level=relevance_level,
        language=language,
        columns=flags.parse_columns(columns),
        label_map=flags.parse_label_map(label_map),
        encoding=encoding,
        overwrite=overwrite,
    )
    flags.print_result(result, as_json)
    log.info("Wrote %s. Use it as --model, or in Reranker.", output)
    if report:
        log.info("Wrote the report %s.", report)
