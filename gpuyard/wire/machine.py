"""Identifies this machine without relying on its host name, and finds the folders that it owns.

Daemons keep their state in folders called NAME@HOST, so that machines which share a home do not
collide. DHCP and cloud images change host names, so each folder also records its owner's identity.
"""

import functools
import glob
import hashlib
import os
import re
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from .address import boot_id

MARK = "machine.json"

_NETWORK_FILE_SYSTEMS = re.compile(
    r"nfs|cifs|smb|afs|ceph|lustre|gpfs|beegfs|panfs|wekafs|9p"
    r"|fuse\.(sshfs|glusterfs|ceph|juicefs|gcsfuse|s3fs)"
)


class Machine(Struct, frozen=True):
    """Hashes of the installation's id, and of the serial numbers that a cloned VM does not keep."""

    installation: str
    hardware: frozenset[str]
    boot_id: str = ""
    pid_namespace: int = 0

    def is_same(self, other: "Machine") -> bool:
        """One shared hardware id is enough, because a network card may be added or replaced."""
        unknown = not (self.hardware and other.hardware)
        alike = unknown or not self.hardware.isdisjoint(other.hardware)
        return self.installation == other.installation and alike

    def is_surely_same(self, other: "Machine") -> bool:
        """A stricter `is_same`.

        Containers made from one image have the same installation id, and their hardware is either
        the same or not visible, so `is_same` cannot tell them apart.
        """
        if self.boot_id == other.boot_id:
            return self.is_same(other) and self.pid_namespace == other.pid_namespace
        return self.is_same(other) and bool(self.hardware and other.hardware)

    def could_be_cloned_from(self, other: "Machine") -> bool:
        """Compares hardware if it can, because a diskless machine gets a new id at each boot."""
        if self.hardware and other.hardware:
            return self.hardware.isdisjoint(other.hardware)
        return self.installation != other.installation


def _hash_of(path: str) -> str:
    with suppress(OSError), open(path, "rb") as file:
        return hashlib.sha256(b"gpuyard " + file.read(4096).strip()).hexdigest()[:16]
    return ""


@functools.cache
def this_machine() -> Machine:
    cards = (f"{os.path.dirname(card)}/address" for card in glob.glob("/sys/class/net/*/device"))
    hardware = map(_hash_of, ["/sys/class/dmi/id/product_uuid", *cards])
    namespace = os.stat("/proc/self/ns/pid").st_ino if boot_id() else 0
    installation = _hash_of("/etc/machine-id")
    return Machine(installation, frozenset(filter(None, hardware)), boot_id(), namespace)


def network_file_system(path: Path) -> str | None:
    """The type of the file system under `path`, if it is a network one."""
    import psutil

    real = path.resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if real.is_relative_to(m.mountpoint)]
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return nearest.fstype if nearest and _NETWORK_FILE_SYSTEMS.match(nearest.fstype) else None


def owner_of(folder: Path) -> Machine | None:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode((folder / MARK).read_bytes(), type=Machine)
    return None


def mark_as_own(folder: Path) -> None:
    if owner_of(folder) != this_machine():
        with suppress(OSError):  # If the disk is full, the next start writes the mark.
            (folder / MARK).write_bytes(msgspec.json.encode(this_machine()))


def under_earlier_host_names(
    base: Path,
    wanted: Callable[[str, str], object],
    same: Callable[[Machine, Machine], bool],
    inside: str = "",
) -> list[Path]:
    """Returns the folders in `base` that this machine made while it had another host name.

    `wanted` is given a folder's NAME and HOST, and the mark is in its subfolder `inside`. Release
    0.1.0 left no marks, so its folders count if they are on a local disk and all from one host.
    """
    marked, unmarked = [], dict[str, list[Path]]()
    for folder in sorted(base.glob("*@*")):
        name, _, host = folder.name.rpartition("@")
        if host == socket.gethostname() or host.endswith(".jobs") or not wanted(name, host):
            continue
        if not (folder / inside).is_dir():
            continue
        if (owner := owner_of(folder / inside)) is None:
            unmarked.setdefault(host, []).append(folder)
        elif same(owner, this_machine()):
            marked.append(folder)
    if not marked and len(unmarked) == 1 and not network_file_system(base):
        return unmarked.popitem()[1]
    return marked
