"""Builds an entry of the cache once, however many containers want it at the same time."""

import fcntl
import json
import os
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from .plan import READY

REMEMBER_FAILURE_S = 60
"""A service tries a failed build again after this long, since an index may have been down."""
MAX_OUTPUT_BYTES = 64 << 10


class Command(NamedTuple):
    argv: list[str]
    env: dict[str, str]


class BuildFailed(Exception):
    """The text is what the failing tool printed."""


def run(command: Command, cwd: str = "/") -> str:
    """Returns what the command wrote to stdout.

    The output goes to files in memory, because Podman leaves a process that would hold a pipe open.
    """
    with open(os.memfd_create("out"), "w+b") as out, open(os.memfd_create("err"), "w+b") as err:
        try:
            code = subprocess.call(
                command.argv,
                env=command.env,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
            )
        except OSError as error:
            raise BuildFailed(f"cannot run {command.argv[0]}: {error.strerror}") from None
        wanted = err if code else out
        wanted.seek(max(0, wanted.seek(0, os.SEEK_END) - MAX_OUTPUT_BYTES))
        text = wanted.read().decode(errors="replace").strip()
    if code:
        raise BuildFailed(text or f"{command.argv[0]} exited with code {code}")
    return text


def tool(*argv: str) -> Command:
    return Command(list(argv), {"PATH": os.defpath})


def remove(path: str) -> None:
    """Deletes a tree as far as it can. An image may hold folders that their owner cannot write."""
    if os.path.lexists(path):
        for argv in (("chmod", "-Rf", "u+rwX"), ("rm", "-rf", "--one-file-system")):
            with suppress(BuildFailed):
                run(tool(*argv, path))


def write(path: str, text: str) -> None:
    with open(path, "w", encoding="utf-8", errors="surrogateescape") as file:
        file.write(text)


def is_ready(entry: str) -> bool:
    return os.path.exists(f"{entry}/{READY}")


def build_once(entry: str, submission: str, build: Callable[[str], None]) -> None:
    """Calls `build` with an empty folder, unless another container finishes the entry first."""
    with open(f"{entry}/lock", "wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if is_ready(entry):
            return
        _raise_recent_failure(entry, submission)
        for name in set(os.listdir(entry)) - {"lock"}:
            remove(f"{entry}/{name}")
        # The name is new each time, since the tools of a killed build may not be dead yet.
        os.mkdir(folder := f"{entry}/{os.urandom(4).hex()}")
        try:
            build(folder)
        except BuildFailed as error:
            remove(folder)
            with suppress(OSError):
                write(f"{entry}/failed", json.dumps([submission, time.time(), str(error)]))
            raise
        run(tool("sync", "--file-system", folder))  # A power cut must not leave half of a build.
        os.symlink(os.path.basename(folder), f"{entry}/{READY}")


def _raise_recent_failure(entry: str, submission: str) -> None:
    with suppress(OSError, ValueError), open(f"{entry}/failed", "rb") as file:
        failed_for, at, output = json.load(file)
        if failed_for == submission and abs(time.time() - at) < REMEMBER_FAILURE_S:
            raise BuildFailed(output)
