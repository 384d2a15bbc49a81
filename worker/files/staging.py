"""Gives a container its own version of a shipped file or folder, without copying what is large.

An application's *staged copy* is the source for all of its containers on a worker. Each file is
cloned from it where the file system has reflinks. Elsewhere small files are copied and the rest are
hard-linked. A job can change a linked file, so a *manifest* records how the staged copy should
look, and one that differs from it is not used again.
"""

import fcntl
import os
import shutil
import stat
import time
from pathlib import Path

import msgspec
from msgspec import Struct

from gpuyard.driver.host import tree

SMALL_BYTES = 4 << 20
"""A larger file is linked rather than copied."""
COPIED_BYTES, COPIED_FILES = 32 << 20, 1000
"""The most that one container copies of one shipped file, folder or archive."""
MAX_LINKS = 30_000
"""File systems limit the links to one file, so a long array gets a fresh copy now and then."""
FICLONE = 0x40049409


class Member(Struct, array_like=True):
    path: bytes  # The suffix after the staged copy's path. It is empty, or starts with a slash.
    mode: int
    size: int
    mtime_ns: int


Manifest = list[Member]


def seal(staged: Path, writable: bool) -> Manifest:
    """Prepares a new staged copy for being linked to, and describes it."""
    paths = [bytes(staged), *map(os.fsencode, tree.walk(staged) if staged.is_dir() else ())]
    # File times are coarse, so recent ones are set back. Otherwise an edit might not change them.
    earlier_s = int(time.time()) - 2
    for path in paths:
        if stat.S_ISREG((found := os.lstat(path)).st_mode):
            if not writable:
                os.chmod(path, found.st_mode & 0o555)
            if earlier_s < found.st_mtime < earlier_s + 4:
                os.utime(path, (earlier_s, earlier_s))
    return [
        Member(path.removeprefix(paths[0]), found.st_mode, found.st_size, found.st_mtime_ns)
        for path, found in zip(paths, map(os.lstat, paths), strict=True)
    ]


def save(manifest: Manifest, staged: Path) -> None:
    manifest_path(staged).write_bytes(msgspec.msgpack.encode(manifest))


def manifest_path(staged: Path) -> Path:
    return staged.with_name(f"{staged.name}.manifest")


def verified(staged: Path) -> Manifest | None:
    """Returns the manifest, or None if it is missing or the staged copy no longer matches it."""
    try:
        manifest = msgspec.msgpack.decode(manifest_path(staged).read_bytes(), type=Manifest)
        for member in manifest:
            found = os.lstat(bytes(staged) + member.path)
            now = Member(member.path, found.st_mode, found.st_size, found.st_mtime_ns)
            if stat.S_ISREG(member.mode) and (now != member or found.st_nlink > MAX_LINKS):
                return None
    except (OSError, msgspec.DecodeError):
        return None
    return manifest


def place(staged: Path, manifest: Manifest, target: Path, may_link: bool) -> None:
    """Makes `target` look like the staged copy. What is cloned or copied is always writable."""
    linked = _to_link(manifest) if may_link else set()
    can_clone = True
    for member in manifest:
        source, path = bytes(staged) + member.path, bytes(target) + member.path
        if stat.S_ISDIR(member.mode):
            os.makedirs(path, exist_ok=True)
        elif stat.S_ISLNK(member.mode):
            os.symlink(os.readlink(source), path)
        else:
            can_clone = can_clone and clone(source, path)
            if not can_clone and member.path in linked:
                os.link(source, path)
                continue
            if not can_clone:
                shutil.copyfile(source, path)
            os.chmod(path, stat.S_IMODE(member.mode) | stat.S_IWUSR)
            os.utime(path, ns=(member.mtime_ns, member.mtime_ns))  # This keeps .pyc files valid.


def clone(source: bytes, target: bytes) -> bool:
    """Makes a copy that shares its blocks until either is written to, if the file system can."""
    with open(source, "rb") as original, open(target, "xb") as copy:
        try:
            fcntl.ioctl(copy, FICLONE, original.fileno())
        except OSError:
            os.unlink(target)
            return False
    return True


def _to_link(manifest: Manifest) -> set[bytes]:
    """Picks the files to link. Files near the top are copied first, as jobs often edit those."""
    files = [member for member in manifest if stat.S_ISREG(member.mode)]
    linked, bytes_left, files_left = set(), COPIED_BYTES, COPIED_FILES
    for file in sorted(files, key=lambda file: (file.path.count(b"/"), file.size)):
        if files_left and file.size <= min(SMALL_BYTES, bytes_left):
            bytes_left, files_left = bytes_left - file.size, files_left - 1
        else:
            linked.add(file.path)
    return linked
