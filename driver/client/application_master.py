"""Defines `ApplicationMaster`, which asks for containers, starts them and follows their events."""

import functools
import math
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, Literal, NamedTuple, Self, Unpack

from msgspec.structs import replace

from gpuyard.model import features, keys
from gpuyard.model.errors import BadInput, GpuyardError
from gpuyard.model.settings import Settings
from gpuyard.model.spec import GroupSpec, Policy, Program
from gpuyard.model.states import AppState, Cause, ContainerState
from gpuyard.model.text import unpacked
from gpuyard.model.views import Capacity, ContainerView
from gpuyard.wire.address import Address, is_loopback, route_to
from gpuyard.wire.home import find_contact
from gpuyard.wire.messages import replies, requests
from gpuyard.wire.messages.limits import LONG_POLL_S, MAX_REASON, PAGE_ROWS
from gpuyard.wire.session import FOREVER

from .. import task
from ..host.notices import printable
from ..submission import job_spec, spark_spec
from ..submission.app_environment import AppEnvironment
from ..submission.empty_values import refuse_empty
from .client import Client, open_client
from .client_mode import ClientModeApp, main_script

EventKind = Literal["granted", "started", "preempting", "completed"]


class Container:
    """A granted container. Its attributes reflect the last event or the last `status()` call."""

    def __init__(self, master: "ApplicationMaster", view: ContainerView) -> None:
        self._master, self.view, self.id = master, view, view.id
        self.name = view.group.partition(".")[0]
        self.worker, self.resources = view.worker, view.resources
        self._reported: set[EventKind] = set()
        self._started = view.state is not ContainerState.ALLOCATED

    def __repr__(self) -> str:
        return f"<gpuyard container {self.id} {self.view.state} on {self.worker}>"

    @property
    def host(self) -> str:
        """The address at which other containers and the application master reach this one."""
        host, master = self.view.host or "", self._master
        if not is_loopback(host):
            return host
        return master.host if is_loopback(master._leader.host) else master._leader.host

    @property
    def exit_code(self) -> int | None:
        return self.view.exit_code

    @property
    def cause(self) -> Cause | None:
        return self.view.cause

    def start(
        self, command: Sequence[job_spec.Argument], **options: Unpack[job_spec.ProgramOptions]
    ) -> None:
        """Runs `command` in this container. If it cannot run, a "completed" event says so."""
        master = self._master
        job_spec.check_options("start", options, job_spec.ProgramOptions)
        if self._started:
            raise GpuyardError(f"container {self.id} has been started; ask for another")
        program = job_spec.program_of(command, options, master.client.ship)
        files = {file.name: file for file in (*master._shipped, *program.files)}
        runs_in = master._runs_in | AppEnvironment.of_program(program)
        program = runs_in.with_gpuyard(like_this_python=True).applied_to(program)
        program = replace(program, files=tuple(files.values()))
        cwd = options.get("cwd") or ""
        if (master.on_cluster or master._shipped) and not os.path.isabs(cwd):
            program = replace(program, cwd=os.fsencode(cwd) or None)  # in the container's folder
        master._send(requests.StartContainer(master.app_id, master.attempt, self.id, program))
        self._started = True

    def stop(self, grace: float | str | None = None) -> None:
        """Stops the container, or gives it back if never started. A "completed" event follows."""
        master, grace_s = self._master, job_spec.optional_duration(grace)
        master._send(requests.StopContainer(master.app_id, master.attempt, self.id, grace_s))

    release = stop

    def status(self) -> ContainerView:
        request = requests.ListContainers(self._master.app_id, self.view.serial - 1, limit=1)
        self.view = self._master.client.call(request, replies.Containers, FOREVER).rows[0]
        return self.view

    def logs(self, stream: str = "stdout") -> str:
        return self._master.client.read_log(self.id, stream).decode(errors="replace")


class Event(NamedTuple):
    kind: EventKind
    container: Container


