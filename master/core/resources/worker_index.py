"""Indexes the live workers by their free resources, so that placement need not examine each one.

Workers with equal free resources share a bucket. Each ask has a ranking of the buckets that can
hold it, which is updated by judging only the buckets made since the ask was last looked up. An ask
that fits nowhere therefore costs nothing until some worker changes.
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
    largest_gpu: int  # The largest free share of one GPU, used to skip full workers quickly.
    workers: dict[Worker, None] = field(default_factory=dict)  # An emptied bucket is not reused.


@dataclass(slots=True)
class _Ranking:
    seen: int = 0
    heap: list[tuple[Cost, int, Bucket, Picks]] = field(default_factory=list)


class WorkerIndex:
    def __init__(self, profile: RequestProfile) -> None:
        self.profile = profile
        self.hardware_counts: Counter[Hardware] = Counter()  # This includes dead workers.
        self.unusual: set[Worker] = set()  # Workers whose bucket alone does not explain a wait.
        self._interned: dict[bytes, Hardware] = {}
        self._buckets: dict[FreeResources, Bucket] = {}  # These are in order of serial.
        self._bucket_of: dict[Worker, Bucket] = {}
        self._stale: dict[Worker, None] = {}
        self._rankings: dict[Ask, _Ranking] = {}
        self._serial = 0

    def hardware(self, offer: Offer) -> Hardware:
        blanks: dict[str, object] = {"uuid": None, "pci": None, "cpus": (), "files": ()}
        slots = [(resource, replace(device, **blanks)) for resource, device in slots_of(offer)]
        facts = offer.millicores, offer.memory_mib, offer.labels, slots, offer.features
        if (key := encode(facts, order="deterministic")) not in self._interned:
            self._interned[key] = Hardware(*facts)
        return self._interned[key]

    def changed(self, worker: Worker) -> None:
        self._stale[worker] = None

    def forget(self, worker: Worker) -> None:
        self._refresh()
        self.unusual.discard(worker)

    def learn(self, ask: Ask) -> None:
        if self.profile.learn(ask, self.hardware_counts):
            self._rankings.clear()

    def buckets(self) -> list[Bucket]:
        self._refresh()
        return list(self._buckets.values())

    def _refresh(self) -> None:
        for worker in self._stale:
            free = worker.unreserved if worker.state is WorkerState.ALIVE else None
            restricted = worker.held_back or worker.unusable or worker.refusing or worker.full
            if free is None or restricted:
                self.unusual.add(worker)
            else:
                self.unusual.discard(worker)
            if old := self._bucket_of.get(worker):
                if old.free == free:
                    continue
                del self._bucket_of[worker], old.workers[worker]
                if not old.workers:
                    del self._buckets[old.free]
            if free:
                if free not in self._buckets:
                    self._serial += 1
                    largest = max(free.shares[: free.hardware.gpus], default=0)
                    self._buckets[free] = Bucket(free, self._serial, largest)
                self._bucket_of[worker] = self._buckets[free]
                self._bucket_of[worker].workers[worker] = None
        self._stale.clear()

    def fitting(self, ask: Ask) -> Iterator[tuple[Cost, Worker, Picks]]:
        """Yields the workers with unreserved room, best first. Change no worker while iterating."""
        if heap := self._ranked(ask):
            cost, _, bucket, picks = heap[0]
            yield from ((cost, worker, picks) for worker in bucket.workers)
            for cost, _, bucket, picks in sorted(heap)[1:]:
                yield from ((cost, worker, picks) for worker in bucket.workers)

    def _ranked(self, ask: Ask) -> list[tuple[Cost, int, Bucket, Picks]]:
        self._refresh()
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
