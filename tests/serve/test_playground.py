"""The pages, in Chromium."""

from playwright.sync_api import expect

from resift import Reranker

expect.set_options(timeout=60_000)


def submit_form(page, query, text):
    page.get_by_label("Query").fill(query)
    page.get_by_label("Passages").fill(text)
    page.get_by_role("button", name="Rank").click()


def test_it_shows_the_ranking_the_rank_changes_and_the_best_window(page, server, reranker):
    passages = ["red kite", "🫖 " * 300 + "stone " * 600 + "🫖 green\ntea", "salt", "the north wind"]
    hits = reranker.rerank("green tea", passages)
    page.goto(server.url)
    submit_form(page, "green tea", "\n\n".join(passages))
    expect(page.get_by_role("listitem")).to_have_count(4)

    assert page.locator(".text").all_text_contents() == [hit.text for hit in hits]
    assert page.locator("mark").all_text_contents() == [
        hit.text[slice(*hit.span)] for hit in hits if hit.index == 1
    ]
    rank_changes = [hit.index - rank for rank, hit in enumerate(hits)]
    labels = [f"▲ {change}" if change > 0 else f"▼ {-change}" if change else "=" for change in rank_changes]
    assert page.locator(".rank-change").all_text_contents() == labels != ["="] * 4


def test_it_compares_two_models(page, two_model_server, reranker, second_model):
    passages = ["red kite", "green tea", "salt", "the north wind", "a stone lamp"]
    first_order, second_order = (
        [hit.text for hit in ranker.rerank("tea", passages)]
        for ranker in (reranker, Reranker(second_model, precision="fp32"))
    )
    page.goto(two_model_server.url)
    page.get_by_label("Compare with").select_option("<b>second</b>")
    submit_form(page, "tea", "\n".join(passages))
    expect(page.get_by_role("listitem")).to_have_count(10)

    assert page.locator("h2").all_text_contents() == ["first", "<b>second</b>"]
    assert page.locator(".text").all_text_contents() == first_order + second_order != first_order * 2
    changes = [first_order.index(text) - rank for rank, text in enumerate(second_order)]
    labels = [f"▲ {change}" if change > 0 else f"▼ {-change}" if change else "=" for change in changes]
    assert page.locator(".rank-change").all_text_contents()[5:] == labels
    expect(page.locator(".summary").first).to_contain_text("5 of 5 reach the threshold of 1e-9")


def test_results_below_the_threshold_are_marked_and_have_no_highlight(page, server, reranker):
    passages = ["red kite", "stone " * 600, "salt"]
    hits = reranker.rerank("tea", passages)
    page.goto(server.url)
    page.get_by_label("Threshold").fill(str((hits[0].score + hits[1].score) / 2))
    submit_form(page, "tea", "\n".join(passages))
    expect(page.locator(".summary")).to_contain_text("1 of 3 reach the threshold")
    assert page.locator(".below .text").all_text_contents() == [hit.text.strip() for hit in hits[1:]]
    page.get_by_label("Threshold").fill("1")
    submit_form(page, "tea", "\n".join(passages))
    expect(page.locator(".below")).to_have_count(3)
    assert page.locator("mark").count() == 0


def test_markup_stays_text(page, server):
    passages = [
        '<img src="x" onerror="document.title = 1">',
        "<script>document.title = 1</script><b>&amp;</b>",
    ]
    page.goto(server.url)
    submit_form(page, "<i>tea</i>", "\n".join(passages))
    expect(page.get_by_role("listitem")).to_have_count(2)
    assert sorted(page.locator(".text").all_text_contents()) == passages
    assert page.locator(".text :not(mark)").count() == 0
    assert page.title() == "resift playground"


def test_it_prompts_for_the_key_and_shows_errors(page, restricted_server):
    page.goto(restricted_server.url)
    expect(page.get_by_role("status")).to_have_text("Enter this server's API key.")
    page.get_by_label("API key").fill("sesame")
    submit_form(page, "tea", "kite")
    expect(page.get_by_role("listitem")).to_have_count(1)
    submit_form(page, "tea", "kite\n" * 6)
    expect(page.get_by_role("status")).to_contain_text("6 documents exceed the limit of 5")


def test_neither_page_requests_another_origin(page, server):
    requested_urls = []
    errors = []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.goto(server.url)
    page.get_by_role("link", name="API reference").click()
    page.get_by_text("/v2/rerank").click()
    expect(page.get_by_text("something to drink")).to_be_visible()
    assert [url for url in requested_urls if not url.startswith((server.url, "data:"))] == []
    assert errors == []


def test_a_page_on_another_origin_is_rejected(page, server, restricted_server):
    page.goto(f"{restricted_server.url}/health")
    with page.expect_response(f"{server.url}/rerank") as response_info:
        page.evaluate(
            "url => fetch(url, {method: 'POST', mode: 'no-cors', body: '{}'})",
            f"{server.url}/rerank",
        )
    assert response_info.value.status == 403
