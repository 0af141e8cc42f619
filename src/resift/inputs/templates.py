"""The tokens that a model expects around a query and a passage."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tokenizers import Tokenizer


class Segment(NamedTuple):
    input_ids: Sequence[int] = ()
    token_type_ids: Sequence[int] = ()


@dataclass(frozen=True)
class PairTemplate:
    """A sequence is `prefix`, the query, `separator`, the passage and `suffix`.

    The three segments are special tokens or a prompt. They are never truncated.
    """

    prefix: Segment
    separator: Segment
    suffix: Segment
    query_type_id: int = 0
    passage_type_id: int = 0
    query_prompt: str = ""
    """Text that is put before each query, and tokenized with it."""

    @classmethod
    def from_tokenizer(cls, tokenizer: Tokenizer, use_token_types: bool, query_prompt: str) -> PairTemplate:
        """The layout of the tokenizer's post-processor, such as `[CLS] query [SEP] passage [SEP]`."""
        example = tokenizer.encode("a", "a")
        type_ids = [type_id * use_token_types for type_id in example.type_ids]
        query, passage = (
            [position for position, source in enumerate(example.sequence_ids) if source == text_index]
            for text_index in (0, 1)
        )
        parts = slice(query[0]), slice(query[-1] + 1, passage[0]), slice(passage[-1] + 1, None)
        prefix, separator, suffix = (Segment(example.ids[part], type_ids[part]) for part in parts)
        return cls(prefix, separator, suffix, type_ids[query[0]], type_ids[passage[0]], query_prompt)

    @property
    def segments(self) -> tuple[Segment, Segment, Segment]:
        return self.prefix, self.separator, self.suffix

    @property
    def token_count(self) -> int:
        return sum(len(segment.input_ids) for segment in self.segments)
