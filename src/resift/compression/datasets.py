"""The validation queries, the pairs that guide pruning, and the groups for distillation."""

import math
import random
from dataclasses import dataclass, replace

from resift.compression.options import CompressionOptions
from resift.data.collection import Collection
from resift.data.splits import exclude_queries
from resift.errors import ResiftError
from resift.inputs.windows import Pair
from resift.models.loading import Model
from resift.models.training_queries import TrainingQueries
from resift.sampling.options import SamplingOptions
from resift.sampling.proposal import propose_groups
from resift.sampling.splits import select_validation_queries
from resift.training.options import TrainingOptions, adapt_sampling_to_loss
from resift.training.validation import ValidationSet

_SAMPLE_QUERY_COUNT = 300
_MIN_NEGATIVES = 3
_MAX_NEGATIVES = 15
_MAX_POSITIVES = 10
_MAX_EPOCHS = 4
_MAX_RANK = 50
_PAIRS_PER_STEP = 16


@dataclass(frozen=True)
class CompressionData:
    collection: Collection
    """The training queries. It has no qrels if judgments are not used."""
    validation_set: ValidationSet
    sample_pairs: list[Pair]
    """Training queries with their candidates, in random order."""


def prepare_data(
    collection: Collection,
    dev: Collection | None,
    options: CompressionOptions,
    start_queries: TrainingQueries,
) -> CompressionData:
    source, dev = select_validation_queries(collection, dev, options.dev_queries, start_queries)
    if not options.judgments:
        collection = replace(collection, qrels={})
        dev = replace(dev, qrels={})
    validation_set = ValidationSet.from_collection(source, dev, options.dev_depth, options.dev_queries)
    collection = exclude_queries(collection, (task.query for task in validation_set.tasks))
    # `teacher` only permits sampling without judgments. No model is loaded.
    sampling_options = SamplingOptions(
        _SAMPLE_QUERY_COUNT, num_negatives=8, max_rank=_MAX_RANK, teacher="original", seed=options.seed
    )
    proposal = propose_groups(replace(collection, qrels={}), sampling_options)
    pairs = [
        (query, passage.text)
        for query_id, query in proposal.queries.items()
        for passage in proposal.positives[query_id] + proposal.negatives[query_id]
    ]
    if not pairs:
        raise ResiftError(f"No query of {collection.title} has a candidate. Check the corpus and --language.")
    random.Random(options.seed).shuffle(pairs)
    return CompressionData(collection, validation_set, pairs)


def plan_distillation(
    data: CompressionData, model: Model, options: CompressionOptions
) -> tuple[SamplingOptions, TrainingOptions]:
    """Spend `training_tokens` on as many queries as possible, then on more pairs per query, then on epochs.

    `model` truncates pairs, as distillation does.
    """
    collection = data.collection
    tokens_per_pair = float(model.tokenizer(data.sample_pairs[:200]).sequences.lengths.mean())
    pair_count = max(1, options.training_tokens / tokens_per_pair)
    group_count = math.ceil(pair_count / (1 + _MIN_NEGATIVES))
    positive_count = min(math.ceil(group_count / len(collection.queries)), _MAX_POSITIVES)
    available_count = positive_count * len(collection.queries)
    if collection.qrels:
        available_count = sum(
            min(positive_count, sum(grade >= collection.relevance_level for grade in grades.values()))
            for grades in collection.qrels.values()
        )
    used_count = max(1, min(group_count, available_count))
    negative_count = min(max(int(pair_count / used_count) - 1, _MIN_NEGATIVES), _MAX_NEGATIVES)
    training_options = TrainingOptions(
        loss="infonce-margin-mse" if collection.qrels else "margin-mse",
        epochs=min(max(round(pair_count / (used_count * (1 + negative_count))), 1), _MAX_EPOCHS),
        learning_rate=options.learning_rate or (1e-4 if collection.qrels else 5e-5),
        batch_size=max(1, _PAIRS_PER_STEP // (1 + negative_count)),
        max_windows=1,
        measure=options.measure,
    )
    sampling_options = SamplingOptions(
        num_queries=math.ceil(group_count / positive_count) if available_count > group_count else None,
        num_positives=positive_count,
        num_negatives=negative_count,
        max_rank=max(_MAX_RANK, 2 * positive_count * negative_count),
        teacher=options.teacher or "original",
        seed=options.seed,
    )
    return adapt_sampling_to_loss(sampling_options, training_options), training_options
