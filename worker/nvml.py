"""The NVML probe: a program that prints one `Sample` per line until its stdin closes.

Any NVML call may hang or crash, so the worker daemon never makes one in its own process.
"""

import ctypes
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import pynvml as nvml
from msgspec.structs import replace

from gpuyard.model.devices import Device, GpuProcess, Reading
from gpuyard.model.json import to_json

from .devices.sample import Sample, Vitals

Handle = Any

RECOVERY_ACTION = getattr(nvml, "NVML_FI_DEV_GET_GPU_RECOVERY_ACTION", 230)
MAX_XIDS = 100  # One sample holds at most this many.
LOOK_AGAIN_SAMPLES = 30

_ADVICE = {
    nvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "it was upgraded; reboot, or reload its modules",
    nvml.NVML_ERROR_DRIVER_NOT_LOADED: "its kernel module is not running; try nvidia-smi",
}


def _try(call: Callable[..., Any], *arguments: object) -> Any:
    """Calls NVML, and returns None if this card, driver or user gets an error."""
    try:
        return call(*arguments)
    except nvml.NVMLError:
        return None


def _bits(words: Any) -> tuple[int, ...]:
    numbered = enumerate(words or ())
    return tuple(64 * i + bit for i, word in numbered for bit in range(64) if word >> bit & 1)


def _describe(handle: Handle, address: str) -> Device:
    memory_mib, shared = None, False
    try:
        memory_mib = nvml.nvmlDeviceGetMemoryInfo(handle).total >> 20
    except nvml.NVMLError as error:
        shared = error.value == nvml.NVML_ERROR_NOT_SUPPORTED
    mode = _try(nvml.nvmlDeviceGetComputeMode, handle)
    exclusive = mode == nvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
    uuid, model = nvml.nvmlDeviceGetUUID(handle), _try(nvml.nvmlDeviceGetName, handle)
    device = Device(address, uuid, model, memory_mib, "nvidia")
    return replace(device, shared_memory=shared, exclusive=exclusive)


def _location(handle: Handle) -> dict[str, Any]:
    pci = _try(nvml.nvmlDeviceGetPciInfo, handle)
    nodes = _bits(_try(nvml.nvmlDeviceGetMemoryAffinity, handle, 4, nvml.NVML_AFFINITY_SCOPE_NODE))
    minor = _try(nvml.nvmlDeviceGetMinorNumber, handle)
    return {
        "pci": pci and pci.busId.lower(),
        "numa_node": nodes[0] if nodes else None,
        "files": () if minor is None else (f"/dev/nvidia{minor}",),
        "cpus": _bits(_try(nvml.nvmlDeviceGetCpuAffinity, handle, 16)),
    }


def _slices(handle: Handle) -> list[Handle] | None:
    """Returns the card's MIG slices, whose indices may have gaps, or None if MIG is off."""
    mode = _try(nvml.nvmlDeviceGetMigMode, handle)
    if not mode or mode[0] != nvml.NVML_DEVICE_MIG_ENABLE:
        return None
    indices = range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle))
    found = (_try(nvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, i) for i in indices)
    return [each for each in found if each is not None]


def _links(handle: Handle, by_pci: dict[str | None, str]) -> Counter[str | None]:
    """Counts NVLinks by peer address. An unknown peer is a switch, and counts under None."""
    links: Counter[str | None] = Counter()
    for link in range(nvml.NVML_NVLINK_MAX_LINKS):
        if _try(nvml.nvmlDeviceGetNvLinkState, handle, link):
            far = _try(nvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link)
            links[by_pci.get(far.busId.lower()) if far else None] += 1
    return links


