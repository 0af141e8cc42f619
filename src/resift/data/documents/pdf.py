"""PDF files. They need the `formats` extra.

A PDF has only positioned characters. A paragraph ends where the line spacing grows or the font size changes,
and a short paragraph in a font larger than the body's is a heading.
"""

import re
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from ctypes import c_double
from itertools import pairwise
from math import hypot
from statistics import median_low
from typing import NamedTuple

import pypdfium2 as pdfium

from resift.data.documents.splitting import MAX_HEADING_LENGTH, Block, Document
from resift.errors import ResiftError

_PDFIUM_LOCK = threading.Lock()
"""PDFium is not thread-safe, even across documents."""
_LINE = re.compile(r"\S(?:[^\r\n]*\S)?")
_HYPHENATION_MARKS = dict.fromkeys(map(ord, "\x02\ufffe"))
"""PDFium joins a hyphenated line to the next, with one of these for the hyphen."""
_MIN_PARAGRAPH_SPACING = 1.2
"""As a multiple of the median line spacing."""
_MIN_SIZE_RATIO = 1.15
"""A font is distinctly larger than another from this ratio of sizes."""


class _Line(NamedTuple):
    text: str
    page: int
    font_size: float
    spacing: float
    """The distance from the previous line, in font sizes. It is negative at the top of a column."""


def parse_pdf(content: bytes, encoding: str) -> Document:
    lines: list[_Line] = []
    unread_pages = []
    with _PDFIUM_LOCK, closing(_open_pdf(content)) as pdf:
        title = pdf.get_metadata_value("Title").strip()
        for number in range(1, len(pdf) + 1):
            try:
                with closing(pdf[number - 1]) as page:
                    page_lines = list(_read_lines(page.get_textpage(), number))
                    if not page_lines and any(page.get_objects([pdfium.raw.FPDF_PAGEOBJ_IMAGE])):
                        unread_pages.append(number)
                    lines += page_lines
            except pdfium.PdfiumError:
                unread_pages.append(number)
    if not lines:
        raise ResiftError("the PDF has no text. If it is a scan, add a text layer with OCR.")
    problem = None
    if unread_pages:
        problem = (
            f"no text on {len(unread_pages):,} of its pages, from page {unread_pages[0]}. "
            "The others are read. If these are scans, add a text layer with OCR."
        )
    return Document(*_build_blocks(lines), title, problem=problem)


def _open_pdf(content: bytes) -> pdfium.PdfDocument:
    try:
        return pdfium.PdfDocument(content)
    except pdfium.PdfiumError as error:
        if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
            raise ResiftError("the PDF is encrypted. Save a copy without a password.") from None
        raise ResiftError("not a valid PDF. Download or export it again.") from None


def _read_lines(text_page: pdfium.PdfTextPage, page_number: int) -> Iterator[_Line]:
    text = text_page.get_text_range()
    has_surrogate_pairs = max(text, default="") > "\uffff"

    def measure_character(index: int) -> tuple[float, float]:
        """The baseline and the font size."""
        if has_surrogate_pairs:  # PDFium counts UTF-16 code units.
            index = len(text[:index].encode("utf-16-le")) // 2
        index = pdfium.raw.FPDFText_GetCharIndexFromTextIndex(text_page, index)
        matrix = pdfium.raw.FS_MATRIX()
        pdfium.raw.FPDFText_GetMatrix(text_page, index, matrix)
        x, y = c_double(), c_double()
        pdfium.raw.FPDFText_GetCharOrigin(text_page, index, x, y)
        return y.value, round(
            pdfium.raw.FPDFText_GetFontSize(text_page, index) * hypot(matrix.c, matrix.d), 1
        )

    previous_baseline = 0.0
    for match in _LINE.finditer(text):
        first_baseline, first_size = measure_character(match.start())
        last_baseline, last_size = measure_character(match.end() - 1)
        # A bullet, a drop capital or a footnote mark at one end does not decide the size.
        _, middle_size = measure_character(
            match.start() + max(len(match[0][: len(match[0]) // 2].rstrip()) - 1, 0)
        )
        font_size = median_low((first_size, middle_size, last_size)) or 1.0
        spacing = (previous_baseline - first_baseline) / font_size
        yield _Line(match[0].translate(_HYPHENATION_MARKS), page_number, font_size, spacing)
        previous_baseline = last_baseline


def _build_blocks(lines: list[_Line]) -> tuple[str, list[Block]]:
    character_counts: Counter[float] = Counter()
    for line in lines:
        character_counts[line.font_size] += len(line.text)
    [(body_size, _)] = character_counts.most_common(1)
    parts = []
    blocks = []
    offset = 0
    for paragraph in _group_lines(lines):
        text = " ".join(line.text for line in paragraph)
        block = Block(offset, offset + len(text), page=paragraph[0].page)
        font_size = paragraph[0].font_size
        is_large = font_size >= _MIN_SIZE_RATIO * body_size
        if is_large and len(text) <= MAX_HEADING_LENGTH and not text.endswith("."):
            level = sum(size >= font_size for size in character_counts)
            block = block._replace(level=level, heading=text)
        parts.append(text)
        blocks.append(block)
        offset = block.end + 2
    return "\n\n".join(parts), blocks


def _group_lines(lines: list[_Line]) -> Iterator[list[_Line]]:
    max_spacing = _MIN_PARAGRAPH_SPACING * median_low(
        [line.spacing for line in lines if line.spacing > 0.5] or [1.2]
    )
    paragraph = [lines[0]]
    for previous, line in pairwise(lines):
        smaller_size, larger_size = sorted((previous.font_size, line.font_size))
        if (
            line.page != previous.page
            or abs(line.spacing) > max_spacing
            or larger_size >= _MIN_SIZE_RATIO * smaller_size
        ):
            yield paragraph
            paragraph = []
        paragraph.append(line)
    yield paragraph
