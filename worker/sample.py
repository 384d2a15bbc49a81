"""What the probe's process tells the worker."""

from msgspec import Struct

from gpuyard.model.devices import Device, Reading


class Sample(Struct, frozen=True, omit_defaults=True):
    devices: list[Device] | None = None  # in the first sample only
    names: dict[str, list[str]] = {}  # what a card's index or UUID stands for: its devices' UUIDs
    readings: dict[str, Reading] | None = None  # by UUID
    problem: str | None = None
    no_driver: bool = False
