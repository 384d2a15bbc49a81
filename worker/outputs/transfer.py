"""Describes one transfer of a folder, and runs it in a child process."""

import select
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

from msgspec import DecodeError, Struct, msgpack

from ..files.work_folder import OutputFolder

PROGRAM = (sys.executable, "-P", "-m", "gpuyard.worker.outputs")


class Transfer(Struct, frozen=True):
    # A "sync" is for a running container, and a "final" one for a container that has ended.
    kind: Literal["restore", "sync", "final", "copy"]
    folder: OutputFolder
    state_file: bytes | None  # It holds what the master has, so that only changes are read.
    url: str
    token: str
    index: int | None = None


class Result(Struct, frozen=True):
    problem: str | None = None
    try_again: bool = False


def run(transfer: Transfer, is_cancelled: Callable[[], bool] = bool) -> Result:
    """Blocks until the transfer ends. The child exits when its stdin closes with the daemon."""
    data, pipe = msgpack.encode(transfer).hex().encode(), subprocess.PIPE
    with subprocess.Popen(PROGRAM, stdin=pipe, stdout=pipe, bufsize=0, process_group=0) as child:
        assert child.stdin and child.stdout
        with suppress(BrokenPipeError):
            child.stdin.write(data + b"\n")
        watch = select.poll()
        watch.register(child.stdout)
        while not watch.poll(200):
            if is_cancelled():
                child.kill()
        try:
            return msgpack.decode(child.stdout.read(), type=Result)
        except DecodeError:
            return Result("the worker's copying process died; the worker's log has more", True)
