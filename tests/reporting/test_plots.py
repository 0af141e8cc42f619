import pytest
from matplotlib.figure import Figure

from resift import ResiftError, compare
from resift.reporting.plots import check_plot, plot_differences

pytest.importorskip("ir_measures")


@pytest.mark.parametrize("suffix", [".png", ".svg", ".pdf"])
def test_only_a_tagged_plot_is_replaced_by_default(tmp_path, suffix):
    comparison = compare({"q": {"a": 1}}, [{"q": {"b": 1.0}}, {"q": {"a": 1.0}}], "RR")
    path = tmp_path / f"plot{suffix}"
    Figure(figsize=(1, 1)).savefig(path)
    for content in (path.read_bytes(), b"Made with resift"):
        path.write_bytes(content)
        with pytest.raises(ResiftError, match="--overwrite"):
            plot_differences(comparison, path)
        assert path.read_bytes() == content
    plot_differences(comparison, path, overwrite=True)
    check_plot(path)
    assert list(tmp_path.iterdir()) == [path]
