"""From a parsed document to passages, at its headings and paragraphs."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

MAX_PASSAGE_LENGTH = 1000
"""In characters."""
_MIN_PASSAGE_LENGTH = 300
"""A shorter passage takes in the next paragraph of its section, if that fits."""
MAX_HEADING_LENGTH = 200
"""A longer heading is read as a paragraph."""
_TITLE_SEPARATOR = " > "

LINE_BREAK = re.compile(r"\r\n?|\n")
_SPLIT_PATTERNS = tuple(
    re.compile(pattern)
    for pattern in (r"\n\s*\n", r"\n(?=\s*(?:[-*+|]|\d+\.) )", r"[.!?]\s|[。！？]", r"\n", r"\s")
)
"""Where a long paragraph is split, by preference: a blank line, a list item or table row, a sentence."""


class Block(NamedTuple):
    """A paragraph or a heading, as a range of the document's text."""

    start: int
    end: int
    level: int = 0
    """A heading's level, from 1. It is 0 for a paragraph."""
    heading: str = ""
    """A heading's text, without markup."""
    page: int | None = None
    anchor: str | None = None


@dataclass(frozen=True)
class Document:
    text: str
    blocks: list[Block]
    title: str = ""
    is_verbatim: bool = False
    """Whether `text` is the file's own, so that its line numbers are meaningful."""
    problem: str | None = None
    """Why a part of the file is missing from `text`."""


class Passage(NamedTuple):
    title: str
    text: str
    offset: int
    line: int | None
    page: int | None
    anchor: str | None


class _Range(NamedTuple):
    start: int
    end: int
    page: int | None
    headings: tuple[Block, ...]


def split_document(document: Document, default_title: str) -> Iterator[Passage]:
    """Each passage's title is that of the document, followed by the headings above the passage."""
    text = document.text
    blocks = [
        block._replace(level=0) if len(block.heading) > MAX_HEADING_LENGTH else block
        for block in document.blocks
    ]
    has_title_heading = [index for index, block in enumerate(blocks) if block.level == 1] == [0]
    document_title = document.title[:MAX_HEADING_LENGTH] or ("" if has_title_heading else default_title)
    line = 1
    previous_start = 0
    for start, end, page, headings in _merge_short_ranges(text, _iterate_ranges(text, blocks)):
        line += len(LINE_BREAK.findall(text, previous_start, start))
        previous_start = start
        names = (" ".join(name.split()) for name in (document_title, *(block.heading for block in headings)))
        yield Passage(
            title=_TITLE_SEPARATOR.join(dict.fromkeys(filter(None, names))) or default_title,
            text=text[start:end],
            offset=start,
            line=line if document.is_verbatim else None,
            page=page,
            anchor=next((block.anchor for block in reversed(headings) if block.anchor), None),
        )


def _iterate_ranges(text: str, blocks: list[Block]) -> Iterator[_Range]:
    """The paragraphs, split to the maximum length. A heading with an empty section is a paragraph too."""
    headings: tuple[Block, ...] = ()
    for index, block in enumerate(blocks):
        if block.level:
            headings = (*(heading for heading in headings if heading.level < block.level), block)
            if index + 1 < len(blocks) and not 0 < blocks[index + 1].level <= block.level:
                continue
        for start, end in _split_range(text, block.start, block.end):
            yield _Range(start, end, block.page, headings)


def _split_range(text: str, start: int, end: int) -> Iterator[tuple[int, int]]:
    """Ranges of at most the maximum length, without white space at either end."""
    while start < end:
        stop = end if end - start <= MAX_PASSAGE_LENGTH else _find_split_offset(text, start, end)
        part = text[start:stop]
        if stripped := part.strip():
            first = stop - len(part.lstrip())
            yield first, first + len(stripped)
        start = stop


def _find_split_offset(text: str, start: int, end: int) -> int:
    limit = min(start + MAX_PASSAGE_LENGTH, end - _MIN_PASSAGE_LENGTH)
    for pattern in _SPLIT_PATTERNS:
        if matches := list(pattern.finditer(text, start + _MIN_PASSAGE_LENGTH, limit)):
            return matches[-1].end()
    return limit


def _merge_short_ranges(text: str, ranges: Iterator[_Range]) -> Iterator[_Range]:
    """No range is extended over text that the parser omitted, such as a Markdown comment."""
    if not (current := next(ranges, None)):
        return
    for following in ranges:
        if (
            (following.page, following.headings) == (current.page, current.headings)
            and current.end - current.start < _MIN_PASSAGE_LENGTH
            and following.end - current.start <= MAX_PASSAGE_LENGTH
            and not text[current.end : following.start].strip()
        ):
            current = current._replace(end=following.end)
        else:
            yield current
            current = following
    yield current
