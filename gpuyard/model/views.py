"""Answers to queries. Tables, `--json` and the Python API all show these same rows."""

from msgspec import Struct

from gpuyard.model.devices import Health
from gpuyard.model.states import AppState, ContainerState, Role, Transition, WorkerState


class ContainerView(Struct, frozen=True, kw_only=True):
    id: str
    group: str
    worker: str | None
    state: ContainerState
    cores: int | float
    memory_mib: int
    resources: dict[str, list[str]]
    gpus: int | float
    exit_code: int | None
    reason: str | None
    attempt: int
    index: int | None  # in an array
    rank: int | None  # in a multi-node job
    pid: int | None
    folder: str | None  # on its worker, if it works in one of its own
    started_at: float | None
    ended_at: float | None
    simulated: bool
    unmanaged: bool  # a client-mode driver's own devices, which no worker offers
    has_logs: bool


class AppSummary(Struct, frozen=True, kw_only=True):
    id: int | str  # text for an element of an array: "42.7"
    name: str
    user: str
    queue: str
    state: AppState
    exit_code: int | None
    reason: str | None  # why it waits, or why it ended
    priority: int
    elements: dict[str, int] | None  # of an array: how many are in each state
    gpus: int | float  # held now
    simulated: bool
    submitted_at: float
    started_at: float | None
    ended_at: float | None


class AppView(AppSummary, frozen=True, kw_only=True):
    history: list[Transition]
    containers: list[ContainerView]
    ending: AppState | None  # the state that it will reach once its processes are gone
    warnings: list[str]
    version: int
    launched: int  # containers so far


class WhyView(Struct, frozen=True, kw_only=True):
    id: int | str
    state: AppState
    reason: str | None
    wants: str | None = None
    obstacles: dict[str, int] = {}  # how many workers each one rules out
    ahead: list[int] = []  # the first few applications that would be served before it
    ahead_count: int = 0
    estimated_start: float | None = None
    details: list[str] = []


class QueueView(Struct, frozen=True, kw_only=True):
    name: str
    guarantee: int | float  # GPUs
    ceiling: int | float | None
    user_limit: int | float | None
    max_time_s: float | None
    max_priority: int
    users: list[str] | None  # None: anyone
    gpus: int | float
    gpus_preemptible: int | float
    running: int
    waiting: int


class UsageView(Struct, frozen=True):
    user: str
    queue: str
    gpu_hours: float


class WorkerView(Struct, frozen=True, kw_only=True):
    name: str
    state: WorkerState
    host: str
    cores: int | float
    cores_free: int | float
    memory_mib: int
    memory_free_mib: int
    resources: dict[str, list[str]]
    resources_free: dict[str, list[str]]
    simulated: bool
    labels: dict[str, str]
    containers: int
    problem: str | None


class GpuView(Struct, frozen=True, kw_only=True):
    worker: str
    address: str
    uuid: str | None
    model: str | None
    memory_mib: int | None
    free: int | float
    health: Health
    reason: str | None
    apps: list[int]
    simulated: bool
    shared_memory: bool
    utilization: int | None
    memory_used_mib: int | None
    temperature_c: int | None
    power_w: int | None
    numa_node: int | None
    nvlinks: dict[str, int]


class TokenView(Struct, frozen=True, kw_only=True):
    id: str
    role: Role
    user: str | None
    created_at: float
    revoked_at: float | None = None
    local: bool = False  # made by the master for its own GPUYARD_HOME


class AuditEntry(Struct, frozen=True):
    at: float
    user: str
    action: str
    app: int | None
    detail: str


def exit_status(app: AppSummary) -> int:
    """What a command that waited for this application exits with. 0 means FINISHED alone."""
    if app.state is AppState.FINISHED:
        return 0
    return app.exit_code or (143 if app.state is AppState.KILLED else 125)
