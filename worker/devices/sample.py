"""What the probe's process tells the worker."""

from msgspec import Struct

from gpuyard.model.devices import Device, GpuProcess, Reading


class Vitals(Struct, frozen=True, omit_defaults=True):
    """What NVML says of one GPU. `health` draws the conclusions."""

    reading: Reading = Reading()
    fault: str | None = None  # one that NVML reports for as long as it lasts
    lost: bool = False
    ecc_errors: int = 0  # uncorrectable, since the card's last reset
    xids: tuple[int, ...] = ()  # since the last sample
    processes: tuple[GpuProcess, ...] = ()


class Sample(Struct, frozen=True, omit_defaults=True):
    devices: list[Device] | None = None  # in the first sample only
    names: dict[str, list[str]] = {}  # what a card's index or UUID stands for: its devices' UUIDs
    vitals: dict[str, Vitals] | None = None  # by UUID
    problem: str | None = None
    no_driver: bool = False
