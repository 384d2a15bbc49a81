"""The executor process, which starts task slots for its driver and reports when one dies."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

from gpuyard.model.devices import VISIBILITY_VARIABLES, addresses, visibility
from gpuyard.model.units import parse_cores
from gpuyard.wire.address import Address, parse_url
from gpuyard.wire.codec import Decoder
from gpuyard.wire.link import Cause, Link, LinkDown, Packet
from gpuyard.wire.loop import Loop
from gpuyard.wire.messages import tasks
from gpuyard.wire.tokens import Token

from . import task

FIRST_CONTACT_S = 3.0
RECONNECT_S = 120.0
"""This is long because the master, not each executor, decides that a driver is gone for good."""

_decode = Decoder[tasks.FromDriver](tasks.FromDriver)


class Executor:
    def __init__(self, loop: Loop, driver: Address, millicores: int) -> None:
        self._loop, self._driver = loop, driver
        self._token = Token.parse(os.environ[tasks.TOKEN_VARIABLE], tasks.TOKEN_VARIABLE)
        self._devices = task.assigned_devices()
        self._worker = os.environ["GPUYARD_WORKER"]
        container, held = os.environ["GPUYARD_CONTAINER_ID"], addresses(self._devices)
        self._hello = tasks.ExecutorHello(container, self._worker, millicores, held)
        self._slots: dict[int, subprocess.Popen[bytes]] = {}
        self._link: Link[tasks.FromDriver] | None = None
        self._give_up_at: float | None = time.monotonic() + FIRST_CONTACT_S
        self.problem = ""
        loop.on_signal(self._reap, signal.SIGCHLD)
        self._dial()

    def _dial(self) -> None:
        try:
            self._link = Link(self._driver, self._token, _decode)
        except LinkDown as down:
            self._down(down)
            return
        self._link.serve(self._loop, self._receive, self._down)
        self._link.send(self._hello)

    def _down(self, down: LinkDown) -> None:
        """Kills the slots, whose tasks the driver will rerun elsewhere, and tries to reconnect."""
        self._link = None
        for slot in self._slots.values():
            _kill_group(slot)
        if self._give_up_at is None or down.cause is Cause.CLOSED:
            self._give_up_at = time.monotonic() + RECONNECT_S
        if time.monotonic() < self._give_up_at:
            self._loop.later(0.25, self._dial)
            return
        self.problem = (
            f"worker {self._worker} cannot reach the driver at {self._driver} ({down}). Executors "
            "connect to their driver: open that port (spark.driver.port), set spark.driver.host "
            "to an address that workers can reach, or use --deploy-mode cluster"
        )
        self._loop.stop()

    def _receive(self, packet: Packet[tasks.FromDriver]) -> None:
        self._give_up_at = None
        if isinstance(order := packet.message, tasks.StartSlot):
            devices = {
                name: tuple(device for device in self._devices[name] if device.address in chosen)
                for name, chosen in order.addresses.items()
            }
            env = {k: v for k, v in os.environ.items() if k not in VISIBILITY_VARIABLES}
            module = [sys.executable, "-P", "-m", "gpuyard.driver.slot"]
            self._slots[order.ticket] = subprocess.Popen(
                [*module, str(order.ticket), str(self._driver)],
                env=env | visibility(devices) | task.devices_env(devices),
                process_group=0,
            )

    def _reap(self) -> None:
        for ticket, slot in list(self._slots.items()):
            if (code := slot.poll()) is not None:
                del self._slots[ticket]
                _kill_group(slot)  # Leftover data loaders would share the next slot's device.
                how = f"exited with code {code}"
                if code < 0:
                    how = f"was ended by signal {-code} ({signal.strsignal(-code)})"
                if self._link:
                    self._link.send(tasks.SlotEnded(ticket, how))


def _kill_group(slot: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(slot.pid, signal.SIGKILL)


def main(driver_url: str, cores: str) -> str:
    """Runs the executor until it is killed. If it cannot reach the driver, returns the reason."""
    if driver_url.startswith(":"):  # A URL with no host means the master's host.
        host = parse_url(os.environ["GPUYARD_MASTER"])[0].host
        driver = Address(host, int(driver_url[1:]))
    else:
        driver = parse_url(driver_url)[0]
    loop = Loop()
    executor = Executor(loop, driver, parse_cores(cores))
    loop.run()
    return executor.problem
