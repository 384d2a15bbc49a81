"""Whether a container fits in what a worker has free, and which devices it would get.

These are pure functions of `FreeResources`, a value that does not name its worker. Workers with
the same hardware and load are therefore judged once, and the scheduler can ask "what if".
"""

import math
from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple

from msgspec import Struct

from gpuyard.model import features
from gpuyard.model.devices import GPU, Device, is_model
from gpuyard.model.spec import Ask
from gpuyard.model.units import CORE, WHOLE, format_size, plural, ratio

from .topology import Topology

Picks = tuple[tuple[int, int], ...]
"""Devices by position, each with the share that is taken of it."""


class Shape(Struct, frozen=True, cache_hash=True):
    """All that decides whether a container fits on a worker."""

    ask: Ask
    unfit: frozenset[str] = frozenset()
    host_id: str | None = None
    among: frozenset[tuple[str, str]] = frozenset()  # for these resources, only these addresses


class DeviceNeed(NamedTuple):
    resource: str
    needed: int
    options: Picks  # the devices that would do


class ObstacleCode(Enum):
    HARDWARE = auto()  # Even an idle worker lacks the resource.
    LABEL = auto()
    TOO_OLD = auto()  # The worker's release lacks a feature that the ask needs.
    IN_USE = auto()  # The worker has the resource, but too little of it is free.
    OUT_OF_SERVICE = auto()  # This is IN_USE on a worker that has unusable devices.
    OTHER = auto()


class Obstacle(NamedTuple):
    """Why a container cannot go on a worker. Code reads `code` and `resource`, never `text`."""

    text: str
    code: ObstacleCode = ObstacleCode.OTHER
    resource: str | None = None


