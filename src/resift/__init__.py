"""Fast passage re-ranking with cross-encoders."""

from resift.version import __version__ as __version__

# Each name is imported on first use, so that `import resift` loads no heavy library.
lazy from resift.compression.pipeline import compress
lazy from resift.data.collection import Collection
lazy from resift.data.conversion import convert
lazy from resift.data.loading import load
lazy from resift.errors import ResiftError
lazy from resift.evaluation.measures import evaluate
lazy from resift.hits import Hit
lazy from resift.pipeline.calibration import calibrate
lazy from resift.pipeline.evaluation import compare
lazy from resift.pipeline.reranking import run
lazy from resift.pipeline.retrieval import retrieve
lazy from resift.pipeline.search import search
lazy from resift.reranker import Reranker
lazy from resift.sampling.sampler import sample
lazy from resift.study.runner import run_study
lazy from resift.training.fine_tuning import train
lazy from resift.tuning.tuner import tune

__all__ = [  # noqa: RUF022  The API reference lists them in this order.
    "Hit",
    "Reranker",
    "ResiftError",
    "search",
    "load",
    "Collection",
    "retrieve",
    "run",
    "tune",
    "calibrate",
    "evaluate",
    "compare",
    "convert",
    "sample",
    "train",
    "compress",
    "run_study",
]
