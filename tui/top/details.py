"""The detail pages, each of which shows one application or one GPU."""

import shlex
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from rich.style import Style
from rich.text import Text
from textual.geometry import Size

from gpuyard.driver.monitoring.cluster_cache import Card
from gpuyard.driver.monitoring.job_record import record_facts
from gpuyard.model.devices import GPU
from gpuyard.model.errors import GpuyardError
from gpuyard.model.states import label
from gpuyard.model.units import format_duration, format_size, plural
from gpuyard.model.views import AppDetails, AppView, ContainerView, WhyView
from gpuyard.wire.messages import relayed, replies, requests

from .page import Page, Shared, Target
from .palette import Cell, bar, sparkline, state
from .views import card_target

LABEL_WIDTH = 12
HISTORY_S = 3600
MAX_CONTAINERS = 100
MAX_WORKERS_CHARTED = 8


class DetailPage(Page):
    filterable = False

    def __init__(self, shared: Shared) -> None:
        super().__init__(shared)
        self._lines: list[Text] = []
        self._history: dict[str, relayed.History] = {}  # by worker

    def write(self) -> Iterable[Text]:
        raise NotImplementedError

    def reload(self) -> None:
        self._lines = list(self.write())
        self.virtual_size = Size(self.width, len(self._lines))
        self.refresh()

    def line(self, y: int) -> Text:
        at = self.scroll_offset.y + y
        return self._lines[at] if at < len(self._lines) else Text()

    def fact(self, name: str, *cells: Cell | None) -> Iterator[Text]:
        palette = self.shared.palette
        text = palette.text(*filter(None, cells))
        parts = text.wrap(self.app.console, self.width - LABEL_WIDTH - 1) if text else ()
        for number, part in enumerate(parts):
            yield palette.text((f" {'' if number else name:<{LABEL_WIDTH}}", "faint")) + part

    def section(self, headings: Sequence[str], rows: Sequence[Sequence[Cell]]) -> Iterator[Text]:
        palette = self.shared.palette
        table = [[palette.text(cell) for cell in row] for row in rows]
        filled = [at for at in range(len(headings)) if any(row[at] for row in table)]
        table.insert(0, [palette.text((heading, "faint")) for heading in headings])
        widths = {at: max(row[at].cell_len for row in table) for at in filled}
        yield from [Text()] * bool(rows)
        for number, row in enumerate(table if rows else ()):
            line = Text(" ")
            for at, width in widths.items():
                row[at].align("left", width + 2)
                line.append(row[at])
            line.rstrip()
            line.truncate(self.width, overflow="ellipsis")
            line.stylize(Style(bold=not number))
            yield line

    def fetch_history(self, wanted: dict[str, list[str]]) -> None:
        client, points = self.shared.client, max(8, min(200, (self.width - 44) // 2))

        def get() -> dict[str, relayed.History]:
            found = {}
            for worker, gpus in list(wanted.items())[:MAX_WORKERS_CHARTED]:
                with suppress(GpuyardError):
                    request = relayed.ReadHistory(worker, tuple(gpus[:64]), self.span_s(), points)
                    found[worker] = client.call(request, relayed.History)
            return found

        def got(found: dict[str, relayed.History] | GpuyardError) -> None:
            self._history |= {} if isinstance(found, GpuyardError) else found
            self.reload()

        self.fetch("history", get, got)

    def span_s(self) -> float:
        return HISTORY_S

    def charts(self, cards: list[Card]) -> Iterator[Text]:
        rows: list[list[Cell]] = []
        for gpu, use in cards:
            history = self._history.get(gpu.worker)
            series = history.series.get(gpu.address, []) if history else []
            load = sparkline([each[0] for each in series], 100)
            memory = sparkline([each[1] for each in series], gpu.memory_mib or 1 << 17)
            now = "" if gpu.utilization is None else f"{gpu.utilization:>3}% "
            name = f"{gpu.worker[-14:]} {gpu.short_address}"
            memory = f"{gpu.memory_text} {memory}" if now else ""
            rows.append([name, (now + load, use), (memory, "faint")])
        span_s = max((history.span_s for history in self._history.values()), default=0)
        over = f", LAST {format_duration(span_s)}" * bool(span_s)
        if any(row[1][0] for row in rows):
            yield from self.section(["GPU", f"LOAD{over}", "MEMORY"], rows)


class _Fetched(NamedTuple):
    app: AppView
    why: WhyView | None
    details: AppDetails | None


def _clock(at: float) -> str:
    form = "%H:%M:%S" if time.time() - at < 72000 else "%b %d %H:%M"
    return time.strftime(form, time.localtime(at))


class AppPage(DetailPage):
    def __init__(self, shared: Shared, app_id: int) -> None:
        super().__init__(shared)
        self._app_id, self.title = app_id, f"application {app_id}"
        self._known: _Fetched | None = None
        self._problem = ""

    def target(self) -> Target:
        return Target(str(self._app_id), (self._app_id,))

    def span_s(self) -> float:
        known = self._known
        return min(HISTORY_S, max(1, known.app.elapsed_s(self.shared.cache.now()) if known else 0))

    def tick(self) -> None:
        client, before = self.shared.client, self._known

        def get() -> _Fetched:
            app = client.call(requests.GetApp(self._app_id, brief=True), replies.AppStatus).app
            why = client.why(self._app_id) if app.reason and not app.state.ended else None
            details = before.details if before else None
            if not before:
                with suppress(GpuyardError):  # Another user's details are refused.
                    request = requests.GetDetails(self._app_id)
                    details = client.call(request, replies.Details).details
            return _Fetched(app, why, details)

        def got(result: _Fetched | GpuyardError) -> None:
            if isinstance(result, GpuyardError):
                self._problem = str(result)
            else:
                self._known = result
                wanted: dict[str, list[str]] = {}
                for gpu, _ in self._cards():
                    wanted.setdefault(gpu.worker, []).append(gpu.address)
                self.fetch_history(wanted)
            self.reload()

        if not (before and before.app.state.ended):
            self.fetch("status", get, got)

    def _cards(self) -> list[Card]:
        live = [c for c in self._known.app.containers if not c.state.ended] if self._known else []
        held = {(c.worker, at) for c in live[:MAX_CONTAINERS] for at in c.resources.get(GPU, ())}
        workers = dict.fromkeys(c.worker or "" for c in live[:MAX_CONTAINERS])
        cards = (card for worker in workers for card in self.shared.cache.cards.get(worker, ()))
        return [card for card in cards if (card.gpu.worker, card.gpu.address) in held]

    def write(self) -> Iterator[Text]:
        if self._known is None:
            yield from self.fact("", (self._problem or "Loading…", "faint"))
            return
        (app, why, details), cache = self._known, self.shared.cache
        code = f", exit code {app.exit_code}" if app.exit_code is not None else ""
        yield from self.fact("Application", f"{app.id}  {app.name}")
        yield from self.fact("User", f"{app.user}, in queue {app.queue}, priority {app.priority}")
        elapsed = format_duration(app.elapsed_s(cache.now()))
        yield from self.fact("State", state(app.state), f"{code}, {elapsed}")
        yield from self.fact("Reason", (app.reason or "", "plain" if app.state.ended else "warn"))
        yield from self.fact("Sharing", "; ".join(why.details) if why else None)
        yield from self.fact("Warning", ("; ".join(app.warnings), "warn"))
        if app.progress is not None:
            counts = ", ".join(f"{n:,} {label(name)}" for name, n in (app.elements or {}).items())
            progress = bar(app.progress, 20), "busy"
            yield from self.fact("Progress", progress, f" {app.progress:.0%}  {counts}")
        yield from self.fact("Tracking", app.tracking_url)
        if service := cache.services.get(self._app_id):
            ready = f"{service.ready} of {plural(service.target, 'replica')} ready"
            yield from self.fact("Service", ready, *(f"  {each}" for each in service.endpoints))
        command = {"Command": shlex.join(details.command) if details else None}
        for name, text in (record_facts(app) | command).items():
            yield from self.fact(name, text)
        history = app.history[:1] + app.history[3:][-8:]
        steps = [(state(s.state), (f" {_clock(s.at)}  ", "faint")) for s in history]
        yield from self.fact("History", *(cell for step in steps for cell in step))
        yield from self.charts(self._cards())
        shown = sorted(app.containers, key=lambda c: c.state.ended)[:MAX_CONTAINERS]
        headings = ["CONTAINER", "PART", "WORKER", "STATE", "CORES", "DEVICES", "EXIT", "REASON"]
        yield from self.section(headings, list(map(_container_row, shown)))
        obstacles = why.obstacles.items() if why else ()
        yield from self.section(["WORKERS", "FINDING"], [[str(n), what] for what, n in obstacles])
        settings = sorted(details.settings.items()) if details else []
        yield from self.section(["SETTING", "VALUE"], [[name, value] for name, value in settings])


def _container_row(c: ContainerView) -> list[Cell]:
    code = "" if c.exit_code is None else str(c.exit_code)
    where = c.worker or "(unmanaged)"
    return [c.id, c.part, where, state(c.state), f"{c.cores:g}", c.devices, code, c.reason or ""]


class GpuPage(DetailPage):
    def __init__(self, shared: Shared, worker: str, address: str) -> None:
        super().__init__(shared)
        self._worker, self._address = worker, address
        self.title = f"{worker} GPU {address}"

    def _card(self) -> Card | None:
        cards = self.shared.cache.cards.get(self._worker, ())
        return next((card for card in cards if card.gpu.address == self._address), None)

    def target(self) -> Target:
        return card_target(card)._replace(gpu=None) if (card := self._card()) else Target()

    def tick(self) -> None:
        self.fetch_history({self._worker: [self._address]})

    def write(self) -> Iterator[Text]:
        if (card := self._card()) is None:
            yield from self.fact("", ("This GPU is not offered any more.", "faint"))
            return
        gpu = card.gpu
        yield from self.fact("GPU", f"{gpu.address} of {gpu.worker}  ", (gpu.uuid or "", "faint"))
        yield from self.fact("Model", gpu.model)
        yield from self.fact("State", state(card.use), gpu.reason and f": {gpu.reason}")
        for app in self.shared.cache.owners(gpu):
            yield from self.fact("Held by", f"{app.id}  {app.name} ({app.user})")
        yield from self.fact("Unallocated", f"{gpu.free:.0%}" if 0 < gpu.free < 1 else None)
        celsius = gpu.temperature_c
        yield from self.fact("Temperature", None if celsius is None else f"{celsius} °C")
        yield from self.fact("Power", None if gpu.power_w is None else f"{gpu.power_w} W")
        yield from self.fact("NUMA node", None if gpu.numa_node is None else str(gpu.numa_node))
        links = ", ".join(f"{peer} ({count}x)" for peer, count in gpu.nvlinks.items())
        yield from self.fact("NVLink to", links)
        yield from self.charts([card])
        rows: list[list[Cell]] = []
        for p in gpu.processes:
            memory = "" if p.memory_mib is None else format_size(p.memory_mib)
            container = p.container or ("not gpuyard's", "odd")
            rows.append([str(p.pid), p.user or "", p.name or "", memory, container])
        yield from self.section(["PID", "ACCOUNT", "PROCESS", "MEMORY", "CONTAINER"], rows)
