"""A cascade that needs no calibration, for tests that check only whether it is used."""

import numpy as np

from resift.cascade.policy import Cascade, ExitRule
from resift.cascade.store import save_cascade
from resift.engines.native.kernels.features import SUMMARY_COUNT


def save_random_cascade(reranker):
    """Its probes are random and its margins are 0, so its top 5 differs from the full model's."""
    feature_count = 4 * reranker.scorer.model.architecture.hidden_size + SUMMARY_COUNT + 1
    probes = np.random.default_rng(0).normal(size=(2, feature_count)).astype(np.float32)
    save_cascade(Cascade("random", 20, 30, 0.95, [1, 3], [ExitRule(5, [0, 0], 1, 1)], probes), reranker.info)
