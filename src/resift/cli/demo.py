"""`resift demo`."""

from resift.cli import flags
from resift.models.options import ModelOptions
lazy from resift.pipeline.demo import run_demo

EXAMPLES = ["resift demo", "resift demo --model cross-encoder/ms-marco-TinyBERT-L2-v2"]


@flags.with_model
def demo(as_json: flags.Json = False, *, model: ModelOptions) -> None:
    """Compare BM25 with re-ranking on a small bundled collection."""
    flags.print_result(run_demo(model), as_json)