def _with_topology(cards: dict[str, tuple[Device, Handle]]) -> list[Device]:
    by_pci = {device.pci: address for address, (device, _) in cards.items()}
    links = {address: _links(handle, by_pci) for address, (_, handle) in cards.items()}
    linked = []
    for address, (device, handle) in cards.items():
        nvlinks, distances = {}, {}
        for peer, (_, other) in cards.items():
            if peer != address:
                if count := links[address][peer] + min(links[address][None], links[peer][None]):
                    nvlinks[peer] = count
                distance = _try(nvml.nvmlDeviceGetTopologyCommonAncestor, handle, other)
                if distance is not None:
                    distances[peer] = distance
        linked.append(replace(device, nvlinks=nvlinks, pcie_distance=distances))
    return linked


def enumerate_devices() -> tuple[Sample, dict[str, Handle]]:
    """Tries each card by index, since a look-up by UUID can fail if any other card is lost."""
    cards: dict[str, tuple[Device, Handle]] = {}
    mig_slices: list[Device] = []
    handles: dict[str, Handle] = {}
    names: dict[str, list[str]] = {}
    problems = []
    for index in map(str, range(nvml.nvmlDeviceGetCount())):
        names[index] = []
        try:
            handle = nvml.nvmlDeviceGetHandleByIndex(int(index))
            card = replace(_describe(handle, index), **_location(handle))
            if (slices := _slices(handle)) is None:
                cards[index], found = (card, handle), {str(card.uuid): handle}
            else:
                found = {nvml.nvmlDeviceGetUUID(each): each for each in slices}
                facts = {"solo": True, "by_uuid": True, **_location(handle)}
                mig_slices += [replace(_describe(found[uuid], uuid), **facts) for uuid in found]
                if not slices:
                    problems.append(f"GPU {index} is in MIG mode and has no slices")
            handles |= found
            names[index] = names[str(card.uuid)] = list(found)
        except nvml.NVMLError as error:
            problems.append(f"GPU {index} is not usable: {error}")
    devices = [*_with_topology(cards), *mig_slices]
    if problems or mig_slices:  # CUDA may then number the cards differently from NVML.
        gap = min(int(index) for index in names if index.isdecimal() and index not in cards)
        for at, device in enumerate(devices):
            if not device.solo and int(device.address) >= gap:
                devices[at] = replace(device, by_uuid=True)
    return Sample(devices, names, problem="; ".join(problems) or None), handles


def _reading(handle: Handle) -> Reading:
    load = _try(nvml.nvmlDeviceGetUtilizationRates, handle)
    memory = _try(nvml.nvmlDeviceGetMemoryInfo, handle)
    # Version 1 counts the driver's own reserve as used, so an idle card would never read 0.
    detail = _try(nvml.nvmlDeviceGetMemoryInfo, handle, nvml.nvmlMemory_v2)
    reserved = detail.reserved if detail else 0
    milliwatts = _try(nvml.nvmlDeviceGetPowerUsage, handle)
    temperature = None
    for name in ("nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature"):
        if temperature is None and hasattr(nvml, name):
            temperature = _try(getattr(nvml, name), handle, nvml.NVML_TEMPERATURE_GPU)
    return Reading(
        utilization=load.gpu if load else None,
        memory_used_mib=max(0, memory.used - reserved) >> 20 if memory else None,
        temperature_c=temperature,
        power_w=None if milliwatts is None else milliwatts // 1000,
    )


def _processes(handle: Handle) -> tuple[GpuProcess, ...]:
    found = {}
    for kind in ("Graphics", "Compute"):  # A process in both lists counts as compute.
        calls = (getattr(nvml, f"nvmlDeviceGet{kind}RunningProcesses_v{n}", None) for n in (3, 2))
        answers = (_try(call, handle) for call in calls if call)
        for each in next((answer for answer in answers if answer is not None), ()):
            size = None if each.usedGpuMemory is None else each.usedGpuMemory >> 20
            found[each.pid] = GpuProcess(each.pid, size, kind == "Graphics")
    return tuple(found.values())


