"""A worker's folder, which is what makes it the same worker after a restart.

    NAME@HOST/CLUSTER/
        instance            who this worker is
        machine.json        whose folder it is
        origin.json         where that identity was last used, by which a copy is recognised
        records/42-3        a container whose end the master has not acknowledged
        keepers/            their sockets
        cache/              shipped files, by hash
        apps/42/files/      those files, copied or unpacked for one application
        apps/42/3/          stdout, stderr, exit.json, resources.json and work/

A container that runs as another account gets its last two, and its files, in a folder that it can
reach: NAME@HOST.jobs/CLUSTER/, or one in /var/tmp if that is out of its reach too.

The host name may change. The folder is then found by its mark; see `wire/machine.py`.

Records are not flushed. They must survive the daemon, not the machine: after a reboot the master
treats whatever goes unreported as lost.
"""

import fcntl
import functools
import hashlib
import itertools
import logging
import os
import re
import shutil
import socket
import stat
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from gpuyard.model.errors import GpuyardError
from gpuyard.model.spec import Serving
from gpuyard.model.states import Allocation, ContainerId
from gpuyard.model.text import escaped
from gpuyard.wire.home import private_folder
from gpuyard.wire.machine import Machine, mark_as_own, this_machine, under_earlier_host_names

from .logs import EXIT_FILE, read_small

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


class _Origin(Struct, frozen=True):
    path: bytes
    machine: Machine


def _default_name(host: str) -> str:
    return re.sub(r"^\W|[^\w.-]", "_", host, flags=re.ASCII) or "worker"


def _candidates(base: Path, name: str | None, cluster_id: str) -> Iterator[Path]:
    """The folders that this worker might have, the likeliest first."""

    def wanted(found: str, host: str) -> object:
        return (
            found == name
            if name
            else re.fullmatch(rf"{re.escape(_default_name(host))}(-\d+)?", found)
        )

    host = socket.gethostname()
    usual = base / f"{name or _default_name(host)}@{host}"
    earlier = under_earlier_host_names(base, wanted, Machine.is_surely_same, cluster_id)
    yield from (top for top in earlier if any((top / cluster_id).glob("records/*")))
    yield from [usual, *earlier] if (usual / cluster_id).is_dir() else [*earlier, usual]
    if name:
        raise GpuyardError(
            f"a worker named {name} is already running from {usual}. "
            "Stop it, or give this one another --name"
        )
    yield from (base / f"{_default_name(host)}-{n}@{host}" for n in itertools.count(2))


def _key_of(top: Path, name: str | None) -> str:
    """What stays the same when the folder is wiped, even if the host has been renamed too.

    Two workers with one key can see each other's processes, so one can find the other's jobs.
    """
    own, _, host = top.name.rpartition("@")
    place = top.with_name(name or "*" + own.removeprefix(_default_name(host)))
    return escaped(f"{place} {this_machine().installation} {this_machine().pid_namespace}")


