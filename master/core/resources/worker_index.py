"""Live workers by what they have free, so that placing does not look at each of them.

Workers with equal rooms share a bucket. Each ask has a ranking of the buckets that can hold it,
and brings that up to date by judging only the buckets made since it last looked. An ask that fits
nowhere therefore costs nothing until some worker changes.
"""

import heapq
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.json import encode
from msgspec.structs import replace

from gpuyard.model.spec import Ask
from gpuyard.model.states import Offer, WorkerState
from gpuyard.model.units import WHOLE

from .fit import Hardware, Picks, Room, pick
from .fragmentation import Appetite, Cost
from .worker import Node, slots_of

MAX_RANKINGS = 5000


@dataclass(eq=False, slots=True)
class Bucket:
    room: Room
    serial: int
    largest_gpu: int  # its free share; a quick way to pass over the full
    nodes: dict[Node, None] = field(default_factory=dict)  # once empty, it stays so


@dataclass(slots=True)
class _Ranking:
    seen: int = 0
    heap: list[tuple[Cost, int, Bucket, Picks]] = field(default_factory=list)


class Index:
    def __init__(self, appetite: Appetite) -> None:
        self.appetite = appetite
        self.kinds: Counter[Hardware] = Counter()  # of all known workers, live or not
        self.unusual: set[Node] = set()  # those of which more is to be said than their room
        self._interned: dict[bytes, Hardware] = {}
        self._buckets: dict[Room, Bucket] = {}  # in the order of their serials
        self._homes: dict[Node, Bucket] = {}
        self._stale: dict[Node, None] = {}
        self._rankings: dict[Ask, _Ranking] = {}
        self._serial = 0

    def hardware(self, offer: Offer) -> Hardware:
        slots = [
            (r, replace(device, uuid=None, pci=None, cpus=(), files=()))
            for r, device in slots_of(offer)
        ]
        facts = offer.millicores, offer.memory_mib, offer.labels, slots, offer.features
        if (key := encode(facts, order="deterministic")) not in self._interned:
            self._interned[key] = Hardware(*facts)
        return self._interned[key]

    def changed(self, node: Node) -> None:
        self._stale[node] = None

    def forget(self, node: Node) -> None:
        self._refile()
        self.unusual.discard(node)

    def learn(self, ask: Ask) -> None:
        if self.appetite.learn(ask, self.kinds):
            self._rankings.clear()

    def buckets(self) -> list[Bucket]:
        self._refile()
        return list(self._buckets.values())

    def _refile(self) -> None:
        for node in self._stale:
            room = node.open_room if node.state is WorkerState.ALIVE else None
            unusual = (
                room is None or node.held_back or node.has_unusable or node.refusing or node.full
            )
            self.unusual.add(node) if unusual else self.unusual.discard(node)
            if old := self._homes.get(node):
                if old.room == room:
                    continue
                del self._homes[node], old.nodes[node]
                if not old.nodes:
                    del self._buckets[old.room]
            if room:
                if room not in self._buckets:
                    self._serial += 1
                    largest = max(room.free[: room.hardware.gpus], default=0)
                    self._buckets[room] = Bucket(room, self._serial, largest)
                self._homes[node] = self._buckets[room]
                self._homes[node].nodes[node] = None
        self._stale.clear()

    def fitting(self, ask: Ask) -> Iterator[tuple[Cost, Node, Picks]]:
        """The workers that have room for anyone's `ask`, best first. Change none while reading."""
        heap = self._ranked(ask)
        if heap:
            cost, _, bucket, picks = heap[0]
            yield from ((cost, node, picks) for node in bucket.nodes)
            for cost, _, bucket, picks in sorted(heap)[1:]:
                yield from ((cost, node, picks) for node in bucket.nodes)

    def _ranked(self, ask: Ask) -> list[tuple[Cost, int, Bucket, Picks]]:
        self._refile()
        if (ranking := self._rankings.get(ask)) is None:
            if len(self._rankings) >= MAX_RANKINGS:
                self._rankings.clear()
            ranking = self._rankings[ask] = _Ranking()
        heap, cost = ranking.heap, self.appetite.cost
        least_gpu = 0 if ask.gpu_memory_mib else min(ask.gpus, WHOLE)
        for bucket in reversed(self._buckets.values()):
            if bucket.serial <= ranking.seen:
                break
            if bucket.largest_gpu >= least_gpu and (picks := pick(bucket.room, ask)) is not None:
                heapq.heappush(heap, (cost(bucket.room, ask, picks), bucket.serial, bucket, picks))
        ranking.seen = self._serial
        if len(heap) > 2 * len(self._buckets):
            heap[:] = sorted(entry for entry in heap if entry[2].nodes)
        while heap and not heap[0][2].nodes:
            heapq.heappop(heap)
        return heap
