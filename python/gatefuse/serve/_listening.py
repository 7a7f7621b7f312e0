"""Puts the application on a socket."""

import gc
import ipaddress
import signal
import socket
import sys

import uvicorn
from starlette.types import ASGIApp

from gatefuse._advice import AdvisedError
from gatefuse.llm._settings import as_count

KEY_VARIABLE = "GATEFUSE_API_KEY"
_OPEN_FILES = 8192  # the usual 1024 are fewer than the connections of a full queue
_GRACE_SECONDS = 600  # for the running requests, after SIGTERM
_IDLE_SECONDS = 75  # clients and proxies keep a connection for less, so none reuses one that is closing


def listen(host: str, port: int, has_key: bool) -> socket.socket:
    as_count("port", port, 0, 65535)
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not has_key and not ipaddress.ip_address(address[0]).is_loopback:
            advice = f"give an $api_key, or set {KEY_VARIABLE}"
            raise AdvisedError(f"other machines can reach {host}, so the server needs a key", advice)
        return socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        problem = f"cannot listen on {host}, port {port}: {error.strerror}"
        raise AdvisedError(problem, "choose another $port or $host") from None


def address_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    if ipaddress.ip_address(host).is_unspecified:
        host = "::1" if listener.family == socket.AF_INET6 else "127.0.0.1"
    return f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"


def server_for(app: ASGIApp) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        ws="none",
        lifespan="off",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=_IDLE_SECONDS,
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    return uvicorn.Server(config)


def run(app: ASGIApp, listener: socket.socket) -> None:
    """Until a signal has come, and the running requests have ended."""
    if sys.platform != "win32":  # which has no such limit on sockets
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
    gc.freeze()  # or each full collection walks the vocabulary, while all streams wait
    sys.setswitchinterval(0.0005)  # the loop would wait 5 ms for a thread that prepares a prompt
    # uvicorn raises the signal again when it is done.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    server_for(app).run([listener])
