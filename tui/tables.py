"""The tables that everyday commands print. Users' text is shown, and never read as markup."""

import sys
import time
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from gpuyard.driver.notices import printable
from gpuyard.model.devices import GPU
from gpuyard.model.units import format_duration, format_size
from gpuyard.model.views import (
    AppSummary,
    AppView,
    AuditEntry,
    ContainerView,
    GpuView,
    TokenView,
    WorkerView,
)

STYLES = {
    **dict.fromkeys(["RUNNING", "ALIVE", "ok"], "green"),
    **dict.fromkeys(["ACCEPTED", "LAUNCHING", "UNKNOWN", "stale", "foreign"], "yellow"),
    **dict.fromkeys(["FAILED", "LOST", "DEAD", "unhealthy"], "red"),
    **dict.fromkeys(["KILLED", "revoked"], "magenta"),
}
_PROSE = {"NAME", "MODEL", "REASON", "NOTE", "DETAIL", "DEVICES"}
_UNLESS_EMPTY = {"REASON", "NOTE", "EXIT", "LABELS", "OTHER", "UTIL", "TEMP", "POWER"}


def _console() -> Console:
    """A pipe gets whole lines, for grep."""
    return Console(highlight=False, width=None if sys.stdout.isatty() else 10_000)


def _text(value: object) -> Text:
    return (
        value if isinstance(value, Text) else Text("" if value is None else printable(str(value)))
    )


def _state(state: str) -> Text:
    return Text(state, style=STYLES.get(state, ""))


def _print(headings: str, rows: Iterable[Sequence[object]], if_none: str = "") -> None:
    cells = [[_text(value) for value in row] for row in rows]
    if not cells:
        print(if_none, file=sys.stderr)
        return
    names = headings.split()
    shown = [
        i for i, name in enumerate(names) if name not in _UNLESS_EMPTY or any(r[i] for r in cells)
    ]
    table = Table(box=None, pad_edge=False, header_style="bold")
    for i in shown:
        table.add_column(names[i], overflow="fold", no_wrap=names[i] not in _PROSE)
    for row in cells:
        table.add_row(*(row[i] for i in shown))
    console = _console()
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def _when(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(at))


def _simulated(text: object, simulated: bool) -> str:
    return f"{text} (simulated)" if simulated else str(text)


def _elapsed(app: AppSummary) -> str:
    return format_duration((app.ended_at or time.time()) - (app.started_at or app.submitted_at))


def apps(rows: list[AppSummary], ended_too: bool) -> None:
    _print(
        "ID NAME USER STATE GPUS TIME EXIT REASON",
        (
            (
                *(app.id, app.name, app.user, _state(app.state)),
                _simulated(f"{app.gpus:.3g}", app.simulated) if app.gpus else "-",
                *(_elapsed(app), app.exit_code, app.reason),
            )
            for app in rows
        ),
        "no applications" if ended_too else "nothing is waiting or running; --all shows the ended",
    )


def _devices(container: ContainerView) -> str:
    held = " ".join(f"{name}={','.join(at)}" for name, at in container.resources.items())
    return _simulated(held, container.simulated) if held else "-"


def status(app: AppView) -> None:
    state = _state(app.state)
    if app.exit_code is not None:
        state.append(f", exit code {app.exit_code}", style="default")
    history = " > ".join(step.state for step in app.history)
    facts = {
        "Application": f"{app.id}  {app.name}",
        "User": f"{app.user}, in queue {app.queue}",
        "State": state,
        "Reason": app.reason,
        "Warning": "; ".join(app.warnings),
        "Submitted": _when(app.submitted_at),
        "Started": app.started_at and _when(app.started_at),
        "Ended": app.ended_at and f"{_when(app.ended_at)}, after {_elapsed(app)}",
        "History": history,
    }
    console = _console()
    for name, value in facts.items():
        if value:
            console.print(Text.assemble((f"{name:<13}", "bold"), _text(value)), soft_wrap=True)
    if app.containers:
        print()
        _print(
            "CONTAINER GROUP WORKER STATE CORES MEMORY DEVICES EXIT REASON",
            (
                (
                    *(c.id, c.group, c.worker or "(unmanaged)", _state(c.state), c.cores or "-"),
                    format_size(c.memory_mib) if c.memory_mib else "-",
                    *(_devices(c), c.exit_code, None if c.reason == app.reason else c.reason),
                )
                for c in app.containers
            ),
        )


def _free_of(worker: WorkerView, resource: str) -> str:
    return f"{len(worker.resources_free[resource])}/{len(worker.resources[resource])}"


def workers(rows: list[WorkerView]) -> None:
    _print(
        "WORKER STATE HOST GPUS_FREE CORES_FREE MEMORY_FREE OTHER LABELS NOTE",
        (
            (
                *(w.name, _state(w.state), w.host),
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


def _memory(gpu: GpuView) -> str:
    if gpu.memory_mib is None:
        return "shared" if gpu.shared_memory else "-"
    if gpu.memory_used_mib is None:
        return format_size(gpu.memory_mib)
    return f"{gpu.memory_used_mib / 1024:.1f}/{gpu.memory_mib / 1024:.0f} GiB"


def _measure(value: int | None, unit: str) -> str | None:
    return None if value is None else f"{value}{unit}"


def gpus(rows: list[GpuView]) -> None:
    _print(
        "WORKER GPU MODEL FREE APPS HEALTH MEMORY UTIL TEMP POWER REASON",
        (
            (
                g.worker,
                g.address if len(g.address) <= 14 else f"{g.address[:12]}…",
                "simulated" if g.simulated else (g.model or "-").removeprefix("NVIDIA "),
                *(f"{g.free:.3g}", ",".join(map(str, g.apps)) or "-", _state(g.health), _memory(g)),
                _measure(g.utilization, "%"),
                *(_measure(g.temperature_c, "C"), _measure(g.power_w, "W"), g.reason),
            )
            for g in rows
        ),
        "no GPUs; `gpuyard workers` shows what each worker found",
    )


def tokens(rows: list[TokenView]) -> None:
    _print(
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
    _print(
        "WHEN USER ACTION APP DETAIL",
        ((_when(e.at), e.user, e.action, e.app or "-", e.detail) for e in rows),
        "the audit log is empty",
    )
