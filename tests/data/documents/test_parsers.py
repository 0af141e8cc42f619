"""Each format, from a file's bytes to its passages."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pdf_files import SCANNED_PAGE, make_page, make_pdf

from resift.data.documents.parsers import load_parser
from resift.data.documents.splitting import MAX_PASSAGE_LENGTH, split_document

PARAGRAPH = " ".join(["Kites glide over the moor."] * 15)


def split_content(suffix, content):
    document = load_parser(suffix)(content.encode() if isinstance(content, str) else content, "utf-8")
    return list(split_document(document, "file"))


def list_titles_and_texts(suffix, content):
    return [(passage.title, passage.text) for passage in split_content(suffix, content)]


@pytest.mark.parametrize("line_ending", ["\n", "\r\n"])
def test_markdown_is_split_at_headings_but_not_in_code(line_ending):
    code = "```sh\n# not a heading\n\nmake tea\n```"
    source = (
        f'\ufeff---\ntitle: "Tea: a guide"\ndraft: true\n---\nIntro.\n\n'
        f"## The `green` [kind](a.md)\n{code}\n\n"
        "Heat\n----\n<!-- a note -->\n### Water\n80 degrees.\n\n## Empty\n## End\nDone."
    )
    passages = split_content(".md", source.replace("\n", line_ending))
    assert [(passage.title, passage.text, passage.line) for passage in passages] == [
        ("Tea: a guide", "Intro.", 5),
        ("Tea: a guide > The green kind", code.replace("\n", line_ending), 8),
        ("Tea: a guide > Heat > Water", "80 degrees.", 18),
        ("Tea: a guide > Empty", "## Empty", 20),
        ("Tea: a guide > End", "Done.", 22),
    ]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("# Tea\n## Green\nSteep.", [("Tea > Green", "Steep.")]),
        ("# A\na\n# B\nb", [("file > A", "a"), ("file > B", "b")]),
        ("+++\ntitle = 'Tea'\n+++\n# Tea\nSteep.", [("Tea", "Steep.")]),
        ("---\n\nNot front matter.\n\n---\n", [("file", "Not front matter.")]),
        (f"# {PARAGRAPH}", [("file", f"# {PARAGRAPH}")]),
        ("", []),
    ],
)
def test_markdown_titles(source, expected):
    assert list_titles_and_texts(".md", source) == expected


@pytest.mark.parametrize("suffix", [".md", ".txt"])
def test_short_paragraphs_are_merged_and_long_ones_are_split_at_sentences(suffix):
    long_paragraph = " ".join([PARAGRAPH] * 3)
    source = f"Short.\n\n{PARAGRAPH}\n \n{PARAGRAPH}\n\n\n{long_paragraph}\n"
    merged, second, *parts = (passage.text for passage in split_content(suffix, source))
    assert (merged, second, " ".join(parts)) == (f"Short.\n\n{PARAGRAPH}", PARAGRAPH, long_paragraph)
    assert len(parts) == 2 and parts[0].endswith("moor.")


FRAGMENTS = [
    "\n",
    "\r\n",
    "\r",
    "\n\n",
    "\f",
    " ",
    "\u2028",
    "🫖",
    "- ",
    "> ",
    "```",
    "    ",
    "x" * 700,
    PARAGRAPH,
]


@pytest.mark.parametrize("suffix", [".md", ".txt"])
@given(source=st.lists(st.sampled_from(FRAGMENTS), max_size=30).map("".join))
def test_passages_are_ranges_of_the_file_and_lose_no_text(suffix, source):
    passages = split_content(suffix, source)
    for passage in passages:
        assert source[passage.offset :].startswith(passage.text)
        assert 0 < len(passage.text) <= MAX_PASSAGE_LENGTH
        assert passage.line == len(f"{source[: passage.offset]}.".encode().splitlines())
    assert "".join("".join(passage.text for passage in passages).split()) == "".join(source.split())


def test_html_keeps_the_content_and_its_anchors():
    source = """<meta charset="windows-1252"><title>Café</title><style>p {}</style>
    <nav><script>x()</script>Home</nav><h1>Café</h1><p>Op<b>en</b>
    daily &amp; late.<!-- no --><script>alert(1)</script>
    <section id=menu><h2>The <em>menu</em><a class=headerlink>¶</a></h2><ul><li>Tea<li>Cake</ul>
    <h3>Prices</h3><table><tr><td>Tea<td>2<tr><td>Cake<td>3</table></section>
    <h2 id=api>API</h2><pre>if x:\n    <i>y</i></pre><footer>Legal</footer>"""
    passages = split_content(".html", source.encode("cp1252"))
    assert [(passage.title, passage.text, passage.anchor) for passage in passages] == [
        ("Café", "Open daily & late.", None),
        ("Café > The menu", "Tea\nCake", "menu"),
        ("Café > The menu > Prices", "Tea 2\nCake 3", "menu"),
        ("Café > API", "if x:\n    y", "api"),
    ]


@pytest.mark.parametrize(
    "source",
    [
        "Tea",
        "<div>Menu</div><main>Tea</main>",
        "<span>" * 5000 + "Tea",
        "<main hidden></main><main>Tea</main>",
    ],
    ids=["bare", "main", "deep", "two"],
)
def test_html_roots(source):
    assert list_titles_and_texts(".html", source) == [("file", "Tea")]


def test_pdf_has_headings_paragraphs_and_pages():
    line = "Kites glide over the moor and the valley, and they rarely beat their wings at all."
    paragraph = [(10, 24, line), *[(10, 12, line)] * 3]
    content = make_pdf(
        make_page((18, 0, "Birds"), (14, 30, "Kites"), *paragraph, *paragraph),
        SCANNED_PAGE,
        make_page(
            (10, 0, "They nest in wood-"), (10, 12, "lands."), (14, 30, "Owls"), (10, 20, "They hoot.")
        ),
        title="Field guide",
    )
    assert [(passage.title, passage.text, passage.page) for passage in split_content(".pdf", content)] == [
        *[("Field guide > Birds > Kites", " ".join([line] * 4), 1)] * 2,
        ("Field guide > Birds > Kites", "They nest in woodlands.", 3),
        ("Field guide > Birds > Owls", "They hoot.", 3),
    ]
    assert "from page 2" in load_parser(".pdf")(content, "utf-8").problem


def test_a_markdown_comment_between_short_paragraphs_is_in_no_passage():
    passages = split_content(".md", "One.\n\n<!-- private note -->\n\nTwo.\n\nThree.")
    assert [passage.text for passage in passages] == ["One.", "Two.\n\nThree."]
