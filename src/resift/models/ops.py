"""The operations that an architecture is written in, and that an engine implements."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from resift.errors import ResiftError
from resift.inputs.sequences import FloatArray, IntArray

Activation = Literal["gelu", "gelu_tanh", "relu", "silu", "tanh"]
IdKind = Literal["input_ids", "token_type_ids", "position_ids"]
Pooling = Literal["first", "last", "mean"]


@dataclass(frozen=True)
class RelativePositions:
    """DeBERTa's disentangled attention. The string fields name modules in the checkpoint.

    The `2 * span` rows of `embedding` pass through `norm`, then through `query` and `key`. With r the row
    for the distance i - j, the score of query i and key j gains qᵢ·keys[r] + kⱼ·queries[r].
    """

    embedding: str
    norm: str | None
    eps: float
    query: str
    key: str
    span: int
    max_distance: int | None
    """If given, distances from `span / 2` up to it share rows on a logarithmic scale."""
    dropout: float = 0.0

    def compute_rows(self, length: int) -> IntArray:
        """The row for each distance from `1 - length` to `length - 1`. It never decreases."""
        buckets = np.arange(1 - length, length, dtype=np.float32)
        if self.max_distance:
            middle = self.span // 2
            ratios = np.maximum(np.abs(buckets), middle) / middle
            fractions = np.log(ratios) / np.log(np.float32((self.max_distance - 1) / middle))
            logarithmic = np.sign(buckets) * (np.ceil(fractions * (middle - 1)) + middle)
            buckets = np.where(ratios > 1, logarithmic, buckets)
        return np.clip(buckets + self.span, 0, 2 * self.span - 1).astype(np.int32)


@dataclass(frozen=True)
class AttentionConfig:
    """The settings of one layer's attention."""

    num_heads: int
    num_kv_heads: int
    """With fewer than `num_heads`, consecutive query heads share a key and value head."""
    head_size: int
    dropout: float = 0.0
    window: int | None = None
    """A token attends to this many tokens on each side."""
    causal: bool = False
    rope_theta: float | None = None
    """The base of the rotary position embedding, if there is one."""
    rope_divisors: tuple[float, ...] | None = None
    """For rotary scaling: what each of the `head_size / 2` frequencies is divided by."""
    relative_positions: RelativePositions | None = None

    def __post_init__(self) -> None:
        """The values come from config.json, and generated kernels use them as loop bounds."""
        sizes = self.num_heads, self.num_kv_heads, self.head_size, 1 if self.window is None else self.window
        if not all(isinstance(size, int) and 0 < size < 2**30 for size in sizes):
            raise ResiftError(f"config.json implies {self}, whose sizes must be positive integers.")

    @property
    def qkv_sizes(self) -> tuple[int, int, int]:
        kv_size = self.num_kv_heads * self.head_size
        return self.num_heads * self.head_size, kv_size, kv_size

    @property
    def scale(self) -> float:
        """The factor of the scores. With relative positions, they are sums of three products."""
        return float((self.head_size * (3 if self.relative_positions else 1)) ** -0.5)

    @property
    def window_bounds(self) -> tuple[int | None, int | None]:
        """How many tokens a token attends to before and after itself. None is all."""
        return self.window, 0 if self.causal else self.window

    @property
    def rotary(self) -> RotaryConfig | None:
        return RotaryConfig(self.rope_theta, self.head_size, self.rope_divisors) if self.rope_theta else None


class RotaryConfig(NamedTuple):
    """A rotary position embedding. Layers with equal ones share their tables."""

    theta: float
    head_size: int
    divisors: tuple[float, ...] | None = None

    def compute_tables(self, length: int) -> tuple[FloatArray, FloatArray]:
        """cos and sin, each [length, head_size], for x * cos + (x with its halves swapped) * sin."""
        exponents = np.arange(0, self.head_size, 2, dtype=np.float32) / self.head_size
        frequencies = 1 / np.float32(self.theta) ** exponents / np.asarray(self.divisors or 1, np.float32)
        angles = np.outer(np.arange(length, dtype=np.float32), frequencies)
        return np.hstack([np.cos(angles), np.cos(angles)]), np.hstack([-np.sin(angles), np.sin(angles)])


class Ops[T](ABC):
    """One batch of sequences on one engine. Operations are named as in `torch.nn.functional`.

    A `T` is `[..., hidden]`: a vector per token or, once pooled, per sequence. Only attention, embeddings and
    pooling depend on whether the engine pads or packs. A `name` is that of a module in the checkpoint, whose
    `.weight` and optional `.bias` the engine reads. An engine may override a composite operation to fuse it.
    """

    @abstractmethod
    def embedding(self, name: str, ids: IdKind, offset: int = 0) -> T:
        """Rows of a table, counted from `offset`."""

    @abstractmethod
    def split_linear(self, x: T, names: Sequence[str], sizes: Sequence[int] | None) -> Sequence[T]:
        """Linear layers on one input. Their outputs are concatenated, then split into `sizes` if given."""

    @abstractmethod
    def layer_norm(self, x: T, name: str, eps: float) -> T: ...

    @abstractmethod
    def rms_norm(self, x: T, name: str, eps: float) -> T:
        """If the weight is shorter than a vector, each head of that size is normalized separately."""

    @abstractmethod
    def activation(self, x: T, kind: Activation) -> T: ...

    @abstractmethod
    def add(self, x: T, y: T) -> T: ...

    @abstractmethod
    def multiply(self, x: T, y: T) -> T: ...

    @abstractmethod
    def attention(self, query: T, key: T, value: T, config: AttentionConfig) -> T: ...

    @abstractmethod
    def cls_attention(self, query: T, x: T, key_name: str, value_name: str, config: AttentionConfig) -> T:
        """Attention of one pooled query over the tokens `x`, under the named key and value layers.

        An engine may fold those layers into the query, so `config` must be plain multi-head attention.
        """

    @abstractmethod
    def pool_tokens(self, x: T, pooling: Pooling) -> T: ...

    @abstractmethod
    def softmax_pool(self, x: T, scores: T) -> T:
        """The mean of each sequence's tokens, weighted by the softmax of `scores`, which has one channel."""

    def dropout(self, x: T, rate: float) -> T:
        """The identity, except in training."""
        return x

    def linear(self, x: T, name: str) -> T:
        return self.split_linear(x, [name], None)[0]

    def add_norm(self, x: T, residual: T, name: str, eps: float) -> T:
        return self.layer_norm(self.add(x, residual), name, eps)

    def gated_activation(self, gate: T, x: T, kind: Activation) -> T:
        return self.multiply(self.activation(gate, kind), x)
