"""Serves `/metrics` for Prometheus. No label names an application, so series do not pile up."""

from collections import Counter
from collections.abc import Iterable, Iterator

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.responses import Response

from gpuyard.driver.monitoring.cluster_cache import ClusterCache, Use
from gpuyard.model.states import AppState
from gpuyard.model.views import WORKER_CONDITIONS

from .request import WebRequest

MIB = 1 << 20

Row = tuple[*tuple[str, ...], float | None]


def _gauge(name: str, text: str, labels: str, rows: Iterable[Row]) -> Metric:
    family = GaugeMetricFamily(f"gpuyard_{name}", text, labels=labels.split())
    for row in rows:
        if row[-1] is not None:
            family.add_metric(row[:-1], row[-1])
    return family


class _Cluster(Collector):
    def __init__(self, cache: ClusterCache) -> None:
        self._cache = cache

    def collect(self) -> Iterator[Metric]:
        yield from self._hardware()
        yield from self._work()

    def _hardware(self) -> Iterator[Metric]:
        totals, workers = self._cache.totals(), self._cache.workers.values()
        cards = self._cache.all_cards()
        states = [(each.lower(), totals.workers[each]) for each in WORKER_CONDITIONS]
        yield _gauge("workers", "Workers, by state.", "state", states)
        yield _gauge("gpus", "GPUs, by use.", "use", [(use, totals.uses[use]) for use in Use])
        for name, text, field, scale in (
            ("cores", "Cores offered.", "cores", 1),
            ("free_cores", "Cores not allocated.", "cores_free", 1),
            ("memory_bytes", "Memory offered.", "memory_mib", MIB),
            ("free_memory_bytes", "Memory not allocated.", "memory_free_mib", MIB),
        ):
            rows = [(worker.name, getattr(worker, field) * scale) for worker in workers]
            yield _gauge(f"worker_{name}", text, "worker", rows)
        facts = [(g.worker, g.address, g.uuid or "", g.model or "", use, 1) for g, use in cards]
        yield _gauge("gpu_info", "What a GPU is, and its use.", "worker gpu uuid model use", facts)
        shares = [(gpu.worker, gpu.address, 1 - gpu.free) for gpu, _ in cards]
        yield _gauge("gpu_allocated_ratio", "The share that is allocated.", "worker gpu", shares)
        for name, text, field, factor in (
            ("utilization_ratio", "The share of time that a GPU computes.", "utilization", 0.01),
            ("memory_bytes", "A GPU's memory.", "memory_mib", MIB),
            ("used_memory_bytes", "A GPU's memory in use.", "memory_used_mib", MIB),
            ("temperature_celsius", "A GPU's temperature.", "temperature_c", 1),
            ("power_watts", "The power that a GPU draws.", "power_w", 1),
        ):
            values = ((gpu, getattr(gpu, field)) for gpu, _ in cards)
            read = [(gpu.worker, gpu.address, value and value * factor) for gpu, value in values]
            yield _gauge(f"gpu_{name}", text, "worker gpu", read)

    def _work(self) -> Iterator[Metric]:
        cache = self._cache
        queues, users, services = cache.queues, cache.user_totals(), cache.services.values()
        waiting = [app for app in cache.apps.values() if app.state is AppState.ACCEPTED]
        longest: Counter[str] = Counter()
        for app in (app for app in waiting if app.started_at is None):
            longest[app.queue] = max(longest[app.queue], round(cache.now() - app.submitted_at))
        counts = [(q.name, s, getattr(q, s)) for q in queues for s in ("running", "waiting")]
        yield _gauge("applications", "Live applications.", "queue state", counts)
        waits = [(queue.name, longest[queue.name]) for queue in queues]
        yield _gauge("longest_wait_seconds", "The longest current wait.", "queue", waits)
        for prefix, label, rows, fields in (
            ("queue", "queue", queues, {"gpus": "gpus", "guaranteed_gpus": "guarantee"}),
            ("user", "user", users, {"gpus": "gpus", "idle_gpus": "idle"}),
            ("service", "service", services, {"replicas": "target", "ready_replicas": "ready"}),
        ):
            for name, field in fields.items():
                text = f"A {label}'s {name.replace('_', ' ').replace('gpus', 'GPUs')}."
                values = [(row.name, getattr(row, field)) for row in rows]
                yield _gauge(f"{prefix}_{name}", text, label, values)
        text = "Applications that have ended since the master started."
        ended = CounterMetricFamily("gpuyard_applications_ended", text, labels=["state"])
        for state in (state for state in AppState if state.ended):
            ended.add_metric([state.lower()], cache.ended_counts.get(state, 0))
        yield ended


def _metrics(web: WebRequest) -> Response:
    with web.logins.cache(web.client) as cache:
        return Response(generate_latest(_Cluster(cache)), media_type="text/plain; version=0.0.4")


ROUTES = {"GET /metrics": _metrics}
