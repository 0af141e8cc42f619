"""The defaults of `train` for a small training set, on which the general ones take too few and small steps.

An option that the user sets is never changed. Studies do not use these defaults.
"""

import math
from dataclasses import replace

from resift.data.collection import Collection
from resift.sampling.options import SamplingOptions
from resift.sampling.proposal import get_positive_limit
from resift.sampling.summary import TrainingSet
from resift.training.job import TrainingJob
from resift.training.options import DEFAULT_BATCH_SIZE, TrainingOptions

MAX_QUERY_COUNT = 1000
_UPPER_LAYER_RATE = 3e-4
_REFERENCE_HIDDEN_SIZE = 384
"""The rate is for this size. A wider model gets proportionally less."""
_START_WEIGHT = 0.02
_NEW_HEAD_RATE = 1e-4
_NEW_HEAD_STEP_COUNT = 250
"""The loss of a new head hardly falls in its first 50 steps."""
_MAX_EPOCHS = 5
_MIN_BATCH_SIZE = 2
_HARD_NEGATIVE_RANK = 20


def adapt_sampling(options: SamplingOptions, collection: Collection, job: TrainingJob) -> SamplingOptions:
    """A new head that sees few, easy negatives learns only to match terms, so it gets the top ranks."""
    is_small = min(options.num_queries or math.inf, len(collection.queries)) <= MAX_QUERY_COUNT
    if not (is_small and job.start.new_head and collection.qrels) or options.max_rank or options.skip_top:
        return options
    relevant_count = max(
        1,
        sum(
            grade >= collection.relevance_level for row in collection.qrels.values() for grade in row.values()
        )
        // len(collection.qrels),
    )
    negative_count = min(relevant_count, get_positive_limit(options)) * options.num_negatives
    return replace(options, max_rank=max(_HARD_NEGATIVE_RANK, relevant_count + negative_count))


def adapt_training(
    requested: TrainingOptions, training_set: TrainingSet, job: TrainingJob
) -> TrainingOptions:
    """`job.options`, with other values for some that `requested` leaves unset.

    A re-ranker trains its top third at a high rate, near its own scores. A new head gets more steps.
    """
    groups = training_set.groups
    if training_set.summary.queries > MAX_QUERY_COUNT or requested.learning_rate:
        return job.options
    if job.start.new_head:
        return _adapt_to_new_head(job.options, len(groups))
    model = job.step_zero_model
    has_teacher = groups[0].positive.teacher is not None
    if not model.architecture or model.merger or has_teacher or requested.frozen_layers is not None:
        return job.options
    return replace(
        job.options,
        learning_rate=_UPPER_LAYER_RATE * min(1, _REFERENCE_HIDDEN_SIZE / model.architecture.hidden_size),
        frozen_layers=2 * model.architecture.num_layers // 3,
        start_weight=_START_WEIGHT if requested.start_weight is None else requested.start_weight,
    )


def _adapt_to_new_head(options: TrainingOptions, group_count: int) -> TrainingOptions:
    """Smaller batches add steps at no cost, so they come before more epochs."""
    largest_size = group_count * options.epoch_count // _NEW_HEAD_STEP_COUNT
    batch_size = options.batch_size or min(max(largest_size, _MIN_BATCH_SIZE), DEFAULT_BATCH_SIZE)
    required_epochs = math.ceil(_NEW_HEAD_STEP_COUNT * batch_size / group_count)
    epochs = options.epochs or min(max(required_epochs, options.epoch_count), _MAX_EPOCHS)
    return replace(options, learning_rate=_NEW_HEAD_RATE, batch_size=batch_size, epochs=epochs)
