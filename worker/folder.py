"""A worker's folder, which is what makes it the same worker after a restart.

    NAME@HOST/CLUSTER/
        instance            who this worker is
        records/42-3        a container whose end the master has not acknowledged
        keepers/            their sockets
        cache/              shipped files, by hash
        apps/42/files/      those files, copied or unpacked for one application
        apps/42/3/          stdout, stderr, exit.json, resources.json and work/

A container that runs as another account gets its last two, and its files, in a folder that it can
reach: NAME@HOST.jobs/CLUSTER/, or one in /var/tmp if that is out of its reach too.

Records are not flushed. They must survive the daemon, not the machine: after a reboot the master
treats whatever goes unreported as lost.
"""

import fcntl
import hashlib
import itertools
import logging
import os
import shutil
import socket
import stat
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from gpuyard.model.errors import GpuyardError
from gpuyard.model.spec import Serving
from gpuyard.model.states import Allocation, ContainerId
from gpuyard.wire.home import private_folder

log = logging.getLogger(__name__)

FORMAT = 1
LEAST_FREE_BYTES = 256 << 20  # or a twentieth of a small volume


class Record(Struct, frozen=True):
    """Enough to find a container again. Its command and environment are never written here."""

    format: int
    id: ContainerId
    allocation: Allocation
    boot_id: str
    tag: int
    keeper: str | None  # None: a reservation for a client-mode driver
    lease_s: float | None = None
    serving: Serving | None = None
    port: int | None = None
    uid: int | None = None  # if not the worker's
    cpus: tuple[int, ...] = ()


def open_to_all(path: Path) -> bool:
    """Whether any account could follow this path."""
    real = path.resolve()
    return all(
        each.stat().st_mode & stat.S_IXOTH for each in (real, *real.parents) if each.is_dir()
    )


def _ours(folder: Path) -> bool:
    with suppress(OSError):
        found = folder.lstat()
        return stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid()
    return False


class WorkFolder:
    def __init__(self, base: Path, name: str, numbered: bool, cluster_id: str) -> None:
        """With `numbered`, a name that a running worker has taken becomes NAME-2, and so on."""
        for number in itertools.count(1):
            self.name = name if number == 1 else f"{name}-{number}"
            self.top = base.absolute() / f"{self.name}@{socket.gethostname()}"
            self.path = private_folder(self.top) / cluster_id
            self._records = private_folder(self.path / "records")
            self._identity = identity = os.open(
                self.path / "instance", os.O_CREAT | os.O_RDWR, 0o600
            )
            try:
                fcntl.flock(identity, fcntl.LOCK_EX | fcntl.LOCK_NB)  # held until this process ends
                break
            except BlockingIOError:
                os.close(identity)
                if not numbered:
                    raise GpuyardError(
                        f"a worker named {name} is already running from {self.top}. "
                        "Stop it, or give this one another --name"
                    ) from None
        self.instance = os.read(identity, 32).decode(errors="replace")
        if not self.instance:
            self.instance = os.urandom(16).hex()
            os.write(identity, self.instance.encode())
            os.fsync(identity)
        self._apps = self.path / "apps"
        self._lent = Path(
            f"/var/tmp/gpuyard-jobs-{hashlib.sha256(self.instance.encode()).hexdigest()[:16]}"
        )
        if open_to_all(self.top.parent):
            self._lent = self.top.with_name(f"{self.top.name}.jobs") / cluster_id

    def close(self) -> None:
        os.close(self._identity)

    def container(self, container_id: str, lent: bool = False) -> Path:
        return (self._lent if lent else self._apps).joinpath(*container_id.split("-"))

    def lend(self, container_id: str) -> None:
        """Makes a folder that only root can enter as yet, on a path that anyone can follow."""
        own = self.container(container_id, lent=True)
        above = [self._lent.parent] if self._lent.name == self.path.name else []
        for folder in (*above, self._lent, own.parent):
            folder.mkdir(0o700, exist_ok=True)
            if not _ours(folder):
                raise GpuyardError(f"{folder} is not a folder of root's; remove it")
            folder.chmod(0o711)
        (own.parent / "files").mkdir(0o700, exist_ok=True)
        self.set_aside(own)
        own.mkdir(0o700)

    def set_aside(self, leftover: Path) -> None:
        """Of a launch that a killed daemon had begun. The janitor deletes it."""
        if os.path.lexists(leftover):
            top = self._lent if leftover.is_relative_to(self._lent) else self._apps
            leftover.rename(top / f"trash-{os.urandom(8).hex()}")

    def app_folders(self) -> list[Path]:
        return [folder for folder in (self._lent, self._apps) if _ours(folder)]

    def shortage(self) -> str | None:
        for disk in map(shutil.disk_usage, [self.path, *self.app_folders()]):
            if disk.free < min(LEAST_FREE_BYTES, disk.total // 20):
                return "its work folder is short of space"
        return None

    def fault(self) -> str | None:
        """Why nothing can be written here, if that is so."""
        if short := self.shortage():
            return short
        trial = self.path / "trial"
        try:
            trial.write_bytes(bytes(1 << 20))
        except OSError as error:
            return f"cannot write to its work folder: {error.strerror}"
        finally:
            with suppress(OSError):
                trial.unlink()
        return None

    def write(self, record: Record) -> None:
        scratch = self.path / "record.new"
        scratch.write_bytes(msgspec.json.encode(record))
        scratch.replace(self._records / record.id)

    def forget(self, container_id: str) -> None:
        (self._records / container_id).unlink(missing_ok=True)
        with suppress(OSError):
            os.utime(self.container(container_id))  # the janitor counts from now

    def records(self) -> list[Record]:
        found = []
        for path in sorted(self._records.iterdir()):
            try:
                record = msgspec.json.decode(path.read_bytes(), type=Record)
            except msgspec.DecodeError as error:
                kept = path.replace(self.path / f"damaged-{path.name}")
                log.error(
                    "the record of container %s is damaged (%s): see %s", path.name, error, kept
                )
                continue
            if record.format > FORMAT:
                raise GpuyardError(f"{path} was written by a newer gpuyard; upgrade this one")
            found.append(record)
        return found
