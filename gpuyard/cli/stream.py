"""Shows an application as it runs: its stdout on ours, its stderr on ours, and why it waits."""

import os
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import msgspec

from gpuyard.driver.client import App
from gpuyard.driver.follow import Event, Missing, Output
from gpuyard.driver.notices import notify
from gpuyard.model.errors import GpuyardError
from gpuyard.model.spec import EXECUTOR
from gpuyard.model.states import AppState
from gpuyard.model.views import AppView, exit_status


class Printer:
    """A job's or a driver's bytes pass unchanged. Executors' lines are labelled."""

    def __init__(self, label_executors: bool = True, as_json: bool = False) -> None:
        self.missed = False
        self._label_executors, self._as_json = label_executors, as_json
        self._open_line: dict[str, str | None] = {}
        self._said: str | None = None

    def show(self, events: Iterable[Event]) -> None:
        for event in events:
            if isinstance(event, Output):
                self._write(event)
            elif isinstance(event, Missing):
                self.missed = True
                notify(event.why)
            elif event.reason not in (None, self._said) and not (event.ending or event.state.ended):
                self._said = event.reason
                notify(f"application {event.id}: {event.reason}")

    def _write(self, output: Output) -> None:
        data, name = output.data, output.container.id
        if self._as_json:  # one object a line, so that it can be followed
            row = {
                "container": name,
                "stream": output.stream,
                "text": data.decode(errors="replace"),
            }
            print(msgspec.json.encode(row).decode(), flush=True)
            return
        open_by = self._open_line.get(output.stream)
        if self._label_executors and output.container.group == EXECUTOR:
            label = f"[executor {name}] ".encode()
            data = data[:-1].replace(b"\n", b"\n" + label) + data[-1:]
            if open_by != name:
                data = b"\n" * bool(open_by) + label + data
        self._open_line[output.stream] = None if data.endswith(b"\n") else name
        stream = sys.stdout if output.stream == "stdout" else sys.stderr
        stream.buffer.write(data)
        stream.buffer.flush()


def conclusion(view: AppView) -> int:
    """Says how it ended, unless well, and returns the exit status."""
    if view.state is not AppState.FINISHED or view.reason:
        notify(f"application {view.id} {view.state}: {view.reason}")
    return exit_status(view)


def attend(app: App, group: str | None = None) -> int:
    """Streams the application until it ends. Ctrl-C kills it; a lost terminal does not."""
    printer = Printer()
    with killed_on_interrupt(app):
        try:
            printer.show([app.view])
            printer.show(app.events(to_the_end=True, container=group))
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            notify(f"output closed; application {app.id} runs on (`gpuyard kill {app.id}` ends it)")
            return 141
    return conclusion(app.view)


@contextmanager
def killed_on_interrupt(app: App) -> Iterator[threading.Event]:
    """The first signal kills with a grace period, the second without, and the third just leaves."""
    interrupted, count = threading.Event(), 0

    def kill(grace: float | None, words: str) -> None:
        notify(words)
        handle = App(app.client, app.view)  # the caller's own view must stay in its order
        try:
            handle.kill(grace)
        except GpuyardError as error:
            notify(f"application {app.id} may still be running: {error}")

    def on_signal(number: int, _: object) -> None:
        nonlocal count
        count += 1
        interrupted.set()
        if count > 2:
            raise KeyboardInterrupt
        order = (None, f"killing application {app.id}") if count == 1 else (0, "killing it at once")
        threading.Thread(target=kill, args=order, daemon=True).start()

    before = {
        number: signal.signal(number, on_signal) for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield interrupted
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
