"""The live cluster. Ended applications are in the store only."""

import math
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct

from gpuyard.model.spec import DRIVER, AppSpec, GroupSpec, Shipped
from gpuyard.model.states import NEXT_APP_STATES, Allocation, AppState, Outcome, Transition
from gpuyard.model.views import AuditEntry, Event

from .config import Config, Queue
from .records import Account, AppRecord, Container, Progress, Rollout
from .resources.fit import Shape
from .resources.fragmentation import RequestProfile
from .resources.worker import Worker
from .resources.worker_index import WorkerIndex
from .timers import Timers

MAX_HISTORY = 200
_UNLIMITED = Queue()

Plan = list[tuple[Worker, Allocation]]
"""The containers to create for a group, each with its worker."""


class SchedulingClass(Struct, frozen=True, cache_hash=True):
    """All that decides whether a waiting group has room, and which claims let it in."""

    shape: Shape
    width: int  # workers needed at once
    queue: str
    priority: int
    preemptible: bool
    time_limit_s: float | None
    apart: int | None  # its own or its parent's id, where that bears on whether it may start


class PendingList(NamedTuple):
    """Waiting groups that differ in nothing but age. Only the oldest of each is ever looked at."""

    scheduling_class: SchedulingClass
    user: str


@dataclass(eq=False, slots=True)
class Group:
    app: "App"
    spec: GroupSpec
    progress: Progress
    shape: Shape
    live: dict[str, Container] = field(default_factory=dict)
    active: dict[str, Container] = field(default_factory=dict)  # live, and not asked to stop
    millicores: int = 0  # of the active ones
    pending_list: PendingList | None = None  # while it waits
    waiting_from: int = 0  # `Cluster.placements` when it began to wait, or last started something
    overtaken: float = 0.0  # by later work while it did not fit, in multiples of its own size
    consider_from: int = 0  # in `Cluster.placements`; see claims.py
    prepared: dict[str, int] = field(default_factory=dict)  # a gang's answers: a free port each
    surge: bool = False  # a service wants one replica more than its target; see services.py
    surge_since: float = math.inf

    @property
    def rollout(self) -> Rollout:
        assert self.progress.rollout
        return self.progress.rollout

    @property
    def key(self) -> str:
        return f"{self.app.id}/{self.spec.name}"

    @property
    def width(self) -> int:
        return (self.spec.count or 1) if self.spec.gang else 1

    @property
    def gathering(self) -> bool:
        """A gang whose ranks have not been told to start; see launching.py."""
        return self.spec.gang and self.progress.rendezvous is None

    @property
    def is_driver(self) -> bool:
        return self.spec.name == DRIVER

    @property
    def preemptible(self) -> bool:
        return self.app.spec.preemptible and not self.spec.is_client_driver

    @property
    def may_rerun(self) -> bool:
        return self.spec.retries != 0 or self.preemptible

    def activate(self, container: Container) -> None:
        self.active[container.id] = container
        self.millicores += container.allocation.millicores

    def deactivate(self, container: Container) -> None:
        if self.active.pop(container.id, None):
            self.millicores -= container.allocation.millicores


@dataclass(eq=False, slots=True)
class App:
    record: AppRecord
    spec: AppSpec
    groups: dict[str, Group] = field(default_factory=dict)
    containers: dict[str, Container] = field(default_factory=dict)  # the live ones
    warned: dict[str, float] = field(default_factory=dict)  # when each idle container is taken back
    forwarded: frozenset[tuple[str, int]] = frozenset()  # users and ports, as audited so far
    id: int = field(init=False)

    def __post_init__(self) -> None:
        self.id = self.record.id

    @property
    def needs_client(self) -> bool:
        """Whether it ends when the connection of its driver, or of its client, is gone."""
        return bool(self.spec.attachment) or (self.spec.attended and not self.record.detached)

    def files(self) -> list[Shipped]:
        programs = (container.program for container in self.containers.values())
        return [*self.spec.files(), *(file for each in programs if each for file in each.files)]


@dataclass(eq=False, slots=True)
class BackfillReservation:
    """Workers on which what a waiting group needs is held back for it as it comes free."""

    group: Group
    workers: list[Worker]
    for_preemption: bool  # it is taking back its queue's guarantee
    count: int  # starts
    chosen_at: float
    due: float | None = None  # when its workers are sure to have room; worked out once in a pass


@dataclass(slots=True)
class GpusInUse:
    """GPU shares in use."""

    by_user: Counter[str] = field(default_factory=Counter)
    by_queue: Counter[str] = field(default_factory=Counter)
    by_queue_and_user: Counter[tuple[str, str]] = field(default_factory=Counter)
    non_preemptible: Counter[str] = field(default_factory=Counter)  # by queue, and not preemptible

    def add(self, app: AppRecord, shares: int, preemptible: bool) -> None:
        self.by_user[app.user] += shares
        self.by_queue[app.queue] += shares
        self.by_queue_and_user[app.queue, app.user] += shares
        self.non_preemptible[app.queue] += 0 if preemptible else shares

    def bearing_on(self, app: AppRecord) -> "GpusInUse":
        """A copy with all that decides this application's limits."""
        own = Counter({(app.queue, app.user): self.by_queue_and_user[app.queue, app.user]})
        return GpusInUse(Counter(), self.by_queue.copy(), own, self.non_preemptible.copy())


@dataclass(frozen=True, slots=True)
class Prepare:
    worker: str
    container: Container


@dataclass(frozen=True, slots=True)
class Start:
    worker: str
    container: Container
    group: Group


@dataclass(frozen=True, slots=True)
class Recover:
    worker: str
    container_id: str
    allocation: Allocation
    otherwise: Outcome


