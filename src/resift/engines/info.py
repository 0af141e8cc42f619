"""The record of how a model is run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelInfo:
    """Two rerankers with equal `ModelInfo` give the same scores, up to rounding."""

    model: str
    revision: str | None
    fingerprint: str
    family: str
    label: str | None
    max_length: int
    long: str
    engine: str
    device: str
    precision: str
    float_layers: tuple[str, ...]
    """The linear layers that int8 leaves in a higher precision, for accuracy."""
    error: float
    """The mean absolute difference from the fp32 logits, on the self-check's text."""
    error_share: float
    """`error` as a fraction of the logits' standard deviation."""
    reason: str
    prompt: str | None = None
    """A built-in prompt's name, or `chat template` and a hash. None if the model reads plain pairs."""
    instruction: str | None = None
    """None if the prompt has its own default, or no instruction."""

    @property
    def prompt_settings(self) -> dict[str, str]:
        """For stored keys and records. Unset values are omitted, so that a plain model's keys are stable."""
        settings = {"prompt": self.prompt, "instruction": self.instruction}
        return {name: value for name, value in settings.items() if value}

    def is_same_model(self, other: ModelInfo) -> bool:
        """The fingerprint does not cover a chat template, but the name of its prompt does."""
        return (self.fingerprint, self.prompt) == (other.fingerprint, other.prompt)

    def __str__(self) -> str:
        lines = {
            "model": f"{self.model} ({self.family})",
            "revision": self.revision,
            "prompt": self.prompt
            and self.prompt + (f", with the instruction {self.instruction!r}" if self.instruction else ""),
            "engine": f"{self.engine} on {self.device}",
            "precision": f"{self.precision} ({self.reason})",
            "not int8": ", ".join(self.float_layers),
            "error": f"{self.error:.3f} from the fp32 logits, {self.error_share:.1%} of their std",
            "length": f"{self.max_length} tokens; longer passages by {self.long}",
        }
        return "\n".join(f"{name:<10} {value}" for name, value in lines.items() if value)
