"""Prints the output of several containers as whole lines, each with a prefix.

A line that is not final, such as a progress bar, is kept back. A terminal shows those lines beneath
the others and redraws them in place. A pipe gets each line once, in its final form.
"""

import itertools
import logging
import os
import re
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TextIO

from gpuyard.driver.client.follow import Output
from gpuyard.driver.monitoring.log_lines import LineAssembler, RawLine

REDRAW_S = 0.1
SETTLE_S = 0.5
"""A finished bar or a blank line is printed once its program has left it alone for this long."""
MAX_BAR_BYTES = 2048

_ERASE_BELOW = b"\r\x1b[K\x1b[C\x1b[J\r"
"""This erases from the second column, as tmux saves a screen that is erased from its corner."""
_WRAP_OFF, _WRAP_ON, _PLAIN = b"\x1b[?7l", b"\x1b[?7h", b"\x1b[m"
_COLOUR_OR_CONTROL = re.compile(rb"(\x1b\[[\d;]*m)|\x1b\[[\d;?]*[ -~]?|[\x00-\x1f\x7f]")


class LinePrinter:
    """The cursor rests at the first of the redrawn lines, so one code erases them all."""

    def __init__(self, prefix: Callable[[RawLine], bytes]) -> None:
        self._prefix, self._assembler = prefix, LineAssembler()
        self._files = {"stdout": sys.stdout, "stderr": sys.stderr}
        can_redraw = os.environ.get("TERM") != "dumb"
        self._terminals = {name for name, f in self._files.items() if can_redraw and f.isatty()}
        self._mid_line: set[str] = set()  # The streams on which unchanged output left a line open.
        self._drawn = b""
        self._lock = threading.Lock()
        self._ticking = False

    def write_unchanged(self, output: Output) -> None:
        with self._lock:
            self._erase()
            _write(self._files[output.stream], output.data)
            self._mid_line.discard(output.stream)
            if not output.data.endswith(b"\n"):
                self._mid_line.add(output.stream)

    def add(self, output: Output) -> None:
        with self._lock:
            self._print(self._assembler.add(output))
            if not self._ticking:
                self._ticking = True
                threading.Thread(target=self._tick, daemon=True).start()

    def finish(self, container_id: str) -> None:
        with self._lock:
            self._print(self._assembler.finish(container_id))

    def close(self) -> None:
        with self._lock:
            self._print(self._assembler.finish())
            self._erase()
        logging.getLogger("gpuyard").removeFilter(self._make_way)

    def _print(self, lines: list[RawLine]) -> None:
        for stream, group in itertools.groupby(lines, key=lambda line: line.stream):
            self._erase()
            parts = [b"\n"] * (stream in self._mid_line)
            self._mid_line.discard(stream)
            for _, alike in itertools.groupby(group, key=lambda it: (it.container.id, it.time)):
                run = list(alike)
                prefix = self._prefix(run[0])
                parts += [prefix + line.data + b"\n" for line in run]
            _write(self._files[stream], b"".join(parts))

    def _tick(self) -> None:
        """Runs while any line is open. If a write fails, the main thread's next one fails too."""
        with suppress(OSError, ValueError):
            for count in itertools.count(1):
                time.sleep(REDRAW_S)
                with self._lock:
                    if count % round(SETTLE_S / REDRAW_S) == 0:
                        self._print(self._assembler.settle())
                    self._redraw()
                    if self._assembler.is_empty():
                        self._ticking = False
                        return

    @property
    def _terminal(self) -> TextIO:
        return self._files["stderr" if "stderr" in self._terminals else "stdout"]

    def _redraw(self) -> None:
        lines = [line for line in self._assembler.open_lines() if line.stream in self._terminals]
        if not lines or self._mid_line & self._terminals:
            self._erase()
            return
        lines.sort(key=lambda line: line.container.serial)
        limit = max(2, (os.get_terminal_size(self._terminal.fileno()).lines or 24) // 2)
        shown = lines[: limit - 1] if len(lines) > limit else lines
        rows = [self._prefix(line) + _one_row(line.data) for line in shown]
        rows += [b"and %d more" % (len(lines) - len(shown))] * (len(shown) < len(lines))
        if (text := b"\n".join(rows)) != self._drawn:
            logging.getLogger("gpuyard").addFilter(self._make_way)
            back_up = b"\r" + b"\x1b[A" * (len(rows) - 1)
            self._drawn = text
            _write(self._terminal, _ERASE_BELOW + _WRAP_OFF + text + _WRAP_ON + back_up)

    def _erase(self) -> None:
        if self._drawn:
            self._drawn = b""
            _write(self._terminal, _ERASE_BELOW)

    def _make_way(self, _: logging.LogRecord) -> bool:
        """Erases the bars before a notice. A notice of a kill must not wait for a blocked pipe."""
        if self._lock.acquire(timeout=REDRAW_S):
            try:
                with suppress(OSError):
                    self._erase()
            finally:
                self._lock.release()
        return True


def _one_row(data: bytes) -> bytes:
    """Keeps a bar's colours, and drops whatever would move the cursor."""
    return _COLOUR_OR_CONTROL.sub(rb"\1", data[:MAX_BAR_BYTES].expandtabs()) + _PLAIN


def _write(file: TextIO, data: bytes) -> None:
    file.buffer.write(data)
    file.buffer.flush()
