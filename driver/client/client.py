"""Defines `connect`, `Client` and `App`, which do from Python what the command line does."""

import math
import os
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

from msgspec.structs import replace

from gpuyard.model import keys, views
from gpuyard.model.errors import BadInput, GpuyardError
from gpuyard.model.settings import Settings
from gpuyard.model.spec import AppSpec, Shipped
from gpuyard.model.states import AppState, Role, label, parse_app_id, parse_id
from gpuyard.model.text import escaped
from gpuyard.wire.home import Contact, find_contact
from gpuyard.wire.messages import relayed, replies, requests
from gpuyard.wire.messages.limits import LONG_POLL_S, PAGE_ROWS
from gpuyard.wire.session import FOREVER, PATIENCE_S, Session, expect
from gpuyard.wire.tokens import KeyPair, Token

from ..host.notices import notify
from ..submission.empty_values import refuse_empty
from ..submission.job_spec import Argument, JobOptions, Path, job_spec, optional_duration
from .follow import Event, Missing, Output, events, timestamp

if TYPE_CHECKING:
    from ..outputs.get import Fetched
    from ..submission.upload import Upload
    from .local_cluster import LocalCluster
    from .service import Service, ServiceOptions

R = TypeVar("R")

SUBMIT_PATIENCE_S = 60.0
"""A submission waits longer for the master, because a job whose reply was lost may be running."""


def connect(master: str | None = None, *, token_file: Path | None = None) -> "Client":
    """Connects to a cluster and returns a `Client`.

    `master` is a URL such as "gpuyard://head:7077", or "local-cluster[WORKERS,CORES,MiB]" to start
    a private cluster. Both arguments default to what the command line would use.
    """
    refuse_empty(master=master, token_file=token_file)
    client = open_client(master, token_file)
    try:
        client.info()
    except BaseException:
        client.close()
        raise
    return client


def is_private(master: str | None) -> bool:
    """Whether `master` (by default, $GPUYARD_MASTER) asks to start a private local cluster."""
    text = (master or os.environ.get("GPUYARD_MASTER", "")).strip().lower()
    return text in ("local", "local-cluster") or text.startswith(("local[", "local-cluster["))


def open_client(
    master: str | None, token_file: Path | None, conf: Settings | None = None
) -> "Client":
    """Returns a client that has not connected yet. A private cluster is started at once."""
    conf = conf or Settings()
    if is_private(master):
        from .local_cluster import private_cluster

        local = private_cluster(master or os.environ["GPUYARD_MASTER"], conf)
        return Client(local.contact, local)
    if keys.SIMULATE_GPUS in conf:
        raise BadInput(
            "--simulate-gpus needs --master 'local-cluster[WORKERS,CORES,MiB]'; "
            "for a cluster that stays up, use `gpuyard local --simulate-gpus N`"
        )
    return Client(find_contact(master, None if token_file is None else os.fspath(token_file)))


