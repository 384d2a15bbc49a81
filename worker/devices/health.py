"""Decides which GPUs are unhealthy, and which are in use by a process that was not given them.

A fault that NVML keeps reporting ends when the reports stop. An XID (a driver error) is reported
only once, so it is saved until the card is reset, the machine reboots, or an admin pardons it.
"""

import logging
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil
from msgspec import Struct, field
from msgspec.structs import replace

from gpuyard.driver.host import processes
from gpuyard.model.devices import Device, GpuProcess, Health, Reading
from gpuyard.model.units import format_size, plural
from gpuyard.wire.address import boot_id

from .sample import Vitals

log = logging.getLogger(__name__)

FATAL_XIDS = dict.fromkeys((46, 62, 110, 136, 140, 143, 155, 156, 158), "it needs a reset") | {
    48: "a double-bit ECC error",
    64: "a row of memory could not be remapped",
    74: "an NVLink error",
    79: "it has fallen off the bus",
    95: "an uncontained memory error",
    119: "its firmware does not answer",
    120: "its firmware failed",
}
"""These come from NVIDIA's catalogue. Other XIDs are an application's fault, or need no action."""

FOREIGN_MIB = 256  # A CUDA context uses more than this, and an MPS server uses less.
DISPLAY_MIB = 2048
MAX_UNEXPLAINED_FRACTION = 0.1
MAX_PROCESSES = 32


class RecentContainer(NamedTuple):
    """A container that ran at some time since the last sample."""

    id: str
    tag: int
    pid: int | None
    gpus: list[str]


_Containers = list[RecentContainer]


class _Saved(Struct):
    format: int
    boot_id: str
    xids: dict[str, str] = field(default_factory=dict)  # The keys are UUIDs.
    excused_ecc: dict[str, int] = field(default_factory=dict)


class HealthChecker:
    def __init__(self, path: Path | None) -> None:
        self._path, self._saved = path, _Saved(1, boot_id())
        with suppress(OSError, msgspec.DecodeError):
            saved = msgspec.json.decode(path.read_bytes() if path else b"", type=_Saved)
            if saved.boot_id == self._saved.boot_id:
                self._saved = saved
        self._last: dict[str, Vitals] = {}
        self._outsiders: dict[str, set[int]] = {}

    def pardon(self, uuids: Iterable[str]) -> None:
        for uuid in uuids:
            self._saved.xids.pop(uuid, None)
            self._saved.excused_ecc[uuid] = self._last.get(uuid, Vitals()).ecc_errors
        self._save()

    def examine(self, device: Device, vitals: Vitals, recent: _Containers) -> Reading:
        uuid = device.uuid or ""
        holders = [each for each in recent if device.address in each.gpus]
        found = [self._identify(uuid, each, recent, holders) for each in vitals.processes]
        found.sort(key=lambda process: -(process.memory_mib or 0))
        outside = [p for p in found if all(p.container != holder.id for holder in holders)]
        self._outsiders[uuid] = {process.pid for process in outside}
        reading = replace(vitals.reading, processes=tuple(found[:MAX_PROCESSES]))
        if fault := self._fault(uuid, vitals):
            return replace(reading, health=Health.UNHEALTHY, reason=fault)
        if why := _foreign_use(outside) or (None if holders else _hidden_use(device, vitals)):
            return replace(reading, health=Health.FOREIGN, reason=why)
        return reading

    def _fault(self, uuid: str, now: Vitals) -> str | None:
        saved, before = self._saved, self._last.get(uuid, now)
        if not now.lost:
            self._last[uuid] = now
            recovered = before.lost or (before.fault and not now.fault)
            if recovered or now.ecc_errors < before.ecc_errors:  # The card has been reset.
                saved.xids.pop(uuid, None)
                saved.excused_ecc.pop(uuid, None)
                self._save()
        else:
            self._last[uuid] = replace(before, lost=True)
        for xid in now.xids:
            log.warning("%s reports XID %d", uuid, xid)
            if xid in FATAL_XIDS and uuid not in saved.xids:
                saved.xids[uuid] = f"XID {xid}: {FATAL_XIDS[xid]}"
                self._save()
        ecc = now.ecc_errors > saved.excused_ecc.get(uuid, 0)
        errors = plural(now.ecc_errors, "uncorrectable ECC error") if ecc else None
        return "; ".join(filter(None, [saved.xids.get(uuid), errors, now.fault])) or None

    def _identify(
        self, uuid: str, process: GpuProcess, recent: _Containers, holders: _Containers
    ) -> GpuProcess:
        try:
            seen = psutil.Process(process.pid)
            process = replace(process, name=seen.name().encode(errors="replace").decode())
            process = replace(process, user=seen.username())
            lineage = {process.pid, *(parent.pid for parent in seen.parents())}
        except psutil.Error:
            # The process has just ended, or the worker runs in Docker and NVML gives host pids.
            # Assume that it belongs to the card's holder, unless it was on the card first.
            ours = holders and process.pid not in self._outsiders.get(uuid, ())
            return replace(process, container=holders[0].id) if ours else process
        tag = processes.tag_of(process.pid)
        owners = (each.id for each in recent if each.tag == tag or each.pid in lineage)
        return replace(process, container=next(owners, None))

    def _save(self) -> None:
        if self._path is None:
            return
        with suppress(OSError):  # If this fails, the daemon still has the state in memory.
            scratch = self._path.with_suffix(".new")
            scratch.write_bytes(msgspec.json.encode(self._saved))
            scratch.replace(self._path)


def _foreign_use(outside: list[GpuProcess]) -> str | None:
    for graphics, least_mib in ((False, FOREIGN_MIB), (True, DISPLAY_MIB)):
        alike = [process for process in outside if process.graphics == graphics]
        unknown_mib = 0 if graphics else least_mib
        sizes = (unknown_mib if p.memory_mib is None else p.memory_mib for p in alike)
        if sum(sizes) >= least_mib:
            others = f", and {len(alike) - 1} more" * (len(alike) > 1)
            whose = "was not given this GPU" if alike[0].container else "is not gpuyard's"
            return f"in use by {alike[0]}, which {whose}{others}"
    return None


def _hidden_use(device: Device, vitals: Vitals) -> str | None:
    listed_mib = sum(process.memory_mib or 0 for process in vitals.processes)
    rest_mib = (vitals.reading.memory_used_mib or 0) - listed_mib
    if rest_mib > max(1024, MAX_UNEXPLAINED_FRACTION * (device.memory_mib or 0)):
        return f"{format_size(rest_mib)} is in use by processes that this worker cannot see"
    return None
