"""The containers on this worker, from the master's order to the proof that their processes died."""

import logging
import os
import signal
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from gpuyard.driver import processes
from gpuyard.model.devices import GPU, Devices
from gpuyard.model.errors import GpuyardError, Unavailable
from gpuyard.model.spec import Program
from gpuyard.model.states import Cause, ContainerState, Outcome, Report
from gpuyard.model.units import WHOLE
from gpuyard.wire.address import boot_id
from gpuyard.wire.control import Launch
from gpuyard.wire.loop import Loop
from gpuyard.wire.requests import MAX_REASON, Refusal, RelayedReply, Talk
from gpuyard.worker import command, readiness
from gpuyard.worker.accounts import Account, account_for
from gpuyard.worker.cache import Cache, Cancelled
from gpuyard.worker.folder import FORMAT, Record, WorkFolder
from gpuyard.worker.health import Tenant
from gpuyard.worker.keeper import EXIT_FILE, now
from gpuyard.worker.keepers import Keeper, Keepers, News
from gpuyard.worker.logs import STREAMS
from gpuyard.worker.outfitter import Outfitter

log = logging.getLogger(__name__)

RETRY_S = 5.0

_REPLY: msgspec.json.Decoder[RelayedReply | Refusal] = msgspec.json.Decoder(RelayedReply | Refusal)


@dataclass(eq=False)
class _Run:
    record: Record
    report: Report
    keeper: Keeper | None = None
    spent: Keeper | None = None  # not reused while this run's record still names it
    staging: threading.Event | None = None  # while its files are on their way; set to cancel
    ended_at: float | None = None
    kill_at: float | None = None  # while its processes are hunted by their tag
    checking: threading.Event | None = None  # a replica; set to end that
    talks: set[int] = field(default_factory=set)  # requests that its keeper has yet to answer


