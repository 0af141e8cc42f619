import csv
import json
from functools import partial
from itertools import combinations

import pytest

pytest.importorskip("ir_measures")

MARKUP_NAME = r"[bold]$\new_run$"


@pytest.fixture
def run_eval(run_command, tmp_path):
    (tmp_path / "qrels").write_text("q1 0 a 1\nq2 0 a 1\n")
    (tmp_path / "base").write_text("q1 Q0 a 1 1 t\nq1 Q0 b 2 1 t\nq9 Q0 a 1 1 t\n")
    (tmp_path / MARKUP_NAME).write_text("q1 Q0 a 1 1 t\nq2 Q0 a 1 1 t\n")
    return partial(run_command, "eval")


def test_json_has_the_names_as_typed_and_notes_go_to_stderr(run_eval):
    process = run_eval("qrels", "./base", "-m", "mrr", "--json", "--per-query")
    result = json.loads(process.stdout)
    assert result["means"] == {"./base": {"mrr": 0.25}}
    assert result["per_query"] == {"./base": {"mrr": {"q1": 0.5, "q2": 0}}}
    assert "missing" in process.stderr and "unjudged" in process.stderr


def test_a_comparison_with_its_plot(run_eval, tmp_path):
    process = run_eval("qrels", "base", MARKUP_NAME, "-m", "RR", "--plot", "gains.svg")
    verdict = "no significant difference (p = 0.5; minimum detectable effect 3.521)"
    assert (
        f"{MARKUP_NAME}  RR       +0.7500  +0.5000 to +1.0000    0.5000  2/0/0  {verdict}" in process.stdout
    )
    assert f"{MARKUP_NAME} minus base" in (tmp_path / "gains.svg").read_text()


def test_csv_is_one_table(run_eval):
    process = run_eval("qrels", "base", MARKUP_NAME, "-m", "RR", "--format", "csv")
    rows = [
        (row["run"], row["mean"], row["difference"], row["wins"])
        for row in csv.DictReader(process.stdout.splitlines())
    ]
    assert rows == [("base", "0.25", "", ""), (MARKUP_NAME, "1.0", "0.75", "2")]


def test_per_query_rows(run_eval):
    process = run_eval("qrels", "base", "-m", "RR", "--format", "csv", "-q")
    assert process.stdout.splitlines() == ["query,measure,base", "q1,RR,0.5", "q2,RR,0.0"]


def test_the_relevance_level_defaults_to_the_collections(run_eval, shared):
    run = shared / "trec-dl-2019" / "runs" / "bm25.trec"
    result = json.loads(run_eval(shared / "trec-dl-2019", run, "--json").stdout)
    assert result["relevance_level"] == 2
    assert result["means"][str(run)]["nDCG@10"] == pytest.approx(0.5058, abs=5e-5)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["base", "qrels"], "base, line 1"),
        (["absent.tsv", "base"], "absent.tsv is not a file"),
        (["qrels", "absent"], "absent is not a file"),
        (["qrels", "base", "--plot", "a.png"], "two or more"),
        (["qrels", "base", "absent", "--plot", "a.bmp"], ".png"),
        (["qrels", "base", "--relevance-level", "0"], "1 or more"),
    ],
)
def test_bad_input_exits_2_with_one_line(run_eval, args, message):
    process = run_eval(*args)
    assert (process.returncode, process.stdout, process.stderr.count("\n")) == (2, "", 1)
    assert message in process.stderr


@pytest.mark.parametrize(
    "table",
    [
        "qid,query,pid,passage,label\nq1,kite,a,red kite,1\nq2,tit,a,red kite,1\n",
        "qid,pid,label\nq1,a,1\nq2,a,1\n",
    ],
)
def test_judgments_may_be_a_table(run_eval, tmp_path, table):
    (tmp_path / "mine.csv").write_text(table)
    assert json.loads(run_eval("mine.csv", "base", "-m", "RR", "--json").stdout)["means"] == {
        "base": {"RR": 0.25}
    }


def test_tables_have_short_names_and_data_formats_have_the_paths(run_eval, tmp_path):
    paths = ["runs/old/out.trec", "runs/new/out.trec", "runs/new/fused.trec"]
    for path in paths:
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text("q1 Q0 a 1 1 t\nq2 Q0 a 1 1 t\n")
    arguments = ("qrels", *paths, "-m", "RR", "--all-pairs")
    lines = run_eval(*arguments).stdout.splitlines()
    assert [line.split()[0] for line in lines[2:5]] == ["old/out.trec", "new/out.trec", "fused.trec"]
    assert lines[11].split()[:3] == ["fused.trec", "new/out.trec", "RR"]
    assert list(json.loads(run_eval(*arguments, "--json").stdout)["means"]) == paths
    rows = csv.DictReader(run_eval(*arguments, "--format", "csv").stdout.splitlines())
    assert [(row["baseline"], row["run"]) for row in rows] == [("", paths[0]), *combinations(paths, 2)]


def test_judged_only_is_stated(run_eval):
    arguments = ("qrels", "base", "-m", "RR", "--judged-only")
    result = json.loads(run_eval(*arguments, "--json").stdout)
    assert (result["means"], result["judged_only"]) == ({"base": {"RR": 0.5}}, True)
    assert "Judged only" in run_eval(*arguments).stdout


def test_the_report_follows_the_overwrite_rule(run_eval, tmp_path):
    report = tmp_path / "report.html"
    report.write_text("<p>My notes</p>")
    refused = run_eval("qrels", "base", "--report", report)
    assert (refused.returncode, refused.stdout, report.read_text()) == (2, "", "<p>My notes</p>")
    assert run_eval("qrels", "base", "--report", report, "--overwrite").returncode == 0
    assert run_eval("qrels", "base", "-m", "Bpref", "--report", report).returncode == 0
    assert "Bpref" in report.read_text()
    (tmp_path / "base").rename(report)
    assert "input" in run_eval("qrels", report, "--report", report, "--overwrite").stderr
    assert ".html" in run_eval("qrels", report, "--report", "report.pdf").stderr
