"""Makes temporary folders that do not pile up when their owners are killed."""

import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PREFIX = "gpuyard-scratch-"
ABANDONED_AFTER_S = 600


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yields a new folder, locked while in use. Old folders that nobody has locked are removed."""
    for old in Path(tempfile.gettempdir()).glob(f"{PREFIX}*"):
        with suppress(OSError):
            found = old.lstat()
            if found.st_uid == os.getuid() and time.time() - found.st_mtime > ABANDONED_AFTER_S:
                with _locked(old):
                    shutil.rmtree(old)
    folder = Path(tempfile.mkdtemp(prefix=PREFIX))
    try:
        with _locked(folder):
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
