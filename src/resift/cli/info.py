"""`resift info`."""

import json
from dataclasses import asdict

from resift.cli import flags
from resift.models.options import ModelOptions
lazy from resift.reranker import Reranker

EXAMPLES = ["resift info", "resift info --model mine --precision fp32 --json"]


@flags.with_model
def info(as_json: flags.Json = False, *, model: ModelOptions) -> None:
    """Download and prepare a model, and show its engine, precision and measured error."""
    reranker = Reranker.from_model(model)
    if as_json:
        settings = {"settings": asdict(reranker.settings)} if reranker.tuned else {}
        print(json.dumps(asdict(reranker.info) | settings, indent=2))
    else:
        print(reranker.info)
        if reranker.tuned:
            print(f"tuned      {reranker.settings}")
