"""The `gpuyard top` application: it handles keys, switches pages and follows the master."""

import threading
import time
from collections.abc import Callable

from rich.style import Style
from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding
from textual.containers import Container
from textual.widgets import Input

from gpuyard.driver.client.client import Client
from gpuyard.driver.host.notices import printable
from gpuyard.driver.monitoring.cluster_cache import Totals, read_changes, read_reasons
from gpuyard.model.errors import GpuyardError
from gpuyard.model.states import label
from gpuyard.model.units import format_duration, plural
from gpuyard.model.views import AppSummary
from gpuyard.wire.messages import replies, requests

from . import bars, views
from .details import AppPage, GpuPage
from .dialogs import Confirm, Help
from .gpu_map import GpuMap
from .grid import Grid
from .logs import Logs
from .page import Page, Shared
from .palette import THEMES, Palette
from .table import Table

WAIT_S = 2.0
STALE_S = 4.0


class AppTable(Table[AppSummary]):
    """The Apps table. Waiting reasons are costly for the master, so only visible rows get one."""

    def tick(self) -> None:
        super().tick()
        shown = (self.rows[row][0] for row in self.visible_rows())
        live, shared = [int(app.id) for app in shown if not app.state.ended], self.shared

        def got(reasons: dict[int, str | None] | GpuyardError) -> None:
            if not isinstance(reasons, GpuyardError):
                shared.cache.reasons = reasons
                self.refresh()
                self.post_message(self.Changed())

        self.fetch("reasons", lambda: read_reasons(shared.client, live), got)


TABS: dict[str, Callable[[Shared], Page]] = {
    "Map": GpuMap,
    "Apps": lambda shared: AppTable(shared, views.APPS),
    "Workers": lambda shared: Table(shared, views.WORKERS),
    "GPUs": lambda shared: Table(shared, views.GPUS),
    "Queues": lambda shared: Table(shared, views.QUEUES),
    "Users": lambda shared: Table(shared, views.USERS),
    "Services": lambda shared: Table(shared, views.SERVICES),
    "Events": lambda shared: Table(shared, views.EVENTS),
}


