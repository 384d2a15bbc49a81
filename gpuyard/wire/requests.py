"""What clients ask of the master, and its replies.

Every request is safe to repeat: after a lost connection a client sends again all that had no
answer. A request with `wait_s` is held until there is news or that time has passed, so nobody
polls, and a client that does not ask is sent nothing.
"""

from typing import Annotated, Literal

from msgspec import Meta

from gpuyard.model.devices import Devices
from gpuyard.model.errors import BadInput, Denied, GpuyardError, Unavailable
from gpuyard.model.spec import AppSpec, Count, Digest, GroupSpec, Name, Priority, Seconds
from gpuyard.model.states import AppState, ContainerId, Role
from gpuyard.model.views import (
    AppSummary,
    AppView,
    AuditEntry,
    ContainerView,
    GpuView,
    QueueView,
    TokenView,
    UsageView,
    WhyView,
    WorkerView,
)
from gpuyard.wire.codec import Message

LONG_POLL_S = 10.0
CHUNK_BYTES = 512 << 10
PAGE_ROWS = 1000

Wait = Annotated[float, Meta(ge=0, le=LONG_POLL_S)]


class Hello(Message, frozen=True):
    pass


class Submit(Message, frozen=True):
    key: Annotated[str, Meta(min_length=1, max_length=200)]  # the same key, the same application
    spec: AppSpec


class Retract(Message, frozen=True):
    """Kills what was submitted under this key, if anything was."""

    key: str


class GetApp(Message, frozen=True):
    app: Count
    seen: int = -1  # the version that is no news
    wait_s: Wait = 0
    attach: bool = False  # this connection is the client-mode driver's sign of life
    index: Count | None = None  # only this element of an array
    brief: bool = False  # with just the last few of its ended containers


class Why(Message, frozen=True):
    app: Count
    index: Count | None = None


class ListContainers(Message, frozen=True):
    app: Count
    after: Count = 0  # a serial number
    index: Count | None = None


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
    reason: Annotated[str, Meta(max_length=2000)] | None = None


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


class ListWorkers(Message, frozen=True):
    pass


class ListQueues(Message, frozen=True):
    pass


class ReloadQueues(Message, frozen=True):
    pass


class GetUsage(Message, frozen=True):
    since: Annotated[float, Meta(ge=-1e12, le=1e12)]
    until: Annotated[float, Meta(ge=-1e12, le=1e12)] | None = None


class ListGpus(Message, frozen=True):
    pass


class ReadLog(Message, frozen=True):
    container: ContainerId
    offsets: tuple[Count, Count] = (0, 0)  # stdout, stderr
    wait_s: Wait = 0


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


Steering = Kill | Finish | SetGroup | Resize | SetPriority
Change = Steering | Submit | Retract | CreateToken | RevokeToken | ReloadQueues
Query = (
    Hello
    | GetApp
    | Why
    | ListApps
    | ListElements
    | ListContainers
    | GetDriverSetup
    | ListWorkers
    | ListGpus
    | ListQueues
    | GetUsage
    | ReadLog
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


class AppStatus(Message, frozen=True):
    app: AppView


class DriverSetup(Message, frozen=True):
    spec: AppSpec
    devices: Devices  # a client-mode driver's
    tag: int  # see driver/processes.py


class Apps(Message, frozen=True):
    rows: list[AppSummary]


class Explanation(Message, frozen=True):
    why: WhyView


class Containers(Message, frozen=True):
    rows: list[ContainerView]


class Queues(Message, frozen=True):
    rows: list[QueueView]


class Usages(Message, frozen=True):
    rows: list[UsageView]


class Workers(Message, frozen=True):
    rows: list[WorkerView]


class Gpus(Message, frozen=True):
    rows: list[GpuView]


class Tokens(Message, frozen=True):
    rows: list[TokenView]


class Audit(Message, frozen=True):
    rows: list[AuditEntry]


class LogData(Message, frozen=True):
    streams: tuple[bytes, bytes]
    offsets: tuple[int, int]
    caught_up: bool
    ended: bool  # no more will be written


class FileStatus(Message, frozen=True):
    received: int
    complete: bool


class FileData(Message, frozen=True):
    data: bytes


class Ping(Message, frozen=True):
    """Sent unasked, to learn whether a connection is still there."""


_ERRORS = {"input": BadInput, "unavailable": Unavailable, "denied": Denied}


class Refusal(Message, frozen=True):
    text: str
    kind: str = "refused"

    @classmethod
    def of(cls, error: GpuyardError) -> "Refusal":
        kinds = (kind for kind, base in _ERRORS.items() if isinstance(error, base))
        return cls(str(error), next(kinds, "refused"))

    def error(self) -> GpuyardError:
        return _ERRORS.get(self.kind, GpuyardError)(self.text)


Reply = (
    ClusterInfo
    | AppStatus
    | DriverSetup
    | Apps
    | Workers
    | Gpus
    | Explanation
    | Containers
    | Queues
    | Usages
    | Tokens
    | Audit
    | LogData
    | FileStatus
    | FileData
    | Ping
    | Refusal
)
