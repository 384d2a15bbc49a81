"""The containers on this worker, from the master's order to the proof that their processes died."""

import logging
import signal
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import msgspec
from msgspec.structs import replace

from gpuyard.driver import processes
from gpuyard.model.devices import GPU, Devices
from gpuyard.model.spec import Program
from gpuyard.model.states import Cause, ContainerState, Outcome, Report
from gpuyard.model.units import WHOLE
from gpuyard.wire.address import boot_id
from gpuyard.wire.control import Launch
from gpuyard.wire.loop import Loop
from gpuyard.worker import command, readiness
from gpuyard.worker.cache import Cache, Cancelled
from gpuyard.worker.folder import FORMAT, Record, WorkFolder
from gpuyard.worker.health import Tenant
from gpuyard.worker.keeper import EXIT_FILE, now
from gpuyard.worker.keepers import Keeper, Keepers, News
from gpuyard.worker.logs import STREAMS

log = logging.getLogger(__name__)

RETRY_S = 5.0
MAX_REASON = 2000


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


@dataclass
class Runner:
    loop: Loop
    folder: WorkFolder
    cache: Cache
    shared_env: dict[str, str]
    log_limit_mib: int
    on_report: Callable[[Report], object]
    on_output: Callable[[str], object]
    on_refusing: Callable[[], object]
    name: str
    master_ip: str = ""
    host: str = "localhost"
    heard_at: float = 0.0  # when the last heartbeat that the master answered was sent
    refusing: str | None = None  # why nothing can start here for now
    _runs: dict[str, _Run] = field(default_factory=dict)
    _gone: deque[tuple[float, _Run]] = field(default_factory=lambda: deque(maxlen=1000))

    def __post_init__(self) -> None:
        self.keepers = Keepers(self.loop, self.folder.path / "keepers")
        self._boot_id = boot_id()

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
        for record in self.folder.records():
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
        start = partial(self._start, run, launch, launch.allocation.among(offered))
        if launch.program and launch.program.files:
            run.staging = threading.Event()
            arguments = run, launch.program, run.staging, start
            threading.Thread(target=self._stage, args=arguments, daemon=True).start()
        else:
            start(None)

    def _stage(
        self,
        run: _Run,
        program: Program,
        cancelled: threading.Event,
        start: Callable[[str | None], None],
    ) -> None:
        work, problem = self.folder.container(run.record.id) / "work", None
        for file in program.files:
            try:
                work.mkdir(parents=True, exist_ok=True)
                self.cache.provide(file, self.folder.app(run.record.id), work, cancelled)
            except Cancelled:
                return
            except Exception as error:  # whatever it is, the container must not wait for ever
                name = file.name.decode(errors="replace")
                problem = f"cannot set up {name} on worker {self.name}: {error}"
                break
        self.loop.soon(partial(start, problem))

    def _start(self, run: _Run, launch: Launch, devices: Devices, problem: str | None) -> None:
        run.staging = None
        if run.report.outcome:
            return
        if launch.serving and (port := launch.serving.port) and readiness.is_taken(port):
            stray = f"port {port} is in use by another program"
            outcome = Outcome(ContainerState.WITHDRAWN, reason=stray, cause=Cause.PORT_TAKEN)
            self._conclude(run, News("state", outcome=outcome))
            return
        try:
            if problem is None and launch.program:
                self._hand_to_keeper(run, launch, launch.program, devices)
            elif problem is None:
                self.folder.write(run.record)
                self._update(run, News("state", started=True))
        except OSError as error:
            problem = f"cannot start on worker {self.name}: {error}"
        if problem:
            text = problem[:MAX_REASON].encode(errors="replace").decode()
            self._conclude(run, News("state", outcome=Outcome(ContainerState.FAILED, 125, text)))

    def _hand_to_keeper(
        self, run: _Run, launch: Launch, program: Program, devices: Devices
    ) -> None:
        folder = self.folder.container(launch.id)
        innermost = folder / "work" if command.needs_own_folder(program) else folder
        innermost.mkdir(parents=True, exist_ok=True)
        identity = self.shared_env | command.place_variables(launch.place, devices, self.master_ip)
        identity |= {
            "GPUYARD_APP_ID": launch.id.partition("-")[0],
            "GPUYARD_CONTAINER_ID": launch.id,
            "GPUYARD_WORKER": self.name,
            "GPUYARD_TOKEN": launch.token,
        }
        if launch.serving:
            identity["GPUYARD_PORT"] = str(launch.serving.port or command.free_port())
        built = command.build(program, devices, launch.allocation.millicores, folder, identity)
        if built.cwd.startswith(bytes(folder)):
            run.report = replace(run.report, folder=built.cwd.decode(errors="replace"))
        self._attach(run, keeper := self.keepers.take())
        run.record = replace(
            run.record, keeper=keeper.name, serving=launch.serving, port=built.port
        )
        self.folder.write(run.record)
        keeper.tell(
            "start",
            argv=[arg.decode("latin-1") for arg in built.argv],
            env={k.decode("latin-1"): v.decode("latin-1") for k, v in built.env.items()},
            cwd=built.cwd.decode("latin-1"),
            note=built.note,
            folder=str(folder),
            worker=self.name,
            instance=self.folder.instance,
            uuids=[device.uuid for held in devices.values() for device in held if device.uuid],
            tag=launch.tag,
            **msgspec.structs.asdict(launch.stopping),
            lease_until=None if launch.lease_s is None else self.heard_at + launch.lease_s,
            log_limit=self.log_limit_mib << 20,
        )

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
            outcome = Outcome(ContainerState.WITHDRAWN)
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
            self.on_refusing()
        return Outcome(ContainerState.WITHDRAWN, reason=f"worker {self.name}: {why}")

    def _try_again(self) -> None:
        self.refusing = self.folder.fault()
        self.loop.later(RETRY_S, self._try_again) if self.refusing else self.on_refusing()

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
        outcome = end.outcome
        if outcome and outcome.state is ContainerState.FAILED and (fault := self.folder.fault()):
            outcome = self._refuse(fault)
        if outcome and outcome.state is ContainerState.EXITED and outcome.exit_code:
            with suppress(OSError):  # how gpuyard's own programs say that this worker will not do
                path = self.folder.container(run.record.id) / command.COMPLAINT_FILE
                with open(path, errors="replace") as file:
                    outcome = Outcome(
                        ContainerState.FAILED, outcome.exit_code, file.read(MAX_REASON)
                    )
        self._update(run, replace(end, outcome=outcome, lingering=False))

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
            run.checking = readiness.watch(run.record.serving, self.host, run.record.port, heard)
        if news.lingering and news.outcome:
            log.warning("container %s: %s", run.record.id, news.outcome.reason)
        self.on_report(run.report)

    def _heard(self, run: _Run, ready: bool) -> None:
        if run.report.outcome is None:
            run.report = replace(run.report, ready=ready)
            self.on_report(run.report)
