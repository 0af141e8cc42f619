import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import WORDS, make_tokenizer, save_tiny_model

from resift import ResiftError
from resift.inputs.templates import PairTemplate, Segment
from resift.inputs.windows import MAX_CHARACTERS, PairTokenizer, WindowLimits
from resift.models.checkpoint import Checkpoint
from resift.models.tokenizer import load_tokenizer


def make_pair_tokenizer(tokenizer, max_length, max_windows, use_token_types=True):
    template = PairTemplate.from_tokenizer(tokenizer, use_token_types, "")
    return PairTokenizer(tokenizer, template, max_length, max_windows)


@pytest.fixture(scope="module", params=["bert", "roberta", "xlm-roberta"])
def family(request, tmp_path_factory):
    directory = save_tiny_model(tmp_path_factory.mktemp(request.param), request.param)
    return load_tokenizer(Checkpoint(directory, "tiny")), make_tokenizer(request.param)


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return load_tokenizer(Checkpoint(tiny_model, "tiny"))


@given(st.integers(0, 60), st.integers(0, 400), st.integers(5, 70), st.integers(1, 12))
def test_windows_cover_the_passage_or_report_truncation(
    tokenizer, query_length, passage_length, max_length, max_windows
):
    passage = " ".join(["tea"] * passage_length)
    windows = make_pair_tokenizer(tokenizer, max_length, max_windows)([("kite " * query_length, passage)])
    input_ids = windows.sequences.input_ids
    spans = windows.spans
    assert windows.sequences.lengths.max() <= max_length
    assert len(spans) == windows.window_counts[0] <= max_windows
    assert spans[0, 0] == 0 and (spans[1:, 0] <= spans[:-1, 1] + 1).all()
    assert (input_ids == tokenizer.token_to_id("tea")).sum() == sum(
        passage[a:b].count("tea") for a, b in spans
    )
    has_whole_query = (input_ids == tokenizer.token_to_id("kite")).sum() == query_length * len(spans)
    assert windows.truncated[0] == (spans[-1, 1] < len(passage) or not has_whole_query)
    assert spans[-1, 1] == len(passage) or len(spans) == max_windows


def test_a_phrase_as_long_as_the_overlap_is_whole_in_some_window(tokenizer):
    spans = make_pair_tokenizer(tokenizer, 512, 64)([("kite", "tea " * 3000)]).spans
    assert ((spans[:-1, 1] - spans[1:, 0] + 1) // 4).min() >= 64


def test_text_past_the_character_limit_is_reported(tokenizer):
    assert make_pair_tokenizer(tokenizer, 512, 64)([("kite", " " * MAX_CHARACTERS + "tea")]).truncated[0]


def test_a_pair_is_encoded_and_truncated_as_in_transformers(family):
    tokenizer, reference = family
    for pair in [("red kite", "green tea, 42!"), ("tea", "wind " * 50), ("tea " * 50, "wind")]:
        expected = reference(*pair, truncation=True, max_length=24)
        sequences = make_pair_tokenizer(tokenizer, 24, 1, "token_type_ids" in expected)([pair]).sequences
        assert sequences.input_ids.tolist() == expected["input_ids"]
        if "token_type_ids" in expected:
            assert sequences.token_type_ids.tolist() == expected["token_type_ids"]


def test_special_tokens_and_lone_surrogates_are_plain_text(family):
    tokenizer, reference = family
    special_ids = [i for i in reference.all_special_ids if i != reference.unk_token_id]
    pair_tokenizer = make_pair_tokenizer(tokenizer, 128, 1)
    plain, special = (
        pair_tokenizer([(text, text)]).sequences.input_ids
        for text in ("tea", "a [SEP] [CLS] </s><s> <pad> <mask> \ud800 \0 b")
    )
    assert np.isin(special, special_ids).sum() == np.isin(plain, special_ids).sum()


def test_a_long_prompt_is_whole_in_every_window(tokenizer):
    prompts = ["stone " * 40, "lamp " * 7, "salt " * 11]
    segments = [tokenizer.encode(text, add_special_tokens=False).ids for text in prompts]
    template = PairTemplate(*(Segment(ids, [1] * len(ids)) for ids in segments), query_prompt="north ")
    passage = " ".join(np.random.default_rng(0).choice(WORDS, 70))
    windows = PairTokenizer(tokenizer, template, 80, 64)([("red kite", passage), ("red kite", "")])
    assert windows.window_counts[0] > 3
    assert not windows.truncated.any()
    assert windows.sequences.lengths.max() <= 80
    assert set(windows.query_ends) == {43}
    for index, (start, end) in enumerate(windows.spans):
        sequence = windows.sequences.select_rows(np.array([index]))
        text = f"{prompts[0]} north red kite {prompts[1]} {passage[start:end]} {prompts[2]}"
        assert sequence.input_ids.tolist() == tokenizer.encode(text, add_special_tokens=False).ids
        passage_types = [0] * len(passage[start:end].split())
        assert sequence.token_type_ids.tolist() == [1] * 40 + [0] * 3 + [1] * 7 + passage_types + [1] * 11
    with pytest.raises(ResiftError, match=r"max_length=59.*Use 60"):
        PairTokenizer(tokenizer, template, 59, 64)


@pytest.mark.parametrize(("from_end", "expected"), [(False, "red kite"), (True, "green tea")])
def test_a_token_limit_keeps_the_start_or_the_end(tokenizer, from_end, expected):
    passage = "red kite wind green tea"
    windows = make_pair_tokenizer(tokenizer, 32, 4)([("a", passage)], WindowLimits(2, from_end=from_end))
    assert [passage[start:end] for start, end in windows.spans] == [expected]
    assert tokenizer.decode(windows.sequences.input_ids[3:-1].tolist()) == expected
    assert windows.truncated.all()
