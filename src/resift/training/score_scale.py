"""Refitting the scale and the bias of a trained model's logits, which a ranking loss leaves undetermined.

The new logit is `scale` × logit + `bias` with a positive `scale`, so no ranking changes.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import optimize, special

from resift.data.trec import Run
from resift.engines.transformers import load_classifier
from resift.models.heads import Dense
from resift.models.loading import Model, load_model
from resift.models.options import ModelOptions
from resift.training.export import silence_transformers
from resift.training.validation import ValidationSet

_MAX_SCALE = 10.0
"""A larger scale would amplify the rounding error of a model whose logits hardly differ."""
_MIN_SLOPE = 0.1
"""Of the logistic regression, in logits per standard deviation. Random labels would give a slope of 0."""


class LogitSummary(NamedTuple):
    mean_logit: float
    hit_fraction: float
    """The fraction of the queries that have a candidate with a score of at least 0.5."""


@dataclass(frozen=True)
class ScoreShift:
    scale: float
    bias: float
    target: Literal["start", "judgments"] | None
    """What the logits were fitted to. None if they are unchanged."""
    summaries: dict[str, LogitSummary]
    """Of the validation pairs: for `start`, if it has a head, `trained`, and `refitted`."""

    def to_dict(self) -> dict[str, Any]:
        summaries = {name: summary._asdict() for name, summary in self.summaries.items()}
        return {"scale": self.scale, "bias": self.bias, "target": self.target, **summaries}

    def __str__(self) -> str:
        target = "the starting model's scores" if self.target == "start" else "the judgments"
        action = (
            f"The head was refitted to {target}: logit × {self.scale:.3g} {self.bias:+.3g}."
            if self.target
            else "The head's scale and bias could not be refitted, so check any min_score threshold."
        )
        means = ", ".join(f"{name} {summary.mean_logit:.2f}" for name, summary in self.summaries.items())
        hits = ", ".join(f"{name} {summary.hit_fraction:.0%}" for name, summary in self.summaries.items())
        return f"{action}\nMean logit: {means}.\nQueries with a hit at min_score=0.5: {hits}."


def refit_score_scale(
    model_directory: Path, logits: Run, start_logits: Run | None, validation_set: ValidationSet
) -> ScoreShift:
    """Rewrite the output layer in `model_directory`, whose logits on the validation pairs are `logits`.

    With `start_logits`, thresholds that were chosen for the starting model keep their meaning. Without them,
    a score of 0.5 separates relevant from irrelevant candidates.
    """
    model = load_model(ModelOptions(str(model_directory)))
    checkpoint = model.checkpoint
    layer = _find_output_layer(model)
    fit = fit_to_start(logits, start_logits) if start_logits else fit_to_judgments(logits, validation_set)
    target: Literal["start", "judgments"] | None = "start" if start_logits else "judgments"
    if fit and f"{layer}.bias" in checkpoint:
        scale, bias = fit
        weights = {
            f"{layer}.weight": checkpoint[f"{layer}.weight"] * np.float32(scale),
            f"{layer}.bias": checkpoint[f"{layer}.bias"] * np.float32(scale) + np.float32(bias),
        }
        checkpoint.save_weights(model_directory, weights)
    else:
        scale, bias, target = 1.0, 0.0, None
    summaries = {"start": summarize_logits(start_logits)} if start_logits else {}
    summaries["trained"] = summarize_logits(logits)
    if target:
        summaries["refitted"] = summarize_logits(logits, scale, bias)
    return ScoreShift(scale, bias, target, summaries)


def fit_to_start(logits: Run, start_logits: Run) -> tuple[float, float] | None:
    """Match the standard deviation over all pairs, and the mean of each query's highest logit.

    A regression would shrink the logits toward their mean wherever the models disagree.
    """
    deviation = _list_logits(logits).std()
    start_deviation = _list_logits(start_logits).std()
    if not (deviation and start_deviation):
        return None
    scale = min(float(start_deviation / deviation), _MAX_SCALE)
    return scale, float(_list_top_logits(start_logits).mean() - scale * _list_top_logits(logits).mean())


def fit_to_judgments(logits: Run, validation_set: ValidationSet) -> tuple[float, float] | None:
    """Platt scaling with equal weight on both classes, so that it is independent of `dev_depth`."""
    values = _list_logits(logits)
    is_relevant = np.array(
        [
            validation_set.qrels.get(query_id, {}).get(passage_id, 0) >= validation_set.relevance_level
            for query_id, scores in logits.items()
            for passage_id in scores
        ]
    )
    if is_relevant.all() or not is_relevant.any() or not values.std():
        return None
    class_sizes = np.where(is_relevant, is_relevant.sum(), (~is_relevant).sum())
    # Platt's smoothed targets keep the scale finite when the classes are separable.
    smoothing = 1 / (class_sizes.min() + 2)
    targets = np.where(is_relevant, 1 - smoothing, smoothing)
    features = np.stack([(values - values.mean()) / values.std(), np.ones_like(values)], axis=1)

    def compute_loss(parameters: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        fitted = features @ parameters
        losses = np.logaddexp(0, fitted) - targets * fitted
        return float((losses / class_sizes).sum()), (special.expit(fitted) - targets) / class_sizes @ features

    max_slope = _MAX_SCALE * values.std()
    slope, intercept = optimize.minimize(
        compute_loss, [1.0, 0.0], jac=True, bounds=[(min(_MIN_SLOPE, max_slope), max_slope), (None, None)]
    ).x
    scale = float(slope / values.std())
    return scale, float(intercept - scale * values.mean())


def summarize_logits(logits: Run, scale: float = 1, bias: float = 0) -> LogitSummary:
    hit_fraction = np.mean(scale * _list_top_logits(logits) + bias >= 0)
    return LogitSummary(float(scale * _list_logits(logits).mean() + bias), float(hit_fraction))


def _list_logits(logits: Run) -> NDArray[np.float64]:
    return np.array([logit for scores in logits.values() for logit in scores.values()], np.float64)


def _list_top_logits(logits: Run) -> NDArray[np.float64]:
    return np.array([max(scores.values()) for scores in logits.values() if scores], np.float64)


def _find_output_layer(model: Model) -> str | None:
    """The linear layer whose output is the logit. None if the head ends in anything else."""
    if model.architecture:
        layer = model.architecture.head.layers[-1]
        return layer.name if isinstance(layer, Dense) and not layer.activation else None
    with silence_transformers():
        _, classifier, _ = load_classifier(model.checkpoint)
    modules = reversed(list(classifier.named_modules()))
    return next((name for name, x in modules if isinstance(x, torch.nn.Linear) and x.out_features == 1), None)
