"""The configurations of the OpenVINO engine. OpenVINO is imported only to build one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.metadata import version

import numpy as np

from resift.engines import hardware
from resift.engines.base import Backend, Engine, EngineConfig
from resift.engines.quantization import estimate_quantization_sensitivity, iterate_float_layers
from resift.engines.self_check import tokenize_sample
from resift.models.loading import Model
lazy from resift.engines.openvino.engine import OpenVinoEngine
lazy from resift.engines.openvino.int8 import measure_ranges
lazy from resift.engines.openvino.runtime import get_core


@dataclass
class OpenVinoBackend(Backend):
    name: str
    model: Model
    device: str
    thread_count: int | None

    def describe_environment(self) -> list[object]:
        return [version("openvino"), hardware.describe_cpu()]

    def list_fast_precisions(self) -> list[str]:
        """Without VNNI, OpenVINO's int8 matrix products are slower than its fp32 ones."""
        return ["int8"] * hardware.has_vnni() + self._list_half_precisions()

    def iterate_configs(self, precision: str) -> Iterator[EngineConfig]:
        half_precisions = self._list_half_precisions()
        if precision in half_precisions:
            yield self._check_length_mixing(EngineConfig(precision))
        elif precision == "int8":
            ranges = measure_ranges(self.model, tokenize_sample(self.model, "calibration"))
            sensitivities = {name: estimate_quantization_sensitivity(value) for name, value in ranges.items()}
            for float_precision in (*half_precisions[:1], "fp32"):
                config = EngineConfig("int8", float_precision=float_precision, statistics=ranges)
                config = self._check_length_mixing(config)
                yield from (
                    replace(config, float_layers=names) for names in iterate_float_layers(sensitivities)
                )

    def build_engine(self, config: EngineConfig) -> Engine:
        return OpenVinoEngine(self.model, config, self.thread_count or hardware.get_usable_cpu_count())

    def _list_half_precisions(self) -> list[str]:
        capabilities = get_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        supported = [precision for precision in ("bf16", "fp16") if precision.upper() in capabilities]
        return supported if hardware.allows_half_precision() else []

    def _check_length_mixing(self, config: EngineConfig) -> EngineConfig:
        """Mixing is faster, but on some CPUs padding changes a sum's last bit, which int8 magnifies."""
        sequences = tokenize_sample(self.model, "calibration")
        mixed, separate = (
            self.build_engine(replace(config, mixes_lengths=mixes)).compute_logits(sequences)[0]
            for mixes in (True, False)
        )
        return replace(config, mixes_lengths=np.allclose(mixed, separate, rtol=0, atol=1e-4))
