"""The devices that this worker offers, and how they are doing."""

import logging
import os
import socket
import time
from collections.abc import Callable

from gpuyard.model import keys
from gpuyard.model.devices import GPU, Device, Devices, Health, Reading
from gpuyard.model.errors import GpuyardError
from gpuyard.model.settings import Settings
from gpuyard.wire.loop import Loop
from gpuyard.worker import discovery, locks
from gpuyard.worker.probe import NvmlProbe
from gpuyard.worker.sample import Sample

log = logging.getLogger(__name__)

FIRST_SAMPLE_S = 5.0
"""How long registering waits for NVML. GPUs that turn up later are offered then."""


class Inventory:
    def __init__(
        self, loop: Loop, settings: Settings, simulate_gpus: int | None, instance: str
    ) -> None:
        self.devices: Devices = {}
        self.on_offer: Callable[[], object] = lambda: None
        self.on_readings: Callable[[], object] = lambda: None
        self._settings, self._instance = settings, instance
        self._problems: dict[str, str] = {}
        self._claims: dict[str, socket.socket | None] = {}
        self._readings: dict[str, Reading] = {}
        self._read_at = time.monotonic()
        self._answered = False
        self._busy: dict[str, int] = {}

        minimums = settings.by_name(keys.WORKER_AMOUNT)
        skip = {name for name, amount in minimums.items() if amount is not None and amount <= 0}
        if simulate_gpus is not None:
            skip.add(GPU)
        for resource, found in discovery.declared(settings, discovery.WORKER, skip).items():
            if not found:
                self._complain(resource, f"discovery lists no {resource} address")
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

    @property
    def problem(self) -> str | None:
        return "; ".join(self._problems.values()) or None

    def close(self) -> None:
        if self._probe:
            self._probe.close()

    def readings(self) -> dict[str, Reading]:
        """By GPU address. A GPU that nothing can be learned about has none."""
        if self._busy:
            self._busy = locks.used_by_others(self._instance)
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
        return readings

    def _await_nvml(self, loop: Loop, patience_s: float) -> None:
        deadline = time.monotonic() + patience_s
        wake = loop.later(patience_s, lambda: None)
        while not self._answered and time.monotonic() < deadline and loop.running:
            loop.step()
        wake.cancel()
        if not self._answered:
            self._complain("nvml", "NVML has not answered; its GPUs will be offered when it does")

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
        if sample.readings is not None:
            self._readings, self._read_at = sample.readings, time.monotonic()
        else:
            self._complain("nvml", sample.problem)
        # Once offered, a card keeps its address: running containers hold it by that.
        if sample.devices and self._from_nvml:
            self._from_nvml, self._read_at = False, time.monotonic()
            self._offer(GPU, tuple(sample.devices), sample.names)
        if (self.devices, self.problem) != before:
            self.on_offer()
        else:
            self.on_readings()

    def _offer(
        self, resource: str, found: tuple[Device, ...], names: dict[str, list[str]] | None
    ) -> None:
        if resource == GPU and found:
            found = self._visible(found, names)
        part, parts = self._settings[keys.DEVICE_PART]
        real = [device for device in found if device.uuid]
        mine = [device for i, device in enumerate(real) if i * parts // len(real) == part - 1]
        for device in mine:
            if device.uuid and device.uuid not in self._claims:
                self._claims[device.uuid] = locks.claim_to_offer(device.uuid)
        if taken := [d.address for d in mine if not self._claims[d.uuid or ""]]:
            self._complain(
                f"{resource} taken",
                f"{resource} {', '.join(taken)}: offered by another worker on this host "
                "(divide GPUs with CUDA_VISIBLE_DEVICES)",
            )
        self.devices[resource] = tuple(d for d in found if not d.uuid or self._claims.get(d.uuid))
        self._busy = locks.used_by_others(self._instance)

    def _visible(
        self, gpus: tuple[Device, ...], names: dict[str, list[str]] | None
    ) -> tuple[Device, ...]:
        shown = discovery.visible(gpus, names)
        setting = f"CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES')!r}"
        if not shown:
            self._complain("visible", f"the worker's own {setting} hides all {len(gpus)} GPUs")
        elif len(shown) < len(gpus):
            log.info(
                "%s leaves %d of %d GPUs, counted in PCI order", setting, len(shown), len(gpus)
            )
        return shown

    def _complain(self, topic: str, problem: str | None) -> None:
        if problem is None:
            self._problems.pop(topic, None)
        elif self._problems.get(topic) != problem:
            self._problems[topic] = problem
            log.warning("%s", problem)


def _is_nvidia(device: Device) -> bool:
    return device.vendor in (None, "nvidia") and (device.uuid or "").startswith(("GPU-", "MIG-"))
