"""Tokenizing a filled prompt as one string, in which only the fixed text can give control tokens.

The tokenizer reads control tokens as ordinary characters. In the fixed text, each is replaced by an alias: an
added token with a random name, which no input can contain. Merges between the fixed text and a slot's text
are then those of the reference implementation.
"""

import re
import secrets
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from tokenizers import AddedToken, Encoding, Tokenizer

from resift.inputs.prompts import BOUNDARY, Prompt

type CharacterRange = tuple[int, int]


class EncodedPrompt(NamedTuple):
    segments: list[list[int]]
    """Token ids: the fixed text, then each range and the fixed text that follows it."""
    encoding: Encoding
    range_starts: list[int]
    """For each range, the index in `encoding` of its first token."""


class PromptEncoder:
    """The constructor adds the aliases to `tokenizer`."""

    def __init__(self, tokenizer: Tokenizer, prompt: Prompt) -> None:
        self.tokenizer = tokenizer
        tokenizer.post_processor = None  # It would trim spaces from the offsets.
        self._aliases: dict[str, str] = {}
        self._alias_ids: dict[int, list[int]] = {}
        """The token ids that each alias stands for."""
        self._add_alias(AddedToken(BOUNDARY, normalized=False), [])
        fixed_text = BOUNDARY.join(prompt.fixed_texts)
        for token_id, token in tokenizer.get_added_tokens_decoder().items():
            if token.special and token.content in fixed_text:
                self._add_alias(token, [token_id])
        self._pattern = re.compile("|".join(map(re.escape, sorted(self._aliases, key=len, reverse=True))))

    def _add_alias(self, token: AddedToken, token_ids: list[int]) -> None:
        alias = self._aliases[token.content] = f"<{secrets.token_hex(12)}>"
        flags = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "normalized")}
        self.tokenizer.add_tokens([AddedToken(alias, **flags)])
        self._alias_ids[self.tokenizer.token_to_id(alias)] = token_ids

    def escape_fixed_text(self, text: str) -> str:
        return self._pattern.sub(lambda match: self._aliases[match[0]], text)

    def encode_prompts(
        self, texts: Sequence[str], ranges: Sequence[Sequence[CharacterRange]]
    ) -> list[EncodedPrompt]:
        """Split each text's tokens at its `ranges`. A token that overlaps a range belongs to it."""
        encodings = self.tokenizer.encode_batch(texts, add_special_tokens=False)
        return [self._split_encoding(*arguments) for arguments in zip(encodings, ranges, strict=True)]

    def _split_encoding(self, encoding: Encoding, ranges: Sequence[CharacterRange]) -> EncodedPrompt:
        ids = encoding.ids
        indices = range(len(ids))
        segments = []
        range_starts = []
        stop = 0
        for first_character, stop_character in ranges:
            previous_stop = stop
            start = bisect_right(indices, first_character, stop, key=lambda i: encoding.token_to_chars(i)[1])
            stop = bisect_left(indices, stop_character, start, key=lambda i: encoding.token_to_chars(i)[0])
            # The alias of a token with `lstrip` or `rstrip` overlaps the whitespace that it absorbs.
            while start < stop and ids[start] in self._alias_ids:
                start += 1
            while start < stop and ids[stop - 1] in self._alias_ids:
                stop -= 1
            segments += [self._resolve_aliases(ids[previous_stop:start]), ids[start:stop]]
            range_starts.append(start)
        return EncodedPrompt([*segments, self._resolve_aliases(ids[stop:])], encoding, range_starts)

    def _resolve_aliases(self, ids: list[int]) -> list[int]:
        return [resolved for token_id in ids for resolved in self._alias_ids.get(token_id, (token_id,))]
