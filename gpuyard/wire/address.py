"""Parses and resolves masters' addresses, and finds this host's own address and identity."""

import os
import re
import socket
from typing import NamedTuple

from ..model.errors import BadInput, Unavailable

DEFAULT_PORT = 7077
EVERYWHERE = "0.0.0.0"
LOOPBACK = "127.0.0.1"


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def as_seen_from_outside(self) -> "Address":
        everywhere = self.host in (EVERYWHERE, "::")
        return self._replace(host=socket.gethostname()) if everywhere else self

    def as_seen_from_here(self) -> "Address":
        return self._replace(host={EVERYWHERE: LOOPBACK, "::": "::1"}.get(self.host, self.host))

    def resolved(self) -> "Address":
        """Resolves the host here, because ZeroMQ would hide a failed look-up and prefer IPv6."""
        try:
            found = socket.getaddrinfo(self.host.encode(), None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            raise Unavailable(f"the name {self.host!r} does not resolve") from None
        return Address(str(min(found, key=lambda entry: entry[0])[4][0]), self.port)


def parse_url(url: str) -> tuple[Address, ...]:
    """Parses `gpuyard://host:7077`, `spark://h1:7077,h2:7077` or `host:port`."""
    rest = re.sub(r"(?i)^(gpuyard|spark)://", "", url.strip()).removesuffix("/")
    found = []
    for part in rest.split(","):
        pattern = r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+))(?::([0-9]{1,5}))?"
        match = re.fullmatch(pattern, part.strip())
        if not match or not 0 < int(match[3] or DEFAULT_PORT) < 65536 or rest == "yarn":
            raise BadInput(f"{url!r} is not a master's address; write gpuyard://HOST:7077")
        found.append(Address(match[1] or match[2], int(match[3] or DEFAULT_PORT)))
    return tuple(found)


def format_url(*addresses: Address) -> str:
    return "gpuyard://" + ",".join(map(str, addresses))


def is_loopback(ip: str) -> bool:
    return ip.startswith("127.") or ip == "::1"


def route_to(peer: Address) -> str:
    """Returns the local address that reaches a resolved peer. A UDP connect sends no packet."""
    family = socket.AF_INET6 if ":" in peer.host else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(peer)
        return str(probe.getsockname()[0])


def boot_id() -> str:
    path = "/proc/sys/kernel/random/boot_id"
    if not os.path.exists(path):  # This is not Linux, so no worker can run on this host.
        return ""
    with open(path) as file:
        return file.read().strip()


def host_id() -> str:
    """An id that is equal for processes on the same machine. A host name is not unique enough."""
    return f"{socket.gethostname()}/{boot_id()}"
