"""`gpuyard.connect()`: all that the command line can do, from Python."""

import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Self, TypeVar

from gpuyard.driver import environment
from gpuyard.driver.follow import Event, Missing, Output, events
from gpuyard.driver.notices import notify, printable
from gpuyard.model import keys
from gpuyard.model.devices import GPU
from gpuyard.model.errors import BadInput, GpuyardError
from gpuyard.model.settings import Settings
from gpuyard.model.spec import DEFAULT_GRACE_S, JOB, AppSpec, Ask, GroupSpec, Program, Shipped
from gpuyard.model.states import Role, parse_app_id
from gpuyard.model.units import parse_amount, parse_cores, parse_duration, parse_size
from gpuyard.model.views import AppSummary, AppView, AuditEntry, GpuView, TokenView, WorkerView
from gpuyard.wire import requests as rq
from gpuyard.wire.home import Contact, find_contact
from gpuyard.wire.session import FOREVER, PATIENCE_S, Session, expect
from gpuyard.wire.tokens import KeyPair, Token

if TYPE_CHECKING:
    from gpuyard.driver.local import LocalCluster
    from gpuyard.driver.shipping import Parcel

R = TypeVar("R")
Path = str | os.PathLike[str]
Amount = int | float | str

SUBMIT_PATIENCE_S = 60.0
"""A submission whose reply was lost may well be running, so its master is waited for longer."""


def connect(master: str | None = None, *, token_file: Path | None = None) -> "Client":
    """Reaches a cluster. With no arguments, the one that the command line would use."""
    client = open_client(master, token_file)
    try:
        client.info()
    except BaseException:
        client.close()
        raise
    return client


def is_private(master: str | None) -> bool:
    """Whether this master, or the environment's, is a cluster to start and not one to reach."""
    text = (master or os.environ.get("GPUYARD_MASTER", "")).strip().lower()
    return text in ("local", "local-cluster") or text.startswith(("local[", "local-cluster["))


def open_client(
    master: str | None, token_file: Path | None, conf: Settings | None = None
) -> "Client":
    """Dials nothing yet, but starts the cluster itself if it is a private one."""
    conf = conf or Settings()
    if is_private(master):
        from gpuyard.driver.local import private_cluster

        local = private_cluster(master or os.environ["GPUYARD_MASTER"], conf)
        return Client(local.contact, local)
    if keys.SIMULATE_GPUS in conf:
        raise BadInput(
            "--simulate-gpus needs --master 'local-cluster[WORKERS,CORES,MiB]'; "
            "for a cluster that stays up, use `gpuyard local --simulate-gpus N`"
        )
    return Client(find_contact(master, None if token_file is None else os.fspath(token_file)))


