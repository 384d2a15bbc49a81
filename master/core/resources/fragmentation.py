"""What a placement costs: the GPU that it leaves free but hard to use.

GPU is stranded in four ways: as the remainder of a part-used card; as whole cards that are too few
for a request for several; as cards whose worker has too few cores or too little memory left to
serve them; and as common cards left free while those that people ask for by name are taken. What
requests need is learned from those seen so far.
"""

from collections import Counter

from gpuyard.model.devices import GPU
from gpuyard.model.spec import Ask
from gpuyard.model.units import WHOLE

from .fit import FreeResources, Hardware, Picks, hole

STARVED_WEIGHT = 0.1
LEAN, HEAVY = 1.4, 0.7
"""Requests differ, so starved cards are counted for a lean, an average and a heavy one."""

ODD_WEIGHT = 0.04
SCARCE_WEIGHT = 0.05
MEMORY_SPAN = 10_000
"""Roughly how many requests are remembered."""

Cost = tuple[float, ...]


class RequestProfile:
    """The cores and memory that go with one GPU, and the kinds of GPU that are asked for."""

    def __init__(self, millicores_per_gpu: int, memory_mib_per_gpu: int) -> None:
        self._sums = [float(WHOLE), float(millicores_per_gpu), float(memory_mib_per_gpu)]
        self._choosy: dict[Ask, float] = {}
        self._several: dict[int, float] = {}  # shares asked for, by cards at once
        self._seen, self._review_at = 0, 1
        self._review(Counter())

    def learn(self, ask: Ask, hardware_counts: Counter[Hardware]) -> bool:
        """True if costs have changed. They do so at intervals, so that they can be remembered."""
        if not (gpus := ask.gpus):
            return False
        amounts = gpus, ask.millicores, ask.memory_mib
        self._sums = [total + amount for total, amount in zip(self._sums, amounts, strict=True)]
        if ask.gpu_models or ask.min_gpu_memory_mib or ask.labels:
            choice = Ask(
                0, 0, ((GPU, WHOLE),), 0, ask.min_gpu_memory_mib, ask.gpu_models, ask.labels
            )
            self._choosy[choice] = self._choosy.get(choice, 0) + gpus
        if gpus > WHOLE:
            self._several[gpus // WHOLE] = self._several.get(gpus // WHOLE, 0) + gpus
        self._seen += 1
        if self._seen < self._review_at:
            return False
        self._review(hardware_counts)
        self._review_at = min(2 * self._seen, self._seen + MEMORY_SPAN)
        if self._seen >= MEMORY_SPAN:
            self._sums = [total / 2 for total in self._sums]
            self._several = {cards: n / 2 for cards, n in self._several.items() if n > WHOLE}
            self._choosy = {ask: n / 2 for ask, n in self._choosy.items() if n > WHOLE}
        return True

    def _review(self, hardware_counts: Counter[Hardware]) -> None:
        shares, millicores, memory_mib = self._sums
        self._shares_per_millicore = shares / max(millicores, 1e-3)
        self._shares_per_mib = shares / memory_mib if memory_mib >= 1 else None
        self._odd = [  # of so many whole cards, how many the average request could not use
            sum(cards % size * wanted / shares for size, wanted in self._several.items())
            for cards in range(1 + max((hardware.gpus for hardware in hardware_counts), default=0))
        ]
        # A kind's scarcity is 1 if requests for it alone would fill it just as the cluster fills.
        self._scarcity: dict[Hardware, float] = {}
        all_gpus = sum(hardware.gpus * count for hardware, count in hardware_counts.items())
        for choice, wanted in self._choosy.items():
            suitable = [hardware for hardware in hardware_counts if hardware.suits(choice)]
            supply = sum(hardware.gpus * hardware_counts[hardware] for hardware in suitable)
            for hardware in suitable:
                pressure = (wanted / shares) / (supply / all_gpus)
                self._scarcity[hardware] = self._scarcity.get(hardware, 0) + pressure

    def _starved(self, idle: int, millicores: int, memory_mib: int) -> float:
        served = millicores * self._shares_per_millicore
        if self._shares_per_mib is not None:
            served = min(served, memory_mib * self._shares_per_mib)
        if idle <= served * HEAVY:
            return 0.0
        return idle - served * HEAVY + max(0, idle - served) + max(0, idle - served * LEAN)

    def cost(self, free: FreeResources, ask: Ask, picks: Picks) -> Cost:
        """Lower is better. Ties go to a worker that is in use, and then to the fullest."""
        hardware, millicores, memory_mib, shares = free
        idle = left = sum(shares[: hardware.gpus])
        whole = whole_left = shares[: hardware.gpus].count(WHOLE)
        holes = 0.0
        for at, share in picks:
            if at < hardware.gpus:
                left -= share
                whole_left -= shares[at] == WHOLE
                if share < WHOLE:
                    holes += hole(shares[at] - share) - hole(shares[at])
        starved = self._starved(left, millicores - ask.millicores, memory_mib - ask.memory_mib)
        starved -= self._starved(idle, millicores, memory_mib)
        scarce = (idle - left) * min(1, self._scarcity.get(hardware, 0))
        odd = self._odd[whole_left] - self._odd[whole] if whole < len(self._odd) else 0
        stranded = holes + ODD_WEIGHT * odd
        stranded += (STARVED_WEIGHT * starved + SCARCE_WEIGHT * scarce) / WHOLE
        unlinked = 0
        if len(picks) > 1:
            unlinked = hardware.topology.unlinked_pairs(
                [at for at, _ in picks if at < hardware.gpus]
            )
        opens_a_worker = bool(idle) and (not picks or free == hardware.empty)
        return unlinked, round(stranded, 6), opens_a_worker, left, -millicores
