"""Prometheus metrics. No label holds text from a request."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "resift_requests",
            "Re-ranking requests. 499: the client disconnected.",
            ["status"],
            registry=registry,
        )
        self.request_seconds = Histogram(
            "resift_request_seconds",
            "Latency of successful requests, including queue time.",
            buckets=[0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120],
            registry=registry,
        )
        self.pairs = Counter("resift_pairs", "Pairs scored.", registry=registry)
        self.batch_tokens = Histogram(
            "resift_batch_tokens",
            "Tokens per batch.",
            buckets=[4**n for n in range(3, 11)],
            registry=registry,
        )
        self.busy_seconds = Counter("resift_busy_seconds", "Time spent scoring.", registry=registry)
        self.model_busy_seconds = Counter(
            "resift_model_busy_seconds", "Time spent scoring, by model.", ["model"], registry=registry
        )
        self.queue_requests = Gauge(
            "resift_queue_requests", "Admitted, unfinished requests.", registry=registry
        )
        self.queue_tokens = Gauge(
            "resift_queue_tokens", "Admitted tokens that no batch has taken.", registry=registry
        )
