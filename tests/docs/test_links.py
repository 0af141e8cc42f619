"""Every relative link leads to a file, and every anchor to a heading."""

import re
from itertools import pairwise
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt


def parse_page(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def list_anchors(page):
    """As GitHub generates them."""
    headings = (text.content for tag, text in pairwise(parse_page(page)) if tag.type == "heading_open")
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_link_valid(link, page):
    target = page.parent / unquote(link.path or page.name)
    return target.exists() and (not link.fragment or link.fragment in list_anchors(target))


def test_links_resolve(page):
    children = (child for token in parse_page(page) for child in token.children or ())
    links = [urlsplit(link) for child in children if (link := child.attrGet("href") or child.attrGet("src"))]
    assert [link.geturl() for link in links if not link.scheme and not is_link_valid(link, page)] == []
