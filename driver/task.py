"""Tells a running task, executor or driver its own identity and devices."""

import os
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from gpuyard.model.devices import Devices
from gpuyard.model.errors import GpuyardError
from gpuyard.model.json import from_json, to_json

DEVICES_VARIABLE = "GPUYARD_DEVICES"
DRIVER_VARIABLE = "GPUYARD_DRIVER_OF"
"""Set by `gpuyard submit` to the id of the application that a `Context` here should join."""


@dataclass
class TaskContext:
    """The devices and identity of the running task, as `task_context()` returns them."""

    resources: dict[str, list[str]]
    """The task's device addresses as the host names them, as in Spark: `{"gpu": ["3"]}`."""
    devices: list[int]
    """The GPUs as CUDA numbers them in this process: `[0]`."""
    worker: str
    executor: str
    simulated: bool
    """Whether the task's devices are simulated, in which case they cannot be used."""
    task_id: int | None = None
    """The task's number, or None while the initializer runs."""
    attempt: int = 1
    state: Any = None
    """What the initializer returned. The value lasts as long as this slot's process."""


current: TaskContext | None = None


def task_context() -> TaskContext:
    """Returns the running task's devices and identity. Call it from a task or an initializer."""
    if current is None:
        raise GpuyardError(
            "task_context() works only inside a task or an initializer; "
            "the driver's own addresses are in Context.resources"
        )
    return current


def devices_env(devices: Devices) -> dict[str, str]:
    """Encodes devices for a child's environment, since the resources file has no vendor or UUID."""
    brief = {
        name: [replace(device, cpus=(), files=(), nvlinks={}, pcie_distance={}) for device in held]
        for name, held in devices.items()
    }
    return {DEVICES_VARIABLE: to_json(brief).decode()}


def assigned_devices() -> Devices:
    return from_json(os.environ.get(DEVICES_VARIABLE, "{}"), Devices)
