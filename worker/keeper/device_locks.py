"""Locks devices by UUID, across all workers and users of one host.

A lock is a name in Linux's abstract socket namespace, so it needs no shared folder, and the kernel
drops it when its holder dies. A worker locks the devices that it offers. A keeper marks those that
its container uses, because the container may outlive its worker, and a new worker must avoid them.
"""

import os
import re
import socket


def _bind(name: str) -> socket.socket | None:
    lock = socket.socket(socket.AF_UNIX)
    try:
        lock.bind(f"\0gpuyard/{name}")
    except OSError:
        lock.close()
        return None
    return lock


def namespace() -> int:
    """Identifies this network namespace. A lock is visible only within its own."""
    return os.stat("/proc/self/ns/net").st_ino


def lock_offered(uuid: str) -> socket.socket | None:
    return _bind(f"offered/{uuid}")


def mark_used(uuid: str, instance: str) -> socket.socket | None:
    return _bind(f"used/{uuid}/{instance[:8]}/{os.getpid()}")


def used_by_others(instance: str) -> dict[str, int]:
    """Maps each UUID that another worker's container uses to the pid of that container's keeper."""
    with open("/proc/net/unix", errors="replace") as file:
        marks = re.findall(r"@gpuyard/used/(\S+)/(\w+)/(\d+)$", file.read(), re.MULTILINE)
    return {uuid: int(pid) for uuid, owner, pid in marks if owner != instance[:8]}
