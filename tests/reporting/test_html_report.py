"""The report, in Chromium."""

from dataclasses import replace

import pytest
from playwright.sync_api import expect

from resift import Collection, compare
from resift.data.corpus import Corpus
from resift.evaluation.run_record import RecordedRun, RunRecord
from resift.reporting.html_report import Report, write_report
from resift.reporting.latency_chart import LatencyChart, LatencyPoint
from resift.reporting.tables import Table

pytest.importorskip("ir_measures")
expect.set_options(timeout=60_000)

QUERY_COUNT = 260
"""More than one block of rankings, and several blocks of passages."""
MARKUP = '</script><!--<img src=x onerror="document.title=1"><b>&amp;</b>'


def make_run(answer_ranks):
    """Query i has 12 hits, of which `answer-i` has the given rank."""
    return {
        f"q{index}": {f"other-{rank}": -rank for rank in range(1, 13) if rank != answer_rank}
        | {f"answer-{index}": -answer_rank}
        for index, answer_rank in enumerate(answer_ranks)
    }


QRELS = {
    f"q{index}": {f"answer-{index}": 2, "other-2": 0, "missed": 1 if index == 1 else 0}
    for index in range(QUERY_COUNT)
}
BEFORE = make_run([1] + [4] * (QUERY_COUNT - 2) + [12])
AFTER = make_run([11] + [3] * (QUERY_COUNT - 2) + [1])
TEXTS = {passage_id: f"Text of {passage_id}." for hits in BEFORE.values() for passage_id in hits}
QUERIES = {f"q{index}": f"question number {index}" for index in range(QUERY_COUNT)}
COLLECTION = Collection("birds", Corpus.from_texts("birds", TEXTS), QUERIES, QRELS)


@pytest.fixture
def open_report(page, tmp_path):
    """Opens `report.html`. The test fails on a script error, a blocked resource or any other request."""
    url = (tmp_path / "report.html").as_uri()
    page.set_default_timeout(120_000)
    problems = []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("request", lambda request: request.url != url and problems.append(request.url))
    yield lambda: page.goto(url)
    assert problems == []


def expand_query(page, index):
    details = page.locator("#queries details").nth(index)
    details.locator("summary").click()
    expect(details.locator(".rankings")).to_be_visible()
    return details


def read_rows(locator):
    return [" ".join(text.split()) for text in locator.all_inner_texts()]


def test_queries_are_sorted_by_change_and_open_to_their_passages(page, open_report, tmp_path):
    compare(COLLECTION, {"old": BEFORE, "new": AFTER}, "RR", report=tmp_path / "report.html")
    open_report()
    assert read_rows(page.locator(".verdict p")) == [
        "new is better than old: RR goes from 0.2522 to 0.3350.",
        "Of 260 queries, 259 improved, 1 got worse and 0 did not change. "
        "The difference is statistically significant (p = 0.0001).",
    ]
    rows = page.locator("#queries summary")
    assert read_rows(rows)[:2] == [
        "question number 0 q0 1.000 0.091 −0.909",
        "question number 1 q1 0.250 0.333 +0.083",
    ]
    assert read_rows(expand_query(page, 0).locator(".before li"))[:3] == [
        "1 relevant, grade 2 ▼ now 11 answer-0 Text of answer-0.",
        "2 not relevant, grade 0 same rank other-2 Text of other-2.",
        "3 unjudged same rank other-3 Text of other-3.",
    ]
    assert read_rows(expand_query(page, 1).locator(".lower li")) == [
        "– relevant, grade 1 not retrieved missed"
    ]

    page.get_by_label("Order").select_option("Largest gains first")
    after = read_rows(expand_query(page, 0).locator(".after li"))
    assert (len(after), after[0]) == (10, "1 relevant, grade 2 ▲ was 12 answer-259 Text of answer-259.")
    page.get_by_role("button", name="Show more").click()
    expect(rows).to_have_count(100)
    page.get_by_label("Filter").fill("NUMBER 25")
    expect(rows).to_have_count(11)
    expect(page.get_by_role("button", name="Show more")).to_be_hidden()


def test_each_of_several_runs_can_be_inspected(page, open_report, tmp_path):
    runs = {"base": RecordedRun(AFTER), "same": AFTER, "slow": RecordedRun(BEFORE)}
    runs["base"].record = RunRecord("fp32", 0, "first", frozenset(), 20.0)
    runs["slow"].record = RunRecord("fp32", 0, "second", frozenset(), 80.0)
    compare(QRELS, runs, "RR", all_pairs=True, report=tmp_path / "report.html")
    open_report()
    assert [row.partition(":")[0] for row in read_rows(page.locator(".verdict"))] == [
        "slow is worse than base",
        "same does not differ significantly from base",
    ]
    assert page.locator("#latency title").all_text_contents() == [
        "base: 0.3350, 20.0 ms",
        "slow: 0.2522, 80.0 ms",
    ]
    rows = page.locator("#queries summary")
    assert read_rows(rows)[0] == "q259 1.000 0.083 −0.917"
    page.get_by_role("combobox", name="Run").select_option("same")
    assert read_rows(rows)[0] == "q0 0.091 0.091 0"
    assert read_rows(expand_query(page, 0).locator(".lower li")) == [
        "11 relevant, grade 2 same rank answer-0"
    ]


