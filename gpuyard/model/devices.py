"""Devices: a resource is a name with opaque addresses, and the rest are optional facts."""

import re
from collections.abc import Mapping, Sequence
from enum import StrEnum

from msgspec import Struct

from .json import to_json
from .units import format_size

GPU = "gpu"

NAME = r"^[A-Za-z0-9_][A-Za-z0-9_.@+-]{0,127}\Z"
"""What a worker, a user, a group or a resource may be called. Safe in a path and a terminal."""


class Device(Struct, frozen=True, omit_defaults=True):
    address: str
    uuid: str | None = None
    model: str | None = None
    memory_mib: int | None = None
    vendor: str | None = None
    simulated: bool = False
    shared_memory: bool = False  # it uses the host's RAM, and has no size of its own
    solo: bool = False  # a process cannot use it together with another device (a MIG slice)
    exclusive: bool = False  # one process at a time, so it cannot be shared
    contiguous: bool = False  # several must have consecutive addresses (Neuron cores)
    by_uuid: bool = False  # the vendor's runtime may number it differently, so name it by UUID
    inside: str | None = None  # its number in an isolated container
    files: tuple[str, ...] = ()  # that give access to it, and to no other card
    pci: str | None = None
    numa_node: int | None = None
    cpus: tuple[int, ...] = ()
    nvlinks: dict[str, int] = {}  # links to each peer, by address
    pcie_distance: dict[str, int] = {}  # NVML's scale: 0 is one board, 50 is across NUMA nodes


Devices = dict[str, tuple[Device, ...]]
"""By resource name."""


class Health(StrEnum):
    OK = "ok"
    FOREIGN = "foreign"
    UNHEALTHY = "unhealthy"
    STALE = "stale"


class GpuProcess(Struct, frozen=True, omit_defaults=True):
    pid: int
    memory_mib: int | None = None
    graphics: bool = False
    name: str | None = None
    user: str | None = None  # its Unix account
    container: str | None = None

    def __str__(self) -> str:
        size = None if self.memory_mib is None else format_size(self.memory_mib)
        where = self.container and f"container {self.container}"
        facts = ", ".join(filter(None, [self.name, self.user, where, size]))
        return f"pid {self.pid} ({facts})" if facts else f"pid {self.pid}"


class Reading(Struct, frozen=True, omit_defaults=True):
    """How one GPU is doing now."""

    health: Health = Health.OK
    reason: str | None = None
    utilization: int | None = None
    memory_used_mib: int | None = None
    temperature_c: int | None = None
    power_w: int | None = None
    processes: tuple[GpuProcess, ...] = ()

    @property
    def usable(self) -> bool:
        return self.health in (Health.OK, Health.STALE)


def reading_key(resource: str, address: str) -> str:
    """What a device's reading is filed under."""
    return address if resource == GPU else f"{resource}={address}"


def natural(text: str) -> list[str | int]:
    """A sort key under which "2" comes before "10"."""
    return [int(p) if i % 2 else p for i, p in enumerate(re.split(r"([0-9]{1,18})", text))]


def is_model(model: str | None, wanted: str) -> bool:
    """`a100` is "NVIDIA A100-SXM4-80GB", and `rtx4090` is "RTX 4090"; but `a10` is no A100."""
    letters = r"[\W_]*".join(re.findall(r"[^\W_]", wanted))
    return bool(letters and re.search(rf"(?i)(?<![^\W_]){letters}(?!(?<=\d)\d)", model or ""))


def addresses(devices: Devices) -> dict[str, list[str]]:
    return {name: [device.address for device in found] for name, found in devices.items()}


def any_simulated(devices: Devices) -> bool:
    return any(device.simulated for found in devices.values() for device in found)


def resources_file(component: str, devices: Devices) -> bytes:
    """Spark's resources file, for `spark.driver` or `spark.executor`."""
    return to_json(
        [
            {"id": {"componentName": component, "resourceName": name}, "addresses": held}
            for name, held in addresses(devices).items()
        ]
    )


def resource_flags(path: str, devices: Devices) -> list[str]:
    """How gpuyard's own drivers and executors are told what they hold."""
    flags = ["--resourcesFile", path]
    for name, held in addresses(devices).items():
        flags += ["--addresses", f"{name}={','.join(held)}"]
    return flags


VISIBILITY_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
    "ZE_FLAT_DEVICE_HIERARCHY",
    "NEURON_RT_VISIBLE_CORES",
)


def visibility(devices: Mapping[str, Sequence[Device]]) -> dict[str, str]:
    """The variables under which a process sees these devices and no others.

    This is the only place that knows vendors' variables.
    """
    env = {"CUDA_VISIBLE_DEVICES": "", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    for name, held in devices.items():
        if not held:
            continue
        by_uuid = any(device.by_uuid for device in held)  # CUDA does not take a mixed list
        ids = ",".join(d.uuid if by_uuid and d.uuid else d.inside or d.address for d in held)
        match held[0].vendor:
            case "amd":
                # ROCR filters first. HIP, which also obeys CUDA's variable, indexes what is left.
                inner = ",".join(map(str, range(len(held))))
                env["ROCR_VISIBLE_DEVICES"] = ids
                env["HIP_VISIBLE_DEVICES"] = env["CUDA_VISIBLE_DEVICES"] = inner
            case "intel":
                env["ZE_AFFINITY_MASK"] = ids
                env["ZE_FLAT_DEVICE_HIERARCHY"] = "COMPOSITE"  # count cards, as xpu-smi does
            case "neuron":
                env["NEURON_RT_VISIBLE_CORES"] = ids
            case _ if name == GPU:
                env["CUDA_VISIBLE_DEVICES"] = ids
    return env
