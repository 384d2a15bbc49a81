"""The client's end of a channel into a live container; see worker/keeper/channels.py."""

import os
import select
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

from gpuyard.model.errors import BadInput, GpuyardError, Unavailable
from gpuyard.model.spec import Window
from gpuyard.model.states import ContainerState
from gpuyard.model.views import ContainerView
from gpuyard.wire.messages import relayed
from gpuyard.wire.session import FOREVER

from ..host.notices import notify
from .client import App, Client

R = TypeVar("R")
STDIN = "stdin"
PIECE_BYTES = 256 << 10
WAIT_S = 5.0


class Channel:
    """One thread may write while another reads."""

    def __init__(self, client: Client, container: str, name: str | None = None) -> None:
        self._client, self._where = client, (container, name or os.urandom(8).hex())
        self._written = 0
        self.exit_code: int | None = None

    def _call(self, request: relayed.ChannelRequest, expected: type[R]) -> R:
        while True:
            try:
                return self._client.call(request, expected, FOREVER)
            except Unavailable:  # its worker is restarting. One that is given up is another error
                time.sleep(0.2)

    def run(self, argv: Sequence[str], size: Window | None, term: str | None) -> None:
        words = tuple(map(os.fsencode, argv))
        self._client.call(
            relayed.OpenChannel(*self._where, words, None, size, term), relayed.Written
        )

    def connect(self, port: int) -> None:
        self._client.call(relayed.OpenChannel(*self._where, port=port), relayed.Written)

    def write(self, data: bytes) -> bool:
        """Empty data ends the input. False once no more is taken."""
        at = self._written
        self._written += len(data)
        while True:
            request = relayed.WriteChannel(*self._where, at, data, not data, None, WAIT_S)
            if (
                reply := self._call(request, relayed.Written)
            ).closed or reply.offset >= self._written:
                return bool(data) and not reply.closed

    def copy_from(self, descriptor: int, on_end: Callable[[], object] | None = None) -> None:
        """Sends all that can be read from the descriptor, and then the end of the input.

        `on_end` is called once the container has been given that end, or takes no more input.
        """
        is_terminal = os.isatty(descriptor)  # If it hangs up, that must not pass for Ctrl-D.
        with suppress(GpuyardError):  # the container has ended, which the reader will report
            while data := _read_input(descriptor):
                if not self.write(data):
                    break
            else:
                if not (is_terminal and _hung_up(descriptor)):
                    self.write(b"")
        if on_end:
            on_end()

    def resize(self, size: Window) -> None:
        with suppress(GpuyardError):
            self._call(relayed.WriteChannel(*self._where, 1 << 48, size=size), relayed.Written)

    def read(self) -> Iterator[tuple[bytes, bytes]]:
        """Its stdout and stderr, until it ends."""
        offsets, ended = (0, 0), False
        while not ended:
            data = self._call(relayed.ReadChannel(*self._where, offsets, WAIT_S), relayed.LogData)
            offsets, ended, self.exit_code = data.offsets, data.ended, data.exit_code
            yield data.streams

    def close(self) -> None:
        with suppress(GpuyardError):
            self._client.call(relayed.CloseChannel(*self._where), relayed.Written)


def _hung_up(terminal: int) -> bool:
    return not os.isatty(terminal)  # A terminal whose other side has closed answers no question.


def _read_input(descriptor: int) -> bytes:
    """Waits for the next piece. An error ends the input, or the job would wait for it for ever."""
    while True:
        try:
            return os.read(descriptor, PIECE_BYTES)
        except BlockingIOError:
            select.select([descriptor], [], [])
        except OSError as error:
            notify(f"warning: cannot read stdin ({error.strerror}), so the job's input ends here")
            return b""


def running_container(app: App, wanted: str | None, wait: bool = False) -> ContainerView:
    """The first, which is a driver or rank 0, unless one is named by its id or its group."""
    while True:
        view = app.view
        live = (c for c in view.containers if c.state is ContainerState.RUNNING and c.has_logs)
        if found := next((c for c in live if wanted in (None, c.id, c.group)), None):
            return found
        if view.state.ended or not wait:
            which = f"container {wanted}" if wanted else "container"
            why = f": {view.reason}" if view.reason and view.state != "RUNNING" else ""
            kind = BadInput if wanted and view.state == "RUNNING" else GpuyardError
            raise kind(f"application {app.id} is {view.state}, with no running {which}{why}")
        app.await_change()
