"""`resift run`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from resift.cli import flags
from resift.models.options import ModelOptions
from resift.progress import log
lazy from resift.evaluation.measures import DEFAULT_MEASURES
lazy from resift.pipeline import reranking

EXAMPLES = [
    "resift run pairs.csv -o out.trec --sweep-depth",
    "resift run pairs.csv -o ranked.csv --report report.html",
    "resift run nfcorpus -o out.trec --candidates splade.trec --depth 20",
]


@flags.with_model
def run(
    data: flags.Data,
    output: Annotated[
        Path, Option("--output", "-o", help="TREC run to write. A .csv file also includes the texts.")
    ],
    depth: Annotated[
        int | None,
        Option(
            help="Candidates to re-rank per query. The rest rank below them. Default: as tuned, else 100."
        ),
    ] = None,
    measures: flags.Measures = None,
    sweep_depth: Annotated[
        bool, Option("--sweep-depth", help="Show quality and time at smaller depths, and recommend one.")
    ] = False,
    fuse: Annotated[
        bool, Option("--fuse", help="Interpolate with the first-stage score, at a tuned weight.")
    ] = False,
    fuse_weight: flags.FuseWeight = None,
    min_score: flags.MinScore = None,
    report: flags.Report = None,
    plot: Annotated[
        Path | None, Option(help="Plot the sweep, or each query's gain: .png, .svg or .pdf.")
    ] = None,
    cascade: flags.Cascade = None,
    top_k: Annotated[
        int | None, Option("--top-k", "-k", help="Number of top passages that --cascade finds. Default: 10.")
    ] = None,
    cluster: flags.Cluster = None,
    include_seen: flags.IncludeSeen = False,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
    split: flags.Split = "test",
    candidates: flags.Candidates = None,
    relevance_level: flags.RelevanceLevel = None,
    language: flags.Language = None,
    columns: flags.Columns = None,
    label_map: flags.LabelMap = None,
    encoding: flags.Encoding = None,
    *,
    model: ModelOptions,
) -> None:
    """Retrieve candidates, re-rank them, and measure the gain. A stopped run resumes."""
    with flags.connect_executor(cluster) as executor:
        result = reranking.run(
            data,
            output,
            model=model,
            depth=depth,
            split=split,
            candidates=candidates,
            relevance_level=relevance_level,
            language=language,
            measures=measures or DEFAULT_MEASURES,
            sweep_depth=sweep_depth,
            fuse=fuse,
            fuse_weight=fuse_weight,
            cascade=cascade,
            top_k=top_k,
            min_score=min_score,
            report=report,
            plot=plot,
            executor=executor,
            include_seen=include_seen,
            overwrite=overwrite,
            columns=flags.parse_columns(columns),
            label_map=flags.parse_label_map(label_map),
            encoding=encoding,
        )
    flags.print_result(result, as_json)
    log.info("Wrote %s, and its settings in %s.json.", output, output)
    if report:
        log.info("Wrote the report %s.", report)
