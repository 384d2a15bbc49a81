"""The store in a folder: one SQLite file, and the shipped files beside it."""

import fcntl
import os
import shutil
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gpuyard.master.storage.database import Batch, Row, Shelf, StoreError
from gpuyard.model.errors import GpuyardError
from gpuyard.wire.home import network_file_system, private_folder
from gpuyard.wire.requests import CHUNK_BYTES

CHECKED_BYTES = 256 << 20
"""A larger file is not read through at the start, which would keep the cluster waiting."""
FLUSH_BYTES = 2 << 20
"""Flushing an upload as it goes keeps each flush, during which the master waits, short."""
_SETTINGS = (
    *("journal_mode=WAL", "synchronous=FULL", "secure_delete=ON"),
    # A full batch dirties a thousand pages, which by default would spill and checkpoint each time.
    *("cache_size=-32000", "wal_autocheckpoint=4000"),
)


class SQLite:
    def __init__(self, folder: Path, read_only: bool = False) -> None:
        if kind := network_file_system(folder):
            raise GpuyardError(
                f"{folder} is on a network file system ({kind}), where SQLite is not safe. "
                "Use a folder on this machine's own disk"
            )
        path, mark = folder / "state.db", folder / "lock"
        self.name = str(path)
        if read_only and not path.exists():
            raise GpuyardError(f"{folder} holds no master's state")
        self._lock = os.open(private_folder(folder) / mark.name, os.O_CREAT | os.O_RDWR, 0o600)
        self._db: sqlite3.Connection
        try:
            self.in_use = not _locked(self._lock)
            if self.in_use and not read_only:
                raise GpuyardError(
                    f"another master is using {folder}. Stop it, or use another --state"
                )
            if mark.stat().st_size and not (path.exists() and path.stat().st_size):
                raise self._damaged("it is missing or empty")
            self._connect(path)
        except BaseException:
            os.close(self._lock)
            raise
        self.shelf: Shelf = _Folder(private_folder(folder / "files"))

    def _connect(self, path: Path) -> None:
        os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
        try:
            self._db = sqlite3.connect(path, timeout=0)  # an outside writer must not stall us
            if path.stat().st_size < CHECKED_BYTES:
                (found,) = self._db.execute("PRAGMA quick_check(1)").fetchone()
                if found != "ok":
                    raise sqlite3.DatabaseError(found.rpartition("\n")[2])
            for setting in _SETTINGS:
                self._db.execute(f"PRAGMA {setting}")
        except sqlite3.Error as error:
            raise self._damaged(error) from None

    def _damaged(self, why: object) -> StoreError:
        return StoreError(
            f"cannot read the cluster's state in {self.name}: {why}. It was left as it is. "
            "Start from a backup, or give another --state to start an empty cluster"
        )

    def rows(self, query: str, *values: object) -> list[Row]:
        try:
            return self._db.execute(query, values).fetchall()
        except sqlite3.Error as error:
            raise self._damaged(error) from None

    def write(self, batch: Batch) -> None:
        try:
            with self._db:
                for statement, rows in batch:
                    self._db.executemany(statement, rows)
        except sqlite3.Error as error:
            raise StoreError(f"the master cannot save to {self.name}: {error}") from None

    def version(self) -> int:
        return int(self.rows("PRAGMA user_version")[0][0])

    def migrate(self, script: str, version: int) -> None:
        try:
            self._db.executescript(f"BEGIN; {script}; PRAGMA user_version={version}; COMMIT;")
        except sqlite3.Error as error:
            raise self._damaged(error) from None
        self.scrub()  # so that the file is not empty
        os.pwrite(self._lock, b"This folder holds a cluster's state.\n", 0)

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        self.rows("BEGIN")
        try:
            yield
        finally:
            self._db.rollback()

    def scrub(self) -> bool:
        with suppress(sqlite3.Error):
            return not self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
        return False

    def lead(self, url: str) -> bool:
        return True

    def standing(self) -> str:
        return "it leads"

    def masters(self) -> list[str]:
        return []

    def close(self) -> None:
        self._db.close()
        os.close(self._lock)


def _locked(descriptor: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


class _Folder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def size(self, user: str, digest: str) -> int | None:
        with suppress(OSError):
            found = (path := self._folder / user / digest).stat()
            if found.st_mtime < time.time() - 1:
                os.utime(path)
            return found.st_size
        return None

    def write(self, user: str, digest: str, offset: int, data: bytes, last: bool) -> None:
        part = self._folder / user / f"{digest}.part"
        try:
            part.parent.mkdir(exist_ok=True)
            with open(part, "ab" if offset else "wb") as file:
                file.write(data)
                if last or file.tell() % FLUSH_BYTES == 0:
                    file.flush()
                    os.fdatasync(file.fileno())
            if last:
                part.rename(part.with_name(digest))
                _flush_folder(part.parent)
                _flush_folder(self._folder)
        except OSError as error:
            raise StoreError(f"the master could not keep it: {error}") from None

    def read(self, user: str, digest: str, offset: int) -> bytes:
        try:
            with open(self._folder / user / digest, "rb") as file:
                file.seek(offset)
                return file.read(CHUNK_BYTES)
        except OSError as error:
            raise StoreError(f"the master cannot read its copy: {error.strerror}") from None

    def remove(self, user: str, digest: str) -> None:
        for name in (digest, f"{digest}.part"):
            with suppress(OSError):
                (self._folder / user / name).unlink()

    def listing(self) -> Iterator[tuple[str, str, int | None, float]]:
        for path in self._folder.glob("*/*"):
            with suppress(OSError):
                found = path.stat()
                yield (
                    path.parent.name,
                    path.stem,
                    None if path.suffix else found.st_size,
                    found.st_mtime,
                )

    def free_bytes(self) -> int:
        return shutil.disk_usage(self._folder).free


def _flush_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
