"""What the servers and their clients share: secrets, who may connect, and how to listen."""

import hmac
import ipaddress
import os
import socket
from typing import Any

from vqar_reward.errors import InputError

MIN_TOKEN_LENGTH = 16  # A shorter token is too easy to guess.


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def secret(variable: str) -> str:
    """From the environment. An HTTP library would print one that it cannot send."""
    value = os.environ.get(variable, "").strip()
    if not (value.isascii() and value.isprintable()):
        raise InputError(f"{variable} holds a character that HTTP cannot send. Set it again.")
    return value


def check_access(host: str, token: str | None) -> None:
    is_exposed = token is None and not is_loopback(host)
    is_guessable = token is not None and len(token) < MIN_TOKEN_LENGTH
    if is_exposed or is_guessable:
        raise InputError(
            f"Serving on {host} needs a --token of {MIN_TOKEN_LENGTH} characters or more. "
            "`python -c 'import secrets; print(secrets.token_urlsafe())'` makes one."
        )


def is_token(presented: str, token: str) -> bool:
    return hmac.compare_digest(presented.encode(errors="replace"), token.encode())


def trust_own_name_only(app: Any, host: str) -> None:
    """For a server with no token, which a web page could otherwise reach through a DNS name of its own."""
    app.config["TRUSTED_HOSTS"] = ["localhost", _in_url(host)]


def listen(app: Any, host: str, port: int, **limits: Any) -> Any:
    """A waitress server. Its `run` serves until the process is interrupted."""
    import waitress

    sockets = limits.setdefault("map", {})
    try:
        listener = waitress.create_server(app, host=host, port=port, **limits)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port.") from None
    for server in sockets.values():  # A name such as localhost may have several.
        if isinstance(server, waitress.server.BaseWSGIServer):
            server.channel_class = _closing_channel()
    return listener


def _closing_channel() -> Any:
    """A connection that ends with its answer. One that is kept alive holds a place, while others wait for it."""
    from waitress.channel import HTTPChannel
    from waitress.task import WSGITask

    class ClosingTask(WSGITask):
        def start(self) -> None:
            super().start()
            self.request.headers["CONNECTION"] = "close"  # WSGI forbids an app to set this in its answer.

    class ClosingChannel(HTTPChannel):
        task_class = ClosingTask

    return ClosingChannel


def is_answering(connection: Any) -> bool:
    """Whether an entry of waitress's socket map has a request in hand, or an answer that has not all been sent."""
    return bool(getattr(connection, "requests", None) or getattr(connection, "total_outbufs_len", 0))


def address(listener: Any, host: str, port: int) -> str:
    name = socket.gethostname() if host in ("0.0.0.0", "::") else _in_url(host)
    return f"http://{name}:{getattr(listener, 'effective_port', port)}"


def _in_url(host: str) -> str:
    return f"[{host}]" if ":" in host else host
