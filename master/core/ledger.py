"""One worker's resources and who holds them. The only code that counts free and used."""

from collections.abc import Iterable, Sequence

from gpuyard.master.core.records import Container, Shape
from gpuyard.model.devices import GPU, Device, Reading, natural
from gpuyard.model.spec import describe_amount
from gpuyard.model.states import Allocation, Hold, Offer, WorkerState
from gpuyard.model.units import CORE, WHOLE, format_size, plural, ratio


class Node:
    def __init__(self, offer: Offer, state: WorkerState = WorkerState.UNKNOWN) -> None:
        self.name = offer.name
        self.state = state
        self.containers: dict[str, Container] = {}
        self.holdings: dict[str, Allocation] = {}
        """By container id. Besides `containers`, it has those that have ended for the master but
        may still have a process, and the unmanaged drivers on the same host."""
        self.readings: dict[str, Reading] = {}
        self.heard_at = 0.0
        self._used_millicores = self._used_memory_mib = 0
        self._used: dict[tuple[str, str], int] = {}
        self.set_offer(offer)

    def set_offer(self, offer: Offer) -> None:
        self.offer = offer
        self.devices = {
            name: tuple(sorted(found, key=lambda device: natural(device.address)))
            for name, found in offer.devices.items()
        }

    @property
    def free_millicores(self) -> int:
        return max(0, self.offer.millicores - self._used_millicores)

    @property
    def free_memory_mib(self) -> int:
        return max(0, self.offer.memory_mib - self._used_memory_mib)

    def free_share(self, resource: str, address: str) -> int:
        return max(0, WHOLE - self._used.get((resource, address), 0))

    def free_shares(self, resource: str) -> int:
        return sum(self.free_share(resource, d.address) for d in self.devices.get(resource, ()))

    def hold(self, holder: str, allocation: Allocation) -> None:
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
        for hold in allocation.holds:
            key = hold.resource, hold.address
            self._used[key] = self._used.get(key, 0) + sign * hold.share

    def obstacle(self, shape: Shape) -> str | None:
        """Why a container does not fit here now. Placing and explaining both ask this."""
        ask = shape.ask
        if self.state is not WorkerState.ALIVE:
            return "dead" if self.state is WorkerState.DEAD else "not connected"
        if shape.host_id not in (None, self.offer.host_id):
            return "not the driver's host"
        if self.name in shape.unfit:
            return "its program cannot start there"
        for resource, amount in ask.resources:
            if self._pick(shape, resource, amount) is None:
                return f"less than {describe_amount(resource, amount)} free"
        if self.free_millicores < ask.millicores:
            return f"less than {plural(ratio(ask.millicores, CORE), 'core')} free"
        if self.free_memory_mib < ask.memory_mib:
            return f"less than {format_size(ask.memory_mib)} of memory free"
        return None

    def allocate(self, shape: Shape) -> Allocation:
        """What a container that fits would get."""
        holds = [
            Hold(resource, device.address, min(amount, WHOLE))
            for resource, amount in shape.ask.resources
            for device in self._pick(shape, resource, amount) or ()
        ]
        return Allocation(shape.ask.millicores, shape.ask.memory_mib, tuple(holds))

    def emptied(self) -> "Node":
        """This worker at its best: alive, healthy and idle."""
        return Node(self.offer, WorkerState.ALIVE)

    def _pick(self, shape: Shape, resource: str, amount: int) -> Sequence[Device] | None:
        share, count = min(amount, WHOLE), max(1, amount // WHOLE)
        limited = any(name == resource for name, _ in shape.among)
        free = [
            device
            for device in self.devices.get(resource, ())
            if self.free_share(resource, device.address) >= share
            and not (device.solo and count > 1)
            and not (limited and (resource, device.address) not in shape.among)
            and (resource != GPU or self.readings.get(device.address, _FINE).usable)
        ]
        if len(free) < count:
            return None
        if share < WHOLE:
            return [min(free, key=lambda device: self.free_share(resource, device.address))]
        if free[0].contiguous:
            runs = (free[i : i + count] for i in range(len(free) - count + 1))
            return next(filter(_consecutive, runs), None)
        return free[:count]


_FINE = Reading()


def _consecutive(devices: Iterable[Device]) -> bool:
    numbers = [int(d.address) if d.address.isdecimal() else -2 for d in devices]
    return numbers == list(range(numbers[0], numbers[0] + len(numbers)))
