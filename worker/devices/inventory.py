"""Tracks the devices that this worker offers, and their health and load."""

import logging
import os
import socket
import time
from collections.abc import Callable

from msgspec.structs import replace

from gpuyard.model import keys
from gpuyard.model.devices import GPU, Device, Devices, Health, Reading, reading_key
from gpuyard.model.errors import GpuyardError
from gpuyard.model.settings import Settings
from gpuyard.wire.loop import Loop

from ..files.work_folder import WorkFolder
from ..keeper import device_locks
from . import discovery, isolation
from .health import HealthChecker, RecentContainer
from .health_script import HealthScript
from .history import LoadHistory
from .probe import NvmlProbe
from .sample import Names, Sample, Vitals

log = logging.getLogger(__name__)

FIRST_SAMPLE_S = 5.0
"""How long registration waits for NVML. GPUs that appear later are offered when they do."""
_UNLISTED = Vitals(fault="NVML does not list it any more", lost=True)


class Inventory:
    def __init__(
        self,
        loop: Loop,
        settings: Settings,
        simulate_gpus: int | None,
        folder: WorkFolder,
        recent: Callable[[float], list[RecentContainer]],
    ) -> None:
        self.devices: Devices = {}
        self.on_offer: Callable[[], object] = lambda: None
        self.on_readings: Callable[[], object] = lambda: None
        self._settings, self.instance = settings, folder.instance
        self._recent = recent
        self.history = LoadHistory()
        self._checker = HealthChecker(folder.path / "faults.json")
        self._script = HealthScript(loop, settings, lambda: self.on_offer())
        self._lost: set[str] = set()
        self._problems: dict[str, str] = {}
        self._locks: dict[str, socket.socket | None] = {}
        self._readings: dict[str, Reading] = {}
        self._read_at = time.monotonic()
        self._answered = False
        self._found: list[Device] = []
        self._busy: dict[str, int] = {}

        minimums = settings.by_name(keys.WORKER_AMOUNT)
        skip = {name for name, amount in minimums.items() if amount is not None and amount <= 0}
        if simulate_gpus is not None:
            skip.add(GPU)
        for resource, found in discovery.declared(settings, discovery.WORKER, skip).items():
            if not found:
                self._set_problem(resource, f"discovery lists no {resource} address")
            self._offer(resource, found, None)
        if simulate_gpus:
            self.devices[GPU] = discovery.simulated(simulate_gpus)

        self._from_nvml = GPU not in self.devices and GPU not in skip
        self._probe = None
        if self._from_nvml or any(_is_nvidia(d) for d in self.devices.get(GPU, ())):
            timeout_s = settings[keys.DISCOVERY_TIMEOUT]
            self._probe = NvmlProbe(loop, settings[keys.READING_INTERVAL], timeout_s, self._sampled)
            if self._from_nvml:
                self._await_nvml(loop, timeout_s if minimums.get(GPU) else FIRST_SAMPLE_S)
        self._require(minimums)
        if settings[keys.ISOLATION]:
            isolation.require(self.devices)

    @property
    def problem(self) -> str | None:
        return "; ".join(self._problems.values()) or None

    @property
    def refusing(self) -> str | None:
        return self._script.findings.worker

    def to_hand_over(self) -> Devices:
        """Returns the devices for launches. A lost card renumbers the rest, so they use UUIDs."""
        if not self._lost:
            return self.devices
        return self.devices | {GPU: tuple(replace(d, by_uuid=True) for d in self.devices[GPU])}

    def pardon(self, addresses: tuple[str, ...]) -> None:
        gpus = self.devices.get(GPU, ())
        self._checker.pardon(d.uuid for d in gpus if d.uuid and d.address in addresses)

    def close(self) -> None:
        if self._probe:
            self._probe.close()

    def readings(self) -> dict[str, Reading]:
        """Returns the readings by `reading_key`, omitting devices about which nothing is known."""
        if self._busy:
            self._busy = device_locks.used_by_others(self.instance)
        age_s = time.monotonic() - self._read_at
        stale = self._probe and age_s > 2 + 2 * self._settings[keys.READING_INTERVAL]
        readings = {}
        for device in self.devices.get(GPU, ()):
            reading = self._readings.get(device.uuid or "")
            if keeper := self._busy.get(device.uuid or ""):
                why = f"a container of another worker still runs on it (its keeper is pid {keeper})"
                reading = Reading(Health.FOREIGN, why)
            elif stale and _is_nvidia(device) and (reading is None or reading.usable):
                reading = Reading(Health.STALE, self._problems.get("nvml", "NVML is not answering"))
            if reading:
                readings[device.address] = reading
        for key, why in self._script.findings.devices.items():
            before = readings.get(reading_key(*key), Reading())
            readings[reading_key(*key)] = replace(before, health=Health.UNHEALTHY, reason=why)
        return readings

    def _await_nvml(self, loop: Loop, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        wake = loop.later(timeout_s, lambda: None)
        while not self._answered and time.monotonic() < deadline and loop.running:
            loop.step()
        wake.cancel()
        if not self._answered:
            self._set_problem(
                "nvml", "NVML has not answered; its GPUs will be offered when it does"
            )

    def _require(self, minimums: dict[str, int | None]) -> None:
        for resource, amount in minimums.items():
            if amount and (found := len(self.devices.get(resource, ()))) < amount:
                self.close()
                key = f"spark.worker.resource.{resource}"
                raise GpuyardError(
                    f"{key}.amount is {amount}, but this worker found {found}"
                    f"{f' ({self.problem})' if self.problem else ''}. "
                    f"Lower it, or check {key}.discoveryScript"
                )

    def _sampled(self, sample: Sample) -> None:
        before = dict(self.devices), self.problem
        self._answered = True
        if sample.no_driver:
            self._probe = None
        if sample.vitals is not None:
            self._examine(sample.vitals)
        else:
            self._set_problem("nvml", sample.problem)
        # An offered card keeps its address, because running containers hold it by that address.
        if sample.devices and self._from_nvml:
            known = {key for device in self._found for key in (device.uuid, device.address)}
            if new := [d for d in sample.devices if known.isdisjoint((d.uuid, d.address))]:
                self._found, self._read_at = self._found + new, time.monotonic()
                self._offer(GPU, tuple(self._found), sample.names)
        if (self.devices, self.problem) != before:
            self.on_offer()
        else:
            self.on_readings()

    def _examine(self, sampled: dict[str, Vitals]) -> None:
        # The probe may have begun this sample shortly before the previous one arrived.
        recent = self._recent(time.monotonic() - self._read_at + 1)
        self._read_at, self._lost = time.monotonic(), set()
        for device in self.devices.get(GPU, ()):
            uuid = device.uuid or ""
            if uuid in sampled or uuid in self._readings:
                vitals = sampled.get(uuid, _UNLISTED)
                self._lost |= {uuid} if vitals.lost else set()
                self._readings[uuid] = self._checker.examine(device, vitals, recent)
                self.history.add(device.address, self._readings[uuid])

    def _offer(self, resource: str, found: tuple[Device, ...], names: Names | None) -> None:
        if resource == GPU and found:
            found = self._visible(found, names)
        part, parts = self._settings[keys.DEVICE_PART]
        real = [device for device in found if device.uuid]
        mine = [device for i, device in enumerate(real) if i * parts // len(real) == part - 1]
        for device in mine:
            if device.uuid and device.uuid not in self._locks:
                self._locks[device.uuid] = device_locks.lock_offered(device.uuid)
        if taken := [d.address for d in mine if not self._locks[d.uuid or ""]]:
            why = "offered by another worker on this host (divide GPUs with CUDA_VISIBLE_DEVICES)"
            self._set_problem(f"{resource} taken", f"{resource} {', '.join(taken)}: {why}")
        self.devices[resource] = tuple(d for d in found if not d.uuid or self._locks.get(d.uuid))
        self._busy = device_locks.used_by_others(self.instance)

    def _visible(self, gpus: tuple[Device, ...], names: Names | None) -> tuple[Device, ...]:
        shown = discovery.visible(gpus, names)
        setting = f"CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES')!r}"
        if not shown:
            self._set_problem("visible", f"the worker's own {setting} hides all {len(gpus)} GPUs")
        elif len(shown) < len(gpus):
            message = "%s leaves %d of %d GPUs, counted in PCI order"
            log.info(message, setting, len(shown), len(gpus))
        return shown

    def _set_problem(self, topic: str, problem: str | None) -> None:
        if problem is None:
            self._problems.pop(topic, None)
        elif self._problems.get(topic) != problem:
            self._problems[topic] = problem
            log.warning("%s", problem)


def _is_nvidia(device: Device) -> bool:
    return device.vendor in (None, "nvidia") and (device.uuid or "").startswith(("GPU-", "MIG-"))
