"""Finding the fastest peer setting, and its batch size, for a workload."""

import sys
from contextlib import AbstractContextManager

from contenders import Contender, WorkerSpec
from workload import Request, load_requests, select_evenly

FINALIST_SLOWDOWN = 1.15
"""A setting that is this many times slower than the fastest in the survey is not tried again."""


class PeerSearch(AbstractContextManager):
    """Surveys all settings once. Each workload then compares the finalists, each at its best batch size."""

    def __init__(self, peers: list[str], *, skip_survey: bool = False) -> None:
        self._peers = peers
        self._finalists = peers if skip_survey else []
        self._contenders: dict[WorkerSpec, Contender] = {}
        self._selections: dict[tuple, tuple[WorkerSpec, int]] = {}

    def __exit__(self, *_: object) -> None:
        for spec in list(self._contenders):
            self._contenders.pop(spec).close()

    def get_contender(self, spec: WorkerSpec) -> Contender:
        """A running process is reused. Those of another model or thread count are closed, to free memory."""
        for other in list(self._contenders):
            if (other.model, other.thread_count) != (spec.model, spec.thread_count):
                self._contenders.pop(other).close()
        if spec not in self._contenders:
            self._contenders[spec] = Contender(spec)
        return self._contenders[spec]

    def find_fastest_peer(self, model: str, thread_count: int, requests: list[Request]) -> Contender:
        """The result is reused only for the same model, thread count and requests."""
        key = (model, thread_count, repr(requests))
        if key not in self._selections:
            self._finalists = self._finalists or self._survey_peers()
            specs = [WorkerSpec(name, model, thread_count=thread_count) for name in self._finalists]
            seconds = {spec: self.get_contender(spec).tune_batch_size(requests) for spec in specs}
            fastest = min(seconds, key=seconds.get)
            self._selections[key] = (fastest, self.get_contender(fastest).batch_size)
        spec, batch_size = self._selections[key]
        peer = self.get_contender(spec)
        peer.batch_size = batch_size
        return peer

    def _survey_peers(self) -> list[str]:
        """The finalists, for the default model on short passages."""
        if len(self._peers) == 1:
            return self._peers
        requests = select_evenly(load_requests("trec-dl-2020", 24).values(), 3)
        peers = (self.get_contender(WorkerSpec(name)) for name in self._peers)
        seconds = {peer.spec: peer.tune_batch_size(requests, (2, 8)) for peer in peers if peer.is_supported}
        finalists = []
        for spec, total_seconds in seconds.items():
            slowdown = total_seconds / min(seconds.values())
            print(f"Survey: {spec.name} takes {slowdown:.2f}x the fastest peer's time.", file=sys.stderr)
            if slowdown < FINALIST_SLOWDOWN:
                finalists.append(spec.name)
            else:
                self._contenders.pop(spec).close()
        return finalists
