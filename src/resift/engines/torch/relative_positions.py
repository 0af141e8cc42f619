"""The position terms of DeBERTa's disentangled attention."""

from typing import NamedTuple

from torch import Tensor


class PositionProjections(NamedTuple):
    """One layer's projected relative positions, for sequences of up to `len(rows)` tokens."""

    queries: Tensor
    keys: Tensor
    """Both are [heads, positions, head_size], and already multiplied by `scale`."""
    rows: Tensor
    """[length, length]: the position that query i and key j select."""
    scale: float

    def compute_bias(self, query: Tensor, key: Tensor) -> Tensor:
        """From [..., heads, length, head_size] to the [..., heads, length, length] added to the scores."""
        length = query.shape[-2]
        rows = self.rows[:length, :length].expand(*query.shape[:-1], length)
        return (query @ self.keys.mT).gather(-1, rows) + (key @ self.queries.mT).gather(-1, rows.mT).mT
