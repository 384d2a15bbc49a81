"""Brings shipped files from the master to a container's folder. Runs in threads, off the loop.

A file is fetched once per worker, and copied or unpacked once per application, whose containers
then share it by hard links. So no application can alter what another gets from the cache.
"""

import hashlib
import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from weakref import WeakValueDictionary

from gpuyard.model.errors import GpuyardError
from gpuyard.model.spec import Shipped
from gpuyard.wire.home import Contact
from gpuyard.wire.requests import CHUNK_BYTES, FileData, GetFile
from gpuyard.wire.session import FOREVER, Session, expect
from gpuyard.worker import archives

WINDOW = 8


class Cancelled(Exception):
    pass


class Cache:
    def __init__(self, folder: Path, contact: Contact, unpack_limit_mib: int) -> None:
        folder.mkdir(exist_ok=True)
        self._folder, self._contact, self._unpack_limit_mib = folder, contact, unpack_limit_mib
        self._guard = threading.Lock()
        self._locks: WeakValueDictionary[Path, threading.Semaphore] = WeakValueDictionary()

    def provide(
        self, file: Shipped, app_folder: Path, work: Path, cancelled: threading.Event
    ) -> None:
        form = "unpacked" if file.unpack else "executable" if file.executable else "plain"
        staged = app_folder / "files" / f"{file.digest}.{form}"
        with self._making(staged) as scratch:
            if scratch:
                cached = self._fetch(file, int(app_folder.name), cancelled)
                if file.unpack:
                    archives.unpack(cached, scratch, self._unpack_limit_mib)
                else:
                    shutil.copyfile(cached, scratch)
                    scratch.chmod(0o755 if file.executable else 0o644)
        target = work / os.fsdecode(file.name)
        if file.spread:  # the working folder itself, where each container must be free to write
            if any(work.iterdir()):  # a link in there could lead the copy anywhere
                raise GpuyardError("only one folder can be the working folder")
            shutil.copytree(staged, work, symlinks=True, dirs_exist_ok=True)
            return
        _remove(target)  # named files win over those of an uploaded folder
        if file.unpack:
            shutil.copytree(staged, target, symlinks=True, copy_function=os.link)
        else:
            os.link(staged, target)

    @contextmanager
    def _making(self, path: Path) -> Iterator[Path | None]:
        """Yields a scratch path that becomes `path` on success, or None if it is there already."""
        with self._guard:
            lock = self._locks.setdefault(path, threading.Semaphore())
        with lock:
            if path.exists():
                yield None
                return
            path.parent.mkdir(exist_ok=True)
            scratch = path.with_name(f"{path.name}.part")
            _remove(scratch)
            try:
                yield scratch
                scratch.rename(path)
            finally:
                _remove(scratch)

    def _fetch(self, file: Shipped, app: int, cancelled: threading.Event) -> Path:
        path = self._folder / file.digest
        with self._making(path) as scratch:
            if scratch:
                digest = hashlib.sha256()
                with open(scratch, "wb") as out:
                    for chunk in self._chunks(file, app, cancelled):
                        digest.update(chunk)
                        out.write(chunk)
                    out.flush()
                    os.fsync(out.fileno())  # the cache is trusted from now on, power cuts included
                if digest.hexdigest() != file.digest:
                    raise GpuyardError("the master's copy of it is damaged")
        os.utime(path)  # for the janitor
        return path

    def _chunks(self, file: Shipped, app: int, cancelled: threading.Event) -> Iterator[bytes]:
        """On a connection of its own, so that heartbeats never queue behind a large file."""
        with closing(Session(self._contact, known_good=True)) as session:
            session.patience_s = FOREVER
            asked = 0
            for offset in range(0, file.size, CHUNK_BYTES):
                while asked < min(file.size, offset + WINDOW * CHUNK_BYTES):
                    session.post(GetFile(app, file.digest, asked))
                    asked += CHUNK_BYTES
                answer = None
                while answer is None:
                    if cancelled.is_set():
                        raise Cancelled
                    answer = session.take(timeout_s=0.5)
                yield expect(answer[1], FileData).data  # replies come in the order asked


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
