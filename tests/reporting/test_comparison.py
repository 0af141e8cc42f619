from hypothesis import example, given
from hypothesis import strategies as st

from resift.reporting.comparison import shorten_run_names

paths = st.lists(st.sampled_from(["a", "b", ".", ""]), min_size=1, max_size=4).map("/".join)


@given(st.lists(paths, unique=True))
@example(["a", "./a", "b/a", "/b/a"])
def test_short_names_stay_distinct(paths):
    assert len(set(shorten_run_names(paths).values())) == len(paths)
