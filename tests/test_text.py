from hypothesis import given
from hypothesis import strategies as st

from resift.text import replace_surrogates


@given(st.text("aé中😀\ud800\udfff"))
def test_only_surrogates_are_replaced_and_offsets_are_preserved(text):
    assert replace_surrogates(text) == text.replace("\ud800", "?").replace("\udfff", "?")
