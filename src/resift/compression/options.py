"""The compression options, which the Python API and the command line share."""

from dataclasses import dataclass

from resift.models.options import check_counts
from resift.sampling.options import check_number, define_option


@dataclass(frozen=True)
class CompressionOptions:
    """How far a model is pruned, and how it is then distilled and validated."""

    speedup: float = define_option(2.0, "Target scoring speed on this CPU, as a multiple of the original's.")
    teacher: str | None = define_option(None, "Model to distill from. Default: the original.")
    judgments: bool = define_option(True, "Train and validate on the collection's judgments, if it has any.")
    training_tokens: int = define_option(
        500_000, "Approximate number of tokens to distill on, over all epochs. 0 only prunes."
    )
    learning_rate: float | None = define_option(
        None, "Peak learning rate of distillation. Default: 5e-5, or 1e-4 with judgments."
    )
    measure: str = define_option("nDCG@10", "Measure that selects the best checkpoint.")
    dev_queries: int = define_option(50, "Maximum number of validation queries.")
    dev_depth: int = define_option(20, "Candidates to re-rank per validation query.")
    seed: int = define_option(0, "Random seed of the samples and of the training order.")

    def __post_init__(self) -> None:
        check_number("speedup", self.speedup, 1.1, 100)
        if self.learning_rate is not None:
            check_number("learning_rate", self.learning_rate, 1e-12, 10)
        check_counts(self, "training_tokens", "seed", minimum=0)
        check_counts(self, "dev_queries")
        check_counts(self, "dev_depth", minimum=2)
