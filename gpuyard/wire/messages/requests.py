"""What clients ask of the master, and its replies.

Every request is safe to repeat: after a lost connection a client sends again all that had no
answer. A request with `wait_s` is held until there is news or that time has passed, so nobody
polls, and a client that does not ask is sent nothing.
"""

from typing import Annotated, Literal

from msgspec import Meta

from ...model.devices import Devices
from ...model.errors import (
    BadInput,
    Denied,
    DuplicateWorker,
    Forbidden,
    GpuyardError,
    NotFound,
    NotLeading,
    Unavailable,
)
from ...model.spec import (
    AppSpec,
    Count,
    Digest,
    GroupSpec,
    Name,
    Priority,
    Program,
    Seconds,
    Text,
    Window,
)
from ...model.states import AppState, ContainerId, Role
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

LONG_POLL_S = 10.0
CHUNK_BYTES = 512 << 10
PAGE_ROWS = 1000
MAX_REASON = 2000

Reason = Annotated[str, Meta(max_length=MAX_REASON)]
Wait = Annotated[float, Meta(ge=0, le=LONG_POLL_S)]
After = Annotated[str, Meta(max_length=400)] | None
"""Where a page starts: "" for the first, and then the `next` of the page before.

None asks for every row in one reply, as clients of release 0.1.0 do.
"""


class Hello(Message, frozen=True):
    pass


class Submit(Message, frozen=True):
    key: Annotated[str, Meta(min_length=1, max_length=200)]  # the same key, the same application
    spec: AppSpec
    id: Count | None = None  # one that was reserved
    brief: bool = False  # the answer need not say why it waits, which can take long to find


class ReserveId(Message, frozen=True):
    pass


class GetCapacity(Message, frozen=True):
    pass


class Retract(Message, frozen=True):
    """Kills what was submitted under this key, if anything was."""

    key: str


class GetApp(Message, frozen=True):
    app: Count
    seen: int = -1  # the version that is no news
    wait_s: Wait = 0
    attach: bool = False  # this connection is the sign of life of its driver or its client
    index: Count | None = None  # only this element of an array
    brief: bool = False  # with just the last few of its ended containers


class Why(Message, frozen=True):
    app: Count
    index: Count | None = None


class ListContainers(Message, frozen=True):
    app: Count
    after: Count = 0  # a serial number
    index: Count | None = None
    limit: Annotated[int, Meta(gt=0, le=PAGE_ROWS)] = PAGE_ROWS


class ListElements(Message, frozen=True):
    app: Count
    start: Count = 0
    state: AppState | None = None


class GetDriverSetup(Message, frozen=True):
    app: Count


class ListApps(Message, frozen=True):
    ended: bool = False  # those too
    after: Count = 0


class Kill(Message, frozen=True):
    app: Count
    grace_s: Seconds | None = None
    index: Count | None = None


class SetPriority(Message, frozen=True):
    app: Count
    priority: Priority


class Finish(Message, frozen=True):
    """A client-mode driver has ended."""

    app: Count
    exit_code: Count
    reason: Reason | None = None


class Detach(Message, frozen=True):
    """An attended job has had all of its input, so it may now outlive its client."""

    app: Count


class SetGroup(Message, frozen=True):
    """Defines a group. Containers of an earlier, different definition are stopped."""

    app: Count
    group: GroupSpec


class Resize(Message, frozen=True):
    """Sets how many containers a group wants. Only those in `release` are stopped."""

    app: Count
    group: Name
    count: Count
    release: tuple[ContainerId, ...] | Literal["all"] = ()


class ResizeService(Message, frozen=True):
    app: Count
    count: Annotated[int, Meta(ge=-(10**9), le=10**9)]
    key: Text | None = None  # set if `count` is a change, so that it is made once


class StopService(Message, frozen=True):
    app: Count


class ListServices(Message, frozen=True):
    name: Name | None = None  # only this one, which must exist


class Announce(Message, frozen=True):
    """This and the next four come from an application master; see master/core/events/app_masters.py."""

    app: Count
    attempt: Count
    progress: Annotated[float, Meta(ge=0, le=1)] | None = None
    tracking_url: Annotated[str, Meta(pattern=r"^https?://[!-~]{1,2000}\Z")] | None = None


class Demand(Message, frozen=True):
    app: Count
    attempt: Count
    group: GroupSpec


class StartContainer(Message, frozen=True):
    app: Count
    attempt: Count
    container: ContainerId
    program: Program


class StopContainer(Message, frozen=True):
    app: Count
    attempt: Count
    container: ContainerId
    grace_s: Seconds | None = None


class Conclude(Message, frozen=True):
    app: Count
    attempt: Count
    state: Literal["FINISHED", "FAILED", "KILLED"]
    reason: Reason | None = None


class GetNews(Message, frozen=True):
    """The granted containers that have changed."""

    app: Count
    seen: Count
    wait_s: Wait = 0


class ListWorkers(Message, frozen=True):
    after: After = None


class ListQueues(Message, frozen=True):
    pass


class ReloadQueues(Message, frozen=True):
    pass


class GetUsage(Message, frozen=True):
    since: Annotated[float, Meta(ge=-1e12, le=1e12)]
    until: Annotated[float, Meta(ge=-1e12, le=1e12)] | None = None
    after: After = None


class ListGpus(Message, frozen=True):
    after: After = None