class Client:
    """A connection to a cluster. Threads may share it."""

    def __init__(self, contact: Contact, local: "LocalCluster | None" = None) -> None:
        self.contact, self.local = contact, local
        self._idle: list[Session] = []
        self._reached = self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Applications run on, unless the cluster is a private one, which ends here."""
        self._closed = True
        while self._idle:
            self._idle.pop().close()
        if self.local:
            self.local.close()

    def run(
        self,
        command: Sequence[str | bytes | os.PathLike[str]],
        *,
        gpus: Amount = 0,
        cores: Amount | None = None,
        memory: int | str | None = None,
        resources: Mapping[str, Amount] | None = None,
        name: str | None = None,
        env: Mapping[str, object] | None = None,
        clean_env: bool = False,
        cwd: Path | None = None,
        files: Sequence[Path] = (),
        archives: Sequence[Path] = (),
        raw: bool = False,
        queue: str = "default",
        grace: float | str = DEFAULT_GRACE_S,
        wait_for_workers: bool = False,
        key: str | None = None,
    ) -> "App":
        """Submits a command, as `gpuyard run -d` does, and returns once that is on disk.

        A second call with the same `key` returns the first one's application.
        """
        if any(isinstance(each, str | bytes) for each in (command, files, archives)):
            raise BadInput('command, files and archives are lists, as in ["python", "train.py"]')
        amounts = {GPU: gpus} | {k.strip().lower(): v for k, v in (resources or {}).items()}
        shares = sorted((resource, parse_amount(amount)) for resource, amount in amounts.items())
        ask = Ask(
            0 if cores is None else parse_cores(cores),
            0 if memory is None else parse_size(memory),
            tuple((resource, amount) for resource, amount in shares if amount),
        )
        grace_s, shipped = parse_duration(grace), tuple[Shipped, ...]()
        if files or archives:
            from gpuyard.driver.shipping import parcels

            shipped = self.ship(parcels(files, archives))
        folder = None
        if cwd is not None:  # beside shipped files, a relative path points into them
            folder = os.fsencode(cwd if shipped else os.path.join(_here(), cwd))
        elif not shipped and environment.LIKE_WORKERS:
            folder = os.fsencode(_here())
        argv = tuple(map(os.fsencode, command))
        try:
            program = Program(
                argv, environment.for_job(env or {}, clean_env), folder, shipped, raw=raw
            )
        except ValueError as error:
            raise BadInput(str(error)) from None
        unstated = frozenset(k for k, v in (("cores", cores), ("memory", memory)) if v is None)
        job = GroupSpec(JOB, ask, program, unstated=unstated)  # type: ignore[arg-type]
        name = printable(name or _name_of(argv))
        spec = AppSpec(name, (job,), queue, wait_for_workers=wait_for_workers, grace_s=grace_s)
        return self.submit_spec(spec, key)

    def submit(
        self,
        app: Path,
        args: Sequence[str] = (),
        *,
        conf: Mapping[str, object] | None = None,
        key: str | None = None,
    ) -> "App":
        """Submits a Spark-style application in cluster mode. For client mode, use `Context`."""
        from gpuyard.driver import spark

        settings = spark.checked(Settings(conf or {}))
        return self.submit_spec(spark.cluster_mode(self, settings, os.fspath(app), args), key)

    def app(self, app_id: int | str) -> "App":
        return App(self, self.status(app_id))

    def status(self, app_id: int | str) -> AppView:
        return self.call(rq.GetApp(parse_app_id(app_id)), rq.AppStatus).app

    def apps(self, all: bool = False) -> list[AppSummary]:
        """Those that wait or run; with `all`, the ended too."""
        rows: list[AppSummary] = []
        while True:
            page = self.call(rq.ListApps(all, rows[-1].id if rows else 0), rq.Apps).rows
            rows += page
            if len(page) < rq.PAGE_ROWS:
                return rows

    def workers(self) -> list[WorkerView]:
        return self.call(rq.ListWorkers(), rq.Workers).rows

    def gpus(self) -> list[GpuView]:
        return self.call(rq.ListGpus(), rq.Gpus).rows

    def create_token(
        self, user: str | None = None, *, admin: bool = False, worker: bool = False
    ) -> str:
        """For a user or for workers. The master keeps no copy, so it is shown this once."""
        if worker == (user is not None) or (worker and admin):
            raise BadInput("a token is either for a user (--user NAME [--admin]) or --worker")
        role = Role.WORKER if worker else Role.ADMIN if admin else Role.USER
        holder = KeyPair()
        self.call(rq.CreateToken(holder.public_text, role, user), rq.Tokens)
        return Token(self.contact.token.server_key, holder).reveal()

    def tokens(self) -> list[TokenView]:
        return self.call(rq.ListTokens(), rq.Tokens).rows

    def revoke_token(self, which: str) -> list[TokenView]:
        """One token by its id, or all of a user's by their name."""
        return self.call(rq.RevokeToken(which), rq.Tokens).rows

    def audit(self, limit: int = 100) -> list[AuditEntry]:
        return self.call(rq.ListAudit(limit), rq.Audit).rows

    # What follows serves gpuyard's own drivers and commands.

    def info(self) -> rq.ClusterInfo:
        return self.call(rq.Hello(), rq.ClusterInfo)

    @contextmanager
    def session(self, patience_s: float = PATIENCE_S) -> Iterator[Session]:
        """A connection for the caller alone, kept afterwards for the next."""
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

    def call(self, request: rq.Request, expected: type[R], patience_s: float = PATIENCE_S) -> R:
        with self.session(patience_s) as session:
            return session.call(request, expected)

    def ship(self, todo: Sequence["Parcel"]) -> tuple[Shipped, ...]:
        from gpuyard.driver.shipping import ship

        with self.session(SUBMIT_PATIENCE_S) as session:
            return ship(session, todo)

    def submit_spec(self, spec: AppSpec, key: str | None = None) -> "App":
        request = rq.Submit(key or os.urandom(16).hex(), spec)
        view = self.call(request, rq.AppStatus, SUBMIT_PATIENCE_S).app
        for warning in view.warnings:
            notify(f"warning: {warning}")
        return App(self, view)