class WorkFolder:
    def __init__(self, base: Path, name: str | None, cluster_id: str) -> None:
        """Without a name it has the host's, or HOST-2 and so on if a running worker has that."""
        for top in _candidates(base.absolute(), name, cluster_id):
            self.top, self.name = top, top.name.rpartition("@")[0]
            self.path = private_folder(top) / cluster_id
            self._records = private_folder(self.path / "records")
            self._identity = os.open(self.path / "instance", os.O_CREAT | os.O_RDWR, 0o600)
            try:
                fcntl.flock(
                    self._identity, fcntl.LOCK_EX | fcntl.LOCK_NB
                )  # until this process ends
                break
            except BlockingIOError:
                os.close(self._identity)
        self.key = _key_of(self.top, name)
        self._writing = threading.Lock()
        self.cleaning = threading.Lock()
        """Held while the cleaner moves folders away. A launch waits for it."""
        self._apps = self.path / "apps"
        self.instance = os.read(self._identity, 32).decode(errors="replace")
        if self.instance and (original := self._copied_from()):
            log.warning("%s is a copy of %s, so this is a new worker", self.path, original)
            self.instance = ""
        if not self.instance:
            self.take_new_identity()
        mark_as_own(self.path)
        with suppress(OSError):  # On a full disk, the next start does it.
            origin = _Origin(bytes(self.path), this_machine())
            (self.path / "origin.new").write_bytes(msgspec.json.encode(origin))
            (self.path / "origin.new").replace(self.path / "origin.json")

    def _copied_from(self) -> str | None:
        """A folder that was moved is still the same worker, and one that was copied is not."""
        with suppress(OSError, msgspec.DecodeError):
            origin = msgspec.json.decode((self.path / "origin.json").read_bytes(), type=_Origin)
            here, there = this_machine(), origin.machine
            if here.boot_id != there.boot_id and here.could_be_cloned_from(there):
                return "another machine's folder"
            other = Path(os.fsdecode(origin.path), "instance")
            if not other.samefile(self.path / "instance") and other.read_text() == self.instance:
                return str(other.parent)
        return None

    def take_new_identity(self) -> None:
        """The records go first, since they describe the containers of the earlier identity."""
        for record in list(self._records.iterdir()):
            record.replace(self.path / f"earlier-{record.name}")
        self.instance = os.urandom(16).hex()
        os.pwrite(self._identity, self.instance.encode(), 0)
        os.fsync(self._identity)

    @functools.cached_property
    def _lent(self) -> Path:
        if open_to_all(self.top.parent):
            return self.top.with_name(f"{self.top.name}.jobs") / self.path.name
        digest = hashlib.sha256(self.instance.encode()).hexdigest()
        return Path(f"/var/tmp/gpuyard-jobs-{digest[:16]}")

    def close(self) -> None:
        os.close(self._identity)

    def container(self, container_id: str, lent: bool = False) -> Path:
        return (self._lent if lent else self._apps).joinpath(*container_id.split("-"))

    def make_way_for(self, container_id: str) -> None:
        """A master that was restored from a backup may give out an id that has run here before."""
        with self.cleaning:
            if (self.container(container_id) / EXIT_FILE).exists():
                self.set_aside(self.container(container_id))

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
        """Of a launch that a killed daemon had begun. The cleaner deletes it."""
        if os.path.lexists(leftover):
            top = self._lent if leftover.is_relative_to(self._lent) else self._apps
            leftover.rename(top / f"trash-{os.urandom(8).hex()}")

    def app_folders(self) -> list[Path]:
        return [folder for folder in (self._lent, self._apps) if _ours(folder)]

    def shortage(self, margin: int = 1) -> str | None:
        for disk in map(shutil.disk_usage, [self.path, *self.app_folders()]):
            if disk.free < margin * min(LEAST_FREE_BYTES, disk.total // 20):
                return "its work folder is short of space"
        return None

    def fault(self) -> str | None:
        """Why nothing can be written here, if that is so."""
        self._restore()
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

    def _restore(self) -> None:
        """If the folder was deleted under the running daemon, it is made again as it was."""
        if not (self.path / "instance").exists():
            private_folder(self.top)
            private_folder(self._records)
            identity = os.open(self.path / "instance", os.O_CREAT | os.O_RDWR, 0o600)
            os.dup2(identity, self._identity, inheritable=False)
            os.close(identity)
            fcntl.flock(self._identity, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.pwrite(self._identity, self.instance.encode(), 0)
            mark_as_own(self.path)

    def write(self, record: Record) -> None:
        with self._writing:
            self._records.mkdir(0o700, exist_ok=True)
            scratch = self.path / "record.new"
            scratch.write_bytes(msgspec.json.encode(record))
            scratch.replace(self._records / record.id)

    def forget(self, container_id: str) -> None:
        (self._records / container_id).unlink(missing_ok=True)
        with suppress(OSError):
            os.utime(self.container(container_id))  # the cleaner counts from now

    def records(self) -> list[Record]:
        found = []
        for path in sorted(self._records.iterdir()):
            try:
                record = msgspec.json.decode(read_small(path), type=Record)
            except (OSError, msgspec.DecodeError) as error:
                kept = path.replace(self.path / f"damaged-{path.name}")
                log.error(
                    "the record of container %s is damaged (%s): see %s", path.name, error, kept
                )
                continue
            if record.format > FORMAT:
                raise GpuyardError(f"{path} was written by a newer gpuyard; upgrade this one")
            found.append(record)
        return found
