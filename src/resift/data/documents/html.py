"""HTML files. They need the `formats` extra."""

import re
from collections.abc import Iterator
from itertools import accumulate

from selectolax.lexbor import LexborHTMLParser, LexborNode

from resift.data.documents.splitting import Block, Document
from resift.errors import ResiftError

_MAX_DEPTH = 2000
"""The parser's time is quadratic in the depth of block elements."""
_CONTAINER_TAG = re.compile(rb"<(/?)(?:div|ul|ol|dl|section|article|blockquote|table)[\s>]", re.IGNORECASE)
# Not [hidden]: that also marks inactive tabs and collapsed answers.
_EXCLUDED_SELECTOR = (
    "script, style, noscript, template, svg, select, textarea, iframe, a.headerlink, "
    "nav, [role=navigation], [role=search], body > footer, [role=contentinfo]"
)
_REPORT_SELECTOR = 'meta[name=generator][content="resift report"]'
"""A report that is saved among the documents must not change the corpus that it measures."""
_HEADING_LEVELS = {f"h{level}": level for level in range(1, 7)}
_PARAGRAPH_TAGS = frozenset((
    "address", "article", "aside", "blockquote", "caption", "details", "div", "dl", "fieldset", "figcaption",
    "figure", "footer", "form", "header", "hr", "main", "ol", "p", "pre", "section", "summary", "table", "ul",
))  # fmt: skip
_LINE_TAGS = frozenset(("br", "dd", "dt", "li", "tr"))
_CELL_TAGS = frozenset(("td", "th"))


def parse_html(content: bytes, encoding: str) -> Document:
    """`encoding` is not used: an HTML file declares its own, or is UTF-8."""
    depths = accumulate(-1 if slash else 1 for slash in _CONTAINER_TAG.findall(content))
    if max(depths, default=0) > _MAX_DEPTH:
        raise ResiftError(
            f"elements are nested deeper than the limit of {_MAX_DEPTH:,}. Close the open tags."
        )
    tree = LexborHTMLParser(content, encoding=True, scripting=True)
    try:
        tree.raw_html.decode()
    except UnicodeError:
        raise ResiftError(
            'not UTF-8. Save it as UTF-8, or declare its encoding in <meta charset="...">.'
        ) from None
    if tree.css_first(_REPORT_SELECTOR):
        return Document("", [])
    for node in reversed(tree.css(_EXCLUDED_SELECTOR)):  # A descendant is removed before its ancestor.
        node.decompose()
    title = tree.css_first("title")
    root = tree.css_first("main:not([hidden]), [role=main]") or tree.body
    parts = []
    blocks = []
    offset = 0
    for text, heading in _iterate_paragraphs(root) if root else ():
        end = offset + len(text)
        if heading:
            blocks.append(
                Block(offset, end, _HEADING_LEVELS[heading.tag or ""], text, anchor=_find_anchor(heading))
            )
        else:
            blocks.append(Block(offset, end))
        parts.append(text)
        offset = end + 2
    return Document("\n\n".join(parts), blocks, title.text().strip() if title else "")


def _iterate_paragraphs(root: LexborNode) -> Iterator[tuple[str, LexborNode | None]]:
    """The text of each paragraph, with its element if it is a heading."""
    parts: list[str] = []
    heading = None
    preformatted_depth = 0
    stack = [(root, False), (root, True)]
    while stack:
        node, is_opening = stack.pop()
        tag = node.tag
        if node.is_text_node:
            text = node.text_content or ""
            parts.append(text if preformatted_depth else text.replace("\n", " "))
            continue
        is_boundary = node is heading if heading else tag in _PARAGRAPH_TAGS or tag in _HEADING_LEVELS
        if is_boundary or node is root:
            if text := _join_text(parts, is_preformatted=bool(preformatted_depth)):
                yield text, heading
            parts.clear()
            heading = node if is_opening and tag in _HEADING_LEVELS else None
        elif is_opening and (tag in _LINE_TAGS or tag in _CELL_TAGS or tag in _PARAGRAPH_TAGS):
            parts.append(" " if tag in _CELL_TAGS else "\n")
        if tag == "pre":
            preformatted_depth += 1 if is_opening else -1
        if is_opening:
            for child in reversed(list(node.iter(include_text=True))):
                if child.is_element_node:
                    stack += [(child, False), (child, True)]
                elif child.is_text_node:
                    stack.append((child, True))


def _join_text(parts: list[str], is_preformatted: bool) -> str:
    text = "".join(parts)
    if is_preformatted:
        return text.strip()
    return "\n".join(filter(None, (" ".join(line.split()) for line in text.split("\n"))))


def _find_anchor(heading: LexborNode) -> str | None:
    """The id of the heading, of an element in it, or of the section that it starts."""
    if target := heading.css_first("[id], a[name]"):
        return target.id or target.attributes.get("name")
    return heading.parent.id if heading.parent and heading.parent.tag == "section" else None
