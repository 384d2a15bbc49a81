"""Uses Landlock to stop a process and its children from opening some files. It needs no root.

Landlock rules can only allow access. To forbid a file, this module allows all of the file's
siblings, and all siblings of each folder above it.
"""

import ctypes
import errno
import os
import stat
import struct
from collections.abc import Iterable

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # These are the same on every CPU.
_ASK_VERSION = _PATH_BENEATH = 1
_OPEN = 1 << 1 | 1 << 2  # The rights to write and to read a file.
_REFER = 1 << 13  # The right to move a file from one folder to another.
_PR_SET_NO_NEW_PRIVS = 38

_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    return result


def forbid(paths: Iterable[str]) -> None:
    if _checked(_libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), _ASK_VERSION)) < 2:
        raise OSError(errno.ENOSYS, "Landlock is older than that of Linux 5.19")
    handled = struct.pack("=Q", _OPEN | _REFER)
    rules = _checked(_libc.syscall(_CREATE_RULESET, handled, ctypes.c_size_t(len(handled)), 0))
    _allow_all_but(rules, "/", {os.path.realpath(path) for path in paths})
    _checked(_libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))))
    _checked(_libc.syscall(_RESTRICT_SELF, rules, 0))
    os.close(rules)


def _allow_all_but(rules: int, path: str, forbidden: set[str]) -> None:
    if any(each.startswith(os.path.join(path, "")) for each in forbidden):
        for name in os.listdir(path) if os.path.isdir(path) else ():
            _allow_all_but(rules, os.path.join(path, name), forbidden)
    elif path not in forbidden:
        try:
            descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
            mode = os.fstat(descriptor).st_mode
        except OSError:  # The path is gone, or is a mount that this user may not see.
            return
        if not stat.S_ISLNK(mode):  # A link's target gets its own rule.
            rule = struct.pack("=Qi", _OPEN | _REFER * stat.S_ISDIR(mode), descriptor)
            _libc.syscall(_ADD_RULE, rules, _PATH_BENEATH, rule, 0)
        os.close(descriptor)
