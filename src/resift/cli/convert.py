"""`resift convert`."""

import json
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from resift.cli import flags
lazy from resift.data import conversion

EXAMPLES = ["resift convert pairs.csv -o my-collection", "resift convert beir/scifact/test -o scifact"]


def convert(
    source: flags.Data,
    output: Annotated[Path, Option("--output", "-o", help="A new or empty directory.")],
    split: Annotated[str | None, Option(help="Write only this split; by default, all.")] = None,
    candidates: flags.Candidates = None,
    relevance_level: flags.RelevanceLevel = None,
    language: flags.Language = None,
    negatives: Annotated[
        Literal["normal", "empirical", "uniform"],
        Option(help="Distribution of the lengths of WebAP's negatives."),
    ] = "normal",
    seed: Annotated[int, Option(help="Random seed for the lengths of WebAP's negatives.")] = 0,
    columns: flags.Columns = None,
    label_map: flags.LabelMap = None,
    encoding: flags.Encoding = None,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
) -> None:
    """Write any collection in the BEIR layout."""
    counts = conversion.convert(
        source,
        output,
        split=split,
        candidates=candidates,
        relevance_level=relevance_level,
        language=language,
        negatives=negatives,
        seed=seed,
        columns=flags.parse_columns(columns),
        label_map=flags.parse_label_map(label_map),
        encoding=encoding,
        overwrite=overwrite,
    )
    summary = ", ".join(f"{count:,} {name}" for name, count in counts.items())
    print(json.dumps(counts) if as_json else f"Wrote {summary} to {output}")