class App:
    """A handle on one application."""

    def __init__(self, client: Client, view: AppView) -> None:
        self.id, self.view = view.id, view  # `view` is the last status seen
        self.client = client

    def __repr__(self) -> str:
        return f"<gpuyard.App {self.id} {self.view.name!r}>"

    def status(self) -> AppView:
        self.view = self.client.status(self.id)
        return self.view

    def wait(self, timeout: float | None = None) -> AppView:
        """Until it has ended and its resources are free. Outlasts a restart of the master."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        with self.client.session(FOREVER) as session:
            while not self.view.state.ended:
                left_s = max(0, deadline - time.monotonic())
                session.post(rq.GetApp(self.id, self.view.version, rq.LONG_POLL_S if left_s else 0))
                if answer := session.take(left_s or 1):
                    self.view = expect(answer[1], rq.AppStatus).app
                if time.monotonic() >= deadline and not self.view.state.ended:
                    raise TimeoutError(f"application {self.id} is still {self.view.state}")
        return self.view

    def kill(self, grace: float | str | None = None) -> AppView:
        """Returns once the kill is on disk; `wait` tells when the processes are gone."""
        request = rq.Kill(self.id, None if grace is None else parse_duration(grace))
        self.view = self.client.call(request, rq.AppStatus).app
        return self.view

    def output(self, *, follow: bool = False, container: str | None = None) -> Iterator[Output]:
        """What its containers printed, as `(container, stream, data)`, and with `follow` will."""
        self.status()
        for event in self.events(follow, container):
            if isinstance(event, Missing):
                notify(event.why)
            elif isinstance(event, Output):
                yield event

    def logs(self, stream: str = "stdout", *, container: str | None = None) -> str:
        """One stream so far, of one container or group, or else of all, as text."""
        if stream not in ("stdout", "stderr"):
            raise BadInput(f"{stream!r} is neither stdout nor stderr")
        chunks = (each.data for each in self.output(container=container) if each.stream == stream)
        return b"".join(chunks).decode(errors="replace")

    def events(self, to_the_end: bool, container: str | None = None) -> Iterator[Event]:
        with self.client.session(FOREVER if to_the_end else PATIENCE_S) as session:
            for event in events(
                session, self.view, lambda c: container in (None, c.id, c.group), to_the_end
            ):
                if isinstance(event, AppView):
                    self.view = event
                yield event


def _here() -> str:
    try:
        return os.getcwd()
    except OSError:
        raise GpuyardError("the current folder has been deleted; change to another") from None


def _name_of(argv: tuple[bytes, ...]) -> str:
    """`python -u train.py` is better known as train.py."""
    words = [os.path.basename(os.fsdecode(arg)) for arg in argv[:4]]
    scripts = [word for word in words if word.endswith((".py", ".sh")) and " " not in word]
    return (scripts or words)[0][:200]
