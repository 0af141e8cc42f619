"""One model's queue: which jobs it admits, and which pairs form its next batch.

A job's deadline is `max_wait` plus its own work. Running the jobs in order of deadline meets every deadline
if any order does, so admission and rejection both simulate that order.
"""

import math

from resift.serve.errors import make_overload_error
from resift.serve.job import Job, Segment
from resift.serve.options import ServerOptions

# Fractions of `max_wait`.
_ADMISSION_FRACTION = 2 / 3
"""The rest absorbs errors of the estimates, so that an admitted job is rarely rejected."""
_REJECTION_FRACTION = 0.75
_BATCH_FRACTION = 0.1
"""A job also waits for the rest of its last batch, which can take twice as long as estimated."""

_MIN_BATCH_SECONDS = 0.05
_THROUGHPUT_DECAY_SECONDS = 10


class JobQueue:
    """`model_count` in a method is the number of models that have jobs, and so share the cores."""

    def __init__(self, options: ServerOptions) -> None:
        self._options = options
        self.jobs: list[Job] = []
        """In order of arrival."""
        self._recent_tokens = 0.0
        self._recent_seconds = 0.0

    @property
    def tokens_per_second(self) -> float:
        return self._recent_tokens / self._recent_seconds

    def record_throughput(self, token_count: int, seconds: float) -> None:
        """Update an exponential moving average over scoring time."""
        decay = math.exp(-seconds / _THROUGHPUT_DECAY_SECONDS)
        self._recent_tokens = self._recent_tokens * decay + token_count
        self._recent_seconds = self._recent_seconds * decay + seconds

    def compute_batch_tokens(self, job_count: float, model_count: int = 1) -> float:
        """A new job waits for the running batch, but long batches have more throughput under load."""
        max_seconds = max(_BATCH_FRACTION * self._options.max_wait, _MIN_BATCH_SECONDS)
        seconds = min(max(0.4, 0.2 * job_count), 1.0, max_seconds)
        return self._options.batch_tokens or self.tokens_per_second * seconds / model_count

    def check_admission(self, job: Job, running_seconds: float, model_count: int) -> None:
        """Raise a 429 if `job`, or a job that it would overtake, would miss its deadline."""
        limit = _ADMISSION_FRACTION * self._options.max_wait - running_seconds
        seconds_ahead = 0.0
        is_affected = False
        for other, seconds in self._order_by_deadline(model_count):
            is_affected |= other is job
            if is_affected and (excess_seconds := other.delay_seconds + seconds_ahead - limit) > 0:
                # A job that cannot be overtaken is in the way until it finishes.
                raise make_overload_error(excess_seconds if other is job else seconds)
            seconds_ahead += seconds

    def take_batch(self, model_count: int) -> list[Segment]:
        """While no deadline is near, half of the tokens go to the oldest jobs and half to the smallest."""
        delays = self._reject_late_jobs()
        budget = self.compute_batch_tokens(len(self.jobs), model_count)
        worst_delay = model_count * (max(delays.values(), default=0) + budget / self.tokens_per_second)
        if worst_delay > _ADMISSION_FRACTION * self._options.max_wait:
            return _take_segments(list(delays), budget)
        # The budgets are separate, because one long passage can exceed the first.
        batch = _take_segments(self.jobs, budget / 2)
        return batch + _take_segments(sorted(self.jobs, key=lambda job: job.pending_token_count), budget / 2)

    def _reject_late_jobs(self) -> dict[Job, float]:
        """Give a 429 to each job that would be late even if the other models became idle.

        Return the predicted delays of the other jobs, in order of deadline.
        """
        limit = _REJECTION_FRACTION * self._options.max_wait
        delays = {}
        seconds_ahead = 0.0
        for job, seconds in self._order_by_deadline(model_count=1):
            delay = job.delay_seconds + seconds_ahead
            if delay > limit and job.is_ready:
                job.completion.set_exception(make_overload_error(delay - limit))
            else:
                delays[job] = delay
                seconds_ahead += seconds
        return delays

    def _order_by_deadline(self, model_count: int) -> list[tuple[Job, float]]:
        """The jobs that have pending tokens, each with the seconds that those take."""
        seconds_per_token = model_count / self.tokens_per_second
        items = [(job, job.pending_token_count * seconds_per_token) for job in self.jobs if job.is_pending]
        return sorted(items, key=lambda item: item[1] - item[0].delay_seconds)


def _take_segments(jobs: list[Job], token_budget: float) -> list[Segment]:
    segments = []
    for job in jobs:
        if job.is_ready and token_budget > 0:
            segments.append(job.take_segment(token_budget))
            token_budget -= segments[-1].token_count
    return segments