class Client:
    """A connection to a cluster, made by `gpuyard.connect()`. Threads may share one."""

    def __init__(self, contact: Contact, local: "LocalCluster | None" = None) -> None:
        self.contact, self.local = contact, local
        self._idle: list[Session] = []
        self._reached = self._closed = False
        self._pid = os.getpid()
        weakref.finalize(self, _close_all, self._idle, self._pid)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Disconnects. Applications keep running, except on a private cluster, which stops."""
        self._closed = True
        _close_all(self._idle, self._pid)
        if self.local and os.getpid() == self._pid:
            self.local.close()

    def run(
        self,
        command: Sequence[Argument],
        *,
        key: str | None = None,
        id: int | None = None,
        **options: Unpack[JobOptions],
    ) -> "App":
        """Submits a command, as `gpuyard run -d` does, and returns once the master has saved it.

        The options are that command's flags, such as `gpus=2` or `memory="8g"`. Repeating a `key`
        returns the first call's application. `id` comes from `new_application`.
        """
        return self.submit_spec(job_spec(command, options, self.ship), key, id, brief=True)

    def submit(
        self,
        app: Path,
        args: Sequence[str] = (),
        *,
        conf: Mapping[str, object] | None = None,
        key: str | None = None,
        id: int | None = None,
    ) -> "App":
        """Submits the driver or application master in the file `app`, in cluster mode."""
        from ..submission import spark_spec

        refuse_empty(app=app)
        settings = spark_spec.checked(Settings(conf or {}))
        spec = spark_spec.cluster_mode(self, settings, os.fspath(app), args)
        return self.submit_spec(spec, key, id)

    def rerun(
        self,
        app_id: int | str,
        *,
        failed: bool = False,
        key: str | None = None,
        **options: Unpack[JobOptions],
    ) -> "App":
        """Submits an earlier job again, with the same files and any of `run`'s options changed.

        With `failed`, only the elements of an array that failed or were killed run again. The new
        job gets the caller's environment.
        """
        from .rerun import rerun

        return rerun(self, app_id, failed, key, options)

    def get(
        self,
        app_id: int | str,
        paths: Sequence[Path] = (),
        *,
        to: Path | None = None,
        workdir: bool = False,
        on_progress: Callable[[int, int | None], object] = lambda done, total: None,
    ) -> "Fetched":
        """Copies a job's output folder, or only `paths` in it, into `to` (by default gpuyard-ID).

        With `workdir` it copies the job's own working folder instead. Check the result's
        `problems`, which lists whatever could not be copied.
        """
        from ..outputs.get import get

        refuse_empty(paths=paths, to=to)
        if isinstance(paths, str | bytes | os.PathLike):
            raise BadInput('paths is a list, as in ["model.pt"]')
        view = self.status(app_id)
        folder = f"gpuyard-{view.id}" if to is None else os.fspath(to)
        with self.session(SUBMIT_PATIENCE_S) as session:
            return get(session, view, [os.fspath(p) for p in paths], folder, workdir, on_progress)

    def discard(self, app_id: int | str) -> int:
        """Deletes an ended job's output from the master. Returns how many bytes its files had."""
        from ..outputs.get import discard

        if folder := self.status(app_id).output_folder:
            raise GpuyardError(f"that output is on the shared file system; delete {folder} there")
        with self.session() as session:
            return discard(session, app_id)

    def new_application(self) -> views.NewApplication:
        """Reserves an id for `submit` or `run` for a day, and reports the cluster's capacity."""
        return self.call(requests.ReserveId(), replies.Reserved).new

    def capacity(self) -> views.Capacity:
        return self.call(requests.GetCapacity(), replies.CapacityReport).capacity

    def start_service(
        self,
        name: str,
        command: Sequence[Argument],
        *,
        replicas: int = 1,
        key: str | None = None,
        **options: Unpack["ServiceOptions"],
    ) -> "Service":
        """Starts a service. The options are the flags of `gpuyard service start`."""
        from .service import Service, service_spec

        app = self.submit_spec(service_spec(name, command, replicas, options, self.ship), key)
        if app.view.service is None or app.view.name != name:
            raise GpuyardError(f"the key {key!r} was used for another application, {app.id}")
        return Service(self, app.view.service)

    def service(self, name: str) -> "Service":
        from .service import Service

        refuse_empty(name=name)
        return Service(self, self.call(requests.ListServices(name), replies.Services).rows[0])

    def services(self) -> list[views.ServiceView]:
        from .service import as_seen_by

        rows = self.call(requests.ListServices(), replies.Services).rows
        return [as_seen_by(self, row) for row in rows]

    def app(self, app_id: int | str) -> "App":
        """Returns a handle on an application, or on an array's element such as "42.7"."""
        return App(self, self.status(app_id))

    def status(self, app_id: int | str) -> views.AppView:
        number, index = parse_id(app_id)
        return self.call(requests.GetApp(number, index=index), replies.AppStatus).app

    def why(self, app_id: int | str) -> views.WhyView:
        """Explains why an application is waiting."""
        return self.call(requests.Why(*parse_id(app_id)), replies.Explanation).why

    def apps(self, all: bool = False) -> list[views.AppSummary]:
        """Lists the waiting and running applications. With `all`, it lists ended ones too."""
        rows: list[views.AppSummary] = []
        while True:
            after = int(rows[-1].id) if rows else 0
            page = self.call(requests.ListApps(all, after), replies.Apps).rows
            rows += page
            if len(page) < PAGE_ROWS:
                return rows

    def elements(self, app_id: int | str, state: str | None = None) -> Iterator[views.AppSummary]:
        """Yields an array's elements in order. An id such as "42.500" starts at that element."""
        number, start = parse_id(app_id)
        try:
            wanted = AppState(state) if state else None
        except ValueError:
            raise BadInput(f"{state!r} is not a state; use one of {', '.join(AppState)}") from None
        while True:
            page = self.call(requests.ListElements(number, start or 0, wanted), replies.Apps).rows
            yield from page
            if len(page) < PAGE_ROWS:
                return
            start = (parse_id(page[-1].id)[1] or 0) + 1

    def queues(self, reload: bool = False) -> list[views.QueueView]:
        """Lists the queues. With `reload` (for admins), the master first rereads its settings."""
        request = requests.ReloadQueues() if reload else requests.ListQueues()
        return self.call(request, replies.Queues).rows

    def usage(self, since: float = 0, until: float | None = None) -> list[views.UsageView]:
        """Returns GPU-hours by user and queue, between two times given in epoch seconds."""
        rows = self._all_pages(requests.GetUsage(since, until), replies.Usages)
        return sorted(rows, key=lambda row: -row.gpu_hours)

    def workers(self) -> list[views.WorkerView]:
        return self._all_pages(requests.ListWorkers(), replies.Workers)

    def gpus(self) -> list[views.GpuView]:
        return self._all_pages(requests.ListGpus(), replies.Gpus)

    def _all_pages(
        self,
        request: requests.GetUsage | requests.ListWorkers | requests.ListGpus,
        expected: type[replies.Usages | replies.Workers | replies.Gpus],
    ) -> list[Any]:
        rows: list[Any] = []
        after: str | None = ""
        while after is not None:
            page = self.call(replace(request, after=after), expected)
            rows, after = rows + page.rows, page.next
        return rows

    def drain(
        self, worker: str, reason: str = "", *, deadline: float | str | None = None
    ) -> views.WorkerView:
        """Gives a worker no new work. Whatever still runs after `deadline` ("2h") is stopped."""
        refuse_empty(worker=worker)
        within_s = optional_duration(deadline)
        return self.call(requests.Drain(worker, reason, within_s), replies.Workers).rows[0]

    def resume(self, worker: str, gpus: Sequence[str | int] = ()) -> views.WorkerView:
        """Ends a worker's drain and clears its GPU faults, or clears only the faults of `gpus`."""
        refuse_empty(worker=worker, gpus=gpus)
        return self.call(requests.Resume(worker, tuple(map(str, gpus))), replies.Workers).rows[0]

    def create_token(
        self, user: str | None = None, *, admin: bool = False, worker: bool = False
    ) -> str:
        """Returns a new token for a user, or for workers. The master keeps no copy of it."""
        refuse_empty(user=user)
        if worker == (user is not None) or (worker and admin):
            raise BadInput("a token is either for a user (--user NAME [--admin]) or --worker")
        role = Role.WORKER if worker else Role.ADMIN if admin else Role.USER
        holder = KeyPair()
        self.call(requests.CreateToken(holder.public_text, role, user), replies.Tokens)
        return Token(self.contact.token.server_key, holder).reveal()

    def tokens(self) -> list[views.TokenView]:
        return self.call(requests.ListTokens(), replies.Tokens).rows

    def revoke_token(self, which: str) -> list[views.TokenView]:
        """Revokes one token, given its id, or all of a user's tokens, given the user's name."""
        refuse_empty(which=which)
        return self.call(requests.RevokeToken(which), replies.Tokens).rows

    def audit(self, limit: int = 100) -> list[views.AuditEntry]:
        return self.call(requests.ListAudit(limit), replies.Audit).rows

    # The methods below are for gpuyard's own drivers and commands.

    def info(self) -> replies.ClusterInfo:
        return self.call(requests.Hello(), replies.ClusterInfo)

    @contextmanager
    def session(self, patience_s: float = PATIENCE_S) -> Iterator[Session]:
        """Lends the caller a connection of its own, which is kept for reuse afterwards."""
        if os.getpid() != self._pid:
            raise GpuyardError("a Client cannot be used in a forked child; connect again there")
        try:
            session = self._idle.pop()
        except IndexError:
            session = Session(self.contact, self._reached)
        session.patience_s, session.notify = patience_s, notify if patience_s > PATIENCE_S else None
        try:
            yield session
        finally:
            self._reached |= session.known_good
            session.abandon()
            if self._closed:
                session.close()
            else:
                self._idle.append(session)

    def call(
        self, request: requests.Request, expected: type[R], patience_s: float = PATIENCE_S
    ) -> R:
        with self.session(patience_s) as session:
            return session.call(request, expected)

    def outline(self, app_id: int | str) -> views.Outline:
        return self.call(requests.GetOutline(parse_app_id(app_id)), replies.Outlined).outline

    def read_log(self, container_id: str, stream: str) -> bytes:
        which, offsets, chunks = _stream_number(stream), [relayed.SKIP] * 2, []
        offsets[which] = 0
        while True:
            request = relayed.ReadLog(container_id, (offsets[0], offsets[1]), saved_end="fallback")
            data = self.call(request, relayed.LogData)
            if data.note:
                notify(data.note)
            chunks.append(data.streams[which])
            offsets[which] = data.offsets[which]
            if data.caught_up:
                return b"".join(chunks)

    def ship(self, todo: Sequence["Upload"]) -> tuple[Shipped, ...]:
        from ..submission.upload import ship

        with self.session(SUBMIT_PATIENCE_S) as session:
            return ship(session, todo)

    def submit_spec(
        self, spec: AppSpec, key: str | None = None, id: int | None = None, brief: bool = False
    ) -> "App":
        refuse_empty(key=key, id=id)
        chosen_key = escaped(key) if key else f"id {id}" if id else _new_key()
        request = requests.Submit(chosen_key, spec, id, brief)
        try:
            view = self.call(request, replies.AppStatus, SUBMIT_PATIENCE_S).app
        except KeyboardInterrupt:  # The job may have been accepted, and nobody would know its id.
            if key is None and self._reached:
                self._retract(request.key)
            raise
        for warning in view.warnings:
            notify(f"warning: {warning}")
        return App(self, view)

    def _retract(self, key: str) -> None:
        try:
            self.call(requests.Retract(key), object)
        except GpuyardError:
            notify("interrupted while submitting; see `gpuyard apps` for whether it got through")


