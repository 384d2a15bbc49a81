"""The daemon's side of its keepers: starting, reusing and finding them again."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Raw, Struct
from msgspec.json import decode, encode

from gpuyard.model.states import Outcome
from gpuyard.wire.loop import Loop

ANSWER_TIMEOUT_S = 5
RETRY_S = 0.002
MAX_BEHIND_BYTES = 4 << 20
IDLE_S = 30
"""Keepers beyond one spare are let go after this long. Reuse saves each launch a Python start."""


class News(Struct):
    op: str
    started: bool = False
    pid: int | None = None
    outcome: Outcome | None = None
    lingering: bool = False
    at: float | None = None  # of the outcome, on `keeper.now`
    ref: int = 0
    body: Raw = Raw()


class Keeper:
    """A connection to one. Reaching its socket proves who it is, as a reused pid could not."""

    def __init__(self, loop: Loop, name: str, connection: socket.socket, adopted: bool) -> None:
        self.name, self.adopted = name, adopted
        self.on_news: Callable[[News | None], object] = lambda _: None  # None: it is gone
        self.idle_since = time.monotonic()
        self._loop, self._connection, self._inbox = loop, connection, b""
        self._outbox = bytearray()
        connection.setblocking(False)
        loop.watch(connection.fileno(), self._read)

    @property
    def closed(self) -> bool:
        return self._connection.fileno() < 0

    @property
    def behind(self) -> bool:
        return len(self._outbox) > MAX_BEHIND_BYTES

    def tell(self, op: str, **fields: Any) -> None:
        """Never blocks: a keeper that is slow must cost neither the daemon nor its own job."""
        waiting = bool(self._outbox)
        self._outbox += encode({"op": op, **fields}) + b"\n"
        if not waiting:
            self._flush()

    def _flush(self) -> None:
        try:
            del self._outbox[: self._connection.send(self._outbox)]
        except BlockingIOError:
            pass
        except OSError:  # it is gone, as the next read says
            self._outbox.clear()
        if self._outbox:
            self._loop.later(RETRY_S, self._flush)

    def close(self) -> None:
        """An idle keeper then exits. A busy one carries on, and waits for the next daemon."""
        if not self.closed:
            self._loop.unwatch(self._connection.fileno())
            self._connection.close()

    def _read(self) -> None:
        data = b""
        with suppress(OSError):
            data = self._connection.recv(1 << 18)
        if not data:
            self.close()
            self.on_news(None)
        *lines, self._inbox = (self._inbox + data).split(b"\n")
        for line in lines:
            self.on_news(decode(line, type=News))


class Keepers:
    def __init__(self, loop: Loop, folder: Path) -> None:
        self._loop, self._folder = loop, folder
        folder.mkdir(exist_ok=True)
        self.log = folder / "errors.log"
        # A socket's path may be 107 bytes at most, so it is spelled from an open folder.
        self._short = f"/proc/self/fd/{os.open(folder, os.O_PATH)}"
        self._idle: list[Keeper] = []
        self._children: list[subprocess.Popen[bytes]] = []

    def take(self) -> Keeper:
        while self._idle:
            if not (keeper := self._idle.pop()).closed:
                return keeper
        return self._spawn()

    def give_back(self, keeper: Keeper) -> None:
        keeper.idle_since = time.monotonic()
        if keeper.adopted:  # it may run an older release
            keeper.close()
        else:
            self._idle.append(keeper)

    def adopt(self, name: str) -> Keeper | None:
        try:
            return Keeper(self._loop, name, self._connect(name), adopted=True)
        except (FileNotFoundError, ConnectionRefusedError):
            return None

    def others(self, known: set[str | None]) -> Iterator[bytes]:
        """The records that are held by busy keepers which no file names."""
        for name in {path.name for path in self._folder.iterdir() if path.is_socket()} - known:
            try:
                with self._connect(name) as connection, connection.makefile("rb") as lines:
                    connection.settimeout(ANSWER_TIMEOUT_S)
                    if line := lines.readline():
                        yield bytes(decode(line, type=News).body)
            except ConnectionRefusedError:
                self.discard(name)
            except OSError:
                continue

    def discard(self, name: str) -> None:
        (self._folder / name).unlink(missing_ok=True)

    def tidy(self) -> None:
        """Keeps one spare ready, lets the long idle go, and reaps those that have exited."""
        self._children = [child for child in self._children if child.poll() is None]
        self._idle = [keeper for keeper in self._idle if not keeper.closed]
        while len(self._idle) > 1 and time.monotonic() - self._idle[0].idle_since > IDLE_S:
            self._idle.pop(0).close()
        if not self._idle:
            with suppress(OSError):  # a launch will try again, and say why it failed
                self._idle.append(self._spawn())

    def close(self) -> None:
        for keeper in self._idle:
            keeper.close()

    def reap(self, patience_s: float) -> None:
        deadline = time.monotonic() + patience_s
        for child in self._children:
            with suppress(subprocess.TimeoutExpired):
                child.wait(max(0, deadline - time.monotonic()))

    def _connect(self, name: str) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.connect(f"{self._short}/{name}")
        except OSError:
            connection.close()
            raise
        return connection

    def _spawn(self) -> Keeper:
        name = os.urandom(8).hex()
        env = {key: value for key, value in os.environ.items() if key != "GPUYARD_TOKEN"}
        with socket.socket(socket.AF_UNIX) as listener, open(self.log, "ab") as errors:
            listener.bind(f"{self._short}/{name}")
            listener.listen()
            connection = self._connect(name)
            module = [sys.executable, "-P", "-m", "gpuyard.worker.keeper"]
            child = subprocess.Popen(
                [*module, str(listener.fileno()), str(self._folder / name)],
                stdin=subprocess.DEVNULL,
                stdout=errors,
                stderr=errors,
                pass_fds=[listener.fileno()],
                start_new_session=True,
                cwd="/",
                env=env,
            )
        self._children.append(child)
        return Keeper(self._loop, name, connection, adopted=False)
