"""Claims on a device's UUID that hold across all workers and users of one host.

A claim is a name in Linux's abstract socket namespace: it needs no shared folder, and the kernel
drops it when its holder dies. A worker claims what it offers. A keeper marks what its container
uses, because that container may outlive its worker, and a new worker must then keep off.
"""

import os
import re
import socket


def _bind(name: str) -> socket.socket | None:
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind(f"\0gpuyard/{name}")
    except OSError:
        claim.close()
        return None
    return claim


def namespace() -> int:
    """Claims are seen only within one network namespace."""
    return os.stat("/proc/self/ns/net").st_ino


def claim_to_offer(uuid: str) -> socket.socket | None:
    return _bind(f"offered/{uuid}")


def mark_used(uuid: str, instance: str) -> socket.socket | None:
    return _bind(f"used/{uuid}/{instance[:8]}/{os.getpid()}")


def used_by_others(instance: str) -> dict[str, int]:
    """The keeper's pid, for each UUID in use by a container of some other worker."""
    with open("/proc/net/unix", errors="replace") as file:
        marks = re.findall(r"@gpuyard/used/(\S+)/(\w+)/(\d+)$", file.read(), re.MULTILINE)
    return {uuid: int(pid) for uuid, owner, pid in marks if owner != instance[:8]}