def _new_key() -> str:
    """Returns a unique key. Keys sort by time, so the master appends to the end of its index."""
    return f"{time.time_ns():x}{os.urandom(8).hex()}"


def _stream_number(stream: str) -> int:
    if stream not in ("stdout", "stderr"):
        raise BadInput(f"{stream!r} is neither stdout nor stderr")
    return int(stream == "stderr")


def _close_all(sessions: list[Session], owner: int) -> None:
    while sessions and os.getpid() == owner:
        sessions.pop().close()


class App:
    """A handle on one application, or on one element of an array."""

    def __init__(self, client: Client, view: views.AppView) -> None:
        self.id, self.view = view.id, view  # `view` is the last status seen
        self.client = client
        self._number, self._index = parse_id(view.id)

    def __repr__(self) -> str:
        return f"<gpuyard.App {self.id} {self.view.name!r}>"

    def status(self) -> views.AppView:
        """Fetches the current status, and keeps it in `view`."""
        self.view = self.client.status(self.id)
        return self.view

    def wait(self, timeout: float | None = None) -> views.AppView:
        """Waits until the application has ended and freed its resources, and returns its status.

        Raises `TimeoutError` after `timeout` seconds. The wait survives a restart of the master.
        """
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        with self.client.session(FOREVER) as session:
            while not self.view.state.ended:
                left_s = max(0, deadline - time.monotonic())
                session.post(self._next_change(LONG_POLL_S if left_s else 0))
                if answer := session.take(left_s or 1):
                    self.view = expect(answer[1], replies.AppStatus).app
                if time.monotonic() >= deadline and not self.view.state.ended:
                    raise TimeoutError(f"application {self.id} is still {label(self.view.state)}")
        return self.status() if self.view.launched > len(self.view.containers) else self.view

    def await_change(self) -> views.AppView:
        self.view = self.client.call(self._next_change(LONG_POLL_S), replies.AppStatus, FOREVER).app
        return self.view

    def _next_change(self, wait_s: float) -> requests.GetApp:
        seen = self.view.version
        return requests.GetApp(self._number, seen, wait_s, index=self._index, brief=True)

    def set_priority(self, priority: int) -> views.AppView:
        request = requests.SetPriority(parse_app_id(self.id), priority)
        self.view = self.client.call(request, replies.AppStatus).app
        return self.view

    def kill(self, grace: float | str | None = None) -> views.AppView:
        """Kills the application. Returns once that is saved; `wait` waits for the processes."""
        request = requests.Kill(self._number, optional_duration(grace), self._index)
        self.view = self.client.call(request, replies.AppStatus).app
        return self.view

    def output(
        self,
        *,
        follow: bool = False,
        container: str | None = None,
        stream: str | None = None,
        tail: int | None = None,
        timestamps: bool = False,
    ) -> Iterator[Output]:
        """Yields output as `(container, stream, data)`: so far, or to the end with `follow`.

        The pieces of a container come in the order in which they were written, and each has the
        attribute `time`. `stream` chooses one stream, `tail` starts at each container's last lines,
        and `timestamps` puts the time in front of each line.
        """
        refuse_empty(container=container)
        self.status()
        mid_line: dict[tuple[str, str], bool] = {}
        for event in self.events(follow, container, tail_lines=tail, stream=stream):
            if isinstance(event, Missing):
                notify(event.why)
            elif isinstance(event, Output) and timestamps:
                source, prefix = (event.container.id, event.stream), timestamp(event.time)
                data = event.data[:-1].replace(b"\n", b"\n" + prefix) + event.data[-1:]
                yield event.with_data(data if mid_line.get(source) else prefix + data)
                mid_line[source] = not data.endswith(b"\n")
            elif isinstance(event, Output):
                yield event

    def logs(
        self,
        stream: str | None = "stdout",
        *,
        container: str | None = None,
        tail: int | None = None,
        timestamps: bool = False,
    ) -> str:
        """Returns the text so far of one stream, or of both if `stream` is None; see `output`."""
        found = self.output(container=container, stream=stream, tail=tail, timestamps=timestamps)
        return b"".join(each.data for each in found).decode(errors="replace")

    def events(
        self,
        to_the_end: bool,
        container: str | None = None,
        tail: int | None = None,
        last: int | None = None,
        *,
        tail_lines: int | None = None,
        stream: str | None = None,
    ) -> Iterator[Event]:
        """Yields status changes and output.

        `tail` limits each stream to its last bytes, and `last` the number of ended containers
        shown. `tail_lines` limits each container to its last lines.
        """
        if stream is not None:
            _stream_number(stream)
        if tail_lines is not None:
            if type(tail_lines) is not int or tail_lines < 0:
                raise BadInput(f"tail is a number of lines, such as 100, and not {tail_lines!r}")
            tail_lines = min(tail_lines, relayed.SKIP)
        view = self.view
        ended = sorted((c for c in view.containers if c.state.ended), key=lambda c: c.ended_at or 0)
        shown = [c for c in view.containers if not c.state.ended] + ended[-(last or 0) :]
        serials, known = {c.serial for c in shown}, view.launched if last and not container else 0

        def wanted(c: views.ContainerView) -> bool:
            return container in (None, c.id, c.group) and (c.serial > known or c.serial in serials)

        after = min(serials, default=1) - 1 if known else 0
        with self.client.session(FOREVER if to_the_end else PATIENCE_S) as session:
            for event in events(session, view, wanted, to_the_end, tail, after, tail_lines, stream):
                if isinstance(event, views.AppView):
                    self.view = event
                yield event
