"""What everyday commands print."""

import time

from rich.text import Text

from gpuyard.driver.host.notices import printable
from gpuyard.model.devices import GPU
from gpuyard.model.spec import EXECUTOR
from gpuyard.model.states import label
from gpuyard.model.units import format_duration, format_size
from gpuyard.model.views import (
    AppSummary,
    AppView,
    AuditEntry,
    GpuView,
    QueueView,
    ServiceView,
    TokenView,
    UsageView,
    WhyView,
    WorkerView,
)

from .layout import print_facts, print_table

ENDED_SHOWN = 30
STYLES = {
    **dict.fromkeys(["RUNNING", "ALIVE", "ok", "ready"], "green"),
    **dict.fromkeys(
        [
            "ACCEPTED",
            "ALLOCATED",
            "not ready",
            "LAUNCHING",
            "UNKNOWN",
            "DRAINING",
            "DRAINED",
            "stale",
            "warning",
            "foreign",
        ],
        "yellow",
    ),
    **dict.fromkeys(["FAILED", "LOST", "DEAD", "unhealthy", "problem"], "red"),
    **dict.fromkeys(["KILLED", "revoked"], "magenta"),
}


def _state(state: str) -> Text:
    return Text(label(state), style=STYLES.get(state, ""))


def _when(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(at))


def _simulated(text: object, simulated: bool) -> str:
    return f"{text} (simulated)" if simulated else str(text)


def _elapsed(app: AppSummary) -> str:
    return format_duration(app.elapsed_s(time.time()))


def _counts(app: AppSummary) -> str:
    return ", ".join(f"{count:,} {label(state)}" for state, count in (app.elements or {}).items())


def apps(rows: list[AppSummary], if_none: str) -> None:
    queued = any(app.queue != "default" for app in rows)
    print_table(
        "ID NAME USER QUEUE STATE GPUS TIME EXIT REASON",
        (
            (
                *(app.id, app.name, app.user, app.queue if queued else None, _state(app.state)),
                _simulated(f"{app.gpus:.3g}", app.simulated) if app.gpus else "-",
                *(
                    _elapsed(app),
                    app.exit_code,
                    "; ".join(filter(None, [_counts(app), app.reason])),
                ),
            )
            for app in rows
        ),
        if_none,
    )


def status(app: AppView) -> None:
    state = _state(app.state)
    if app.exit_code is not None:
        state.append(f", exit code {app.exit_code}", style="default")
    mains = [c for c in app.containers if c.folder and c.group != EXECUTOR]
    print_facts(
        {
            "Application": f"{app.id}  {app.name}",
            "User": f"{app.user}, in queue {app.queue}"
            + f", priority {app.priority}" * bool(app.priority),
            "State": state,
            "Elements": _counts(app),
            "Reason": app.reason,
            "Warning": "; ".join(app.warnings),
            "Progress": app.progress is not None and f"{app.progress:.0%}",
            "Tracking": app.tracking_url,
            "Submitted": _when(app.submitted_at),
            "Started": app.started_at and _when(app.started_at),
            "Ended": app.ended_at and f"{_when(app.ended_at)}, after {_elapsed(app)}",
            "History": " > ".join(label(step.state) for step in app.history),
            "Folder": mains and not app.elements and f"{mains[-1].worker}:{mains[-1].folder}",
        }
    )
    live = [container for container in app.containers if not container.state.ended]
    ended = [container for container in app.containers if container.state.ended]
    if app.containers:
        print()
        print_table(
            "CONTAINER GROUP WORKER STATE CORES MEMORY DEVICES EXIT REASON",
            (
                (
                    *(c.id, c.part, c.worker or "(unmanaged)", _state(c.state), c.cores or None),
                    format_size(c.memory_mib) if c.memory_mib else None,
                    *(
                        c.devices,
                        c.exit_code,
                        None if (c.reason or "") in (app.reason or "") else c.reason,
                    ),
                )
                for c in [*ended[-ENDED_SHOWN:], *live]
            ),
        )
    if len(ended) > ENDED_SHOWN:
        more = f"`gpuyard apps {app.id}` lists its elements" if app.elements else "--json has more"
        print(f"(the last {ENDED_SHOWN} that ended are shown; {more})")


def services(rows: list[ServiceView]) -> None:
    print_table(
        "SERVICE ID USER READY VERSION NOTE",
        (
            (s.name, s.id, s.user, f"{s.ready}/{s.target}", s.version, s.note or s.reason)
            for s in rows
        ),
        "no service is running",
    )


def service(view: ServiceView, last_lines: list[str]) -> None:
    print_facts(
        {
            "Service": f"{view.name}, application {view.id} of {view.user}",
            "Ready": f"{view.ready} of {view.target}",
            "Note": view.note,
            "Reason": view.reason,
        }
    )
    if view.replicas:
        print()
        print_table(
            "CONTAINER WORKER ENDPOINT STATE VERSION GPUS",
            (
                (
                    *(r.container, r.worker, f"{r.host}:{r.port}" if r.port else "-"),
                    _state(("ready" if r.ready else "not ready") if r.confirmed else "UNKNOWN"),
                    *(r.version, ",".join(r.resources.get(GPU, ()))),
                )
                for r in view.replicas
            ),
        )
    if last_lines:
        print(f"\nThe last lines of {view.last_failed}:")
        print(*(f"  {printable(line.expandtabs())}" for line in last_lines), sep="\n")


