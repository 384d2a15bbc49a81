"""Chooses the Unix account that a container runs as. Only a root worker can switch accounts."""

import os
import pwd
from pathlib import Path
from typing import NamedTuple

from gpuyard.driver.host import tree
from gpuyard.model import keys
from gpuyard.model.errors import GpuyardError
from gpuyard.model.settings import Settings


class Account(NamedTuple):
    entry: pwd.struct_passwd
    groups: list[int]

    @property
    def ids(self) -> tuple[int, int, list[int]]:
        return self.entry.pw_uid, self.entry.pw_gid, self.groups

    @property
    def variables(self) -> dict[bytes, bytes]:
        entry = self.entry
        named = {b"HOME": entry.pw_dir, b"SHELL": entry.pw_shell}
        named |= dict.fromkeys((b"USER", b"LOGNAME"), entry.pw_name)
        return {name: os.fsencode(value) for name, value in named.items()}

    def take_ownership(self, folder: Path, recursive: bool = False) -> None:
        """Changes the folder's own owner last, so that the user cannot enter while root works."""
        owner = self.entry.pw_uid, self.entry.pw_gid
        for path in tree.walk(folder) if recursive else folder.iterdir():
            os.chown(path, *owner, follow_symlinks=False)
        os.chown(folder, *owner)


def account_for(owner: str, may_be_root: bool, settings: Settings) -> Account | None:
    """Returns None if the container is to run under the worker's own account."""
    if os.geteuid() != 0:
        return None
    entry, fallback = entry_named(owner), settings[keys.FALLBACK_ACCOUNT]
    if entry and entry.pw_uid == 0 and not (may_be_root or settings[keys.ALLOW_ROOT]):
        raise GpuyardError(
            f"it would run as root, which takes the master's own token or {keys.ALLOW_ROOT.name}. "
            "A job's token does not pass that right on"
        )
    if not (entry := entry or entry_named(fallback or "")):
        raise GpuyardError(
            f"it runs each job as its owner, and has no Unix account named {owner}. "
            f"Add one, or set {keys.FALLBACK_ACCOUNT.name}"
        )
    return Account(entry, os.getgrouplist(entry.pw_name, entry.pw_gid)) if entry.pw_uid else None


def entry_named(name: str) -> pwd.struct_passwd | None:
    try:
        return pwd.getpwnam(name)
    except KeyError:
        return None
