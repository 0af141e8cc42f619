"""`resift search`."""

import json
import re
import shutil
import textwrap
from typing import Annotated

from typer import Argument, Option

from resift.cli import flags
from resift.models.options import ModelOptions
lazy from resift.pipeline import search as pipeline
lazy from resift.reporting.tables import escape_control_characters

_MAX_WIDTH = 110
_MAX_EXCERPT_LENGTH = 1000
_SOFT_LINE_BREAK = re.compile(r"(?<=[^\r\n]{60})\r?\n(?=[^\s|*+-])(?!```)")
"""A line break inside wrapped prose, as opposed to one in a list, a table or code."""

EXAMPLES = [
    'resift search docs "how do I choose a depth" -k 3',
    'resift search nfcorpus "does green tea lower cholesterol" --json',
]


@flags.with_model
def search(
    source: Annotated[
        str,
        Argument(help="Directory of Markdown, HTML, text and PDF files, file of passages, or collection."),
    ],
    query: str,
    top_k: Annotated[int, Option("--top-k", "-k", min=1, help="Maximum number of passages to show.")] = 10,
    depth: Annotated[
        int | None, Option(min=0, help="Number of BM25 candidates to re-rank. Default: as tuned, else 30.")
    ] = None,
    min_score: Annotated[
        float | None,
        Option(min=0, max=1, help="Minimum score of a passage to show. Default: as tuned, else 0."),
    ] = None,
    language: flags.Language = None,
    columns: flags.Columns = None,
    label_map: flags.LabelMap = None,
    encoding: flags.Encoding = None,
    as_json: flags.Json = False,
    *,
    model: ModelOptions,
) -> None:
    """Find the best passages for one query, with their sources."""
    result = pipeline.search(
        source,
        query,
        top_k,
        model=model,
        depth=depth,
        min_score=min_score,
        language=language,
        columns=flags.parse_columns(columns),
        label_map=flags.parse_label_map(label_map),
        encoding=encoding,
    )
    if as_json:
        print(json.dumps(result.to_dict(), indent=2))
    elif result.hits:
        print("\n\n".join(_format_hit(rank, hit) for rank, hit in enumerate(result, 1)))


def _format_hit(rank: int, hit: pipeline.SearchHit) -> str:
    """The location and the score, then the title, then the text from the start of the best window."""
    heading = f"{rank}. {hit.location}" + ("" if hit.score is None else f"  (score {hit.score:.4f})")
    start = hit.span[0]
    end = start + _MAX_EXCERPT_LENGTH
    excerpt = "…" * (start > 0) + hit.text[start:end] + "…" * (end < len(hit.text))
    lines = [*filter(None, [hit.title]), *_SOFT_LINE_BREAK.sub(" ", excerpt).expandtabs(4).splitlines()]
    margin = " " * len(f"{rank}. ")
    width = min(shutil.get_terminal_size().columns, _MAX_WIDTH)
    wrapper = textwrap.TextWrapper(width, margin, margin, break_on_hyphens=False)
    wrapped_lines = (
        wrapper.fill(escape_control_characters(re.sub(r"\s", " ", line))) for line in lines if line.strip()
    )
    return "\n".join([escape_control_characters(heading), *wrapped_lines])
