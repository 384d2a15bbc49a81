"""Joins this process's stdin, and its terminal, to a container's."""

import os
import re
import shutil
import signal
import stat
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gpuyard.driver.channel import Channel
from gpuyard.model.spec import Window


def window() -> Window:
    with suppress(OSError):
        columns, rows = os.get_terminal_size(0)
        if rows and columns:
            return rows, columns
    columns, rows = shutil.get_terminal_size()
    return rows, columns


def term() -> str:
    name = os.environ.get("TERM", "")
    return name if re.fullmatch(r"(?a)\w[\w.+-]{0,60}", name) else "xterm"


def stdin_has_data() -> bool:
    """A pipe or a file, as against a terminal or /dev/null."""
    with suppress(OSError):
        return not stat.S_ISCHR(os.fstat(0).st_mode)
    return False


def feed(channel: Channel) -> None:
    threading.Thread(target=channel.copy_from, args=(0,), daemon=True).start()


@contextmanager
def raw(channel: Channel) -> Iterator[None]:
    """Every key, Ctrl-C too, is then for the terminal at the other end to interpret."""
    if not sys.stdin.isatty():
        yield
        return
    import termios
    import tty

    def resized(*_: object) -> None:
        threading.Thread(target=lambda: channel.resize(window()), daemon=True).start()

    before = termios.tcgetattr(0)
    signal.signal(signal.SIGWINCH, resized)
    tty.setraw(0, termios.TCSANOW)
    resized()
    try:
        yield
    finally:
        with suppress(termios.error):
            termios.tcsetattr(0, termios.TCSADRAIN, before)
