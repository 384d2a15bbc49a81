"""Defines the samples that the NVML probe sends to the worker daemon."""

from msgspec import Struct

from gpuyard.model.devices import Device, GpuProcess, Reading

Names = dict[str, list[str]]  # Maps a card's index or UUID to the UUIDs of its devices.


class Vitals(Struct, frozen=True, omit_defaults=True):
    """What NVML reports about one GPU. `HealthChecker` decides what that means."""

    reading: Reading = Reading()
    fault: str | None = None  # NVML reports such a fault for as long as it lasts.
    lost: bool = False
    ecc_errors: int = 0  # The uncorrectable errors since the card's last reset.
    xids: tuple[int, ...] = ()  # The driver's error codes since the last sample.
    processes: tuple[GpuProcess, ...] = ()


class Sample(Struct, frozen=True, omit_defaults=True):
    devices: list[Device] | None = None  # Only the first sample has these.
    names: Names = {}
    vitals: dict[str, Vitals] | None = None  # The keys are UUIDs.
    problem: str | None = None
    no_driver: bool = False