@dataclass
class Runner:
    loop: Loop
    folder: WorkFolder
    cache: Cache
    keepers: Keepers
    outfitter: Outfitter
    on_report: Callable[[Report], object]
    on_output: Callable[[str], object]
    on_reply: Callable[[RelayedReply | Refusal, int], object]
    register_again: Callable[[], object]
    heard_at: float = 0.0  # when the last heartbeat that the master answered was sent
    refusing: str | None = None  # why nothing can start here for now
    _runs: dict[str, _Run] = field(default_factory=dict)
    _gone: deque[tuple[float, _Run]] = field(default_factory=lambda: deque(maxlen=1000))

    def __post_init__(self) -> None:
        self._boot_id = boot_id()

    @property
    def name(self) -> str:
        return self.outfitter.name

    def known(self) -> set[str]:
        return set(self._runs)

    def knows(self, container_id: str) -> bool:
        return container_id in self._runs

    def reports(self) -> list[Report]:
        def aged(run: _Run) -> Report:
            outcome = run.report.outcome
            if outcome is None or run.ended_at is None or run.record.boot_id != self._boot_id:
                return run.report
            return replace(run.report, outcome=replace(outcome, age_s=max(0, now() - run.ended_at)))

        return list(map(aged, self._runs.values()))

    def tenants(self, within_s: float) -> list[Tenant]:
        """Those that run, and those that did in the last so many seconds."""
        runs = [run for run in self._runs.values() if run.report.holding]
        runs += [run for at, run in self._gone if at > now() - within_s]
        return [
            Tenant(run.record.id, run.record.tag, run.report.pid, addresses.get(GPU, []))
            for run in runs
            for addresses in [run.record.allocation.addresses()]
        ]

    def is_live(self, container_id: str) -> bool:
        return container_id in self._runs and self._runs[container_id].report.outcome is None

    def adopt(self) -> None:
        """Picks up what an earlier daemon left."""
        records = self.folder.records()
        for saved in self.keepers.others({record.keeper for record in records}):
            records.append(msgspec.json.decode(saved, type=Record))
            log.warning(
                "the record of container %s was gone, but its keeper had it", records[-1].id
            )
            self.folder.write(records[-1])
        for record in records:
            run = self._runs[record.id] = _Run(record, Report(record.id, record.allocation))
            end, rebooted = self._saved_end(run), record.boot_id != self._boot_id
            if rebooted or (end and not end.lingering):
                lost = Outcome(ContainerState.LOST, reason=f"worker {self.name} was rebooted")
                self._conclude(run, end or News("state", outcome=lost))
            elif record.keeper is None:
                run.report = replace(run.report, started=True)
            elif keeper := self.keepers.adopt(record.keeper):
                self._attach(run, keeper)
            else:
                self._keeper_gone(run, adopted=True)

    def clash(self, launch: Launch, offered: Devices) -> str | None:
        """Why this worker's own ledger forbids a launch. The master should never ask for one."""
        used: Counter[tuple[str, str]] = Counter()
        for run in self._runs.values():
            if run.report.holding:
                used.update({(h.resource, h.address): h.share for h in run.record.allocation.holds})
        for hold in launch.allocation.holds:
            if all(device.address != hold.address for device in offered.get(hold.resource, ())):
                return f"{hold.resource} {hold.address} is not offered here"
            if used[hold.resource, hold.address] + hold.share > WHOLE:
                return f"{hold.resource} {hold.address} is in use"
        return None

    def launch(self, launch: Launch, offered: Devices) -> None:
        record = Record(
            FORMAT, launch.id, launch.allocation, self._boot_id, launch.tag, None, launch.lease_s
        )
        run = self._runs[launch.id] = _Run(record, Report(launch.id, launch.allocation))
        with self._failing(run):
            if (program := launch.program) is None:
                self.folder.write(record)
                self._update(run, News("state", started=True))
                return
            if account := account_for(launch, self.outfitter.settings):
                run.record = replace(record, uid=account.entry.pw_uid)
                self.folder.lend(launch.id)
            start = partial(self._start, run, launch, program, offered, account)
            if program.files:
                self.folder.set_aside(self._own_folder(run) / "work")
                run.staging = threading.Event()
                arguments = run, program, account, run.staging, start
                threading.Thread(target=self._stage, args=arguments, daemon=True).start()
            else:
                start(None)

    @contextmanager
    def _failing(self, run: _Run) -> Iterator[None]:
        try:
            yield
        except (OSError, GpuyardError) as error:
            problem = f"cannot start on worker {self.name}: {error}"
            text = problem[:MAX_REASON].encode(errors="replace").decode()
            self._conclude(run, News("state", outcome=Outcome(ContainerState.FAILED, 125, text)))

    def _own_folder(self, run: _Run) -> Path:
        return self.folder.container(run.record.id, lent=run.record.uid is not None)

    def _stage(
        self,
        run: _Run,
        program: Program,
        account: Account | None,
        cancelled: threading.Event,
        start: Callable[[str | None], None],
    ) -> None:
        own, problem = self._own_folder(run), None
        for file in sorted(program.files, key=lambda file: not file.spread):
            try:
                (own / "work").mkdir(parents=True, exist_ok=True)
                self.cache.provide(file, own.parent, own / "work", cancelled)
            except Cancelled:
                return
            except Exception as error:  # whatever it is, the container must not wait for ever
                problem = f"cannot set up {file.name.decode(errors='replace')}: {error}"
                break
        if account and not problem:
            with suppress(OSError):  # the job will say what it cannot open
                account.receive(own / "work", whole=True)
        self.loop.soon(partial(start, problem))

    def _start(
        self,
        run: _Run,
        launch: Launch,
        program: Program,
        offered: Devices,
        account: Account | None,
        problem: str | None,
    ) -> None:
        run.staging = None
        if run.report.outcome:
            return
        if launch.serving and (port := launch.serving.port) and readiness.is_taken(port):
            stray = f"port {port} is in use by another program"
            outcome = Outcome(ContainerState.WITHDRAWN, reason=stray, cause=Cause.PORT_TAKEN)
            self._conclude(run, News("state", outcome=outcome))
            return
        with self._failing(run):
            if problem:
                raise GpuyardError(problem)
            own = self._own_folder(run)
            order, built = self.outfitter.order(launch, program, offered, account, own)
            if built.cwd.startswith(bytes(own)):
                run.report = replace(run.report, folder=built.cwd.decode(errors="replace"))
            taken = (cpu for r in self._runs.values() if r.report.holding for cpu in r.record.cpus)
            cpus = self.outfitter.cpus(launch, launch.allocation.among(offered), taken)
            self._attach(run, keeper := self.keepers.take())
            run.record = replace(
                run.record, keeper=keeper.name, serving=launch.serving, port=built.port, cpus=cpus
            )
            self.folder.write(run.record)
            lease_until = None if launch.lease_s is None else self.heard_at + launch.lease_s
            keeper.tell("start", **order, cpus=cpus, lease_until=lease_until, record=run.record)

    def talk(self, request: Talk, ref: int) -> None:
        run = self._runs.get(request.container)
        if run and run.keeper and run.keeper.behind:
            self.on_reply(Refusal.of(Unavailable("its keeper is not keeping up")), ref)
        elif run and run.keeper:
            run.talks.add(ref)
            run.keeper.tell("talk", ref=ref, request=request)
        else:
            self.on_reply(Refusal(f"container {request.container} is not running"), ref)

    def stop(self, container_id: str, grace_s: float) -> None:
        run = self._runs.get(container_id)
        if run is None or run.report.outcome:
            return
        killed = News("state", run.report.started, outcome=Outcome(ContainerState.KILLED))
        if run.keeper:
            run.keeper.tell("stop", grace_s=grace_s)
        elif run.staging:
            run.staging.set()
            self._conclude(run, killed)
        elif run.kill_at is not None:
            run.kill_at = min(run.kill_at, time.monotonic() + grace_s)
        else:  # a client-mode driver: `submit` sends the SIGTERM, if it is still there
            run.kill_at = time.monotonic() + grace_s
            self._hunt(run, killed)

    def forget(self, container_id: str) -> None:
        run = self._runs.get(container_id)
        if run and not run.report.holding:
            del self._runs[container_id]
            self.folder.forget(container_id)
            if run.spent:
                self.keepers.give_back(run.spent)

    def renew(self, heard_at: float) -> None:
        self.heard_at = heard_at
        for run in self._runs.values():
            if run.keeper and run.record.lease_s is not None:
                run.keeper.tell("renew", until=heard_at + run.record.lease_s)

    def watch_output(self, container_id: str) -> None:
        """Has `on_output` called once, when the container next prints."""
        if (run := self._runs.get(container_id)) and run.keeper:
            run.keeper.tell("watch")

    def _attach(self, run: _Run, keeper: Keeper) -> None:
        def on_news(news: News | None) -> None:
            if news is None:
                self._keeper_gone(run, keeper.adopted)
            elif news.op == "output":
                self.on_output(run.record.id)
            elif news.op == "reply":
                run.talks.discard(news.ref)
                self.on_reply(_REPLY.decode(news.body), news.ref)
            elif news.op != "state":
                pass
            elif news.outcome and not news.lingering:
                self._conclude(run, news)
            else:
                self._update(run, news)

        run.keeper, keeper.on_news = keeper, on_news

    def _keeper_gone(self, run: _Run, adopted: bool) -> None:
        run.keeper = None
        self.keepers.discard(run.record.keeper or "")
        end = self._saved_end(run)
        if end and not end.lingering:
            self._conclude(run, end)
            return
        started = (self.folder.container(run.record.id) / STREAMS[0]).exists()
        if started:
            outcome = Outcome(ContainerState.LOST, reason=f"its keeper on {self.name} was killed")
        elif adopted:  # the last daemon died in the instant between the record and the order
            del self._runs[run.record.id]  # so the master learns that the launch never came
            self.folder.forget(run.record.id)
            self.register_again()
            return
        else:
            outcome = self._refuse(f"its keepers do not start; see {self.keepers.log}")
        run.kill_at = time.monotonic()
        self._hunt(run, end or News("state", started, run.report.pid, outcome))

    def _hunt(self, run: _Run, end: News) -> None:
        """With no keeper to wait for them, processes are looked for until none is found."""
        assert run.kill_at is not None and end.outcome
        left = processes.tagged(run.record.tag)
        if not left:
            self._conclude(run, end)
            return
        overdue_s = time.monotonic() - run.kill_at
        if overdue_s >= 0:
            processes.signal_all(left, signal.SIGKILL)
        if overdue_s > processes.UNKILLABLE_AFTER_S and not run.report.lingering:
            reason = "; ".join(filter(None, [end.outcome.reason, processes.survivors(left)]))
            end = replace(end, outcome=replace(end.outcome, reason=reason))
            self._update(run, replace(end, lingering=True))
        self.loop.later(1 if run.report.lingering else 0.05, partial(self._hunt, run, end))

    def _refuse(self, why: str) -> Outcome:
        """The fault is this worker's. Failing the job would go on to fail the whole queue."""
        if self.refusing is None:
            log.error("taking no work for now: %s", why)
            self.refusing = why
            self.loop.later(RETRY_S, self._try_again)
            self.register_again()
        return Outcome(ContainerState.WITHDRAWN, reason=f"worker {self.name}: {why}")

    def check_space(self) -> bool:
        if why := self.folder.shortage():
            self._refuse(why)
        return why is None

    def _try_again(self) -> None:
        self.refusing = self.folder.fault()
        self.loop.later(RETRY_S, self._try_again) if self.refusing else self.register_again()

    def _saved_end(self, run: _Run) -> News | None:
        with suppress(OSError, msgspec.DecodeError):
            saved = (self.folder.container(run.record.id) / EXIT_FILE).read_bytes()
            return msgspec.json.decode(saved, type=News)
        return None

    def _conclude(self, run: _Run, end: News) -> None:
        """No process of the container is left."""
        if run.keeper:
            run.keeper.on_news = lambda _: None
            run.spent, run.keeper = run.keeper, None
        self._gone.append((now(), run))
        while run.talks:
            self.on_reply(Refusal(f"container {run.record.id} has ended"), run.talks.pop())
        outcome = end.outcome
        if outcome and outcome.state is ContainerState.FAILED and (fault := self.folder.fault()):
            outcome = self._refuse(fault)
        failed = outcome and outcome.state is ContainerState.EXITED and outcome.exit_code
        if outcome and failed and (complaint := self._complaint(run)):
            outcome = Outcome(ContainerState.FAILED, outcome.exit_code, complaint)
        self._update(run, replace(end, outcome=outcome, lingering=False))

    def _complaint(self, run: _Run) -> str | None:
        """How our own programs say that this worker will not do. A job can put anything there."""
        path, flags = self._own_folder(run) / command.COMPLAINT_FILE, os.O_NOFOLLOW | os.O_NONBLOCK
        with suppress(OSError), open(os.open(path, flags), "rb", buffering=0) as file:
            if run.record.uid in (None, os.fstat(file.fileno()).st_uid):
                return (file.read(MAX_REASON) or b"").decode(errors="replace")
        return None

    def _update(self, run: _Run, news: News) -> None:
        run.ended_at = news.at
        run.report = Report(
            run.record.id,
            run.record.allocation,
            news.started,
            news.pid,
            news.outcome,
            news.lingering,
            run.report.folder,
            run.record.port,
            run.report.ready,
        )
        if run.checking and news.outcome:
            run.checking.set()
        elif not (run.checking or news.outcome) and run.record.serving and run.record.port:
            heard = lambda ready: self.loop.soon(partial(self._heard, run, ready))  # noqa: E731
            run.checking = readiness.watch(
                run.record.serving, self.outfitter.host, run.record.port, heard
            )
        if news.lingering and news.outcome:
            log.warning("container %s: %s", run.record.id, news.outcome.reason)
        self.on_report(run.report)

    def _heard(self, run: _Run, ready: bool) -> None:
        if run.report.outcome is None:
            run.report = replace(run.report, ready=ready)
            self.on_report(run.report)
