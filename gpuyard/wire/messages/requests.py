"""What clients ask of the master.

Every request is safe to repeat: after a lost connection a client sends again all that had no
answer. A request with `wait_s` is held until there is news or that time has passed, so nobody
polls, and a client that does not ask is sent nothing.
"""

from typing import Annotated, Literal

from msgspec import Meta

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
)
from ...model.states import AppState, ContainerId, Role
from ..codec import Message
from .limits import PAGE_ROWS, After, Reason, Wait
from .relayed import (
    Relayed,
)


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
    """This and the next four come from an application master; see app_masters.py."""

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
AppChange = (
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
    AppChange
    | Submit
    | ReserveId
    | Retract
    | CreateToken
    | RevokeToken
    | ReloadQueues
    | Drain
    | Resume
)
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
