"""The configurations of the native engine. LLVM is imported only to use one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from resift.engines.base import FP32, Backend, EngineConfig
from resift.engines.hardware import get_usable_cpu_count
from resift.engines.native.codegen.targets import Target
from resift.engines.quantization import iterate_float_layers
from resift.engines.self_check import tokenize_sample
from resift.errors import ResiftError
from resift.models.loading import Model
lazy from resift.engines.native.calibration import (
    count_template_tokens,
    measure_sensitivities,
    measure_statistics,
)
lazy from resift.engines.native.codegen.compiler import find_host_target
lazy from resift.engines.native.engine import NativeEngine


def is_native_supported() -> bool:
    return find_host_target() is not None


@dataclass
class NativeBackend(Backend):
    name: str
    model: Model
    device: str
    thread_count: int | None

    def describe_environment(self) -> list[object]:
        return [repr(find_host_target())]

    def list_fast_precisions(self) -> list[str]:
        return ["int8"]

    def iterate_configs(self, precision: str) -> Iterator[EngineConfig]:
        """Each configuration adds a measure against rounding error to the one before."""
        if precision != "int8":
            return
        architecture = self.model.get_architecture()
        sequences = tokenize_sample(self.model, "calibration")
        # A decoder's logit is far more sensitive to its prompt's tokens than to those of the passage.
        if not architecture.is_causal:
            statistics = measure_statistics(self._create_engine(FP32), sequences, with_components=False)
            yield EngineConfig("int8", statistics=statistics)
        statistics = measure_statistics(self._create_engine(FP32), sequences, with_components=True)
        config = EngineConfig("int8", rotated=True, statistics=statistics)
        if not architecture.is_causal:
            yield config
        changes: list[dict[str, Any]] = [{"int16_token_counts": count_template_tokens(sequences)}]
        if self._get_target().accumulates_int16:
            # Under mean pooling, no single token carries much of the error.
            changes.insert(0 if architecture.head.pooling == "mean" else 1, {"short_sums": True})
        for change in changes:
            config = replace(config, **change)
            yield config
        sensitivities = measure_sensitivities(self._create_engine(config), sequences)
        for names in islice(iterate_float_layers(sensitivities), 1, None):
            yield replace(config, float_layers=names)

    def build_engine(self, config: EngineConfig) -> NativeEngine:
        return self._create_engine(config).compile_functions()

    def build_selected_engine(self, config: EngineConfig) -> NativeEngine:
        return self._create_engine(config).compile_functions(cache_weights=True)

    def _create_engine(self, config: EngineConfig) -> NativeEngine:
        return NativeEngine(
            self.model, config, self.thread_count or get_usable_cpu_count(), self._get_target()
        )

    def _get_target(self) -> Target:
        if not (target := find_host_target()):
            raise ResiftError(
                "The native engine needs a CPU with AVX2, FMA and F16C, or ARM64 with dot products, and "
                "permission to map executable memory. Leave the engine at auto."
            )
        return target
