"""The server's address and limits, shared by `create_app` and `resift serve`."""

from dataclasses import dataclass

from resift.errors import ResiftError
from resift.models.options import check_counts


@dataclass(frozen=True)
class ServerOptions:
    host: str = "127.0.0.1"
    port: int = 8080
    """0 selects a free port."""
    allow_no_key: bool = False
    """Whether to listen on a non-loopback address without an API key."""
    max_body_mb: int = 32
    max_documents: int = 10_000
    max_tokens: int = 4_000_000
    """Maximum number of input tokens per request, counted over all windows."""
    max_wait: float = 30
    """A request that would wait more than this many seconds for other requests gets a 429."""
    batch_tokens: int | None = None
    """Tokens per batch. By default, derived from the measured throughput."""
    cascade: bool | None = None
    """Whether a request with `top_n` stops low-scoring documents at early layers."""
    depth: int | None = None
    fuse_weight: float | None = None
    min_score: float | None = None
    """This and the three above override the model's `settings`, unless they are None."""
    shutdown_timeout: int = 25
    """Seconds that open requests get to finish after SIGTERM. It is below Kubernetes' default of 30."""

    def __post_init__(self) -> None:
        check_counts(self, "max_body_mb", "max_documents", "max_tokens", "batch_tokens")
        check_counts(self, "shutdown_timeout", minimum=0)
        if not 0 <= self.port <= 65535:
            raise ResiftError(f"port={self.port!r} must be from 0 to 65535.")
        if not self.max_wait >= 0:
            raise ResiftError(f"max_wait={self.max_wait!r} must be a number of seconds, 0 or more.")
