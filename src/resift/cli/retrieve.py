"""`resift retrieve`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from resift.cli import flags
lazy from resift.data.loading import load
lazy from resift.pipeline import retrieval

EXAMPLES = ["resift retrieve nfcorpus -o bm25.trec --depth 1000"]


def retrieve(
    data: flags.Data,
    output: Annotated[Path, Option("--output", "-o", dir_okay=False, help="The TREC run to write.")],
    depth: Annotated[int, Option(help="Candidates per query.")] = 100,
    split: flags.Split = "test",
    language: flags.Language = None,
    columns: flags.Columns = None,
    label_map: flags.LabelMap = None,
    encoding: flags.Encoding = None,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
) -> None:
    """Find candidates with BM25, and write them as a TREC run."""
    collection = load(
        data,
        split=split,
        language=language,
        columns=flags.parse_columns(columns),
        label_map=flags.parse_label_map(label_map),
        encoding=encoding,
    )
    run = retrieval.retrieve(collection, depth, output=output, overwrite=overwrite)
    hit_count = sum(map(len, run.values()))
    if as_json:
        print(json.dumps({"run": str(output), "queries": len(run), "hits": hit_count}))
    else:
        print(f"Wrote {hit_count:,} hits for {len(run):,} queries to {output}")
