"""The lower layers that training leaves unchanged, on the native engine."""

from typing import Self

import numpy as np

from resift.engines.native.engine import NativeEngine
from resift.engines.native.ops import TracingOps
from resift.engines.registry import load_engine
from resift.inputs.sequences import FloatArray, PackedSequences
from resift.models.loading import Model
from resift.models.options import ModelOptions

_MAX_CACHED_BYTES = 500_000_000


class NativeFrozenLayers:
    """A sequence's states do not depend on its batch, so the cache changes no result."""

    def __init__(self, engine: NativeEngine, layer_count: int) -> None:
        self._engine = engine
        self._function = engine.trace_function(
            lambda ops: ops.add_output("output", engine.trace_blocks(ops, range(2 * layer_count))), TracingOps
        )
        self._cache: dict[bytes, FloatArray] = {}
        self._cached_bytes = 0

    @classmethod
    def from_model(cls, model: Model, layer_count: int, thread_count: int) -> Self | None:
        """None unless `Reranker` would run the model on the native engine."""
        engine, _ = load_engine(model, ModelOptions(device="cpu", threads=thread_count))
        return cls(engine, layer_count) if isinstance(engine, NativeEngine) else None

    def compute_states(self, sequences: PackedSequences) -> FloatArray:
        """[tokens, hidden]: the output of the last frozen layer."""
        tokens = np.stack([sequences.input_ids, sequences.token_type_ids], axis=1)
        keys = [rows.tobytes() for rows in np.split(tokens, sequences.cu_seqlens[1:-1])]
        states = {key: self._cache[key] for key in keys if key in self._cache}
        if missing := {key: index for index, key in enumerate(keys) if key not in states}:
            batch = sequences.select_rows(np.array(list(missing.values())))
            layout = self._engine.plan_batches(batch)
            vectors = self._function(batch, layout)["output"][layout.locate_tokens()]
            states |= zip(missing, np.split(vectors, batch.cu_seqlens[1:-1]), strict=True)
            # Groups come in random order, so evicting an entry would gain nothing.
            if self._cached_bytes + vectors.nbytes <= _MAX_CACHED_BYTES:
                self._cached_bytes += vectors.nbytes
                self._cache |= states
        return np.concatenate([states[key] for key in keys])
