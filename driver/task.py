"""What a running task, executor or driver knows of itself."""

import os
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from gpuyard.model.devices import Devices
from gpuyard.model.errors import GpuyardError
from gpuyard.model.json import from_json, to_json

DEVICES_VARIABLE = "GPUYARD_DEVICES"
DRIVER_VARIABLE = "GPUYARD_DRIVER_OF"
"""The application that a `Context` in this process should join, where `submit` made one."""


@dataclass
class TaskContext:
    resources: dict[str, list[str]]
    """The host's addresses, as in Spark: `{"gpu": ["3"]}`."""
    devices: list[int]
    """The GPUs as CUDA numbers them in this process: `[0]`."""
    worker: str
    executor: str
    simulated: bool
    """Whether its devices are simulated, and so not there to be used."""
    task_id: int | None = None
    """None while the initializer runs."""
    attempt: int = 1
    state: Any = None
    """What the initializer returned. It lasts as long as this slot's process."""


current: TaskContext | None = None


def task_context() -> TaskContext:
    """The running task's devices and identity."""
    if current is None:
        raise GpuyardError(
            "task_context() works only inside a task or an initializer; "
            "the driver's own addresses are in Context.resources"
        )
    return current


def describe_holdings(devices: Devices) -> dict[str, str]:
    """For a child's environment. The resources file has addresses only, and no vendor or UUID."""
    brief = {
        name: [replace(device, cpus=(), files=(), nvlinks={}, pcie_distance={}) for device in held]
        for name, held in devices.items()
    }
    return {DEVICES_VARIABLE: to_json(brief).decode()}


def holdings() -> Devices:
    return from_json(os.environ.get(DEVICES_VARIABLE, "{}"), Devices)