def test_a_single_run_is_sorted_by_value(page, open_report, tmp_path):
    compare(QRELS, {"only": {"q7": AFTER["q7"]}}, "RR", report=tmp_path / "report.html")
    open_report()
    assert read_rows(page.locator(".verdict")) == ["only: RR is 0.0013, over 260 queries."]
    assert read_rows(expand_query(page, 0).locator("section")) == [
        "only No hits.",
        *read_rows(page.locator(".lower")),
    ]
    page.get_by_label("Order").select_option("Highest first")
    assert read_rows(page.locator("#queries summary"))[0] == "q7 0.333"


def test_the_best_window_is_marked(page, open_report, tmp_path):
    texts = {"long": "🫖 " * 5000 + "green tea" + " stone" * 2000, "short": "🫖 black tea", "whole": "tea "}
    spans = {"q": {"long": (10_000, 10_009), "short": (2, 7), "whole": (0, 3)}}
    runs = {"run": {"q": {"long": 3.0, "short": 2.0, "whole": 1.0}}}
    collection = Collection("tea", Corpus.from_texts("tea", texts), {"q": "tea"}, {"q": {"long": 1}})
    report = Report("tea", compare(collection, runs), runs, collection.qrels, collection, spans)
    write_report(tmp_path / "report.html", report)
    open_report()
    passages = expand_query(page, 0).locator(".text")
    assert page.locator("mark").all_text_contents() == ["green tea", "black"]
    assert passages.first.inner_text().startswith("green tea stone")
    passages.first.click()
    assert passages.first.inner_text() == f"…{texts['long'][9800:13_800]}…"


def test_markup_stays_text(page, open_report, tmp_path):
    passage_id = MARKUP.replace(" ", "/")
    qrels = {MARKUP: {passage_id: 1}}
    runs = {"__proto__": {MARKUP: {"other": 1.0}}, MARKUP: {MARKUP: {passage_id: 1.0}}}
    corpus = Corpus.from_texts("markup", {passage_id: MARKUP * 2, "other": "\ud800"})
    report = Report(
        title=f"{MARKUP}\ud800",
        comparison=compare(qrels, runs),
        runs=runs,
        qrels=qrels,
        collection=Collection("markup", corpus, {MARKUP: MARKUP}, qrels),
        spans={MARKUP: {passage_id: (0, len(MARKUP))}},
        latency=LatencyChart([LatencyPoint(MARKUP, MARKUP, 0, 0.5, is_selected=True)], MARKUP, MARKUP),
        summary=MARKUP,
        details={MARKUP: MARKUP},
        tables={MARKUP: Table([MARKUP], [[MARKUP]], MARKUP)},
    )
    write_report(tmp_path / "report.html", report)
    open_report()
    expand_query(page, 0)
    assert page.title() == rf"{MARKUP}\ud800 - resift report"
    for selector in (
        "#summary",
        "dt",
        "dd",
        ".legend li",
        ".verdict b",
        "bdi",
        ".query .id",
        "mark",
        "#run option",
    ):
        assert page.locator(selector).first.text_content() == MARKUP, selector
    assert page.locator(".after .id").text_content() == passage_id
    assert page.locator("img, b:not(.verdict b)").count() == 0


def test_the_chart_is_to_scale(page, open_report, tmp_path):
    points = [
        LatencyPoint("model", f"depth {depth}", 2.0 * depth, 0.5 + depth / 1000) for depth in (0, 10, 40)
    ]
    points[1] = replace(points[1], is_selected=True)
    runs = {"run": {"q0": AFTER["q0"]}}
    chart = LatencyChart(points, "ms", "RR", budget_ms=20)
    write_report(tmp_path / "report.html", Report("chart", compare(QRELS, runs), runs, QRELS, latency=chart))
    open_report()
    centers = "circles => circles.map(circle => [circle.cx.baseVal.value, circle.cy.baseVal.value])"
    (x0, y0), (x1, y1), (x2, y2) = page.locator("circle:not(.selected)").evaluate_all(centers)
    assert ((x1 - x0) / (x2 - x0), (y1 - y0) / (y2 - y0)) == pytest.approx((0.25, 0.25), abs=0.01)
    assert x0 < x2 and y0 > y2
    assert page.locator("circle.selected").evaluate_all(centers) == [[x1, y1]]
    assert page.locator(".budget").evaluate("path => path.getBBox().x") == pytest.approx(x1)
    assert page.locator("text.selected").text_content() == "selected: depth 10"