def _current_fault(card: Handle) -> str | None:
    if _try(nvml.nvmlDeviceGetComputeMode, card) == nvml.NVML_COMPUTEMODE_PROHIBITED:
        return "its compute mode is Prohibited"
    if (rows := _try(nvml.nvmlDeviceGetRemappedRows, card)) and rows[3]:
        return "a row of its memory could not be remapped"
    (field,) = _try(nvml.nvmlDeviceGetFieldValues, card, [RECOVERY_ACTION]) or [None]
    if field and field.nvmlReturn == nvml.NVML_SUCCESS and field.value.uiVal:
        return f"the driver asks for a {'reboot' if field.value.uiVal == 2 else 'reset'}"
    return None


def _card_of(handle: Handle) -> Handle:
    """Returns the whole card behind a handle, because a MIG slice shares its card's faults."""
    return _try(nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle, handle) or handle


def vitals(handle: Handle, card: Handle, xids: tuple[int, ...]) -> Vitals:
    try:
        nvml.nvmlDeviceGetUUID(handle)
    except nvml.NVMLError as error:
        return Vitals(fault=f"NVML: {error}", lost=True, xids=xids)
    uncorrected = nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
    ecc_errors = _try(nvml.nvmlDeviceGetTotalEccErrors, card, *uncorrected) or 0
    reading, fault = _reading(handle), _current_fault(card)
    return Vitals(reading, fault, ecc_errors=ecc_errors, xids=xids, processes=_processes(handle))


def _pointer(handle: Handle) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


def _await_xids(events: Any, seconds: float) -> dict[int | None, tuple[int, ...]]:
    """Waits for `seconds`, or until XID errors arrive. Returns them by their card's handle."""
    deadline, found = time.monotonic() + seconds, dict[int | None, tuple[int, ...]]()
    for _ in range(MAX_XIDS if events else 0):
        wait_ms = 0 if found else round(1000 * seconds)
        if not (event := _try(nvml.nvmlEventSetWait_v2, events, wait_ms)):
            break
        card = _pointer(event.device)
        found[card] = (*found.get(card, ()), event.eventData)
    time.sleep(min(seconds, 0.1) if found else max(0, deadline - time.monotonic()))
    return found


def watch(handles: dict[str, Handle], interval_s: float, incomplete: bool) -> None:
    """Prints samples until the probe should restart, which alone can find a lost card again."""
    cards = {uuid: _card_of(handle) for uuid, handle in handles.items()}
    events = _try(nvml.nvmlEventSetCreate)
    for card in {_pointer(card): card for card in cards.values()}.values() if events else ():
        _try(nvml.nvmlDeviceRegisterEvents, card, nvml.nvmlEventTypeXidCriticalError, events)
    began, xids = time.monotonic(), dict[int | None, tuple[int, ...]]()
    while True:
        found = {
            uuid: vitals(handles[uuid], card, xids.get(_pointer(card), ()))
            for uuid, card in cards.items()
        }
        _emit(Sample(vitals=found))
        lost = incomplete or any(each.lost for each in found.values())
        if lost and time.monotonic() - began > LOOK_AGAIN_SAMPLES * interval_s:
            return
        xids = _await_xids(events, interval_s)


def _emit(sample: Sample) -> None:
    sys.stdout.buffer.write(to_json(sample) + b"\n")
    sys.stdout.buffer.flush()


def _exit_with_parent() -> None:
    os.read(0, 1)
    os._exit(0)


def main(interval_s: float | None) -> None:
    if interval_s:
        threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        nvml.nvmlInit()
        sample, handles = enumerate_devices()
    except nvml.NVMLError as error:
        if error.value == nvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            _emit(Sample([], no_driver=True))
        else:
            advice = f" ({_ADVICE[error.value]})" if error.value in _ADVICE else ""
            _emit(Sample(problem=f"the NVIDIA driver is broken: {error}{advice}"))
        return
    _emit(sample)
    if interval_s:
        watch(handles, interval_s, incomplete=sample.problem is not None)
        os.execv(sys.executable, sys.orig_argv)
    elif interval_s == 0:  # `gpuyard doctor` wants a single reading.
        found = {uuid: vitals(each, _card_of(each), ()) for uuid, each in handles.items()}
        _emit(Sample(vitals=found))


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else None)