class ReadLog(Message, frozen=True):
    container: ContainerId
    offsets: tuple[Count, Count] = (0, 0)  # stdout, stderr
    wait_s: Wait = 0
    tail: Count | None = None  # skip to this many bytes before the end
    live: bool = False  # set by the master, since the worker may not have heard of it yet


class OpenChannel(Message, frozen=True):
    """Runs a command in a live container, or connects to a port; see worker/keeper/channels.py."""

    container: ContainerId
    channel: Name
    argv: tuple[bytes, ...] = ()
    port: Annotated[int, Meta(gt=0, lt=65536)] | None = None
    size: Window | None = None  # of its terminal, if it is to have one
    term: Name | None = None

    def __post_init__(self) -> None:
        if bool(self.argv) == bool(self.port):
            raise ValueError("a channel has either a command or a port")


class WriteChannel(Message, frozen=True):
    container: ContainerId
    channel: Name
    offset: Count
    data: Annotated[bytes, Meta(max_length=CHUNK_BYTES)] = b""
    eof: bool = False
    size: Window | None = None
    wait_s: Wait = 0


class ReadChannel(Message, frozen=True):
    container: ContainerId
    channel: Name
    offsets: tuple[Count, Count]
    wait_s: Wait = 0


class CloseChannel(Message, frozen=True):
    container: ContainerId
    channel: Name


class ReadHistory(Message, frozen=True):
    worker: Name
    addresses: Annotated[tuple[str, ...], Meta(max_length=64)]
    span_s: Seconds
    points: Annotated[int, Meta(gt=0, le=500)]


class GetDetails(Message, frozen=True):
    app: Count


class GetOutline(Message, frozen=True):
    app: Count


class GetReasons(Message, frozen=True):
    """Why these wait. The answer has the first few, or as many as the master has time for."""

    apps: Annotated[tuple[Count, ...], Meta(max_length=PAGE_ROWS)]


class Cursor(Message, frozen=True):
    """How far a viewer has read; see master/api/change_feed.py."""

    epoch: int = 0
    began: Count = 0
    at: Count = 0
    events: Count = 0


class GetChanges(Message, frozen=True):
    cursor: Cursor
    wait_s: Wait = 0


class Drain(Message, frozen=True):
    worker: Name
    reason: Text = ""
    within_s: Seconds | None = None


class Resume(Message, frozen=True):
    worker: Name
    gpus: Annotated[tuple[Text, ...], Meta(max_length=4096)] = ()


class PutFile(Message, frozen=True):
    """One piece of a file. Without data, it only asks how much the master has."""

    digest: Digest
    size: Count
    offset: Count = 0
    data: bytes = b""


class GetFile(Message, frozen=True):
    app: Count
    digest: Digest
    offset: Count


class CreateToken(Message, frozen=True):
    """The client makes the key pair, so the secret half never travels."""

    public_key: Annotated[str, Meta(min_length=40, max_length=40)]
    role: Role
    user: Name | None = None


class ListTokens(Message, frozen=True):
    pass


class RevokeToken(Message, frozen=True):
    which: str  # a token's id, or a user's name


class ListAudit(Message, frozen=True):
    limit: Annotated[int, Meta(gt=0, le=100_000)]


FromAppMaster = Announce | Demand | StartContainer | StopContainer | Conclude
Steering = (
    Kill
    | Finish
    | Detach
    | SetGroup
    | Resize
    | SetPriority
    | ResizeService
    | StopService
    | FromAppMaster
)
Change = (
    Steering
    | Submit
    | ReserveId
    | Retract
    | CreateToken
    | RevokeToken
    | ReloadQueues
    | Drain
    | Resume
)
Talk = OpenChannel | WriteChannel | ReadChannel | CloseChannel
Relayed = ReadLog | ReadHistory | Talk
"""What the master passes on to a worker."""
Query = (
    Hello
    | GetApp
    | GetNews
    | GetCapacity
    | ListServices
    | Why
    | ListApps
    | ListElements
    | ListContainers
    | GetDriverSetup
    | ListWorkers
    | ListGpus
    | ListQueues
    | GetUsage
    | Relayed
    | GetDetails
    | GetOutline
    | GetReasons
    | GetChanges
    | PutFile
    | GetFile
    | ListTokens
    | ListAudit
)
Request = Change | Query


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


class LogData(Message, frozen=True):
    streams: tuple[bytes, bytes]
    offsets: tuple[int, int]
    caught_up: bool
    ended: bool  # no more will be written
    gone: bool = False
    exit_code: int | None = None  # of a channel's command


class Written(Message, frozen=True):
    offset: int
    closed: bool = False  # it takes no more


class History(Message, frozen=True):
    series: dict[str, list[tuple[int, int]]]  # utilisation and MiB in use, by address
    span_s: float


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


_ERRORS = {
    "input": BadInput,
    "standby": NotLeading,
    "unavailable": Unavailable,
    "denied": Denied,
    "forbidden": Forbidden,
    "missing": NotFound,
    "duplicate": DuplicateWorker,
}


class Refusal(Message, frozen=True):
    text: str
    kind: str = "refused"

    @classmethod
    def of(cls, error: GpuyardError) -> "Refusal":
        kinds = (kind for kind, base in _ERRORS.items() if isinstance(error, base))
        return cls(str(error), next(kinds, "refused"))

    def error(self) -> GpuyardError:
        return _ERRORS.get(self.kind, GpuyardError)(self.text)


RelayedReply = LogData | History | Written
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
