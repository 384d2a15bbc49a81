"""What the master remembers across a restart. These are stored as they stand, as JSON."""

from msgspec import Struct, field

from gpuyard.model.spec import Ask
from gpuyard.model.states import (
    Allocation,
    AppState,
    ContainerState,
    Offer,
    Outcome,
    Transition,
    WorkerState,
)


class Container(Struct, omit_defaults=True):
    app: int
    serial: int
    group: str
    worker: str | None  # None: a client-mode driver's own devices
    allocation: Allocation
    attempt: int = 1
    simulated: bool = False
    has_logs: bool = True
    lease_s: float | None = None
    pid: int | None = None
    started_at: float | None = None
    ended_at: float | None = None
    stop_grace_s: float | None = None  # set once it has been asked to stop
    outcome: Outcome | None = None

    @property
    def id(self) -> str:
        return f"{self.app}-{self.serial}"

    @property
    def stopping(self) -> bool:
        return self.stop_grace_s is not None

    @property
    def state(self) -> ContainerState:
        if self.outcome:
            return self.outcome.state
        return ContainerState.LAUNCHING if self.started_at is None else ContainerState.RUNNING


class Progress(Struct, omit_defaults=True):
    """The part of a group that changes."""

    target: int | None  # None: as many as fit
    attempt: int = 1
    failures: int = 0  # in a row
    failed_at: float = 0
    unfit: frozenset[str] = frozenset()  # workers on which its program could not start
    last_failure: str | None = None
    among: frozenset[tuple[str, str]] = frozenset()  # see Shape


class Verdict(Struct, frozen=True, omit_defaults=True):
    """How an application ends. It takes effect when the last of its containers is gone."""

    state: AppState
    exit_code: int | None = None
    reason: str | None = None


class AppRecord(Struct, omit_defaults=True):
    id: int
    user: str
    key: str
    name: str
    queue: str
    history: list[Transition]
    groups: dict[str, Progress] = field(default_factory=dict)
    launched: int = 0
    version: int = 0
    verdict: Verdict | None = None
    warnings: tuple[str, ...] = ()

    @property
    def state(self) -> AppState:
        return self.history[-1].state


class WorkerRecord(Struct):
    offer: Offer
    state: WorkerState


class Shape(Struct, frozen=True):
    """All that decides whether a container fits on a worker."""

    ask: Ask
    unfit: frozenset[str] = frozenset()
    host_id: str | None = None
    among: frozenset[tuple[str, str]] = frozenset()  # for these resources, only these addresses
