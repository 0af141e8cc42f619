"""A tuned model with given settings, for tests that check only how they are applied."""

from random_cascade import save_random_cascade

from resift import Reranker
from resift.ranking.settings import RankingSettings
from resift.ranking.tuned import TunedSettings
from resift.tuning.export import list_model_files, save_tuned_model


def save_tuned_copy(reranker, directory, options=None, **settings):
    """It loads in fp32. With `cascade=True`, it gets a random cascade for the top 5."""
    tuned = TunedSettings(
        ranking=RankingSettings(**settings),
        options={"precision": "fp32", **(options or {})},
        fingerprint=reranker.info.fingerprint,
        files=list_model_files(reranker),
        query_hashes=frozenset(),
        provenance={},
    )
    save_tuned_model(reranker, tuned, None, directory)
    if tuned.ranking.cascade:
        save_random_cascade(Reranker(directory))
    return directory
