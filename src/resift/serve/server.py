"""The server process: its socket, startup and shutdown."""

import ipaddress
import socket
import sys
from collections.abc import Mapping

import uvicorn

from resift.errors import ResiftError
from resift.models.options import ModelOptions
from resift.progress import log
from resift.reranker import Reranker
from resift.serve.app import create_app
from resift.serve.auth import KEY_VARIABLE, read_api_key
from resift.serve.options import ServerOptions

# Longer than the 60 s idle timeout of common proxies, which fail a request if the server closes first.
_KEEP_ALIVE_SECONDS = 75
_SEND_TIMEOUT_SECONDS = 60


def run_server(models: Mapping[str, ModelOptions], options: ServerOptions) -> None:
    """Serve `models` by name until SIGTERM or Ctrl-C, then finish the accepted requests."""
    key = read_api_key()
    with _bind_socket(options, has_key=key is not None) as listener:
        rerankers = {name: Reranker.from_model(model) for name, model in models.items()}
        config = uvicorn.Config(
            create_app(rerankers, options, key),
            log_level="warning",
            access_log=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=options.shutdown_timeout,
        )
        listener.listen(config.backlog)
        host, port = listener.getsockname()[:2]
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        for name, reranker in rerankers.items():
            log.info("%s", reranker.info)
            if reranker.tuned:
                log.info("tuned      %s", reranker.settings)
            if name != reranker.info.model:
                log.info("served as  %s", name)
            log.info("")
        log.info("Serving at %s, with %s.", url, "a key" if key else "no key")
        uvicorn.Server(config).run([listener])


def _bind_socket(options: ServerOptions, has_key: bool) -> socket.socket:
    """Called before the model loads, so that an unusable address fails immediately."""
    try:
        addresses = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ResiftError(
            f"host={options.host!r} cannot be resolved ({error}). Use a local name or address."
        ) from error
    family, socket_type, protocol, _, address = min(addresses, key=lambda entry: entry[0] != socket.AF_INET)
    if not (has_key or options.allow_no_key or ipaddress.ip_address(address[0]).is_loopback):
        raise ResiftError(
            f"host={options.host!r} is not loopback, so any machine that reaches it could use the server. "
            f"Set {KEY_VARIABLE}, or pass --allow-no-key on a network that you trust."
        )
    listener = socket.socket(family, socket_type, protocol)
    try:
        if sys.platform != "win32":  # On Windows, SO_REUSEADDR lets two servers share the port.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if sys.platform == "linux":  # Otherwise a client that never reads keeps its reply in memory.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _SEND_TIMEOUT_SECONDS)
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise ResiftError(
            f"Cannot listen on {options.host}:{options.port} ({error.strerror}). "
            "Pass another --port or --host."
        ) from error
    return listener
