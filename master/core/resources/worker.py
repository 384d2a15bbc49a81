"""One worker's resources and who holds them. The only code that counts free and used."""

import functools
import sys
from collections.abc import Callable, Iterable

from gpuyard.model.devices import GPU, Device, Health, Reading, natural, reading_key
from gpuyard.model.spec import Ask
from gpuyard.model.states import Allocation, Hold, Offer, WorkerState
from gpuyard.model.units import WHOLE

from ..records import Container, Drain
from . import fit
from .fit import FreeResources, Hardware, Picks, Shape


def slots_of(offer: Offer) -> list[tuple[str, Device]]:
    """Every device, with the GPUs first, and "2" before "10"."""
    slots = [(resource, device) for resource, found in offer.devices.items() for device in found]
    return sorted(slots, key=lambda slot: (slot[0] != GPU, slot[0], natural(slot[1].address)))


class Overbooked(AssertionError):
    """A placement would give a device two owners. That is a bug, so its batch is not saved."""


class Worker:
    def __init__(
        self, offer: Offer, hardware: Hardware, on_change: Callable[["Worker"], None]
    ) -> None:
        self.name = offer.name
        self.sort_key = natural(offer.name), offer.name
        self.containers: dict[str, Container] = {}
        self.holdings: dict[str, Allocation] = {}
        """By container id. Besides `containers`, it has those that have ended for the master but
        may still have a process, and the unmanaged drivers on the same host."""
        self.given_up: dict[str, Allocation] = {}
        """Containers that have ended for the master, until this worker says they are gone."""
        self.reported: dict[str, Reading] = {}
        self.duplicates: dict[str, str] = {}  # GPUs that are another worker's, with the reason
        self.readings: dict[str, Reading] = {}  # those two together
        self.quiet_since: dict[str, float] = {}  # these two are by GPU address; see idleness.py
        self.idle: set[str] = set()
        self.drain: Drain | None = None
        self.heard_at = 0.0
        self.state = WorkerState.UNKNOWN
        self.held_back: tuple[Ask, ...] = ()  # for a waiting application; see claims.py
        self._on_change = on_change
        self._free: FreeResources | None = None
        self.set_offer(offer, hardware)

    def set_offer(self, offer: Offer, hardware: Hardware) -> None:
        self.offer, self.hardware = offer, hardware
        self._slots = slots_of(offer)
        self._positions = {(r, device.address): at for at, (r, device) in enumerate(self._slots)}
        self.devices = {
            resource: tuple(device for kind, device in self._slots if kind == resource)
            for resource in offer.devices
        }
        self._unusable: list[tuple[int, int]] = []
        self.max_containers = sys.maxsize if offer.max_containers is None else offer.max_containers
        self._used = [0] * len(self._slots)
        self._used_millicores = self._used_memory_mib = 0
        for allocation in self.holdings.values():
            self._count(allocation, 1)
        self._changed()

    def set_state(self, state: WorkerState) -> None:
        self.state = state
        self._changed()

    def set_drain(self, drain: Drain | None) -> None:
        self.drain = drain
        self._changed()

    @property
    def refusing(self) -> str | None:
        """Why it takes no new work."""
        return str(self.drain) if self.drain else self.offer.refusing

    def set_readings(self, readings: dict[str, Reading]) -> bool:
        """True if that changes which devices may be handed out."""
        self.reported = readings
        if self.duplicates:
            taken = self.duplicates.items()
            readings = readings | {address: Reading(Health.FOREIGN, why) for address, why in taken}
        out = {key for key, reading in readings.items() if not reading.usable}
        sick = [(at, WHOLE) for key, at in self._positions.items() if reading_key(*key) in out]
        before, self.readings, self._unusable = self._unusable, readings, sick
        if changed := before != self._unusable:
            self._changed()
        return changed

    @property
    def has_unusable(self) -> bool:
        return bool(self._unusable)

    def hold_back(self, asks: tuple[Ask, ...]) -> None:
        self.held_back = asks
        self._changed()

    @property
    def full(self) -> bool:
        return len(self.holdings) >= self.max_containers

    def check_free(self, allocation: Allocation) -> None:
        """Call before a new container is placed here."""
        used = list(self._used)
        for at, share in self.picks_of(allocation.holds):
            used[at] += share
            if used[at] > WHOLE:
                resource, device = self._slots[at]
                raise Overbooked(f"{resource} {device.address} of {self.name} is booked twice")

    def hold(self, holder: str, allocation: Allocation) -> None:
        """Records a fact. What a worker reports may overlap, and then nothing of it is free."""
        self.release(holder)
        self.holdings[holder] = allocation
        self._count(allocation, 1)

    def release(self, holder: str) -> bool:
        if (allocation := self.holdings.pop(holder, None)) is not None:
            self._count(allocation, -1)
        return allocation is not None

    def _count(self, allocation: Allocation, sign: int) -> None:
        self._used_millicores += sign * allocation.millicores
        self._used_memory_mib += sign * allocation.memory_mib
        for at, share in self.picks_of(allocation.holds):
            self._used[at] += sign * share
        self._changed()

    def _changed(self) -> None:
        self._free = None
        self._on_change(self)

    def picks_of(self, holds: Iterable[Hold]) -> list[tuple[int, int]]:
        """A hold on a device that is no longer offered counts for nothing."""
        found = ((self._positions.get((hold.resource, hold.address)), hold.share) for hold in holds)
        return [(at, share) for at, share in found if at is not None]

    @property
    def free_millicores(self) -> int:
        return max(0, self.offer.millicores - self._used_millicores)

    @property
    def free_memory_mib(self) -> int:
        return max(0, self.offer.memory_mib - self._used_memory_mib)

    def free_share(self, resource: str, address: str) -> int:
        return max(0, WHOLE - self._used[self._positions[resource, address]])

    @property
    def free(self) -> FreeResources:
        if self._free is None and self.full:
            self._free = self.hardware.empty.used_up
        elif self._free is None:
            hardware, millicores, memory_mib, shares = self.free_beside(())
            self._free = FreeResources(
                hardware,
                max(0, millicores - self._used_millicores),
                max(0, memory_mib - self._used_memory_mib),
                tuple([f - u if f > u else 0 for f, u in zip(shares, self._used, strict=True)]),
            )
        return self._free

    @property
    def unreserved(self) -> FreeResources:
        """What anyone may have."""
        return functools.reduce(fit.spare, self.held_back, self.free)

    def free_beside(self, allocations: Iterable[Allocation]) -> FreeResources:
        """What would be free if only these were here."""
        free = self.hardware.empty
        if self.refusing:
            free = free.used_up
        elif self._unusable:
            free = free.less(0, 0, self._unusable)
        for count, each in enumerate(allocations, 1):
            if count >= self.max_containers:
                return free.used_up
            free = free.less(each.millicores, each.memory_mib, self.picks_of(each.holds))
        return free

    def bars(self, shape: Shape) -> str | None:
        """Why a shape may not run on this worker in particular, whatever is free."""
        if shape.host_id not in (None, self.offer.host_id):
            return "not the driver's host"
        return "its program cannot start there" if self.name in shape.unfit else None

    def narrowed(self, free: FreeResources, shape: Shape) -> FreeResources:
        if not shape.among:
            return free
        limited = {resource for resource, _ in shape.among}
        others = (
            at
            for key, at in self._positions.items()
            if key[0] in limited and key not in shape.among
        )
        return free.less(0, 0, ((at, WHOLE) for at in others))

    def pick(self, free: FreeResources, shape: Shape) -> Picks | None:
        """`room` is this worker's, now or under some supposition."""
        return None if self.bars(shape) else fit.pick(self.narrowed(free, shape), shape.ask)

    def allocation(self, ask: Ask, picks: Picks) -> Allocation:
        holds = (Hold(self._slots[at][0], self._slots[at][1].address, share) for at, share in picks)
        return Allocation(ask.millicores, ask.memory_mib, tuple(holds))
