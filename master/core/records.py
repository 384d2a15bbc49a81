"""What the master remembers across a restart. These are stored as they stand, as JSON."""

from enum import StrEnum

from msgspec import Struct, field

from gpuyard.model.spec import REPLICA, Program
from gpuyard.model.states import (
    Allocation,
    AppState,
    Cause,
    ContainerState,
    Offer,
    Outcome,
    Transition,
    WorkerState,
)


class Verdict(Struct, frozen=True, omit_defaults=True):
    """How an application, or an element of an array, ends."""

    state: AppState
    exit_code: int | None = None
    reason: str | None = None
    at: float | None = None  # of the failure, if a container's is the cause


class Container(Struct, omit_defaults=True):
    app: int
    serial: int
    group: str
    worker: str | None  # None: a client-mode driver's own devices
    allocation: Allocation
    placed_at: float
    turn: int  # its place in the order in which all containers were placed
    attempt: int = 1
    index: int | None = None  # in an array
    rank: int | None = None  # in a gang
    retries_used: int = 0  # by this element
    simulated: bool = False
    has_logs: bool = True
    preemptible: bool = False
    lease_s: float | None = None  # set if its work may be run again
    pid: int | None = None
    folder: str | None = None
    started_at: float | None = None
    ended_at: float | None = None
    stop_grace_s: float | None = None  # set once it has been asked to stop
    stop_reason: str | None = None
    outcome: Outcome | None = None
    verdict: Verdict | None = None  # its element's, unless that is to run again
    stop_cause: Cause | None = None
    host: str | None = None
    port: int | None = None
    # A grant's
    unused: bool = False
    program: Program | None = None  # only until it has started, since its environment is secret
    news: int | None = None  # its application's version when it last changed
    # A replica's
    version: int = 0
    ready: bool = False
    ready_at: float | None = None  # the first time
    # The same two moments on `Cluster.now`. Deadlines count from these, never from a wall clock.
    started_steady: float | None = None
    ready_steady: float | None = None
    doubt: str | None = None  # why its worker is not believed if it says that this never started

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
        if self.unused:
            return ContainerState.ALLOCATED
        return ContainerState.LAUNCHING if self.started_at is None else ContainerState.RUNNING

    @property
    def cause(self) -> Cause | None:
        if self.outcome is None or self.outcome.state is ContainerState.KILLED:
            return self.stop_cause or (Cause.STOPPED if self.outcome else None)
        return self.outcome.cause or _CAUSES.get(self.outcome.state, Cause.EXIT)


_CAUSES = {ContainerState.LOST: Cause.LOST, ContainerState.FAILED: Cause.CANNOT_START}


class Elements(Struct, omit_defaults=True):
    """An array is a cursor and some counts. Elements that have run are their containers."""

    unstarted: int
    cursor: int = 0  # every index below it has been started or killed
    again: dict[int, tuple[int, int]] = field(default_factory=dict)  # attempt, retries used
    killed_unrun: dict[int, str] = field(default_factory=dict)  # with the reason
    ended: dict[AppState, int] = field(default_factory=dict)
    first_bad: tuple[int, Verdict] | None = None  # the lowest index that did not succeed


class Rerun(StrEnum):
    AT_ONCE = "at once"
    AFTER_BACKOFF = "after a back-off"


class Skip(Struct, frozen=True):
    why: str
    until: float


class Rollout(Struct, omit_defaults=True):
    """A service's versions, and how its replicas have fared."""

    version: int = 1  # which new replicas get
    latest: int = 1
    previous: int = 1  # to go back to
    updating: bool = False
    halted: str | None = None
    last_failed: str | None = None
    resizes: tuple[str, ...] = ()  # the keys of the last few
    failures_on: dict[str, int] = field(default_factory=dict)  # these two are by worker
    skipped: dict[str, Skip] = field(default_factory=dict)


class Progress(Struct, omit_defaults=True):
    """The part of a group that changes."""

    target: int | None  # None: as many as fit
    attempt: int = 1
    retries_used: int = 0
    succeeded: int = 0  # containers of this attempt
    rerun: Rerun | None = None  # set while the containers of a broken attempt are ending
    rendezvous: tuple[str, int] | None = None
    elements: Elements | None = None
    rollout: Rollout | None = None
    granted: int = 0
    failures: int = 0  # in a row
    failed_at: float = 0
    last_failure: str | None = None
    unfit: frozenset[str] = frozenset()  # workers on which its program could not start
    among: frozenset[tuple[str, str]] = frozenset()  # see Shape


class AppRecord(Struct, omit_defaults=True):
    id: int
    user: str
    key: str
    name: str
    queue: str
    history: list[Transition]
    priority: int = 0
    root: bool = False  # it came from the master's own root identity, so it may run as root
    parent: int | None = None  # the application whose container submitted it
    waits_for: frozenset[int] = frozenset()
    groups: dict[str, Progress] = field(default_factory=dict)
    launched: int = 0
    version: int = 0
    verdict: Verdict | None = None  # it takes effect when the last container is gone
    warnings: tuple[str, ...] = ()
    progress: float | None = None  # as its application master last reported
    tracking_url: str | None = None
    running_steady: float | None = None  # on `Cluster.now`, if the whole has a time limit
    token: str | None = None  # the id of the person's token that it, or its ancestor, came from
    detached: bool = False  # it was attended, and has had all of its input

    @property
    def state(self) -> AppState:
        return self.history[-1].state

    @property
    def service(self) -> bool:
        return REPLICA in self.groups and self.groups[REPLICA].rollout is not None


class Drain(Struct, frozen=True):
    by: str
    reason: str
    deadline: float | None  # as it is shown
    deadline_steady: float | None = None  # as it is kept, on `Cluster.now`

    def __str__(self) -> str:
        return f"drained by {self.by}" + f": {self.reason}" * bool(self.reason)


class WorkerRecord(Struct):
    offer: Offer
    state: WorkerState
    drain: Drain | None = None
    given_up: dict[str, Allocation] = field(default_factory=dict)  # see `Worker.given_up`


class Account(Struct):
    """A user's GPU-seconds, decayed up to `at`."""

    used_s: float
    at: float


class ClockReading(Struct, frozen=True):
    """The steady clock as it stood at a commit; see master/steady_clock.py."""

    now: float
    boot_id: str
    uptime_s: float
    believed_wall: float
