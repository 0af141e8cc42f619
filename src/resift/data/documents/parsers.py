"""The parser of each file suffix. Each is imported on first use."""

from collections.abc import Callable
from importlib import import_module

from resift.data.documents.plain_text import parse_plain_text
from resift.data.documents.splitting import Document
from resift.errors import ResiftError, require_extra

type Parser = Callable[[bytes, str], Document]
"""It takes a file's content and the text encoding, and raises `ResiftError` if the file is unreadable."""

FORMATS = {
    ".md": "markdown", ".markdown": "markdown", ".mdx": "markdown",
    ".txt": "text", ".text": "text", ".rst": "text",
    ".html": "html", ".htm": "html", ".xhtml": "html",
    ".pdf": "pdf",
}  # fmt: skip
UNSUPPORTED_SUFFIXES = (".doc", ".docx", ".epub", ".odp", ".odt", ".ppt", ".pptx", ".rtf")
"""Documents that a user would expect to be searched, so that skipping them is reported."""


def get_max_file_size(suffix: str) -> int:
    """In bytes. Most of a large PDF is images."""
    return 500_000_000 if suffix == ".pdf" else 50_000_000


def load_parser(suffix: str) -> Parser:
    if not (name := FORMATS.get(suffix)):
        raise ResiftError(f"{suffix} is not a supported format. Export it as PDF, HTML or text.")
    if name == "text":
        return parse_plain_text
    with require_extra("formats", name.upper()):
        parser: Parser = getattr(import_module(f"resift.data.documents.{name}"), f"parse_{name}")
    return parser