class ApplicationMaster:
    """Asks for containers and decides what runs in them, as an application master does in YARN.

    Under `gpuyard submit` it takes over the submitted application. Anywhere else it creates one
    that lasts as long as this process, which is useful for debugging. Use it from one thread at a
    time.
    """

    app_id: int
    attempt: int
    conf: dict[str, str]
    """The application's settings."""
    containers: dict[str, Container]
    """The containers that have not completed, by id, including any kept from earlier attempts."""
    completed_before: list[Container]
    """The containers that completed before this attempt began."""

    def __init__(
        self,
        conf: Mapping[str, object] | None = None,
        *,
        tracking_url: str | None = None,
        master: str | None = None,
        token_file: job_spec.Path | None = None,
    ) -> None:
        refuse_empty(master=master, token_file=token_file)
        settings = Settings(conf or {}, {keys.MASTER.name: master})
        self._attached: ClientModeApp | None = None
        self._asks: dict[str, GroupSpec] = {}
        self._granted: dict[str, int] = {}
        self._seen, self._finished = 0, False
        self.containers, self.on_cluster = {}, False
        with ExitStack() as cleanup:
            if app_id := os.environ.pop(task.DRIVER_VARIABLE, None):
                self.client = cleanup.enter_context(Client(find_contact()))
                self.app_id, self.attempt = int(app_id), int(os.environ.get("GPUYARD_ATTEMPT", 1))
                self.on_cluster = "GPUYARD_CONTAINER_ID" in os.environ
            else:
                spark_spec.checked(settings)
                self.client = open_client(settings[keys.MASTER], token_file, settings)
                cleanup.enter_context(self.client)
                shipped = self.client.ship(spark_spec.uploads_of(settings))
                self._attached = ClientModeApp(self.client, settings, main_script(), shipped)
                cleanup.callback(self._attached.watcher.stop)
                self.app_id, self.attempt = self._attached.watcher.app_id, 1
            self.report(tracking_url=tracking_url)
            with self.client.session(FOREVER) as session:
                spec = session.call(requests.GetDriverSetup(self.app_id), replies.DriverSetup).spec
                assert session.peer
                self._leader = session.peer
            self.conf, self._shipped = unpacked(spec.conf) | settings.text, spec.shipped
            self._runs_in = AppEnvironment.of_app(spec)
            if not self._attached:
                self._runs_in |= AppEnvironment.of_settings(settings, self.client.ship)
            earlier, more = [], True
            while more:
                events, more = self._read(0)
                earlier += events
            self.completed_before = [each for kind, each in earlier if kind == "completed"]
            self._cleanup = cleanup.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """Calls `finish`. Under `submit`, an exception is a crash instead, and may be retried."""
        with self._cleanup:
            if error is None or (isinstance(error, SystemExit) and not error.code):
                self.finish()
            elif self._attached:
                raised = f"the application master raised {type(error).__name__}: {error}"
                self.finish("KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED", raised)

    def close(self) -> None:
        """Disconnects without `finish`, so under `submit` the exit code decides the outcome."""
        with self._cleanup:
            if self._attached:
                self.finish()

    @functools.cached_property
    def host(self) -> str:
        """The address at which the application's containers can reach this machine."""
        if stated := self.conf.get(keys.DRIVER_HOST.name) or os.environ.get("GPUYARD_HOST"):
            return stated
        if is_loopback(self._leader.host):  # Use the route to a remote worker, if there is one.
            for worker in self.client.workers():
                with suppress(GpuyardError, OSError):
                    if not is_loopback(own := route_to(Address(worker.host, 1).resolved())):
                        return own
        return route_to(self._leader)

    def capacity(self) -> Capacity:
        return self.client.capacity()

    def ask(
        self,
        count: int = 1,
        *,
        name: str = "container",
        prefer: Iterable[str] = (),
        avoid: Iterable[str] = (),
        **size: Unpack[job_spec.SizeOptions],
    ) -> None:
        """Asks for `count` more containers, each of which arrives as a "granted" event.

        `size` takes the keywords of `Client.run`, such as `gpus` and `memory`. `prefer` and `avoid`
        list workers. Each container carries `name`, so that you can tell your asks apart.
        """
        job_spec.check_options("ask", size, job_spec.SizeOptions)
        if count < 0 or isinstance(prefer, str) or isinstance(avoid, str):
            raise BadInput("count is 0 or more, and prefer and avoid are lists of workers")
        if not re.fullmatch(r"(?a)\w[\w-]{0,99}", name):
            raise BadInput(f"{name!r} is not a name: use letters, digits, _ and -")
        prefer, avoid = tuple(prefer), frozenset(avoid)
        wanted = job_spec.group_spec(name, size, policy=Policy.GRANT, prefer=prefer, avoid=avoid)
        needed = features.needed_by(self._runs_in.applied_to(Program((b"any",))))
        wanted = replace(wanted, ask=replace(wanted.ask, features=needed))
        for number in range(1, len(self._asks) + 2):  # Find an unused or identical group.
            group = replace(wanted, name=name if number == 1 else f"{name}.{number}")
            outstanding = self._outstanding(group.name)
            if not outstanding or self._asks[group.name].same_but_for_count(group):
                self._set_outstanding(group, outstanding + count)
                return

    def cancel(self, name: str | None = None) -> None:
        """Withdraws all open asks, or those for `name`. A grant already on its way still comes."""
        for group in list(self._asks.values()):
            if name in (None, group.name.partition(".")[0]) and self._outstanding(group.name):
                self._set_outstanding(group, 0)

    @property
    def waiting(self) -> int:
        """The number of containers asked for whose grants `poll` has not returned yet."""
        return sum(map(self._outstanding, self._asks))

    def poll(self, timeout: float | None = None) -> list[Event]:
        """Waits for `(kind, container)` events, or returns an empty list after `timeout` seconds.

        The kinds are "granted", "started", "preempting" and "completed". The wait survives a
        restart of the master.
        """
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while True:
            events, more = self._read(min(LONG_POLL_S, max(0, deadline - time.monotonic())))
            if events or (not more and time.monotonic() >= deadline):
                return events

    def events(self) -> Iterator[Event]:
        """Yields `poll`'s events until no ask is open and every container has completed."""
        while self.waiting or self.containers:
            yield from self.poll()

    def report(self, progress: float | None = None, tracking_url: str | None = None) -> None:
        """Publishes the application's progress, from 0 to 1, or the URL of its own web page."""
        if progress is not None and not 0 <= (progress := float(progress)) <= 1:
            raise BadInput(f"progress runs from 0 to 1, and {progress} is outside that")
        if tracking_url and not re.fullmatch(r"https?://[!-~]{1,2000}", tracking_url):
            raise BadInput(f"{tracking_url!r} is not an http:// or https:// URL")
        self._send(requests.Announce(self.app_id, self.attempt, progress, tracking_url))

    def finish(self, status: str = "FINISHED", diagnostics: str | None = None) -> None:
        """Ends the application as FINISHED, FAILED or KILLED, and stops whatever still runs."""
        named = status.upper().replace("SUCCEEDED", "FINISHED")
        state: Any = AppState(keys.choice("FINISHED", "FAILED", "KILLED")(named))
        if not self._finished:
            text = diagnostics and printable(diagnostics)[:MAX_REASON]
            request = requests.Conclude(self.app_id, self.attempt, state, text)
            self.client.call(request, replies.AppStatus, FOREVER)
            self._finished = True
            if self._attached:
                self._attached.await_end()

    def _send(self, request: requests.Request) -> replies.AppStatus:
        status = self.client.call(request, replies.AppStatus, FOREVER)
        if status.app.over:
            self._finished = True
            raise GpuyardError(status.app.over)
        return status

    def _outstanding(self, group: str) -> int:
        asked = self._asks[group].count if group in self._asks else 0
        return max(0, (asked or 0) - self._granted.get(group, 0))

    def _set_outstanding(self, group: GroupSpec, more: int) -> None:
        group = replace(group, count=self._granted.get(group.name, 0) + more)
        granted = self._send(requests.Demand(self.app_id, self.attempt, group)).granted
        self._asks[group.name] = replace(group, count=max(granted, group.count or 0))

    def _read(self, wait_s: float) -> tuple[list[Event], bool]:
        """Returns one page of events, and whether more are waiting."""
        request = requests.GetNews(self.app_id, self._seen, wait_s)
        news = self.client.call(request, replies.News, FOREVER)
        if news.over:
            self._finished = True
            raise GpuyardError(news.over)
        self._seen, events = news.seen, list[Event]()
        for view in news.containers:
            if (container := self.containers.get(view.id)) is None:
                container = self.containers[view.id] = Container(self, view)
                self._granted[view.group] = self._granted.get(view.group, 0) + 1
            container.view, ended = view, view.state.ended
            happened: dict[EventKind, object] = {
                "granted": True,
                "started": view.started_at,
                "preempting": view.cause is Cause.PREEMPTED and not ended,
                "completed": ended,
            }
            reported = container._reported
            fresh = [kind for kind in happened if happened[kind] and kind not in reported]
            reported.update(fresh)
            events += (Event(kind, container) for kind in fresh)
            if ended:
                del self.containers[view.id]
        return events, len(news.containers) == PAGE_ROWS
