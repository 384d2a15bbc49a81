"""Brings shipped files from the master to a container's folder. Runs in threads, off the loop.

A file is fetched once per worker, and copied or unpacked once per application. Containers get their
files from that staged copy (see staging.py), so no job can alter what is in the cache.
"""

import hashlib
import os
import shutil
import subprocess
import threading
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from weakref import WeakValueDictionary

from gpuyard.model.errors import GpuyardError
from gpuyard.model.spec import Shipped
from gpuyard.wire.home import Contact
from gpuyard.wire.messages.control import Launch
from gpuyard.wire.messages.limits import CHUNK_BYTES
from gpuyard.wire.messages.replies import FileData
from gpuyard.wire.messages.requests import GetFile
from gpuyard.wire.session import FOREVER, Session, expect

from . import archives, staging

WINDOW = 8
MAX_FETCHES, MAX_COPIES = 4, 8
"""How many run at once. Each holds several file descriptors, of which a worker may have few."""


class Cancelled(Exception):
    pass


def is_alone(launch: Launch, running: Iterable[str]) -> bool:
    """What to tell `Cache.provide`, given the ids of the other containers on this worker."""
    entry, app = launch.program and launch.program.entry, launch.id.partition("-")[0]
    if launch.place.index is not None or launch.serving or (entry and entry.role == "executor"):
        return False
    return not any(container.startswith(f"{app}-") for container in running)


class Cache:
    def __init__(self, folder: Path, contact: Contact, unpack_limit_mib: int) -> None:
        folder.mkdir(exist_ok=True)
        self._folder, self._contact, self._unpack_limit_mib = folder, contact, unpack_limit_mib
        self._guard = threading.Lock()
        self._locks: WeakValueDictionary[Path, threading.Semaphore] = WeakValueDictionary()
        self._fetches = threading.Semaphore(MAX_FETCHES)
        self._copies = threading.Semaphore(MAX_COPIES)

    def provide(
        self,
        file: Shipped,
        app_folder: Path,
        work: Path,
        cancelled: threading.Event,
        alone: bool = False,
    ) -> None:
        """Puts a shipped file, folder or archive into a container's folder `work`.

        A container is `alone` if no other of its application that is also called so can run on this
        worker at the same time. It may then write even to the files that are linked, not copied.
        """
        form = "unpacked" if file.unpack else "executable" if file.executable else "plain"
        staged = app_folder / "files" / f"{file.digest}.{form}.{'own' if alone else 'shared'}"
        with _holding(self._lock(staged), cancelled):
            if (manifest := staging.verified(staged)) is None:
                cached = self._fetch(file, int(app_folder.name), cancelled)
                with _holding(self._copies, cancelled):
                    manifest = self._stage(file, cached, staged, alone)
            with _holding(self._copies, cancelled):
                if file.spread:  # it becomes the working folder, where a job writes freely
                    if any(work.iterdir()):  # a link in there could lead the copy anywhere
                        raise GpuyardError("only one folder can be the working folder")
                    staging.place(staged, manifest, work, may_link=False)
                else:
                    target = work / os.fsdecode(file.name)
                    _remove(target)  # named files win over those of an uploaded folder
                    staging.place(staged, manifest, target, may_link=True)

    def _lock(self, path: Path) -> threading.Semaphore:
        with self._guard:
            return self._locks.setdefault(path, threading.Semaphore())

    def _stage(self, file: Shipped, cached: Path, staged: Path, writable: bool) -> staging.Manifest:
        """Containers that have links to an earlier staged copy keep those files."""
        _remove(staging.manifest_path(staged))
        _remove(staged)
        with _making(staged) as scratch:
            if file.unpack:
                archives.unpack(cached, scratch, self._unpack_limit_mib)
            else:
                if not staging.clone(bytes(cached), bytes(scratch)):
                    shutil.copyfile(cached, scratch)
                scratch.chmod(0o755 if file.executable else 0o644)
            manifest = staging.seal(scratch, writable)
        staging.save(manifest, staged)
        return manifest

    def _fetch(self, file: Shipped, app: int, cancelled: threading.Event) -> Path:
        path = self._folder / file.digest
        with _holding(self._lock(path), cancelled):
            if not path.exists():
                with _holding(self._fetches, cancelled), _making(path) as scratch:
                    self._download(file, app, scratch, cancelled)
        os.utime(path)  # for the cleaner
        return path

    def _download(self, file: Shipped, app: int, path: Path, cancelled: threading.Event) -> None:
        digest = hashlib.sha256()
        with open(path, "wb") as out:
            for chunk in self._chunks(file, app, cancelled):
                digest.update(chunk)
                out.write(chunk)
            out.flush()
            os.fsync(out.fileno())  # the cache is trusted from now on, power cuts included
        if digest.hexdigest() != file.digest:
            raise GpuyardError("the master's copy of it is damaged")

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


@contextmanager
def _holding(semaphore: threading.Semaphore, cancelled: threading.Event) -> Iterator[None]:
    """Waits for its turn, unless the container is stopped meanwhile."""
    while not semaphore.acquire(timeout=0.5):
        if cancelled.is_set():
            raise Cancelled
    try:
        yield
    finally:
        semaphore.release()


@contextmanager
def _making(path: Path) -> Iterator[Path]:
    """Yields a scratch path that becomes `path` on success."""
    path.parent.mkdir(exist_ok=True)
    scratch = path.with_name(f"{path.name}.part")
    _remove(scratch)
    try:
        yield scratch
        scratch.rename(path)
    finally:
        _remove(scratch)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():  # rm gets through any depth, as Python does not
        subprocess.run(["rm", "-rf", "--", path], stderr=subprocess.DEVNULL)
    else:
        path.unlink(missing_ok=True)
