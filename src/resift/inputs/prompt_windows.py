"""Tokenizing pairs of texts in a prompt. Each window of a long passage has the whole prompt."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np

from resift.errors import ResiftError
from resift.inputs.prompt_encoder import EncodedPrompt, PromptEncoder
from resift.inputs.prompts import Prompt, Slot
from resift.inputs.sequences import DEFAULT_PADDING, PackedSequences, Padding
from resift.inputs.windows import (
    MAX_CHARACTERS,
    NO_LIMITS,
    Pair,
    PairWindows,
    WindowLimits,
    check_text_budget,
    get_query_budgets,
    split_windows,
)
from resift.text import replace_surrogates

_PLACEHOLDER = "a"
"""Replaces a text, to get the prompt's tokens where they have not merged with that text's."""


class _Window(NamedTuple):
    segments: list[list[int]]
    """The prefix, the first text, the separator, the second text and the suffix."""
    span: tuple[int, int]


class _FilledPrompt(NamedTuple):
    encoded: EncodedPrompt
    passage_range: tuple[int, int]
    """The characters of the passage that the prompt holds."""
    passage_shift: int
    """From a character's index in the prompt to its index in the passage."""


@dataclass(frozen=True)
class PromptTokenizer:
    encoder: PromptEncoder
    prompt: Prompt
    max_length: int
    max_windows: int
    padding: Padding = DEFAULT_PADDING
    instruction: str | None = None

    def __post_init__(self) -> None:
        if self.instruction and (len(self.instruction) > MAX_CHARACTERS or self.text_budget < 2):
            raise ResiftError(
                f"instruction={self.instruction[:60]!r} ({len(self.instruction):,} characters) leaves no "
                f"room for text in max_length={self.max_length}. Shorten it, or raise max_length."
            )
        check_text_budget(self.max_length, self.template_token_count)

    @cached_property
    def template_token_count(self) -> int:
        return sum(map(len, self._empty_segments))

    @property
    def text_budget(self) -> int:
        """Tokens of query and passage per sequence."""
        return self.max_length - self.template_token_count

    @property
    def prefix_token_count(self) -> int:
        """Tokens of the prompt that precede the passage."""
        return sum(map(len, self._empty_segments[: self._passage_index]))

    def __call__(self, pairs: Sequence[Pair], limits: WindowLimits = NO_LIMITS) -> PairWindows:
        queries = {query: self._shorten_query(query) for query in dict.fromkeys(query for query, _ in pairs)}
        filled_prompts = self._fill_prompts(
            [(queries[query], passage[:MAX_CHARACTERS]) for query, passage in pairs]
        )
        windows: list[_Window] = []
        window_counts = np.empty(len(pairs), np.int32)
        truncated = np.empty(len(pairs), np.bool_)
        for index, ((query, passage), filled) in enumerate(zip(pairs, filled_prompts, strict=True)):
            segments = filled.encoded.segments
            passage_length = len(segments[self._passage_index])
            is_truncated = len(queries[query]) < len(query) or len(passage) > MAX_CHARACTERS
            if _count_tokens(segments) <= self.max_length and passage_length <= (limits.max_tokens or np.inf):
                pair_windows = [_Window(segments, (0, min(len(passage), MAX_CHARACTERS)))]
            else:
                pair_windows, drops_tokens = self._split_pair(queries[query], filled, limits)
                is_truncated |= drops_tokens
            windows += pair_windows
            window_counts[index] = len(pair_windows)
            truncated[index] = is_truncated

        lengths = np.array([_count_tokens(window.segments) for window in windows], np.int32)
        input_ids = np.fromiter(chain.from_iterable(chain(*window.segments) for window in windows), np.int32)
        return PairWindows(
            self.padding.fix_sequence_ends(PackedSequences(input_ids, np.zeros_like(input_ids), lengths)),
            window_counts,
            truncated,
            np.array([window.span for window in windows], np.int32).reshape(-1, 2),
            np.array([_count_tokens(window.segments[:2]) for window in windows], np.int32),
        )

    def _split_pair(
        self, query: str, filled: _FilledPrompt, limits: WindowLimits
    ) -> tuple[list[_Window], bool]:
        """The windows of a pair that does not fit in one sequence, and whether they omit any token."""
        index = self._passage_index
        query_index = 4 - index
        # A token at either end of the passage may include characters of the prompt. So a window uses the
        # `outer` segments where it has that end of the passage, and the `inner` segments where it does not.
        outer = filled.encoded.segments
        inner = self._fill_prompts([(query, _PLACEHOLDER)])[0].encoded.segments
        passage_ids = outer[index]
        passage_length = min(len(passage_ids), limits.max_tokens or len(passage_ids))
        query_ids = outer[query_index]
        query_length = min(len(query_ids), int(get_query_budgets(self.text_budget, np.array(passage_length))))
        budget = self.max_length - sum(
            max(_count_tokens(outer[side]), _count_tokens(inner[side]))
            for side in (slice(index), slice(index + 1, None))
        )
        if query_length < len(query_ids) or budget < 1:
            outer = inner = self._empty_segments.copy()
            inner[query_index] = query_ids[:query_length]
            budget = self.text_budget - query_length

        max_windows = min(self.max_windows, limits.max_windows or self.max_windows)
        _, starts, lengths = split_windows(np.array([passage_length]), np.array([budget]), max_windows)
        dropped_count = len(passage_ids) - int(starts[-1] + lengths[-1])
        starts += dropped_count * limits.from_end
        windows = []
        for start, stop in zip(starts.tolist(), (starts + lengths).tolist(), strict=True):
            before = (outer if start == 0 else inner)[:index]
            after = (outer if stop == len(passage_ids) else inner)[index + 1 :]
            span = self._find_span(filled, start, stop)
            windows.append(_Window([*before, passage_ids[start:stop], *after], span))
        return windows, dropped_count > 0 or query_length < len(query_ids)

    def _find_span(self, filled: _FilledPrompt, start: int, stop: int) -> tuple[int, int]:
        """The range of characters of the passage's tokens from `start` to `stop`."""
        if start == stop:
            return filled.passage_range
        first_token = filled.encoded.range_starts[self._passage_index // 2]
        token_to_chars = filled.encoded.encoding.token_to_chars
        return (
            max(token_to_chars(first_token + start)[0] + filled.passage_shift, filled.passage_range[0]),
            min(token_to_chars(first_token + stop - 1)[1] + filled.passage_shift, filled.passage_range[1]),
        )

    def _shorten_query(self, query: str) -> str:
        """To about `max_length` tokens, because it is tokenized again with each passage."""
        if len(query) <= self.max_length:
            return query
        query = query[:MAX_CHARACTERS]
        stripped, offset = self._slots[1 - self._passage_index // 2].strip_text(query)
        encoding = self.encoder.tokenizer.encode(replace_surrogates(stripped), add_special_tokens=False)
        if len(encoding) <= self.max_length:
            return query
        return query[: offset + encoding.token_to_chars(self.max_length)[0]]

    def _fill_prompts(self, pairs: Sequence[Pair]) -> list[_FilledPrompt]:
        prefix, separator, suffix = self._fixed_texts
        passage_slot = self._passage_index // 2
        texts = []
        ranges = []
        passage_positions = []
        for pair in pairs:
            ordered = pair if passage_slot else pair[::-1]
            (first, first_offset), (second, second_offset) = map(
                Slot.strip_text, self._slots, ordered, strict=True
            )
            texts.append(replace_surrogates(prefix + first + separator + second + suffix))
            second_start = len(prefix) + len(first) + len(separator)
            ranges.append(
                [(len(prefix), len(prefix) + len(first)), (second_start, second_start + len(second))]
            )
            start, stop = ranges[-1][passage_slot]
            shift = (second_offset if passage_slot else first_offset) - start
            passage_positions.append(((start + shift, stop + shift), shift))
        rows = zip(self.encoder.encode_prompts(texts, ranges), passage_positions, strict=True)
        return [_FilledPrompt(encoded, *position) for encoded, position in rows]

    @cached_property
    def _layout(self) -> list[str | Slot]:
        """With the fixed text escaped, and the instruction filled in as ordinary text."""
        layout = self.prompt.instruction_layout if self.instruction else self.prompt.layout
        assert layout
        parts: list[str | Slot] = []
        for part in layout:
            if isinstance(part, str):
                parts.append(self.encoder.escape_fixed_text(part))
            else:
                parts.append(
                    part.strip_text(self.instruction or "")[0] if part.role == "instruction" else part
                )
        return parts

    @cached_property
    def _slots(self) -> list[Slot]:
        return [part for part in self._layout if isinstance(part, Slot)]

    @cached_property
    def _fixed_texts(self) -> list[str]:
        """Before, between and after `_slots`."""
        texts = [""]
        for part in self._layout:
            if isinstance(part, str):
                texts[-1] += part
            else:
                texts.append("")
        return texts

    @cached_property
    def _passage_index(self) -> int:
        """Among a window's five segments."""
        return 1 if self._slots[0].role == "passage" else 3

    @cached_property
    def _empty_segments(self) -> list[list[int]]:
        prefix, _, separator, _, suffix = self._fill_prompts([(_PLACEHOLDER,) * 2])[0].encoded.segments
        return [prefix, [], separator, [], suffix]


def _count_tokens(segments: list[list[int]]) -> int:
    return sum(map(len, segments))
