"""Text files, whose paragraphs end at blank lines."""

import re
from itertools import pairwise

from resift.data.documents.splitting import Block, Document
from resift.errors import ResiftError

BYTE_ORDER_MARK = "\ufeff"
_PARAGRAPH_BREAK = re.compile(r"(?>\r\n?|\n)[ \t]*(?>\r\n?|\n)|\f")


def decode_text(content: bytes, encoding: str) -> str:
    remedy = "Save it as UTF-8, or use --encoding, such as cp1252 or utf-16."
    try:
        text = content.decode(encoding)
    except UnicodeError:
        raise ResiftError(f"not {encoding} text. {remedy}") from None
    if "\0" in text:  # UTF-16 without a byte order mark decodes as UTF-8 without an error.
        raise ResiftError(f"not {encoding} text, as it contains NUL. {remedy}")
    return text


def parse_plain_text(content: bytes, encoding: str) -> Document:
    text = decode_text(content, encoding)
    starts = [
        int(text.startswith(BYTE_ORDER_MARK)),
        *(match.end() for match in _PARAGRAPH_BREAK.finditer(text)),
    ]
    return Document(text, [Block(*ends) for ends in pairwise([*starts, len(text)])], is_verbatim=True)
