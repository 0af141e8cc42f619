"""The buffers that generated code reads and writes."""

import numpy as np
from numpy.typing import NDArray

_ALIGNMENT = 64


def allocate_words(word_count: int) -> NDArray[np.float32]:
    """Zeros that start at a cache line."""
    buffer = np.zeros(word_count + _ALIGNMENT // 4, np.float32)
    return buffer[-buffer.ctypes.data % _ALIGNMENT // 4 :][:word_count]


class GrowingBuffer:
    def __init__(self) -> None:
        self._words = allocate_words(0)

    def reserve(self, word_count: int) -> NDArray[np.float32]:
        """At least that many words, with any content."""
        if len(self._words) < word_count:
            self._words = allocate_words(word_count)
        return self._words
