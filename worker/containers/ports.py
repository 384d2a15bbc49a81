"""Checks whether a port on this machine belongs to a given container."""

from contextlib import suppress

from gpuyard.driver.host import processes

_LISTEN = "0A"


def _listeners(port: int) -> set[str]:
    found = set()
    for table in ("tcp", "tcp6"):
        with suppress(FileNotFoundError), open(f"/proc/net/{table}") as file:
            for row in map(str.split, file):
                if row[3] == _LISTEN and row[1].endswith(f":{port:04X}"):
                    found.add(f"socket:[{row[9]}]")
    return found


def belongs_to(tag: int, port: int) -> bool:
    """Whether the port has listeners, and processes with this tag hold every one of them."""
    listeners, own = _listeners(port), set()
    for pid in processes.tagged(tag) if listeners else ():
        own |= {target for _, target in processes.open_files(pid)}
    return bool(listeners) and listeners <= own
