"""The master's replies to clients' requests."""

from ...model.devices import Devices
from ...model.spec import (
    AppSpec,
)
from ...model.states import AppState, Role
from ...model.views import (
    AppDetails,
    AppSummary,
    AppView,
    AuditEntry,
    Capacity,
    ContainerView,
    Event,
    GpuView,
    NewApplication,
    Outline,
    QueueView,
    ServiceView,
    TokenView,
    UsageView,
    UserView,
    WhyView,
    WorkerView,
)
from ..codec import Message
from .limits import After
from .refusal import Refusal
from .relayed import RelayedReply
from .requests import Cursor


class ClusterInfo(Message, frozen=True):
    url: str
    role: Role
    user: str | None
    loopback_only: bool
    spark_placement: bool
    web_url: str | None = None
    at: float = 0
    features: frozenset[str] = frozenset()


class AppStatus(Message, frozen=True):
    app: AppView
    granted: int = 0  # in answer to a `Demand`: of that group, so far


class DriverSetup(Message, frozen=True):
    spec: AppSpec
    devices: Devices  # a client-mode driver's
    tag: int  # see driver/host/processes.py


class Apps(Message, frozen=True):
    rows: list[AppSummary]


class Explanation(Message, frozen=True):
    why: WhyView


class Containers(Message, frozen=True):
    rows: list[ContainerView]


class News(Message, frozen=True):
    containers: list[ContainerView]
    seen: int
    over: str | None


class Services(Message, frozen=True):
    rows: list[ServiceView]


class Reserved(Message, frozen=True):
    new: NewApplication


class CapacityReport(Message, frozen=True):
    capacity: Capacity


class Queues(Message, frozen=True):
    rows: list[QueueView]


class Usages(Message, frozen=True):
    rows: list[UsageView]
    next: After = None


class Workers(Message, frozen=True):
    rows: list[WorkerView]
    next: After = None


class Gpus(Message, frozen=True):
    rows: list[GpuView]
    next: After = None


class Tokens(Message, frozen=True):
    rows: list[TokenView]


class Audit(Message, frozen=True):
    rows: list[AuditEntry]


class Details(Message, frozen=True):
    details: AppDetails


class Outlined(Message, frozen=True):
    outline: Outline


class Reasons(Message, frozen=True):
    reasons: dict[int, str | None]


class Changes(Message, frozen=True):
    cursor: Cursor  # with another `began` than was sent, this starts a new copy
    more: bool
    at: float
    workers: list[tuple[WorkerView, list[GpuView]]]
    workers_gone: list[str]
    apps: list[AppSummary]
    queues: list[QueueView]
    users: list[UserView]
    events: list[Event]
    services: list[ServiceView]
    ended_counts: dict[AppState, int]  # since the master started


class FileStatus(Message, frozen=True):
    received: int
    complete: bool


class FileData(Message, frozen=True):
    data: bytes


class Ping(Message, frozen=True):
    """Sent unasked, to learn whether a connection is still there."""


Reply = (
    ClusterInfo
    | AppStatus
    | DriverSetup
    | Apps
    | Workers
    | Gpus
    | Explanation
    | Containers
    | News
    | Services
    | Reserved
    | CapacityReport
    | Queues
    | Usages
    | Tokens
    | Audit
    | RelayedReply
    | Details
    | Outlined
    | Reasons
    | Changes
    | FileStatus
    | FileData
    | Ping
    | Refusal
)
