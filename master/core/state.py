"""The live cluster. Ended applications are in the store only."""

from dataclasses import dataclass, field

from gpuyard.master.core.config import Config
from gpuyard.master.core.ledger import Node
from gpuyard.master.core.records import AppRecord, Container, Progress, Shape
from gpuyard.master.core.timers import Timers
from gpuyard.model.spec import DRIVER, AppSpec, GroupSpec
from gpuyard.model.states import NEXT_APP_STATES, AppState, Transition
from gpuyard.model.views import AuditEntry


@dataclass(eq=False, slots=True)
class Group:
    app: "App"
    spec: GroupSpec
    progress: Progress
    shape: Shape
    active: dict[str, Container] = field(default_factory=dict)  # live, and not asked to stop
    millicores: int = 0  # of the active ones

    @property
    def key(self) -> str:
        return f"{self.app.id}/{self.spec.name}"

    @property
    def is_cluster_driver(self) -> bool:
        return self.spec.name == DRIVER and self.spec.program is not None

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

    @property
    def id(self) -> int:
        return self.record.id


@dataclass(frozen=True, slots=True)
class Start:
    worker: str
    container: Container
    group: Group


@dataclass(frozen=True, slots=True)
class Stop:
    worker: str
    container_id: str
    grace_s: float


@dataclass(frozen=True, slots=True)
class Forget:
    worker: str
    container_id: str


Order = Start | Stop | Forget


@dataclass(slots=True)
class Effects:
    """What a batch of events changed. Saved first; the orders go out afterwards."""

    apps: dict[int, App] = field(default_factory=dict)
    specs: set[int] = field(default_factory=set)  # those of `apps` whose spec changed too
    containers: dict[str, Container] = field(default_factory=dict)
    workers: dict[str, Node | None] = field(default_factory=dict)  # None: forgotten
    audit: list[AuditEntry] = field(default_factory=list)
    orders: list[Order] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # for the master's log


@dataclass(eq=False)
class Cluster:
    config: Config
    last_app_id: int = 0
    now: float = 0.0  # steady, for deadlines
    wall: float = 0.0  # epoch seconds, for the record
    apps: dict[int, App] = field(default_factory=dict)
    nodes: dict[str, Node] = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)  # a worker's, by its instance
    unmanaged: dict[str, dict[str, Container]] = field(default_factory=dict)  # by host id
    waiting: dict[Shape, dict[Group, None]] = field(default_factory=dict)
    drivers: set[str] = field(default_factory=set)  # the live containers of cluster-mode drivers
    driver_turn: int = 0
    worth_scheduling: bool = False
    timers: Timers = field(default_factory=Timers)
    effects: Effects = field(default_factory=Effects)

    def take_effects(self) -> Effects:
        effects, self.effects = self.effects, Effects()
        return effects

    def container(self, container_id: str) -> Container | None:
        app = self.apps.get(int(container_id.partition("-")[0]))
        return app.containers.get(container_id) if app else None

    def nodes_on(self, host_id: str) -> list[Node]:
        return [node for node in self.nodes.values() if node.offer.host_id == host_id]

    def changed(self, app: App, container: Container | None = None) -> None:
        app.record.version += 1
        self.effects.apps[app.id] = app
        if container:
            self.effects.containers[container.id] = container

    def move(self, app: App, to: AppState) -> None:
        record = app.record
        assert to in NEXT_APP_STATES.get(record.state, ()), f"{app.id}: {record.history} -> {to}"
        record.history.append(Transition(to, max(self.wall, record.history[-1].at)))
        self.changed(app)

    def audit(self, user: str, action: str, app: int | None, detail: str) -> None:
        self.effects.audit.append(AuditEntry(self.wall, user, action, app, detail))
