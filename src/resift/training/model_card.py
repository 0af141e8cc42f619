"""The model card, the training record and the learning curve of a trained model."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from resift.models.checkpoint import MERGER_FILE, TRAINING_RECORD_FILE
from resift.reporting.plots import BLUE, ORANGE, open_figure
from resift.reporting.tables import Cell, Table
from resift.training.results import TrainResult

_CURVE_FILE = "curve.png"

_CARD = """---
pipeline_tag: text-ranking
tags: [cross-encoder, reranker, resift]
---

# Re-ranker trained with resift

```python
from resift import Reranker

hits = Reranker("path/to/this/directory").rerank("a query", ["a passage", "another"])
```

{compatibility}

## Scores

{outcome}

![Learning curve]({curve})

## Data and settings{heading_suffix}

{training_set}

{settings}
"""

_COMPATIBILITY = (
    "transformers and sentence-transformers also load this directory, and give the same logit for a pair "
    "that fits max_length. They truncate longer pairs."
)
_MERGER_COMPATIBILITY = (
    "transformers and sentence-transformers load this directory without its merger. They score only the "
    "first window of a pair, which differs from training. Use resift to score whole passages."
)


def write_model_card(result: TrainResult, directory: Path) -> None:
    _draw_curve(result, directory / _CURVE_FILE)
    sampling_options = result.training_set.to_dict()["options"] or {}
    settings = {"data": result.data, "split": result.split, "start": result.start.name}
    settings |= {"revision": result.start.revision, **sampling_options, **result.settings}
    rows: list[list[Cell]] = [[name, str(value)] for name, value in settings.items() if value is not None]
    card = _CARD.format(
        compatibility=_MERGER_COMPATIBILITY if (directory / MERGER_FILE).exists() else _COMPATIBILITY,
        outcome="\n\n".join(result.render_outcome("markdown")),
        curve=_CURVE_FILE,
        heading_suffix="" if result.kept == "trained" else " of the rejected training run",
        training_set=result.training_set,
        settings=Table(["Setting", "Value"], rows, labels=2).render("markdown"),
    )
    (directory / "README.md").write_text(card, encoding="utf-8")
    write_training_record(result.to_dict(), directory)


def write_training_record(content: dict[str, Any], directory: Path) -> None:
    """Call it last: it lists the directory's files, which `overwrite` may then replace."""
    record = content | {"files": sorted([TRAINING_RECORD_FILE, *(path.name for path in directory.iterdir())])}
    (directory / TRAINING_RECORD_FILE).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")


def _draw_curve(result: TrainResult, path: Path) -> None:
    losses = np.array(result.history.losses)
    scores = {record.step: record.score for record in result.history.validations if record.evaluation}
    steps = np.arange(1, len(losses) + 1)
    smoothing_steps = max(1, len(losses) // 20)
    with open_figure(path, height=3.4) as figure:
        loss_axes, validation_axes = figure.subplots(1, 2, sharex=True)
        loss_axes.plot(steps, losses, color=BLUE, alpha=0.2, linewidth=0.8)
        loss_axes.plot(
            steps[smoothing_steps - 1 :],
            np.convolve(losses, np.ones(smoothing_steps) / smoothing_steps, "valid"),
            color=BLUE,
        )
        loss_axes.set(xlabel="Step", ylabel=f"Training loss ({result.settings['loss']})")
        validation_axes.plot(list(scores), list(scores.values()), "o-", color=BLUE, label="checkpoints")
        for name, color in (("start", ORANGE), ("first stage", "gray")):
            if name in result.scores:
                validation_axes.axhline(result.scores[name], color=color, linestyle="--", label=name)
        validation_axes.set(xlabel="Step", ylabel=f"Validation {result.settings['measure']}")
        validation_axes.legend(frameon=False)
