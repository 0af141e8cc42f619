"""Tokenizing pairs of texts. A passage too long for one sequence is split into overlapping windows."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from tokenizers import Encoding, Tokenizer

from resift.errors import ResiftError
from resift.inputs.sequences import (
    DEFAULT_PADDING,
    BoolArray,
    FloatArray,
    Indices,
    IntArray,
    PackedSequences,
    Padding,
    concatenate_ranges,
)
from resift.inputs.templates import PairTemplate
from resift.text import replace_surrogates

MAX_CHARACTERS = 1_000_000
OVERLAP = 64
"""Tokens that adjacent windows share, or a quarter of a window if that is less."""
CHARACTERS_PER_TOKEN = 4
"""An estimate, for decisions that affect only speed."""

Pair = tuple[str, str]


@dataclass(frozen=True)
class WindowLimits:
    """Limits for each passage, below those of the model. None or 0 is no limit."""

    max_tokens: int | None = None
    max_windows: int | None = None
    from_end: bool = False
    """Whether truncation keeps the last tokens, and not the first."""


NO_LIMITS = WindowLimits()


@dataclass(frozen=True)
class PairWindows:
    """Tokenized pairs. Each window is one sequence, which holds the query and a part of the passage."""

    sequences: PackedSequences
    window_counts: IntArray
    """For each pair, how many consecutive sequences are its windows."""
    truncated: BoolArray
    """For each pair, whether some of the query or the passage is in no window."""
    spans: IntArray
    """For each window, its range of characters in the passage."""
    query_ends: IntArray
    """For each window, the position that follows its query."""

    @classmethod
    def concatenate(cls, parts: Sequence[PairWindows]) -> PairWindows:
        if len(parts) == 1:
            return parts[0]
        rows = ((part.window_counts, part.truncated, part.spans, part.query_ends) for part in parts)
        columns = map(np.concatenate, zip(*rows, strict=True), strict=True)
        return cls(PackedSequences.concatenate([part.sequences for part in parts]), *columns)

    @cached_property
    def first_window_indices(self) -> IntArray:
        return np.cumsum(self.window_counts, dtype=np.int32) - self.window_counts

    @cached_property
    def token_counts(self) -> IntArray:
        """For each pair, over all of its windows."""
        return np.add.reduceat(self.sequences.lengths, self.first_window_indices)

    @cached_property
    def pair_indices(self) -> IntArray:
        """For each window."""
        return np.repeat(np.arange(len(self.window_counts), dtype=np.int32), self.window_counts)

    def find_best_windows(self, logits: FloatArray) -> IntArray:
        """For each pair, the index of its window with the highest logit; the first, if several tie."""
        return np.lexsort((-logits, self.pair_indices))[self.first_window_indices].astype(np.int32)

    def pool_logits(self, logits: FloatArray, long: str) -> FloatArray:
        """For each pair, the mean of its windows' logits if `long` is "mean", else the highest."""
        if long == "mean":
            return (np.add.reduceat(logits, self.first_window_indices) / self.window_counts).astype(
                np.float32
            )
        return np.maximum.reduceat(logits, self.first_window_indices)

    def select_pairs(self, pair_indices: Indices) -> PairWindows:
        window_counts = self.window_counts[pair_indices]
        windows = concatenate_ranges(self.first_window_indices[pair_indices], window_counts)
        return PairWindows(
            self.sequences.select_rows(windows),
            window_counts,
            self.truncated[pair_indices],
            self.spans[windows],
            self.query_ends[windows],
        )


@dataclass(frozen=True)
class PairTokenizer:
    tokenizer: Tokenizer
    template: PairTemplate
    max_length: int
    max_windows: int
    padding: Padding = DEFAULT_PADDING

    def __post_init__(self) -> None:
        check_text_budget(self.max_length, self.template_token_count)

    @property
    def template_token_count(self) -> int:
        return self.template.token_count

    @property
    def prefix_token_count(self) -> int:
        """Tokens of the template that precede the passage."""
        return self.template.token_count - len(self.template.suffix.input_ids)

    @property
    def text_budget(self) -> int:
        """Tokens of query and passage per sequence."""
        return self.max_length - self.template.token_count

    def __call__(self, pairs: Sequence[Pair], limits: WindowLimits = NO_LIMITS) -> PairWindows:
        # Each distinct text is tokenized once. `queries` and `passages` are indices of those texts.
        text_indices: dict[str, int] = {}
        prompt = self.template.query_prompt
        queries = np.array([text_indices.setdefault(prompt + query, len(text_indices)) for query, _ in pairs])
        passages = np.array([text_indices.setdefault(passage, len(text_indices)) for _, passage in pairs])
        texts = _TokenizedTexts(
            self.tokenizer, list(text_indices), min(self.text_budget, limits.max_tokens or self.text_budget)
        )

        passage_lengths = texts.lengths[passages].clip(max=limits.max_tokens or None)
        query_budgets = get_query_budgets(self.text_budget, passage_lengths)
        query_lengths = np.minimum(texts.lengths[queries], query_budgets)
        max_windows = min(self.max_windows, limits.max_windows or self.max_windows)
        counts, starts, lengths = split_windows(
            passage_lengths, self.text_budget - query_lengths, max_windows
        )
        truncated_counts = texts.lengths[passages] - (starts + lengths)[np.cumsum(counts) - 1]
        if limits.from_end:
            starts += np.repeat(truncated_counts, counts)
        truncated = (query_lengths < texts.lengths[queries]) | (truncated_counts > 0)
        truncated |= texts.exceeds_limit[queries] | texts.exceeds_limit[passages]

        queries, passages, query_lengths = (np.repeat(x, counts) for x in (queries, passages, query_lengths))
        sequences = self._build_sequences(
            texts.input_ids,
            (texts.offsets[queries], query_lengths),
            (texts.offsets[passages] + starts, lengths),
        )
        query_ends = (len(self.template.prefix.input_ids) + query_lengths).astype(np.int32)
        return PairWindows(
            self.padding.fix_sequence_ends(sequences),
            counts,
            truncated,
            texts.find_spans(passages, starts, lengths),
            query_ends,
        )

    def _build_sequences(
        self, text_ids: IntArray, queries: tuple[IntArray, IntArray], passages: tuple[IntArray, IntArray]
    ) -> PackedSequences:
        """`queries` and `passages` are each window's start in `text_ids`, and its length."""
        template = self.template
        template_ids, template_types = (
            np.concatenate(column).astype(np.int32) for column in zip(*template.segments, strict=True)
        )
        sizes = [len(segment.input_ids) for segment in template.segments]
        prefix, separator, suffix = zip(len(text_ids) + np.cumsum(sizes) - sizes, sizes, strict=True)
        starts, lengths = np.empty((2, len(queries[0]), 5), np.int32)
        parts: list[tuple[Any, Any]] = [prefix, queries, separator, passages, suffix]
        for column, part in enumerate(parts):
            starts[:, column], lengths[:, column] = part
        indices = concatenate_ranges(starts.ravel(), lengths.ravel())

        part_types = np.array([0, template.query_type_id, 0, template.passage_type_id, 0], np.int32)
        token_type_ids = np.repeat(np.tile(part_types, len(lengths)), lengths.ravel())
        in_template = indices >= len(text_ids)
        token_type_ids[in_template] = template_types[indices[in_template] - len(text_ids)]
        input_ids = np.concatenate([text_ids, template_ids])[indices]
        return PackedSequences(input_ids, token_type_ids, lengths.sum(axis=1, dtype=np.int32))


