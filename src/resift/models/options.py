"""How a model is loaded and run. The Python call and the command line share these options."""

import re
from dataclasses import dataclass
from typing import Literal, get_args

from resift.errors import ResiftError

DEFAULT_MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
MAX_WINDOWS = 64

Precision = Literal["auto", "int8", "bf16", "fp16", "fp32"]
EngineName = Literal["auto", "native", "openvino", "torch", "transformers"]
LongMode = Literal["max", "mean", "truncate", "learned"]
PromptName = Literal["qwen3-reranker", "mxbai-rerank-v2", "bge-reranker-v2-gemma"]
MergerKind = Literal["attention", "transformer"]


@dataclass(frozen=True)
class ModelOptions:
    """The arguments of `Reranker`, validated."""

    model: str = DEFAULT_MODEL
    revision: str | None = None
    device: str = "auto"
    precision: Precision = "auto"
    max_length: int | None = None
    long: LongMode | None = None
    threads: int | None = None
    label: str | None = None
    engine: EngineName = "auto"
    instruction: str | None = None
    prompt: PromptName | None = None

    def __post_init__(self) -> None:
        check_choice("precision", self.precision, Precision)
        check_choice("long", "max" if self.long is None else self.long, LongMode)
        check_choice("engine", self.engine, EngineName)
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", self.device):
            raise ResiftError(f"device={self.device!r} is unknown. Use auto, cpu, cuda, cuda:N or mps.")
        check_counts(self, "max_length", "threads")
        if self.prompt is not None:
            check_choice("prompt", self.prompt, PromptName)
        object.__setattr__(self, "instruction", parse_instruction(self.instruction))


def parse_instruction(instruction: object) -> str | None:
    """A blank instruction is none."""
    if instruction is None:
        return None
    if not isinstance(instruction, str):
        raise ResiftError(f"instruction={instruction!r:.60} must be a string or None.")
    return instruction if instruction.strip() else None


def check_choice(name: str, value: object, choices: object) -> None:
    """Raise unless `value` is one of `choices`, a `Literal` type."""
    if value not in (allowed := get_args(choices)):
        raise ResiftError(f"{name}={value!r} is unknown. Use one of: {', '.join(allowed)}.")


def check_counts(options: object, *names: str, minimum: int = 1) -> None:
    """Raise unless each attribute in `names` is None or an integer of at least `minimum`."""
    for name in names:
        if (value := getattr(options, name)) is not None and (not isinstance(value, int) or value < minimum):
            raise ResiftError(f"{name}={value!r} must be an integer of at least {minimum}.")
