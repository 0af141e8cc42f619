"""The interfaces that every engine implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from resift.inputs.sequences import FloatArray, IntArray, PackedSequences
from resift.models.loading import Model


@dataclass(frozen=True)
class EngineConfig:
    precision: str
    mixes_lengths: bool = True
    """Whether an engine that pads may batch different lengths together without changing scores."""
    # The rest describes int8.
    float_precision: str = "fp32"
    float_layers: tuple[str, ...] = ()
    """The linear layers that are not int8. Layers that share an input go under the first one's name."""
    rotated: bool = False
    """Whether the inputs of linear layers get a Hadamard rotation."""
    int16_token_counts: tuple[int, int] = (0, 0)
    """How many leading and trailing tokens of each sequence all linear layers compute in int16."""
    short_sums: bool = False
    """Whether a CPU without VNNI sums fewer products in 16 bits, which lets it round more finely."""
    statistics: Mapping[str, FloatArray] = field(default_factory=dict, repr=False, compare=False)
    """For each linear layer, what the backend measured of its input on calibration text."""


FP32 = EngineConfig("fp32")


class EncoderOutputs(NamedTuple):
    outputs: FloatArray
    """Of the head, [sequences, labels]."""
    pooled: FloatArray | None
    """The head's inputs, [sequences, hidden]. Required only if the model has a merger."""


class Engine(ABC):
    """A model, ready to run. Its methods may be called from several threads."""

    model: Model
    preferred_pair_count: int
    """How many pairs a caller should pass at a time."""

    @abstractmethod
    def run_encoder(self, sequences: PackedSequences) -> EncoderOutputs: ...

    def run_merger(self, pooled: FloatArray, window_counts: IntArray) -> FloatArray:
        """`Model.merge_windows`, for passages of `window_counts[i]` consecutive vectors."""
        raise NotImplementedError

    def compute_logits(
        self, sequences: PackedSequences, window_counts: IntArray | None = None
    ) -> tuple[FloatArray, FloatArray | None]:
        """A logit per sequence and, with a merger and `window_counts`, a logit per passage."""
        outputs, pooled = self.run_encoder(sequences)
        logits = self.model.outputs_to_logits(outputs)
        if not self.model.merger or pooled is None or window_counts is None:
            return logits, None
        return logits, self.model.outputs_to_logits(self.run_merger(pooled, window_counts))


class Backend(Protocol):
    """Builds engines for one model on one device. It imports its library only when it has to."""

    name: str
    device: str

    def describe_environment(self) -> list[object]:
        """What decides the results of the self-check, besides the model: versions and hardware."""

    def list_fast_precisions(self) -> Sequence[str]:
        """The precisions that are faster than fp32 here, fastest first. `auto` tries them in this order."""

    def iterate_configs(self, precision: str) -> Iterator[EngineConfig]:
        """The ways to run in `precision`, from the fastest to the most accurate. There may be none."""

    def build_engine(self, config: EngineConfig) -> Engine: ...

    def build_selected_engine(self, config: EngineConfig) -> Engine:
        """For the configuration that later starts use too, which may be worth caching."""
        return self.build_engine(config)

    def find_fault(self, config: EngineConfig) -> str | None:
        """Why this device computes wrong results with `config`, if it does. A CPU is not checked."""
        return None
