"""Chooses the port on which `forward` listens, without taking one that the job is about to need."""

import errno
import socket
from collections.abc import Collection
from contextlib import ExitStack, suppress

from gpuyard.driver.client.client import App
from gpuyard.driver.host.notices import notify

from ...model.errors import GpuyardError
from ...model.views import ContainerView
from ...wire.address import LOOPBACK, is_loopback
from ...wire.messages import replies, requests


def listen(app: App, container: ContainerView, port: int, local: int | None) -> socket.socket:
    """Opens the local socket. `port` is the container's, and `local` is the user's choice."""
    needed = {port, container.port}
    if local and local in needed:
        hosts = _hosts(app)
        if may_be_this_machine(hosts.get(container.worker or "")):
            raise GpuyardError(
                f"cannot listen on port {local}: {container.id} runs on this machine and needs "
                f"that port. Connect to {LOOPBACK}:{local} directly, or give another LOCAL port"
            )
        if _may_run_here(app, hosts.values()):
            notify(f"warning: if the job later runs on this machine, it will find {local} taken")
    if local:
        try:
            return socket.create_server((LOOPBACK, local))
        except OSError as error:
            raise GpuyardError(f"cannot listen on port {local}: {error.strerror}") from None
    if local is None:
        hosts = _hosts(app)
        is_here = may_be_this_machine(hosts.get(container.worker or ""))
        if not (is_here or _may_run_here(app, hosts.values())):
            with suppress(OSError):
                return socket.create_server((LOOPBACK, port))
    with ExitStack() as rejected:  # Rejected ports stay open, so that they are not offered again.
        while (listener := socket.create_server((LOOPBACK, 0))).getsockname()[1] in needed:
            rejected.enter_context(listener)
        return listener


def may_be_this_machine(host: str | None) -> bool:
    """Returns False only if the kernel says that none of the host's addresses is local."""
    try:
        addresses = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return True
    for family, kind, _, _, address in addresses:
        try:
            with socket.socket(family, kind) as probe:
                probe.bind(address)
        except OSError as error:
            if error.errno == errno.EADDRNOTAVAIL:
                continue
        return True
    return False


def _hosts(app: App) -> dict[str, str]:
    """Returns each worker's host. A worker that reports loopback is on the master's machine."""
    master = app.client.contact.addresses[0].host
    return {w.name: master if is_loopback(w.host) else w.host for w in app.client.workers()}


def _may_run_here(app: App, hosts: Collection[str]) -> bool:
    """Whether another rank, element, replica or attempt could run on this machine."""
    with suppress(GpuyardError):
        number = int(str(app.id).partition(".")[0])
        spec = app.client.call(requests.GetDriverSetup(number), replies.DriverSetup).spec
        group, *others = spec.groups
        single = group.count == 1 and not (others or group.pool or group.array)
        if single and group.retries == 0 and not spec.preemptible:
            return False
    return any(map(may_be_this_machine, set(hosts)))
