"""The bound on latency, on a simulated clock: a batch takes a time that its tokens determine."""

import asyncio
import random
from types import SimpleNamespace

import pytest
from starlette.exceptions import HTTPException

from resift.serve.metrics import Metrics
from resift.serve.options import ServerOptions
from resift.serve.scheduler import Scheduler
from resift.serve.served_model import ServedModel
from resift.serve.tokenization import InputLimits

MAX_WAIT = 3
TOKENS_PER_SECOND = 2000
TOKENS_PER_PAIR = 8
DURATION_SECONDS = 40


class SimulatedScheduler(Scheduler):
    """Requests arrive while batches run. `get_slowdown` scales a batch's duration at a given time."""

    def __init__(self, models, options, arrivals, get_slowdown):
        super().__init__(models, options, Metrics())
        self.arrivals = arrivals
        self.get_slowdown = get_slowdown
        self.now = 0.0
        self.tasks = []

    async def advance_clock(self, end_time):
        while self.arrivals and self.arrivals[0][0] <= end_time:
            self.now, model, pair_count = self.arrivals.pop(0)
            self.tasks.append(asyncio.create_task(self.time_request(model, pair_count)))
            await asyncio.sleep(0)
        self.now = end_time

    async def time_request(self, model, pair_count):
        """The model, the request's own seconds of work, and its latency, which is None after a 429."""
        start_time = self.now
        own_seconds = pair_count * TOKENS_PER_PAIR / TOKENS_PER_SECOND
        try:
            await self.score_pairs(
                model, [("tea", f"{index:04}") for index in range(pair_count)], InputLimits()
            )
        except HTTPException as error:
            assert error.status_code == 429
            return model, own_seconds, None
        return model, own_seconds, self.now - start_time

    async def _run_on_tokenizer(self, function):
        return function()

    async def _score_batch(self, model, batch):
        await asyncio.sleep(0)  # The requests of the previous batch return.
        seconds = sum(segment.token_count for segment in batch) / TOKENS_PER_SECOND
        await self.advance_clock(self.now + seconds * self.get_slowdown(self.now))
        await super()._score_batch(model, batch)


def simulate_load(reranker, monkeypatch, loads, seed, get_slowdown=lambda time: 1):
    """Each of `loads` is one model's offered work, as a multiple of the capacity."""
    rng = random.Random(seed)
    arrivals = []
    for model_index, load in enumerate(loads):
        token_count = 0
        while token_count < load * DURATION_SECONDS * TOKENS_PER_SECOND:
            pair_count = rng.choice([1, 10, 30, 100, 300])
            arrivals.append((rng.uniform(0, DURATION_SECONDS), model_index, pair_count))
            token_count += pair_count * TOKENS_PER_PAIR
    return simulate_arrivals(reranker, monkeypatch, sorted(arrivals), get_slowdown)


def simulate_arrivals(reranker, monkeypatch, arrivals, get_slowdown=lambda time: 1):
    """Each arrival is a time, the index of one of two models, and a number of pairs."""
    options = ServerOptions(max_wait=MAX_WAIT)
    models = [ServedModel(name, reranker, options) for name in "ab"]
    for model in models:
        model.warm_up = lambda: None
        model.score_segments = lambda batch: None
        model.queue.record_throughput(TOKENS_PER_SECOND, 1)
    arrivals = [(time, models[index], pair_count) for time, index, pair_count in arrivals]

    async def run_simulation():
        scheduler = SimulatedScheduler(models, options, arrivals, get_slowdown)
        clock = SimpleNamespace(perf_counter=lambda: scheduler.now)
        monkeypatch.setattr("resift.serve.scheduler.time", clock)
        monkeypatch.setattr("resift.serve.job.time", clock)
        runner = asyncio.create_task(scheduler.run_batches())
        while scheduler.arrivals:
            await scheduler.advance_clock(scheduler.arrivals[0][0])
            while pending := [task for task in scheduler.tasks if not task.done()]:
                await asyncio.wait(pending)
        runner.cancel()
        return [task.result() for task in scheduler.tasks]

    return models, asyncio.run(run_simulation())


@pytest.mark.parametrize("seed", range(3))
def test_under_overload_every_deadline_is_met_and_no_work_is_wasted(reranker, monkeypatch, seed):
    _, outcomes = simulate_load(reranker, monkeypatch, [2], seed)
    served = [(own_seconds, latency) for _, own_seconds, latency in outcomes if latency is not None]
    assert max(latency - own_seconds for own_seconds, latency in served) <= MAX_WAIT
    assert sum(own_seconds for own_seconds, _ in served) > 0.95 * DURATION_SECONDS


@pytest.mark.parametrize("seed", range(3))
def test_the_deadlines_hold_when_the_machine_slows_down(reranker, monkeypatch, seed):
    _, outcomes = simulate_load(reranker, monkeypatch, [2], seed, lambda time: 2 if time > 20 else 1)
    assert max(latency - 2 * own_seconds for _, own_seconds, latency in outcomes if latency) <= MAX_WAIT


@pytest.mark.parametrize("seed", range(3))
def test_an_overloaded_model_does_not_exclude_another(reranker, monkeypatch, seed):
    models, outcomes = simulate_load(reranker, monkeypatch, [3, 0.15], seed)
    is_served = [latency is not None for model, _, latency in outcomes if model is models[1]]
    assert sum(is_served) >= 0.9 * len(is_served)
    assert max(latency - 2 * own_seconds for _, own_seconds, latency in outcomes if latency) <= MAX_WAIT


def test_a_small_request_to_another_model_rejects_no_admitted_request(reranker, monkeypatch):
    _, outcomes = simulate_arrivals(reranker, monkeypatch, [(0, 0, 25)] * 16 + [(0.1, 1, 1)])
    assert None not in [latency for _, _, latency in outcomes]
