"""Tokenizing a request's pairs within the limits that it sets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
from tokenizers import Tokenizer

from resift.errors import ResiftError
from resift.inputs.prompt_windows import PromptTokenizer
from resift.inputs.windows import (
    CHARACTERS_PER_TOKEN,
    MAX_CHARACTERS,
    NO_LIMITS,
    Pair,
    PairTokenizer,
    PairWindows,
    WindowLimits,
)
from resift.scorer import PairScorer
from resift.text import replace_surrogates


@dataclass(frozen=True)
class InputLimits:
    """0 is no limit."""

    passage: WindowLimits = NO_LIMITS
    max_query_tokens: int = 0
    max_length: int = 0
    """Tokens per window, with the query and the template."""


class RequestTokenizer:
    """A model's tokenizer under one request's limits."""

    def __init__(self, tokenizer: PairTokenizer | PromptTokenizer, limits: InputLimits) -> None:
        if limits.max_length and limits.max_length < tokenizer.max_length:
            if limits.max_length < (minimum := tokenizer.template_token_count + 2):
                raise ResiftError(
                    f"truncate_prompt_tokens={limits.max_length} leaves no room for text. "
                    f"Use {minimum} or more."
                )
            tokenizer = replace(tokenizer, max_length=limits.max_length)
        self._tokenizer = tokenizer
        self._limits = limits
        encoder = tokenizer.encoder if isinstance(tokenizer, PromptTokenizer) else tokenizer
        self._truncate_query = cache(partial(_truncate_text, encoder.tokenizer, limits.max_query_tokens))

    def __call__(self, pairs: Sequence[Pair]) -> PairWindows:
        if not self._limits.max_query_tokens:
            return self._tokenizer(pairs, self._limits.passage)
        shortened_pairs = [(self._truncate_query(query), passage) for query, passage in pairs]
        windows = self._tokenizer(shortened_pairs, self._limits.passage)
        is_query_truncated = np.array([self._truncate_query(query) != query for query, _ in pairs])
        return replace(windows, truncated=windows.truncated | is_query_truncated)


def _truncate_text(tokenizer: Tokenizer, max_tokens: int, text: str) -> str:
    # Unlike `encode`, `encode_batch` releases the GIL.
    [encoding] = tokenizer.encode_batch([replace_surrogates(text[:MAX_CHARACTERS])], add_special_tokens=False)
    return text if len(encoding) <= max_tokens else text[: encoding.token_to_chars(max_tokens)[0]].rstrip()


def estimate_token_count(
    scorer: PairScorer, pairs: Sequence[Pair], limits: InputLimits, instruction: str | None
) -> int:
    """From the lengths in characters. It is at least the number of pairs."""
    tokenizer = scorer.model.tokenizer
    max_length = min(tokenizer.max_length, limits.max_length or tokenizer.max_length)
    max_windows = min(tokenizer.max_windows, limits.passage.max_windows or tokenizer.max_windows)
    lengths = np.array([(len(query), len(passage)) for query, passage in pairs]) / CHARACTERS_PER_TOKEN
    token_counts = (
        lengths[:, 0].clip(max=min(max_length, limits.max_query_tokens or max_length))
        + lengths[:, 1].clip(max=limits.passage.max_tokens or None)
        + tokenizer.template_token_count
        + len(instruction or "") / CHARACTERS_PER_TOKEN
    )
    return int(token_counts.clip(1, max_windows * max_length).sum())
