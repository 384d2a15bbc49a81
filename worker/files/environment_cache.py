"""Keeps each account's virtual environments and unpacked images, within one limit on their size.

    environments/UID/KEY/        one environment or image, which only that account can enter
    environments/UID/downloads/  that account's cache of packages

The worker owns the folders above the entries, so it never has to follow a path that a job made.
"""

import os
import subprocess
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from gpuyard.model.errors import GpuyardError

from ..environments.plan import READY
from .logs import read_small
from .work_folder import WorkFolder

DOWNLOADS = "downloads"
_IN_USE_FILE = "environments"  # In a container's log folder, this lists the entries that it uses.

Owner = tuple[int, int] | None
"""A user id and a group id. None means the worker's own account."""


def entry(folder: WorkFolder, owner: Owner, key: str) -> Path:
    uid = owner[0] if owner else os.geteuid()
    return folder.environments(lent=bool(owner)) / str(uid) / key


def is_ready(path: Path) -> bool:
    return os.path.lexists(path / READY)


def reserve(folder: WorkFolder, container_id: str, owner: Owner, entries: list[Path]) -> None:
    """Creates the entries if need be, and protects them from `trim` until the container ends."""
    folder.container(container_id).mkdir(parents=True, exist_ok=True)
    with folder.cleaning:
        for path in entries:
            for above in (path.parent.parent, path.parent):
                above.mkdir(exist_ok=True)
                above.chmod(0o711)
            path.mkdir(0o700, exist_ok=True)
            if path.is_symlink():
                raise GpuyardError(f"{path} is a link; remove it")
            if owner:
                os.chown(path, *owner)
            os.utime(path)
        listed = b"\0".join(bytes(path) for path in entries if path.name != DOWNLOADS)
        (folder.container(container_id) / _IN_USE_FILE).write_bytes(listed)


def trim(
    folder: WorkFolder, known: Callable[[], set[str]], keep_s: float, limit_bytes: int
) -> None:
    """Sets aside the least recently used entries, for the cleaner to delete."""
    tops = folder.environment_folders()
    found = {path: path.lstat().st_mtime for top in tops for path in top.glob("*/*")}
    if not found:
        return
    sizes = {path: _size(path) for path in found}
    excess = sum(sizes.values()) - limit_bytes
    for path in sorted(found, key=found.__getitem__):
        if excess > 0 or found[path] < time.time() - keep_s:
            with folder.cleaning:
                if path not in _in_use(folder, known()):
                    folder.set_aside(path)
                    excess -= sizes[path]


def _in_use(folder: WorkFolder, containers: Iterable[str]) -> set[Path]:
    used: set[Path] = set()
    for container_id in containers:
        with suppress(FileNotFoundError):
            listed = read_small(folder.container(container_id) / _IN_USE_FILE)
            used.update(Path(os.fsdecode(path)) for path in listed.split(b"\0") if path)
    return used | {path.with_name(DOWNLOADS) for path in used if not is_ready(path)}


def _size(path: Path) -> int:
    """Measures an entry with its owner's rights."""
    info, argv = (
        path.lstat(),
        ["du", "--summarize", "--one-file-system", "--block-size=1", str(path)],
    )
    lent = info.st_uid != os.geteuid()
    user, group, groups = (info.st_uid, info.st_gid, ()) if lent else (None, None, None)
    done = subprocess.run(
        argv, capture_output=True, cwd="/", user=user, group=group, extra_groups=groups
    )
    return int(done.stdout.split()[0]) if done.stdout else 0