class Top(App[None]):
    CSS_PATH = "top.tcss"
    TITLE = "gpuyard top"
    ENABLE_COMMAND_PALETTE = False
    AUTO_FOCUS = None
    BINDINGS = [  # noqa: RUF012
        *(Binding(str(n), f"tab({n - 1})", "Go to that view", show=False) for n in range(1, 9)),
        Binding("tab", "next_tab(1)", "Next, previous view", show=False, priority=True),
        Binding("shift+tab", "next_tab(-1)", "Next, previous view", show=False, priority=True),
        Binding("enter", "enter", "Open"),
        Binding("escape", "leave", "Back"),
        Binding("slash", "filter", "Filter", tooltip="Filter; in logs, search"),
        Binding("l", "logs", "Logs"),
        Binding("x", "kill", "Kill", tooltip="Kill the application, after asking"),
        Binding("d", "drain", "Drain", tooltip="Drain or resume the worker, after asking"),
        Binding("c", "copy", "Copy the id or name", show=False),
        Binding("t", "theme", "Light or dark", show=False),
        Binding("question_mark", "help", "Help"),
        Binding("q", "quit", "Quit"),
        Binding("ctrl+c", "quit", "Quit", show=False, priority=True),
    ]

    def __init__(self, client: Client, read_only: bool = False, light: bool = False) -> None:
        super().__init__()
        self.shared, self._read_only = Shared(client), read_only
        for theme in THEMES:
            self.register_theme(theme)
        self._set_theme(light)
        self._tabs = [make(self.shared) for make in TABS.values()]
        self._stack = [self._tabs[0]]
        self._totals = Totals()
        self._heard_at, self._master_error = time.monotonic(), ""
        self._input = Input(id="filter", placeholder="user:ana !idle", compact=True)
        self._pages = Container(*self._tabs)
        self._bars = [
            bars.Bar(self._draw_totals, "totals"),
            bars.Bar(self._draw_tabs, "tabs"),
            bars.Bar(lambda _: (self.page.status(), Text()), "status"),
            bars.Bar(self._draw_keys, "keys"),
        ]

    @property
    def page(self) -> Page:
        return self._stack[-1]

    def compose(self) -> ComposeResult:
        yield from (*self._bars[:2], self._pages, self._bars[2], self._input, self._bars[3])

    def on_mount(self) -> None:
        self._show(self._stack)
        self.set_interval(1, self._tick)
        threading.Thread(target=self._follow, daemon=True).start()

    def _follow(self) -> None:
        """Fetches changes only after the last ones are drawn, so a slow terminal has no backlog."""
        cache, drawn = self.shared.cache, threading.Semaphore(0)
        while self.is_running:
            try:
                pages = read_changes(self.shared.client, cache.cursor, WAIT_S * cache.loaded)
            except GpuyardError as error:
                self._master_error = str(error)
                time.sleep(0.5)
                continue
            if self.call_later(self._apply, pages) and self.call_later(drawn.release):
                drawn.acquire()

    def _apply(self, pages: list[replies.Changes]) -> None:
        for changes in pages:
            self.shared.cache.apply(changes)
        self._heard_at, self._master_error = time.monotonic(), ""
        self._totals = self.shared.cache.totals()
        self.page.reload()
        self.on_page_changed()

    def _tick(self) -> None:
        self.page.tick()
        self.on_page_changed()

    def on_page_changed(self) -> None:
        for bar in self._bars:
            bar.refresh()

    def _draw_totals(self, width: int) -> tuple[Text, Text]:
        palette, silent_s = self.shared.palette, time.monotonic() - self._heard_at
        if silent_s < STALE_S and not self._master_error:
            return bars.totals_line(palette, self._totals, width)
        why = self._master_error or "the master does not answer"
        text = Text(printable(f" STALE for {format_duration(silent_s)}: {why}").ljust(width))
        text.stylize(palette.solid("bad"))
        return text, Text()

    def _draw_tabs(self, width: int) -> tuple[Text, Text]:
        palette, page, left = self.shared.palette, self.page, Text()
        for number, tab in enumerate(self._tabs, 1):
            name = palette.text((f"{number} ", "faint"), (tab.title, "faint"))
            if tab is self._stack[0]:
                name = palette.text((f"[{tab.title}]", "busy"))
                name.stylize(Style(bold=True))
            if tab is self._stack[0] or not (self._stack[1:] or (page.filter and width < 120)):
                left.append(bars.clickable(name, str(number))).append(" " * (1 + (width >= 100)))
        left.append(palette.text(*(f"> {each.title} " for each in self._stack[1:])))
        shown = f" /{page.filter[-30:]} " * bool(page.filter)
        return left, palette.text((shown, "warn"), (f" {page.count()} ", "faint"))

    def _draw_keys(self, width: int) -> tuple[Text, Text]:
        left, right, palette = Text(), Text(), self.shared.palette
        active = (each.binding for each in self.screen.active_bindings.values())
        for binding in sorted(active, key=lambda binding: binding not in self.BINDINGS):
            if binding.show:
                key = self.get_key_display(binding)
                hint = palette.text((key, "busy"), f" {binding.description}  ")
                side = right if binding.action in ("help", "quit") else left
                side.append(bars.clickable(hint, binding.key))
        return left, right

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if len(self.screen_stack) > 1:
            return action in ("focus_next", "focus_previous", "quit")
        page, target, may_change = self.page, self.page.target(), not self._read_only
        inside = isinstance(page, AppPage | Logs)
        enabled = {
            "enter": not inside and (target.apps or target.gpu or target.query),
            "leave": self._stack[1:] or page.filter or self._input.has_focus,
            "filter": page.filterable,
            "logs": target.apps and not isinstance(page, Logs),
            "kill": may_change and len(target.apps) == 1 and self._live(target.apps[0]),
            "drain": may_change and target.worker,
        }
        return bool(enabled.get(action, True))

    def _live(self, app_id: int) -> AppSummary | None:
        app = self.shared.cache.apps.get(app_id)
        return app if app and not app.state.ended else None

    def _show(self, stack: list[Page]) -> None:
        for page in self._stack:
            if page not in stack and page not in self._tabs:
                page.remove()
        if not stack[-1].is_attached:
            self._pages.mount(stack[-1])
        self._stack = stack
        for page in (*self._tabs, *stack):
            page.display = page is stack[-1]
        self._input.remove_class("typing")
        self.page.focus()
        self.page.reload()
        self.call_after_refresh(self._tick)

    def action_tab(self, number: int) -> None:
        self._show([self._tabs[number]])

    def action_next_tab(self, step: int) -> None:
        self.action_tab((self._tabs.index(self._stack[0]) + step) % len(self._tabs))

    def on_page_entered(self) -> None:
        if self.check_action("enter", ()):
            self.action_enter()

    def action_enter(self) -> None:
        target = self.page.target()
        if target.query:
            page = TABS[target.query[0]](self.shared)
            page.filter = target.query[1]
        elif target.worker and target.gpu:
            page = GpuPage(self.shared, target.worker, target.gpu)
        elif target.apps[1:]:
            page = TABS["Apps"](self.shared)
            page.filter = "id:" + "|".join(f"{app}$" for app in target.apps)
        else:
            page = AppPage(self.shared, target.apps[0])
        self._show([*self._stack, page])

    def action_logs(self) -> None:
        self._show([*self._stack, Logs(self.shared, self.page.target().apps[0])])

    def action_leave(self) -> None:
        own_filter = self._input.has_focus or not self._stack[1:] or isinstance(self.page, Logs)
        if own_filter and (self.page.filter or self._input.has_focus):
            self.page.filter = ""
            self._show(self._stack)
        else:
            self._show(self._stack[:-1])

    def action_filter(self) -> None:
        with self._input.prevent(Input.Changed):
            self._input.value = self.page.filter
        self._input.add_class("typing").focus()

    def on_input_changed(self, event: Input.Changed) -> None:
        page = self.page
        page.filter = event.value
        if isinstance(page, Grid):
            page.start_over()
        page.reload()

    def on_input_submitted(self) -> None:
        self._show(self._stack)

    def action_kill(self) -> None:
        if app := self._live(self.page.target().apps[0]):
            now = f"holds {plural(app.gpus, 'GPU')}" if app.gpus else f"is {label(app.state)}"
            what = f"application {app.id}, {app.name} ({app.user})"
            question, client = Confirm("Kill", what, f"It {now}."), self.shared.client
            self._ask(question, lambda: client.call(requests.Kill(int(app.id)), replies.AppStatus))

    def action_drain(self) -> None:
        client = self.shared.client
        worker = self.shared.cache.workers[self.page.target().worker or ""]
        if worker.drained:
            question = Confirm("Resume", f"worker {worker.name}", "It takes new work again.")
            self._ask(question, lambda: client.resume(worker.name))
        else:
            left = f"It gets no new work. Running on: {plural(worker.containers, 'container')}."
            question = Confirm("Drain", f"worker {worker.name}", left)
            self._ask(question, lambda: client.drain(worker.name))

    def _ask(self, question: Confirm, act: Callable[[], object]) -> None:
        def run() -> None:
            try:
                act()
            except GpuyardError as error:
                self.notify(printable(str(error)), severity="error", markup=False, timeout=10)

        def answered(yes: bool | None) -> None:
            if yes:
                threading.Thread(target=run, daemon=True).start()

        self.push_screen(question, answered)

    def action_copy(self) -> None:
        if name := self.page.target().name:
            self.copy_to_clipboard(name)
            self.notify(printable(f"Copied {name}"), markup=False, timeout=2)

    def _set_theme(self, light: bool) -> None:
        self.theme, self.shared.palette = THEMES[light].name, Palette(dark=not light)

    def action_theme(self) -> None:
        self._set_theme(self.current_theme.dark)
        self.page.reload()

    def action_help(self) -> None:
        keys: dict[str, dict[str, None]] = {}
        pages = Page.BINDINGS, Grid.BINDINGS, self.BINDINGS, Table.BINDINGS, Logs.BINDINGS
        for binding in Binding.make_bindings(each for page in pages for each in page):
            if not (self._read_only and binding.action in ("kill", "drain")):
                does = binding.tooltip or binding.description
                keys.setdefault(does, {})[self.get_key_display(binding)] = None
        self.push_screen(Help(keys))
