"""A prompt: fixed text, with slots for the query, the passage and an instruction."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Role = Literal["instruction", "query", "passage"]

BOUNDARY = "\0"
"""In a prompt's fixed text, separates parts that are tokenized separately. It has no token."""


class Slot(NamedTuple):
    role: Role
    strips_left: bool = False
    strips_right: bool = False

    def strip_text(self, text: str) -> tuple[str, int]:
        """The part of `text` that the prompt holds, and its offset in `text`."""
        stripped = text.lstrip() if self.strips_left else text
        return stripped.rstrip() if self.strips_right else stripped, len(text) - len(stripped)


type Layout = tuple[str | Slot, ...]
"""It has one query slot and one passage slot, in either order."""


@dataclass(frozen=True)
class Prompt:
    name: str
    """Prompts with equal names give equal token ids. Run records and cascade keys store it."""
    layout: Layout
    """Without an instruction from the user. It includes the model's default instruction, if any."""
    instruction_layout: Layout | None
    """None if the prompt has no slot for an instruction."""

    @property
    def fixed_texts(self) -> list[str]:
        return [part for part in (*self.layout, *(self.instruction_layout or ())) if isinstance(part, str)]