class _TokenizedTexts:
    """Character offsets slow the tokenizer, so only texts that are split or truncated get them."""

    def __init__(self, tokenizer: Tokenizer, texts: list[str], window_length: int) -> None:
        self._tokenizer = tokenizer
        self._texts = [replace_surrogates(text[:MAX_CHARACTERS]) for text in texts]
        character_counts = np.fromiter(map(len, texts, strict=True), np.int32, len(texts))
        self.exceeds_limit = character_counts > MAX_CHARACTERS
        self._character_counts = character_counts.clip(max=MAX_CHARACTERS)

        is_long = character_counts > CHARACTERS_PER_TOKEN * window_length
        self._with_offsets = self._encode_texts(np.flatnonzero(is_long).tolist(), offsets=True)
        encodings = self._with_offsets | self._encode_texts(np.flatnonzero(~is_long).tolist(), offsets=False)
        # `struct` converts a list several times faster than numpy does.
        id_lists = (encodings[index].ids for index in range(len(texts)))
        buffers = [struct.pack(f"{len(ids)}i", *ids) for ids in id_lists]
        self.input_ids = np.frombuffer(b"".join(buffers), np.int32)
        self.lengths = np.fromiter(map(len, buffers, strict=True), np.int32, len(texts)) // 4
        self.offsets = np.cumsum(self.lengths, dtype=np.int32) - self.lengths

    def find_spans(self, text_indices: Indices, starts: IntArray, lengths: IntArray) -> IntArray:
        """The range of characters of each range of tokens."""
        spans = np.stack([np.zeros_like(starts), self._character_counts[text_indices]], axis=1)
        partial_rows = np.flatnonzero(lengths < self.lengths[text_indices])
        missing = set(text_indices[partial_rows].tolist()) - self._with_offsets.keys()
        self._with_offsets |= self._encode_texts(list(missing), offsets=True)
        for row in partial_rows:
            token_to_chars = self._with_offsets[text_indices[row]].token_to_chars
            spans[row] = token_to_chars(starts[row])[0], token_to_chars(starts[row] + lengths[row] - 1)[1]
        return spans

    def _encode_texts(self, indices: list[int], offsets: bool) -> dict[int, Encoding]:
        encode_batch = self._tokenizer.encode_batch if offsets else self._tokenizer.encode_batch_fast
        texts = [self._texts[index] for index in indices]
        return dict(zip(indices, encode_batch(texts, add_special_tokens=False) if texts else (), strict=True))


def check_text_budget(max_length: int, template_token_count: int) -> None:
    if max_length < template_token_count + 2:
        raise ResiftError(
            f"max_length={max_length} leaves no room for text. Use {template_token_count + 2} or more."
        )


def get_query_budgets(text_budget: int, passage_lengths: Indices) -> Indices:
    """A long query is truncated until the passage has half of `text_budget`."""
    return np.maximum(text_budget - passage_lengths, text_budget // 2)


def split_windows(
    lengths: Indices, budgets: Indices, max_windows: int
) -> tuple[IntArray, IntArray, IntArray]:
    """The fewest windows of equal length that cover each passage: their counts, starts and lengths."""
    overlaps = np.minimum(OVERLAP, budgets // 4)
    needed_counts = -(-(lengths - overlaps) // np.maximum(budgets - overlaps, 1))
    counts = needed_counts.clip(1, max_windows).astype(np.int32)
    covered_lengths = np.minimum(lengths, counts * (budgets - overlaps) + overlaps)
    window_lengths = -(-(covered_lengths + (counts - 1) * overlaps) // counts)
    last_starts = np.repeat(covered_lengths - window_lengths, counts)
    window_numbers = concatenate_ranges(np.zeros_like(counts), counts)
    starts = window_numbers * last_starts // np.repeat(np.maximum(counts - 1, 1), counts)
    return counts, starts, np.repeat(window_lengths, counts)
