"""Chooses a worker's best-connected free GPUs: by NVLink, then PCIe distance, then NUMA node."""

import itertools
import math
from collections.abc import Sequence

from gpuyard.model.devices import Device

MAX_SETS_TRIED = 2000
_UNKNOWN_DISTANCE = 50


class Topology:
    def __init__(self, gpus: Sequence[Device]) -> None:
        self._gpus = gpus
        self._best: dict[tuple[tuple[int, ...], int], tuple[int, ...]] = {}
        self.uniform = not any(g.nvlinks or g.pcie_distance or g.numa_node for g in gpus)

    def _links(self, a: int, b: int) -> int:
        return self._gpus[a].nvlinks.get(self._gpus[b].address, 0)

    def _distance(self, a: int, b: int) -> int:
        return self._gpus[a].pcie_distance.get(self._gpus[b].address, _UNKNOWN_DISTANCE)

    def unlinked_pairs(self, chosen: Sequence[int]) -> int:
        return sum(not self._links(a, b) for a, b in itertools.combinations(chosen, 2))

    def best(self, free: tuple[int, ...], count: int) -> tuple[int, ...]:
        if (free, count) not in self._best:
            if len(self._best) > 10_000:
                self._best.clear()
            if math.comb(len(free), count) <= MAX_SETS_TRIED:
                sets = list(itertools.combinations(free, count))
            else:
                sets = [self._grown_from(seed, free, count) for seed in free]
            self._best[free, count] = min(sets, key=lambda chosen: self._cost(chosen, free))
        return self._best[free, count]

    def _grown_from(self, seed: int, free: tuple[int, ...], count: int) -> tuple[int, ...]:
        links, distance = self._links, self._distance
        near = sorted(free, key=lambda gpu: (gpu != seed, -links(seed, gpu), distance(seed, gpu)))
        return tuple(sorted(near[:count]))

    def _cost(self, chosen: tuple[int, ...], free: tuple[int, ...]) -> tuple[int, ...]:
        """Ranks a set by how well it is connected, then by how few links to other GPUs it cuts."""
        inside = list(itertools.combinations(chosen, 2))
        cut = [(a, b) for a in chosen for b in free if b not in chosen]
        return (
            self.unlinked_pairs(chosen),
            -sum(self._links(*pair) for pair in inside),
            sum(self._distance(*pair) for pair in inside),
            len({self._gpus[at].numa_node for at in chosen}),
            sum(self._links(*pair) for pair in cut),
            sum(_UNKNOWN_DISTANCE - self._distance(*pair) for pair in cut),
        )
