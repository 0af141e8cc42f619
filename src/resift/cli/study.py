"""`resift study`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from resift.cli import flags
from resift.progress import log

EXAMPLES = ["resift study losses --data medquad -o losses --dry-run", "resift study spec.toml -o my-study"]


def study(
    spec: Annotated[
        str,
        Argument(
            help="A TOML file, or a preset: "
            "length, losses, chunks, negative-lengths, depth, ratio, size or budget."
        ),
    ],
    output: Annotated[Path, Option("--output", "-o", help="Directory for the trial results and the report.")],
    data: Annotated[str | None, Option(help="Collection to use. Overrides data in the spec.")] = None,
    model: Annotated[str | None, Option(help="Starting model. Overrides options.model in the spec.")] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Run stored trials again, and replace them.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="List the trials, and estimate their time.")] = False,
    device: Annotated[str, Option(help=flags.MODEL_HELP["device"])] = "auto",
    threads: Annotated[int | None, Option(help=flags.MODEL_HELP["threads"])] = None,
    cluster: flags.Cluster = None,
    as_json: flags.Json = False,
    columns: flags.Columns = None,
    label_map: flags.LabelMap = None,
    encoding: flags.Encoding = None,
) -> None:
    """Compare training configurations over seeds and folds, and write a report. Stored trials are reused."""
    from resift.study.runner import run_study

    with flags.connect_executor(None if dry_run else cluster) as executor:
        result = run_study(
            spec,
            output,
            data=data,
            model=model,
            columns=flags.parse_columns(columns),
            label_map=flags.parse_label_map(label_map),
            encoding=encoding,
            overwrite=overwrite,
            dry_run=dry_run,
            device=device,
            threads=threads,
            executor=executor,
        )
    flags.print_result(result, as_json)
    if result.report:
        log.info("Wrote %s.", result.report)
    if result.failures:
        raise Exit(1)
