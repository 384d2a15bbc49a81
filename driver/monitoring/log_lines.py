"""Splits containers' output into lines that are safe to show in `gpuyard top` and on the web."""

from collections import deque
from typing import NamedTuple

from ..client.follow import Event, Missing, Output
from ..host.notices import printable

MAX_LINES = 20_000
MAX_LINE_BYTES = 4096


class Line(NamedTuple):
    container: str
    stream: str
    text: str


class LogLines:
    TAIL_BYTES = 256 << 10

    def __init__(self) -> None:
        self.finished = 0  # the number of complete lines so far, including dropped ones
        self._lines: deque[Line] = deque(maxlen=MAX_LINES)
        self._partial: dict[tuple[str, str], bytes] = {}

    def add(self, event: Event) -> None:
        lines = []
        if isinstance(event, Missing):
            lines = [Line("", "gpuyard", printable(event.why))]
        elif isinstance(event, Output):
            source = event.container.id, event.stream
            *whole, rest = (self._partial.pop(source, b"") + event.data).split(b"\n")
            lines = [Line(*source, _text(line)) for line in whole[-MAX_LINES:]]
            if rest:
                redrawn_at = rest.rstrip(b"\r").rfind(b"\r") + 1
                self._partial[source] = rest[redrawn_at : redrawn_at + 2 * MAX_LINE_BYTES]
        self._lines += lines
        self.finished += len(lines)

    @property
    def dropped(self) -> int:
        return self.finished - len(self._lines)

    def lines(self) -> list[Line]:
        partial = (Line(*source, _text(rest)) for source, rest in self._partial.items())
        return [*self._lines, *partial]


def _text(line: bytes) -> str:
    """Decodes a line from its last carriage return, which is where a progress bar redraws."""
    last = line.rstrip(b"\r").rpartition(b"\r")[2]
    text = last[:MAX_LINE_BYTES].decode(errors="replace").expandtabs()
    return printable(text) + "…" * (len(last) > MAX_LINE_BYTES)
