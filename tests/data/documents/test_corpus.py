"""Which files are read, and how the cache follows them."""

import os
import sys

import pytest
from pdf_files import ENCRYPTION, SCANNED_PAGE, make_page, make_pdf

import resift
from resift import ResiftError
from resift.cache import list_entries
from resift.data.corpus_loading import load_corpus
from resift.data.documents import store


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("RESIFT_CACHE", str(tmp_path / "cache"))
    write_files(tmp_path / "notes", {"kite.md": "red kite", "birds/owl.txt": "barn owl"})
    return tmp_path / "notes"


@pytest.fixture
def parsed_titles(monkeypatch):
    """The stem of each file that is parsed."""
    titles = []
    split_document = store.split_document
    monkeypatch.setattr(
        store,
        "split_document",
        lambda document, title: titles.append(title) or split_document(document, title),
    )
    return titles


def write_files(directory, contents):
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)


def open_corpus(directory, encoding=None):
    return load_corpus(directory, None, encoding)[0]


def read_texts(directory, encoding=None):
    return {item.file: item.passage.text for item in open_corpus(directory, encoding).iterate_passages()}


@pytest.mark.parametrize("resolution_ns", [0, 10**18], ids=["by-timestamps", "by-content"])
def test_only_changed_files_are_parsed_again(directory, parsed_titles, monkeypatch, resolution_ns):
    monkeypatch.setattr(store, "_TIMESTAMP_RESOLUTION_NS", resolution_ns)

    def search_files(query):
        return sorted(
            key.partition("#")[0] for key in open_corpus(directory).open_index("en").search(query, 9)
        )

    assert search_files("barn red") == ["birds/owl.txt", "kite.md"]
    os.utime(directory / "kite.md", (1, 1))
    assert search_files("barn red") == ["birds/owl.txt", "kite.md"]
    write_files(directory, {"kite.md": "black kite", "wren.md": "red wren"})
    assert search_files("red") == ["wren.md"]
    (directory / "birds/owl.txt").unlink()
    assert search_files("barn black") == ["kite.md"]
    assert parsed_titles == ["owl", "kite", "kite", "wren"]


def test_a_change_within_the_timestamp_resolution_is_noticed(directory, monkeypatch):
    monkeypatch.setattr(store, "_TIMESTAMP_RESOLUTION_NS", 10**18)
    monkeypatch.setattr(store, "_make_signature", lambda status: "constant")
    read_texts(directory)
    write_files(directory, {"kite.md": "tan kite"})
    assert read_texts(directory)["kite.md"] == "tan kite"


@pytest.mark.parametrize(
    "corrupt", [lambda _: b"", lambda data: data[:-3], lambda data: data[:5] + b"??" + data[7:]]
)
def test_a_corrupt_cache_is_rebuilt(directory, corrupt):
    expected = read_texts(directory)
    [entry] = list_entries("documents")
    assert entry.path.stat().st_mode & 0o777 == 0o700
    path = entry.path / "passages"
    path.write_bytes(corrupt(path.read_bytes()))
    assert read_texts(directory) == expected


def test_unreadable_files_are_reported_every_time(directory, caplog):
    expected = read_texts(directory)
    files = {
        "broken.pdf": (b"%PDF-1.4 and no more", "not a valid PDF"),
        "deep.html": ("<div>" * 3000, "nested deeper"),
        "huge.txt": ("", "limit of 50 MB"),
        "latin.html": ("<p>café".encode("cp1252"), "charset"),
        "latin.txt": ("café".encode("cp1252"), "--encoding"),
        "letter.docx": ("PK", "not a supported format"),
        "locked.pdf": (make_pdf(make_page((10, 0, "Secret")), trailer=ENCRYPTION), "encrypted"),
        "scan.PDF": (make_pdf(SCANNED_PAGE), "OCR"),
        "wide\x1b[2J.md": ("tea".encode("utf-16-le"), "NUL"),
    }
    write_files(directory, {name: content for name, (content, _) in files.items()})
    os.truncate(directory / "huge.txt", 50_000_001)
    os.mkfifo(directory / "pipe.txt")
    reasons = {name: reason for name, (_, reason) in files.items()} | {"pipe.txt": "not a regular file"}
    for _ in range(2):
        caplog.clear()
        assert read_texts(directory) == expected
        for name, reason in reasons.items():
            assert any(repr(name) in message and reason in message for message in caplog.messages), name
    assert open_corpus(directory).unreadable_files.keys() == reasons.keys()
    assert read_texts(directory, "cp1252")["latin.txt"] == "café"


def test_a_file_that_becomes_unreadable_loses_its_passages(directory):
    read_texts(directory)
    os.truncate(directory / "kite.md", 50_000_001)
    assert list(read_texts(directory)) == ["birds/owl.txt"]


def test_a_missing_extra_is_reported_until_it_is_installed(directory, monkeypatch):
    write_files(directory, {"wren.html": "<p>wren"})
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "resift.data.documents.html", raising=False)
        patch.setitem(sys.modules, "selectolax.lexbor", None)
        assert "resift[formats]" in open_corpus(directory).unreadable_files["wren.html"]
    assert read_texts(directory)["wren.html"] == "wren"


def test_hidden_entries_dependencies_and_links(directory, tmp_path):
    expected = read_texts(directory)
    names = [".git/a.md", ".a.md", "node_modules/a/a.md", "env/pyvenv.cfg", "env/a.txt", "~$a.docx", "a.png"]
    write_files(directory, dict.fromkeys([*names, ".data/wren.md", "../private/key.txt"], "wren"))
    links = {
        "birds/loop": "..",
        "parent": "..",
        "copy.md": "kite.md",
        "aves": "birds",
        "wren.md": ".data/wren.md",
        "broken.md": "absent.md",
        "self.md": "self.md",
        "key.txt": "../private/key.txt",
        "outside": "../private",
    }
    for name, target in links.items():
        (directory / name).symlink_to(target)
    assert read_texts(directory) == expected | {"wren.md": "wren"}
    assert list(open_corpus(directory).unreadable_files) == ["broken.md", "key.txt", "outside", "self.md"]


def test_ids_fit_a_run_file_and_survive_edits_elsewhere(directory):
    name = os.fsdecode(b"#my 100%20 caf\xc3\xa9\xff.md")
    write_files(directory, {name: "# A\nsame\n# B\nsame\n# C\nother"})
    before = dict(open_corpus(directory))
    assert len(before) == 5 and all(len(key.split()) == 1 and key[0] != "#" for key in before)
    assert open_corpus(directory).find_texts({*before, "kite.md#0", "absent"}) == before
    write_files(directory, {name: "# New\nfirst\n# A\nsame\n# B\nsame\n# C\nother"})
    assert before.items() < dict(open_corpus(directory)).items()


def test_a_directory_without_text_is_an_error(tmp_path):
    with pytest.raises(ResiftError, match=r"no readable text.*\.md"):
        read_texts(tmp_path)


def test_a_report_and_a_model_in_the_directory_are_not_documents(directory):
    expected = read_texts(directory)
    resift.compare({"q": {"a": 1}}, [{"q": {"a": 1.0}}], report=directory / "report.html")
    write_files(directory, {"tuned/model.safetensors": "", "tuned/vocab.txt": "kite\nowl\n"})
    assert read_texts(directory) == expected
    assert open_corpus(directory).unreadable_files == {}


def test_collection_json_of_another_tool_is_ignored_without_queries(directory):
    expected = read_texts(directory)
    write_files(directory, {"collection.json": '{"info": {"name": "requests"}}'})
    assert read_texts(directory) == expected
