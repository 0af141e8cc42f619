import math
import random
import resource
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from resift import load
from resift.data.corpus import Corpus
from resift.data.trec import rank_passages

WORDS = ["oak", "elm", "ash", "fir", "yew"]
INVISIBLE = "\u00ad\u200b\u200c\u200d\u2060\ufeff"
SENTENCES = st.lists(st.sampled_from(WORDS), min_size=1, max_size=8)


def search_texts(texts, query, depth=10, language="en"):
    return Corpus.from_texts("test", texts).open_index(language).search(query, depth)


@settings(max_examples=15)
@given(st.lists(SENTENCES, min_size=1, max_size=12), SENTENCES)
def test_scores_follow_the_formula(passages, query):
    mean_length = sum(map(len, passages)) / len(passages)

    def compute_weight(word, words):
        document_frequency = sum(word in other for other in passages)
        idf = math.log(1 + (len(passages) - document_frequency + 0.5) / (document_frequency + 0.5))
        return idf * 2.2 * words.count(word) / (words.count(word) + 0.3 + 0.9 * len(words) / mean_length)

    expected = {
        str(index): sum(compute_weight(word, words) for word in query) for index, words in enumerate(passages)
    }
    hits = search_texts(
        {str(index): " ".join(words) for index, words in enumerate(passages)}, " ".join(query), 99
    )
    assert hits == pytest.approx(
        {passage_id: score for passage_id, score in expected.items() if score}, rel=1e-4
    )
    assert list(hits) == rank_passages(hits)


def test_ties_are_broken_by_id_regardless_of_corpus_order():
    ids = [f"d{number:03}" for number in range(500)]
    random.Random(0).shuffle(ids)
    assert list(search_texts(dict.fromkeys(ids, "red kite"), "kite", 3)) == ["d499", "d498", "d497"]


def test_scores_are_bit_identical_across_builds():
    rng = random.Random(0)
    words = [f"w{rank}" for rank in range(200)]
    weights = [1 / (rank + 1) for rank in range(200)]
    passages = [
        (f"d{number}", " ".join(rng.choices(words, weights, k=rng.randint(5, 30)))) for number in range(9000)
    ]
    queries = [" ".join(rng.sample(words, rng.randint(1, 30))) for _ in range(60)]
    runs = []
    for _ in range(2):
        rng.shuffle(passages)
        index = Corpus.from_texts("test", dict(passages)).open_index("en")
        runs.append([list(index.search(query, 50).items()) for query in queries])
    assert runs[0] == runs[1]


@pytest.mark.parametrize(
    ("language", "text", "other", "query"),
    [
        ("en", "Running kites", "the rune", "the runs"),
        ("fr", "les chevaux", "les cheveux", "les cheval"),
        ("zh", "北京是中国的首都", "今天天气很好", "首都在哪里"),
        ("zh", "我的猫很可爱", "我的狗很可爱", "猫"),
        ("ja", "東京ﾀﾜｰへ行く", "大阪の城", "タワー"),
        ("en", "iPhone手机很贵", "电脑很贵", "iphone"),
        ("hi", "हिन्दी भाषा", "दी गई", "हिन्दी"),
        ("none", "cafe\u0301 \ud800", "cafés", "café"),
    ],
)
def test_analyzer_matches_per_language(language, text, other, query):
    assert list(search_texts({"yes": text, "no": other}, query, language=language)) == ["yes"]


def test_store_returns_texts_unchanged():
    texts = {"a": " ﾀﾜｰ\0\ud800\n", "B": ""}
    assert Corpus.from_texts("test", texts).open_index("en").passages({"a", "B", "b"}) == texts


@pytest.fixture
def directory(tmp_path, monkeypatch):
    (tmp_path / "corpus.tsv").write_text("a\tred kite\nb\tblue tit\n")
    (tmp_path / "queries.tsv").write_text("q\tkite\n")
    monkeypatch.setenv("RESIFT_CACHE", str(tmp_path / "cache"))
    return tmp_path


def search_kites(directory):
    return list(load(directory).corpus.open_index("en").search("kite", 10))


def test_index_is_reused_until_the_corpus_changes(directory):
    assert search_kites(directory) == ["a"]
    index_files = set(directory.rglob("*.idx"))
    assert search_kites(directory) == ["a"]
    assert set(directory.rglob("*.idx")) == index_files
    (directory / "corpus.tsv").write_text("b\tred kite\na\tblue tit\n")
    assert search_kites(directory) == ["b"]
    assert not any(file.exists() for file in index_files)


@pytest.mark.parametrize("pattern", ["*.idx", "*.store", "meta.json", "seal", ".managed.json"])
def test_corrupt_index_is_rebuilt(directory, pattern):
    search_kites(directory)
    for file in list((directory / "cache").rglob(pattern)):
        # A thread of tantivy may still read the mapped file, so truncating it would raise SIGBUS.
        (damaged := directory / "damaged").write_bytes(b"\xff" * file.stat().st_size)
        damaged.replace(file)
    assert search_kites(directory) == ["a"]


def test_processes_share_one_cache(directory, cli):
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda name: cli("retrieve", directory, "-o", directory / name), "xyz"))
    assert [result.returncode for result in results] == [0, 0, 0]
    assert {(directory / name).read_text()[:8] for name in "xyz"} == {"q Q0 a 1"}


@pytest.mark.parametrize(
    ("language", "first", "second"),
    [
        ("tr", "İzmir", "izmir"),
        ("tr", "ISPARTA", "\u0131sparta"),
        ("tr", "Istanbul", "istanbul"),
        ("en", "İzmir", "izmir"),
        ("en", "école", "ecole"),
        ("fr", "école", "ecole"),
        ("fr", "université", "universite"),
        ("es", "información", "informacion"),
        ("pl", "Łódź", "lodz"),
        ("de", "Straße", "strasse"),
        *((language, f"water{mark}fall", "waterfall") for language in ("en", "de") for mark in INVISIBLE),
    ],
)
def test_spellings_match_in_both_directions(language, first, second):
    assert list(search_texts({"yes": first, "no": "owl"}, second, language=language)) == ["yes"]
    assert list(search_texts({"yes": second, "no": "owl"}, first, language=language)) == ["yes"]


def test_matching_accents_score_higher():
    assert list(search_texts({"a": "bán", "b": "bàn"}, "bán", language="vi")) == ["a", "b"]


@pytest.mark.parametrize("language", ["en", "fr"])
def test_given_passages_get_their_search_scores(language):
    index = Corpus.from_texts("test", {"a": "red kite", "b": "owl", "c": "kite"}).open_index(language)
    expected = {"b": 0, "a": index.search("red kite", 9)["a"], "absent": 0}
    assert index.score("red kite", expected) == pytest.approx(expected)
    assert index.score("", ["a"]) == {"a": 0}


def test_index_is_private(directory):
    search_kites(directory)
    [checksum_file] = (directory / "cache").rglob("seal")
    assert checksum_file.parent.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("limit", [100, 20_000])
def test_file_size_limit_gives_one_message(directory, cli, limit):
    rng = random.Random(0)
    (directory / "corpus.tsv").write_text(
        "".join(f"d{i}\t{rng.randbytes(30).hex()}\n" for i in range(20_000))
    )
    set_limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (limit, limit))
    result = cli("retrieve", directory, "-o", directory / "out.trec", preexec_fn=set_limit)
    [message] = result.stderr.splitlines()
    assert result.returncode
    assert "File too large" in message and str(directory / "cache") in message
    assert not list((directory / "cache").rglob("*.store"))