@dataclass(frozen=True, slots=True)
class Stop:
    worker: str
    container_id: str
    grace_s: float


@dataclass(frozen=True, slots=True)
class Forget:
    worker: str
    container_id: str


@dataclass(frozen=True, slots=True)
class Pardon:
    worker: str
    gpus: tuple[str, ...]


Order = Prepare | Start | Recover | Stop | Forget | Pardon


class Usage(NamedTuple):
    user: str
    queue: str
    shares: int
    since: float
    until: float


@dataclass(slots=True)
class Effects:
    """What a batch of events changed. Saved first; the orders go out afterwards."""

    apps: dict[int, App] = field(default_factory=dict)
    specs: set[int] = field(default_factory=set)  # those of `apps` whose spec changed too
    containers: dict[str, Container] = field(default_factory=dict)
    workers: dict[str, Worker | None] = field(default_factory=dict)  # None: forgotten
    accounts: dict[str, Account] = field(default_factory=dict)
    usage: list[Usage] = field(default_factory=list)
    audit: list[AuditEntry] = field(default_factory=list)
    reserved: dict[int, str] = field(default_factory=dict)  # ids, with their users
    orders: list[Order] = field(default_factory=list)
    notes: list[Event] = field(default_factory=list)  # for the master's log, and for viewers
    touched: set[str] = field(default_factory=set)  # workers that look different to a viewer

    @property
    def must_be_saved(self) -> bool:
        return bool(self.apps or self.workers or self.audit or self.reserved)


class Cluster:
    def __init__(self, config: Config, queues: dict[str, Queue], wall: float) -> None:
        self.config, self.queues = config, queues
        self.now = 0.0  # steady, for deadlines; it carries on across restarts of the master
        self.wall = wall  # epoch seconds, for the record
        self.read_only: str | None = None  # why nothing can be saved, and so nothing may change
        self.timers = Timers()
        self.effects = Effects()

        self.workers: dict[str, Worker] = {}
        self.names: dict[str, str] = {}  # a worker's, by its instance
        self.names_by_folder: dict[tuple[str, str], str] = {}  # see identity.py
        self.offered_by: dict[str, list[Worker]] = {}  # by a GPU's UUID; see duplicates.py
        self.offered_twice: set[str] = set()
        self.capacity = 0  # GPU shares, on workers that are not dead
        self.index = WorkerIndex(
            RequestProfile(config.millicores_per_gpu, config.memory_mib_per_gpu)
        )

        self.last_app_id = 0
        self.apps: dict[int, App] = {}
        self.admitted: Counter[str] = Counter()  # live applications, by queue
        self.running: Counter[str] = Counter()  # those of them that have a container
        self.services: dict[str, App] = {}
        self.unreconciled: dict[App, None] = {}  # services that have changed
        self.dependants: dict[int, list[int]] = {}
        self.just_ended: deque[AppRecord] = deque()  # whose dependants have yet to hear
        self.unmanaged: dict[str, dict[str, Container]] = {}  # by host id
        self.drivers: dict[str, Container] = {}
        self.placements = 0  # containers placed
        self.time_limited = self.preemptible = 0  # how many live containers are so
        self.accounts: dict[str, Account] = {}
        self.held = GpusInUse()

        self.pending: dict[PendingList, list[Group]] = {}  # each in the order of submission
        self.classes: dict[SchedulingClass, dict[PendingList, None]] = {}
        self.reservations: dict[Group, BackfillReservation] = {}
        self.driver_turn = 0
        self.worth_scheduling = False

    def take_effects(self) -> Effects:
        effects, self.effects = self.effects, Effects()
        return effects

    def admit(self, app: App) -> None:
        self.apps[app.id] = app
        self.admitted[app.record.queue] += 1
        if app.record.service:
            self.services[app.record.name] = app

    def retire(self, app: App) -> None:
        del self.apps[app.id]
        self.admitted[app.record.queue] -= 1
        if app.record.service:
            del self.services[app.record.name]

    def container(self, container_id: str) -> Container | None:
        app = self.apps.get(int(container_id.partition("-")[0]))
        return app.containers.get(container_id) if app else None

    def group_of(self, container: Container) -> Group:
        return self.apps[container.app].groups[container.group]

    def queue(self, name: str) -> Queue:
        """A queue that is not configured, or no longer is, has no limits."""
        return self.queues.get(name) or _UNLIMITED

    def workers_on(self, host_id: str) -> list[Worker]:
        return [worker for worker in self.workers.values() if worker.offer.host_id == host_id]

    def changed(self, app: App, container: Container | None = None) -> None:
        app.record.version += 1
        self.effects.apps[app.id] = app
        if container:
            self.effects.containers[container.id] = container
            if container.news is not None:
                container.news = app.record.version

    def move(self, app: App, to: AppState) -> None:
        record = app.record
        assert to in NEXT_APP_STATES.get(record.state, ()), f"{app.id}: {record.history} -> {to}"
        record.history.append(Transition(to, max(self.wall, record.history[-1].at)))
        if len(record.history) > MAX_HISTORY:  # a crash loop: the oldest rerun goes
            del record.history[5:7]
        self.changed(app)

    def drop_reservation(self, group: Group) -> None:
        if reservation := self.reservations.pop(group, None):
            for worker in reservation.workers:
                worker.hold_back(())
            self.worth_scheduling = True

    def worker_changed(self, worker: Worker) -> None:
        self.index.changed(worker)
        self.effects.touched.add(worker.name)

    def note(self, text: str, warning: bool = False) -> None:
        self.effects.notes.append(Event(self.wall, text, warning))

    def audit(self, user: str, action: str, app: int | None, detail: str) -> None:
        self.effects.audit.append(AuditEntry(self.wall, user, action, app, detail))
