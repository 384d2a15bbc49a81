"""Starts and supervises the HTTP process, from inside the master.

The master holds the listening sockets, and starts the process at the first connection. HTTP
therefore costs nothing until it is used. If the process crashes, the next request starts another.
"""

import errno
import logging
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct

from gpuyard.model import keys
from gpuyard.model.errors import BadInput, Unavailable
from gpuyard.model.json import to_json
from gpuyard.model.settings import Settings
from gpuyard.wire.address import Address
from gpuyard.wire.loop import Loop

from ..auth.keyring import Keyring

log = logging.getLogger(__name__)

PORTS_TRIED = 17  # as in Spark
RESTART_S = 1.0


class WebConfig(Struct):
    """The HTTP process reads this as JSON from the first line of its stdin."""

    sockets: list[int]
    master: str
    server_key: bytes
    stock_token: str | None
    certificate: bytes | None  # `certificate` and `key` are the paths of the TLS files.
    key: bytes | None


class Launcher:
    def __init__(self, loop: Loop, settings: Settings) -> None:
        self._loop, self._enabled = loop, settings[keys.WEB_ENABLED]
        self._tls = _checked_certificate(settings)
        self._sockets: list[socket.socket] = []
        self._child: subprocess.Popen[bytes] | None = None

    def listen(self, address: Address) -> str | None:
        """Binds a port and returns its URL. On failure, logs a warning and returns None."""
        if not self._enabled:
            return None
        try:
            self._sockets.append(bound := _bind(address))
        except (OSError, Unavailable) as error:
            log.warning("no HTTP on %s: %s", address, getattr(error, "strerror", error))
            return None
        shown = address._replace(port=bound.getsockname()[1]).as_seen_from_outside()
        if address.port not in (0, shown.port):
            log.warning("port %d is taken, so HTTP is on %d", address.port, shown.port)
        return f"{'https' if self._tls[0] else 'http'}://{shown}"

    def serve(self, masters: Callable[[], str], keyring: Keyring) -> None:
        self._masters = masters
        stock = keyring.stock_token.reveal() if keyring.stock_token else None
        sockets = [each.fileno() for each in self._sockets]
        certificate, key = (os.fsencode(path) if path else None for path in self._tls)
        self._config = WebConfig(sockets, masters(), keyring.server.public, stock, certificate, key)
        self._await_request()

    def close(self) -> None:
        for each in self._sockets:
            each.close()
        if self._child:
            with self._child:
                self._child.kill()

    def _await_request(self) -> None:
        for descriptor in self._config.sockets:
            self._loop.watch(descriptor, self._start)

    def _start(self) -> None:
        for descriptor in self._config.sockets:
            self._loop.unwatch(descriptor)
        try:
            self._child = child = subprocess.Popen(
                [sys.executable, "-P", "-m", "gpuyard.master.web"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                pass_fds=self._config.sockets,
                start_new_session=True,
            )
        except OSError as error:
            self._failed(f"cannot be started: {error}")
            return
        assert child.stdin and child.stdout
        self._config.master = self._masters()
        with suppress(OSError):
            child.stdin.write(to_json(self._config) + b"\n")
        self._loop.watch(child.stdout.fileno(), self._read)

    def _read(self) -> None:
        """The process prints nothing, so its stdout becomes readable only when it exits."""
        child = self._child
        assert child and child.stdout
        if not os.read(child.stdout.fileno(), 1 << 16):
            self._loop.unwatch(child.stdout.fileno())
            with child:
                self._child = None
            self._failed(f"ended with code {child.returncode}")

    def _failed(self, how: str) -> None:
        log.warning("the HTTP process %s; the next request starts another", how)
        self._loop.later(RESTART_S, self._await_request)


def _bind(address: Address) -> socket.socket:
    host = address.resolved().host
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port in range(address.port, min(65536, address.port + PORTS_TRIED)):
        try:
            return socket.create_server((host, port), family=family, backlog=1024)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    raise OSError(errno.EADDRINUSE, f"that port and the next {PORTS_TRIED - 1} are taken")


def _checked_certificate(settings: Settings) -> tuple[str | None, str | None]:
    certificate, key = settings[keys.WEB_CERTIFICATE], settings[keys.WEB_KEY]
    if certificate or key:
        import ssl

        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate or "", key, "")
        except OSError as error:
            raise BadInput(
                f"cannot serve TLS with {keys.WEB_CERTIFICATE.name}={certificate or ''} and "
                f"{keys.WEB_KEY.name}={key or ''}: {error.strerror}. They are PEM files, and the "
                "key has no password"
            ) from None
    return certificate, key
