"""Keeps the last hour of each GPU's load on the worker, and sends it only on request."""

from collections import deque

from gpuyard.model.devices import Reading
from gpuyard.wire.messages.relayed import History, ReadHistory

from ..keeper.protocol import now

KEPT_S = 3600


class LoadHistory:
    def __init__(self) -> None:
        self._samples: dict[str, deque[tuple[float, int, int]]] = {}

    def add(self, address: str, reading: Reading) -> None:
        samples = self._samples.setdefault(address, deque())
        if reading.utilization is not None or reading.memory_used_mib is not None:
            samples.append((now(), reading.utilization or 0, reading.memory_used_mib or 0))
        while samples and samples[0][0] < now() - KEPT_S:
            samples.popleft()

    def read(self, request: ReadHistory) -> History:
        """Returns each GPU's load as averages over equal numbers of samples, oldest first."""
        series, span_s = {}, 0.0
        for address in set(request.addresses) & self._samples.keys():
            samples = [each for each in self._samples[address] if each[0] >= now() - request.span_s]
            step = max(1, -(-len(samples) // request.points))
            runs = [samples[at : at + step] for at in range(0, len(samples), step)]
            series[address] = [
                (sum(s[1] for s in run) // len(run), sum(s[2] for s in run) // len(run))
                for run in runs
            ]
            span_s = max(span_s, now() - samples[0][0] if samples else 0)
        return History(series, span_s)
