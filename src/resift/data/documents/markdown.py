"""Markdown files. Their passages keep their markup, so that each is a range of its file."""

import re
from functools import cache

from markdown_it import MarkdownIt

from resift.data.documents.plain_text import BYTE_ORDER_MARK, decode_text
from resift.data.documents.splitting import LINE_BREAK, MAX_HEADING_LENGTH, Block, Document

# A thematic break can start a file too, so the first line of the block must be a key.
_FRONT_MATTER = re.compile(
    r"(?P<fence>---|\+\+\+)\s*\n(?:#.*\n\s*)*+(?P<body>[\w-]+[ \t]*[:=](?s:.*?))^(?P=fence)[ \t]*\r?$",
    re.MULTILINE,
)
_TITLE = re.compile(r"""^title[ \t]*[:=][ \t]*(?![>|])(["']?)(?P<title>\S.*?)\1[ \t]*\r?$""", re.MULTILINE)
_COMMENT = re.compile(r"\s*<!--(?:(?!-->).)*+-->\s*", re.DOTALL)


@cache
def _create_parsers() -> tuple[MarkdownIt, MarkdownIt]:
    """One for blocks alone, which is several times faster, and one for the text of headings."""
    return MarkdownIt().disable("inline"), MarkdownIt()


def parse_markdown(content: bytes, encoding: str) -> Document:
    block_parser, _ = _create_parsers()
    text = decode_text(content, encoding)
    body_start = int(text.startswith(BYTE_ORDER_MARK))
    title = ""
    if front_matter := _FRONT_MATTER.match(text, body_start):
        body_start = front_matter.end()
        title = match["title"] if (match := _TITLE.search(front_matter["body"])) else ""
    line_offsets = [body_start, *(match.end() for match in LINE_BREAK.finditer(text, body_start)), len(text)]
    tokens = block_parser.parse(text[body_start:])
    blocks = []
    for index, token in enumerate(tokens):
        is_comment = token.type == "html_block" and _COMMENT.fullmatch(token.content)
        if token.level or not token.map or token.type == "hr" or is_comment:
            continue
        start, end = (line_offsets[line] for line in token.map)
        if token.type == "heading_open":
            blocks.append(Block(start, end, int(token.tag[1]), _remove_markup(tokens[index + 1].content)))
        else:
            blocks.append(Block(start, end))
    return Document(text, blocks, title, is_verbatim=True)


def _remove_markup(heading: str) -> str:
    if len(heading) > 10 * MAX_HEADING_LENGTH:
        return heading
    _, inline_parser = _create_parsers()
    tokens = inline_parser.parseInline(heading)[0].children or []
    return "".join(
        " " if token.type.endswith("break") else token.content
        for token in tokens
        if token.type != "html_inline"
    )
