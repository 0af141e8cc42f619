"""The scheduler, on a tiny model whose batches block until the test releases them."""

import asyncio
import threading
from contextlib import asynccontextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from starlette.exceptions import HTTPException
from tiny import make_random_pairs

from resift import Reranker, ResiftError
from resift.inputs.windows import NO_LIMITS, PairWindows, WindowLimits
from resift.serve.metrics import Metrics
from resift.serve.options import ServerOptions
from resift.serve.scheduler import Scheduler
from resift.serve.served_model import ServedModel
from resift.serve.tokenization import InputLimits

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


class BlockingScorer:
    """Records the queries of each batch, blocks until `released` is set, and fails on the query `lamp`."""

    def __init__(self, scorer):
        self.scorer = scorer
        self.model = scorer.model
        self.info = scorer.info
        self.batches = []
        self.released = threading.Event()

    def score_windows(self, pairs, windows):
        self.batches.append([query for query, _ in pairs])
        assert self.released.wait(60)
        if "lamp" in self.batches[-1]:
            raise ResiftError(f"No finite score among {pairs}")
        return self.scorer.score_windows(pairs, windows)


class Harness:
    """Two models that share one scorer. Requests go to the first by default."""

    def __init__(self, reranker, options):
        self.scorer = BlockingScorer(reranker.scorer)
        self.batches = self.scorer.batches
        self.metrics = Metrics()
        self.models = [ServedModel(name, reranker, options) for name in "ab"]
        for model in self.models:
            model.scorer = self.scorer
        self.release_batches()
        self.scheduler = Scheduler(self.models, options, self.metrics)
        self.scorer.released.clear()
        self.batches.clear()

    def release_batches(self):
        self.scorer.released.set()

    async def submit_request(self, query, passages, limits=NO_LIMITS, model_index=0):
        """Return its task once it is queued. One thread tokenizes, so a no-op task waits for one chunk."""
        pairs = [(query, passage) for passage in passages]
        scoring = self.scheduler.score_pairs(self.models[model_index], pairs, InputLimits(limits))
        task = asyncio.create_task(scoring)
        for _ in range(2 + len(passages) // 128):
            await asyncio.sleep(0)
            await asyncio.wrap_future(self.scheduler._tokenizer_executor.submit(int))
        return task

    def get_queue_length(self):
        return self.metrics.registry.get_sample_value("resift_queue_requests")


@pytest.fixture
def start_scheduler(reranker):
    @asynccontextmanager
    async def run_scheduler(**options):
        harness = Harness(reranker, ServerOptions(**options))
        task = asyncio.create_task(harness.scheduler.run_batches())
        try:
            yield harness
        finally:
            harness.release_batches()
            task.cancel()

    return run_scheduler


def make_passages(count):
    """With a one-word query, each makes a pair of 8 tokens."""
    return [f"{number:04}" for number in range(count)]


def get_scores(result):
    return [(index, result.scores.scores[index]) for index in result.scores.get_ranking()]


async def test_queued_requests_share_a_batch_and_each_gets_its_own_scores(start_scheduler, compute_expected):
    text = "stone " * 20 + "green tea"
    async with start_scheduler(batch_tokens=1000) as harness:
        await harness.submit_request("the", ["wind"])
        unlimited = await harness.submit_request("tea", [text, "kite"])
        truncated = await harness.submit_request("tea", [text], WindowLimits(max_tokens=2))
        with_duplicates = await harness.submit_request("salt", ["kite", "", "kite"])
        harness.release_batches()
        assert get_scores(await unlimited) == compute_expected("tea", [text, "kite"])
        assert get_scores(await truncated) == compute_expected("tea", ["stone stone"])
        assert get_scores(await with_duplicates) == compute_expected("salt", ["kite", "", "kite"])
        assert harness.batches == [["the"], ["tea", "tea", "tea", "salt", "salt"]]


async def test_the_result_counts_truncated_passages_and_tokens(start_scheduler, compute_expected):
    async with start_scheduler() as harness:
        task = await harness.submit_request("tea", ["red kite", "green tea"], WindowLimits(max_tokens=1))
        harness.release_batches()
        result = await task
    assert get_scores(result) == compute_expected("tea", ["red", "green"])
    assert (result.truncated_count, result.token_count) == (2, 10)


@pytest.mark.parametrize("long", ["max", "mean"])
def test_concatenated_and_reordered_windows_score_the_same(tiny_model, long):
    reranker = Reranker(tiny_model, precision="fp32", max_length=24, long=long)
    pairs = make_random_pairs()
    indices = np.array([8, 0, 6, 3], np.int32)
    tokenizer = reranker.scorer.model.tokenizer
    windows = PairWindows.concatenate([tokenizer(pairs[:4]), tokenizer(pairs[4:])]).select_pairs(indices)
    selected_pairs = [pairs[index] for index in indices]
    scores = reranker.scorer.score_windows(selected_pairs, windows)
    hits = [reranker.rerank(query, [passage])[0] for query, passage in selected_pairs]
    np.testing.assert_allclose(scores.logits, [hit.logit for hit in hits], atol=1e-4)
    np.testing.assert_array_equal(scores.spans, [hit.span for hit in hits])
    assert not scores.truncated.any()
    assert windows.token_counts.sum() == len(windows.sequences.input_ids)


async def test_a_large_request_does_not_block_a_small_one(start_scheduler):
    async with start_scheduler(batch_tokens=160) as harness:
        large = await harness.submit_request("kite", make_passages(1000))
        small = await harness.submit_request("tea", make_passages(10))
        harness.release_batches()
        assert (len((await small).scores), len((await large).scores)) == (10, 1000)
        assert harness.batches[1].count("tea") == 10
        assert max(map(len, harness.batches)) == 160 / 8


async def test_passages_larger_than_a_batch_do_not_block_short_ones(start_scheduler):
    async with start_scheduler(batch_tokens=160) as harness:
        large = await harness.submit_request("kite", [f"{number} " * 900 for number in range(5)])
        small = await harness.submit_request("tea", make_passages(10))
        harness.release_batches()
        await asyncio.gather(large, small)
        assert harness.batches[1].count("tea") == 10


async def test_small_requests_do_not_starve_a_large_one(start_scheduler):
    async with start_scheduler(batch_tokens=160) as harness:
        tasks = [await harness.submit_request("kite", make_passages(100))]
        tasks += [await harness.submit_request("tea", make_passages(5)) for _ in range(50)]
        harness.release_batches()
        await asyncio.gather(*tasks)
        assert [batch.count("kite") for batch in harness.batches[:9]] == [20] + [10] * 8


async def test_a_full_queue_rejects_requests_until_it_drains(start_scheduler):
    async with start_scheduler(max_wait=0, batch_tokens=16) as harness:
        first = await harness.submit_request("kite", make_passages(100))
        second = await harness.submit_request("tea", make_passages(100))
        with pytest.raises(HTTPException) as error_info:
            await second
        assert (error_info.value.status_code, error_info.value.headers) == (429, {"Retry-After": "1"})
        harness.release_batches()
        await first
        retry = await harness.submit_request("tea", make_passages(100))
        assert len((await retry).scores) == 100


async def test_a_small_request_is_admitted_when_a_large_one_is_not(start_scheduler):
    async with start_scheduler(max_wait=1, batch_tokens=16) as harness:
        harness.models[0].queue.record_throughput(1000 * 1000, seconds=1000)
        first_large = await harness.submit_request("kite", make_passages(1000))
        small = await harness.submit_request("tea", make_passages(10))
        second_large = await harness.submit_request("salt", make_passages(1000))
        with pytest.raises(HTTPException, match="429"):
            await second_large
        first_large.cancel()
        harness.release_batches()
        assert len((await small).scores) == 10


@pytest.mark.parametrize(
    ("passages", "limits", "is_admitted"),
    [
        (["茶" * 400, "水" * 400], NO_LIMITS, False),
        (["tea " * 5000], NO_LIMITS, False),
        (["tea " * 5000], WindowLimits(max_tokens=32), True),
    ],
    ids=["underestimated", "long", "truncated"],
)
async def test_admission_uses_the_tokens_that_are_read(start_scheduler, passages, limits, is_admitted):
    async with start_scheduler(max_wait=1, batch_tokens=16) as harness:
        harness.models[0].queue.record_throughput(1000 * 1000, seconds=1000)
        large = await harness.submit_request("kite", make_passages(2000))
        task = await harness.submit_request("tea", passages, limits)
        await asyncio.sleep(0.01)
        assert (task.done() and task.exception().status_code == 429) != is_admitted
        assert not large.done()
        large.cancel()
        task.cancel()


async def test_busy_models_get_equal_time_and_separate_queues(start_scheduler, monkeypatch):
    async with start_scheduler(batch_tokens=160) as harness:

        def read_clock():
            """A pair of the second model takes three times as long."""
            return sum(batch.count("kite") + 3 * batch.count("tea") for batch in harness.batches) / 1000

        clock = SimpleNamespace(perf_counter=read_clock)
        monkeypatch.setattr("resift.serve.scheduler.time", clock)
        monkeypatch.setattr("resift.serve.job.time", clock)
        tasks = [await harness.submit_request("kite", make_passages(100)) for _ in range(5)]
        second = await harness.submit_request("tea", make_passages(100), model_index=1)
        harness.release_batches()
        await asyncio.gather(second, *tasks)
    queries = [query for batch in harness.batches for query in batch]
    assert all(len(set(batch)) == 1 for batch in harness.batches)
    assert queries[: len(queries) - queries[::-1].index("tea")].count("kite") == pytest.approx(300, abs=40)


async def test_a_request_over_the_token_limit_leaves_the_queue(start_scheduler):
    async with start_scheduler(max_tokens=15) as harness:
        with pytest.raises(HTTPException, match=r"413.*15 tokens.*--max-tokens"):
            await (await harness.submit_request("tea", make_passages(2)))
        assert (harness.batches, harness.get_queue_length()) == ([], 0)


async def test_a_cancelled_request_is_dropped(start_scheduler):
    async with start_scheduler(batch_tokens=160) as harness:
        cancelled = await harness.submit_request("kite", make_passages(1000))
        remaining = await harness.submit_request("tea", make_passages(100))
        cancelled.cancel()
        harness.release_batches()
        await remaining
        assert sum(batch.count("kite") for batch in harness.batches) == 20
        assert harness.get_queue_length() == 0


async def test_a_scoring_error_fails_only_its_own_request(start_scheduler, compute_expected, caplog):
    async with start_scheduler(batch_tokens=1000) as harness:
        await harness.submit_request("the", ["wind"])
        failing = await harness.submit_request("lamp", ["river"])
        valid = await harness.submit_request("tea", ["winter"])
        harness.release_batches()
        assert get_scores(await valid) == compute_expected("tea", ["winter"])
        with pytest.raises(HTTPException, match=r"500.*river") as error_info:
            await failing
        assert harness.batches[1] == ["lamp", "tea"]
        assert "winter" not in error_info.value.detail
        assert "could not score" in caplog.text
        assert "river" not in caplog.text
