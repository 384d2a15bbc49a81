"""Live workers by what they have free, so that placing does not look at each of them.

Workers with equal rooms share a bucket. Each ask has a ranking of the buckets that can hold it,
and brings that up to date by judging only the buckets made since it last looked. An ask that fits
nowhere therefore costs nothing until some worker changes.
"""

import heapq
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.msgpack import encode
from msgspec.structs import replace

from gpuyard.model.spec import Ask
from gpuyard.model.states import Offer, WorkerState
from gpuyard.model.units import WHOLE

from .fit import FreeResources, Hardware, Picks, pick
from .fragmentation import Cost, RequestProfile
from .worker import Worker, slots_of

MAX_RANKINGS = 5000


@dataclass(eq=False, slots=True)
class Bucket:
    free: FreeResources
    serial: int
    largest_gpu: int  # its free share; a quick way to pass over the full
    workers: dict[Worker, None] = field(default_factory=dict)  # once empty, it stays so


@dataclass(slots=True)
class _Ranking:
    seen: int = 0
    heap: list[tuple[Cost, int, Bucket, Picks]] = field(default_factory=list)


class WorkerIndex:
    def __init__(self, profile: RequestProfile) -> None:
        self.profile = profile
        self.hardware_counts: Counter[Hardware] = Counter()  # of all known workers, live or not
        self.unusual: set[Worker] = set()  # those of which more is to be said than their room
        self._interned: dict[bytes, Hardware] = {}
        self._buckets: dict[FreeResources, Bucket] = {}  # in the order of their serials
        self._homes: dict[Worker, Bucket] = {}
        self._stale: dict[Worker, None] = {}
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

    def changed(self, worker: Worker) -> None:
        self._stale[worker] = None

    def forget(self, worker: Worker) -> None:
        self._refile()
        self.unusual.discard(worker)

    def learn(self, ask: Ask) -> None:
        if self.profile.learn(ask, self.hardware_counts):
            self._rankings.clear()

    def buckets(self) -> list[Bucket]:
        self._refile()
        return list(self._buckets.values())

    def _refile(self) -> None:
        for worker in self._stale:
            free = worker.unreserved if worker.state is WorkerState.ALIVE else None
            unusual = (
                free is None
                or worker.held_back
                or worker.has_unusable
                or worker.refusing
                or worker.full
            )
            self.unusual.add(worker) if unusual else self.unusual.discard(worker)
            if old := self._homes.get(worker):
                if old.free == free:
                    continue
                del self._homes[worker], old.workers[worker]
                if not old.workers:
                    del self._buckets[old.free]
            if free:
                if free not in self._buckets:
                    self._serial += 1
                    largest = max(free.shares[: free.hardware.gpus], default=0)
                    self._buckets[free] = Bucket(free, self._serial, largest)
                self._homes[worker] = self._buckets[free]
                self._homes[worker].workers[worker] = None
        self._stale.clear()

    def fitting(self, ask: Ask) -> Iterator[tuple[Cost, Worker, Picks]]:
        """The workers that have room for anyone's `ask`, best first. Change none while reading."""
        heap = self._ranked(ask)
        if heap:
            cost, _, bucket, picks = heap[0]
            yield from ((cost, worker, picks) for worker in bucket.workers)
            for cost, _, bucket, picks in sorted(heap)[1:]:
                yield from ((cost, worker, picks) for worker in bucket.workers)

    def _ranked(self, ask: Ask) -> list[tuple[Cost, int, Bucket, Picks]]:
        self._refile()
        if (ranking := self._rankings.get(ask)) is None:
            if len(self._rankings) >= MAX_RANKINGS:
                self._rankings.clear()
            ranking = self._rankings[ask] = _Ranking()
        heap, cost = ranking.heap, self.profile.cost
        least_gpu = 0 if ask.gpu_memory_mib else min(ask.gpus, WHOLE)
        for bucket in reversed(self._buckets.values()):
            if bucket.serial <= ranking.seen:
                break
            if bucket.largest_gpu >= least_gpu and (picks := pick(bucket.free, ask)) is not None:
                heapq.heappush(heap, (cost(bucket.free, ask, picks), bucket.serial, bucket, picks))
        ranking.seen = self._serial
        if len(heap) > 2 * len(self._buckets):
            heap[:] = sorted(entry for entry in heap if entry[2].workers)
        while heap and not heap[0][2].workers:
            heapq.heappop(heap)
        return heap