def why(view: WhyView) -> None:
    plain = "it is not waiting" if view.state == "RUNNING" else None
    more = view.ahead_count - len(view.ahead)
    print_facts(
        {
            "Application": Text.assemble(f"{view.id}  ", _state(view.state)),
            "Wants": view.wants,
            "Reason": view.reason or plain,
            "Ahead": ", ".join(map(str, view.ahead)) + f" and {more:,} more" * bool(more),
            "Starts by": view.estimated_start and f"{_when(view.estimated_start)}",
            "Sharing": "; ".join(view.details),
        }
    )
    if view.obstacles:
        print()
        print_table("WORKERS FINDING", ((count, what) for what, count in view.obstacles.items()))


def queue_rules(queue: QueueView) -> str:
    parts = [
        queue.gpus_preemptible and f"{queue.gpus_preemptible:.6g} preemptible",
        queue.user_limit is not None and f"{queue.user_limit:.6g} for each user",
        queue.max_time_s and f"up to {format_duration(queue.max_time_s)}",
        queue.max_idle_s and f"idle for up to {format_duration(queue.max_idle_s)}",
        queue.max_priority and f"priority up to {queue.max_priority}",
        queue.users is not None and f"for {', '.join(queue.users) or 'admins'}",
    ]
    return "; ".join(part for part in parts if isinstance(part, str))


def queues(rows: list[QueueView]) -> None:
    print_table(
        "NAME GPUS GUARANTEE CEILING RUNNING WAITING NOTE",
        (
            (
                *(q.name, f"{q.gpus:.6g}", q.guarantee or None, q.ceiling),
                *(q.running, q.waiting, queue_rules(q)),
            )
            for q in rows
        ),
    )


def usage(rows: list[UsageView], since: float, until: float) -> None:
    period = f"from {_when(since)} to {_when(until)}"
    lines = [(row.user, row.queue, f"{row.gpu_hours:12,.3f}") for row in rows]
    total = ("total", None, f"{sum(row.gpu_hours for row in rows):12,.3f}")
    print_table(
        "USER QUEUE GPU_HOURS", [*lines, total] if rows else [], f"no GPU was held {period}"
    )
    if rows:
        print(period)


def _free_of(worker: WorkerView, resource: str) -> str:
    free = len(worker.resources_free[resource]) if worker.state == "ALIVE" else "-"
    return f"{free}/{len(worker.resources[resource])}"


def workers(rows: list[WorkerView]) -> None:
    print_table(
        "WORKER STATE HOST GPUS_FREE CORES_FREE MEMORY_FREE OTHER LABELS NOTE",
        (
            (
                *(w.name, _state(w.condition), w.host),
                _simulated(_free_of(w, GPU), w.simulated) if w.resources.get(GPU) else "-",
                f"{w.cores_free:g}/{w.cores:g}",
                f"{w.memory_free_mib / 1024:.4g}/{w.memory_mib / 1024:.4g} GiB",
                " ".join(f"{name}={_free_of(w, name)}" for name in w.resources if name != GPU),
                " ".join(f"{name}={value}" for name, value in w.labels.items()),
                w.problem,
            )
            for w in rows
        ),
        "no workers; start one with `gpuyard worker`",
    )


def _measure(value: int | None, unit: str) -> str | None:
    return None if value is None else f"{value}{unit}"


def gpus(rows: list[GpuView]) -> None:
    print_table(
        "WORKER GPU MODEL FREE APPS HEALTH MEMORY UTIL TEMP POWER REASON",
        (
            (
                g.worker,
                g.short_address,
                g.short_model,
                *(
                    f"{g.free:.3g}",
                    ",".join(map(str, g.apps)) or "-",
                    _state(g.health),
                    g.memory_text,
                ),
                _measure(g.utilization, "%"),
                *(_measure(g.temperature_c, "C"), _measure(g.power_w, "W"), g.reason),
            )
            for g in rows
        ),
        "no GPUs; `gpuyard workers` shows what each worker found",
    )


def findings(rows: list[tuple[str, str, str, str | None]]) -> None:
    said = (
        (topic, _state(result), f"{detail}. To fix: {fix}" if fix else detail)
        for topic, result, detail, fix in rows
    )
    print_table("CHECK RESULT DETAIL", said)


def tokens(rows: list[TokenView]) -> None:
    print_table(
        "ID ROLE USER CREATED STATE NOTE",
        (
            (
                *(t.id, t.role, t.user or "-", _when(t.created_at)),
                _state("revoked" if t.revoked_at else "ok"),
                "the master's own" if t.local else None,
            )
            for t in rows
        ),
    )


def audit(rows: list[AuditEntry]) -> None:
    print_table(
        "WHEN USER ACTION APP DETAIL",
        ((_when(e.at), e.user, e.action, e.app or "-", e.detail) for e in rows),
        "the audit log is empty",
    )