class Hardware:
    """What identical workers have in common. Their devices are one list, with the GPUs first."""

    def __init__(
        self,
        millicores: int,
        memory_mib: int,
        labels: dict[str, str],
        slots: list[tuple[str, Device]],
        features: frozenset[str] = frozenset(),
    ) -> None:
        self.labels, self.slots, self.features = labels, slots, features
        self.gpus = sum(resource == GPU for resource, _ in slots)
        self.topology = Topology([device for _, device in slots[: self.gpus]])
        self.empty = FreeResources(self, millicores, memory_mib, (WHOLE,) * len(slots))
        self._wants: dict[Ask, tuple[DeviceNeed, ...] | Obstacle] = {}

    def wants(self, ask: Ask) -> tuple[DeviceNeed, ...] | Obstacle:
        """The devices that could serve an ask, or why even an idle worker could not."""
        if (known := self._wants.get(ask)) is None:
            if len(self._wants) > 10_000:
                self._wants.clear()
            known = self._wants[ask] = self._match(ask)
        return known

    def suits(self, ask: Ask) -> bool:
        return not isinstance(self.wants(ask), Obstacle)

    def _match(self, ask: Ask) -> tuple[DeviceNeed, ...] | Obstacle:
        for name, value in ask.labels:
            if self.labels.get(name) != value:
                return Obstacle(f"not labelled {name}={value}", ObstacleCode.LABEL)
        wants = []
        for resource, amount in ask.resources:
            needed = max(1, amount // WHOLE)
            shares = (
                (at, _share_of(device, ask, amount, resource == GPU))
                for at, (kind, device) in enumerate(self.slots)
                if kind == resource and not (device.solo and needed > 1)
            )
            wants.append(DeviceNeed(resource, needed, tuple((at, n) for at, n in shares if n)))
            if len(wants[-1].options) < needed:
                return Obstacle(f"does not have {ask.describe(resource)}", ObstacleCode.HARDWARE)
        if self.empty.millicores < ask.millicores:
            return Obstacle(
                f"does not have {plural(ratio(ask.millicores, CORE), 'core')}",
                ObstacleCode.HARDWARE,
            )
        if self.empty.memory_mib < ask.memory_mib:
            return Obstacle(
                f"does not have {format_size(ask.memory_mib)} of memory", ObstacleCode.HARDWARE
            )
        if lacking := ask.features - self.features:
            return Obstacle(f"too old for {features.describe(lacking)}", ObstacleCode.TOO_OLD)
        return tuple(wants)


def _share_of(device: Device, ask: Ask, amount: int, is_gpu: bool) -> int:
    """0 if this device will not do."""
    share = min(amount, WHOLE)
    if is_gpu:
        if ask.gpu_models and not any(is_model(device.model, each) for each in ask.gpu_models):
            return 0
        if (device.memory_mib or 0) < max(ask.min_gpu_memory_mib, ask.gpu_memory_mib):
            return 0
        if ask.gpu_memory_mib and device.memory_mib:
            share = max(1, ask.gpu_memory_mib * WHOLE // device.memory_mib)
    return WHOLE if device.exclusive else share


class FreeResources(NamedTuple):
    hardware: Hardware
    millicores: int
    memory_mib: int
    shares: tuple[int, ...]  # each device's share; 0 for one that is not usable

    @property
    def free_gpus(self) -> int:
        return sum(self.shares[: self.hardware.gpus])

    @property
    def used_up(self) -> "FreeResources":
        return FreeResources(self.hardware, 0, 0, (0,) * len(self.shares))

    def less(
        self, millicores: int, memory_mib: int, picks: Iterable[tuple[int, int]]
    ) -> "FreeResources":
        shares = list(self.shares)
        for at, share in picks:
            shares[at] = max(0, shares[at] - share)
        left = max(0, self.millicores - millicores), max(0, self.memory_mib - memory_mib)
        return FreeResources(self.hardware, *left, tuple(shares))


def pick(free: FreeResources, ask: Ask) -> Picks | None:
    """The devices that a container would get here, or None if it does not fit."""
    if free.millicores < ask.millicores or free.memory_mib < ask.memory_mib:
        return None
    wants = free.hardware.wants(ask)
    if isinstance(wants, Obstacle):
        return None
    picks: Picks = ()
    for want in wants:
        if (chosen := _choose(free, want)) is None:
            return None
        picks += chosen
    return picks


def obstacle(free: FreeResources, ask: Ask) -> Obstacle | None:
    """Why `pick` gives None."""
    wants = free.hardware.wants(ask)
    if isinstance(wants, Obstacle):
        return wants
    if short := next((want for want in wants if _choose(free, want) is None), None):
        amount = ask.describe(short.resource)
    elif free.millicores < ask.millicores:
        amount = plural(ratio(ask.millicores, CORE), "core")
    elif free.memory_mib < ask.memory_mib:
        amount = f"{format_size(ask.memory_mib)} of memory"
    else:
        return None
    return Obstacle(
        f"less than {amount} free", ObstacleCode.IN_USE, short.resource if short else None
    )


def hole(shares: int) -> float:
    """What a part-used card costs. Being concave, it prefers one large hole to two small ones."""
    return math.sqrt(shares / WHOLE) if shares < WHOLE else 0.0


def _choose(free: FreeResources, want: DeviceNeed) -> Picks | None:
    shares, needed = free.shares, want.needed
    usable = [option for option in want.options if shares[option[0]] >= option[1]]
    if len(usable) <= needed and (len(usable) < needed or needed == 1):
        return tuple(usable) if len(usable) == needed else None
    hardware = free.hardware
    if needed == 1 and usable[0][1] < WHOLE:
        begun = [option for option in usable if shares[option[0]] < WHOLE]
        if begun:
            return (min(begun, key=lambda o: hole(shares[o[0]] - o[1]) - hole(shares[o[0]])),)
    if hardware.slots[usable[0][0]][1].contiguous:
        runs = (tuple(usable[i : i + needed]) for i in range(len(usable) - needed + 1))
        return next((run for run in runs if _consecutive(hardware, run)), None)
    if want.resource != GPU or hardware.topology.uniform:
        return tuple(usable[:needed])
    taken = dict(usable)
    return tuple((at, taken[at]) for at in hardware.topology.best(tuple(taken), needed))


def _consecutive(hardware: Hardware, run: Picks) -> bool:
    addresses = [hardware.slots[at][1].address for at, _ in run]
    first = int(addresses[0]) if addresses[0].isdecimal() else 0
    return len(run) == 1 or addresses == [str(first + n) for n in range(len(run))]


def spare(free: FreeResources, ask: Ask) -> FreeResources:
    """What is left for others when all that `ask` needs, and no more, is held back for it."""
    return free.less(ask.millicores, ask.memory_mib, _nearest_to_free(free, ask))


def shortfall(free: FreeResources, ask: Ask) -> float:
    """How far a room that could one day hold `ask` is from holding it, roughly in devices."""
    devices = sum(max(0, share - free.shares[at]) for at, share in _nearest_to_free(free, ask))
    cores = max(0, ask.millicores - free.millicores) / max(1, ask.millicores)
    memory = max(0, ask.memory_mib - free.memory_mib) / max(1, ask.memory_mib)
    return devices / WHOLE + (cores + memory) / 10


def _nearest_to_free(free: FreeResources, ask: Ask) -> list[tuple[int, int]]:
    wants = free.hardware.wants(ask)
    return [
        option
        for want in (() if isinstance(wants, Obstacle) else wants)
        for option in sorted(want.options, key=lambda o: o[1] - free.shares[o[0]])[: want.needed]
    ]
