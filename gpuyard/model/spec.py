"""What a user asks for. One definition serves the command line, Python, the wire and the store.

An application has named groups, and a group asks for a number of alike containers. Arguments,
paths and the environment are bytes, because that is what they are to the kernel. The limits in
the annotations are checked whenever a spec is decoded.
"""

from enum import StrEnum
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from .arrays import Indices
from .devices import GPU, NAME, Devices
from .units import CORE, WHOLE, format_size, plural, ratio

Name = Annotated[str, Meta(pattern=NAME)]
Count = Annotated[int, Meta(ge=0, le=1 << 48)]
Positive = Annotated[int, Meta(gt=0, le=1 << 48)]
Seconds = Annotated[float, Meta(ge=0, le=1e9)]
Text = Annotated[str, Meta(max_length=200)]
Priority = Annotated[int, Meta(ge=-(10**9), le=10**9)]
Amounts = frozenset[Literal["cores", "memory"]]
_Side = Annotated[int, Meta(gt=0, lt=1 << 16)]
_Limit = Annotated[int, Meta(ge=-1, le=(1 << 63) - 1)]
Window = tuple[_Side, _Side]  # rows, columns
Digest = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]

JOB, DRIVER, EXECUTOR, REPLICA = "job", "driver", "executor", "replica"
"""The names of the built-in groups."""

DEFAULT_GRACE_S = 10.0
MAX_GROUPS = 256
MAX_REPLICAS = 10_000


class Ask(Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """The size of one container, and what it needs of its worker."""

    millicores: Count = 0
    memory_mib: Count = 0
    resources: tuple[tuple[Name, Positive], ...] = ()  # in shares; see units.WHOLE
    gpu_memory_mib: Count = 0  # if set, only this much of each of its GPUs
    min_gpu_memory_mib: Count = 0
    gpu_models: Annotated[tuple[Text, ...], Meta(max_length=100)] = ()  # any one of them
    labels: Annotated[tuple[tuple[Text, Text], ...], Meta(max_length=100)] = ()
    features: Annotated[frozenset[Name], Meta(max_length=100)] = frozenset()  # see features.py

    def __post_init__(self) -> None:
        if len(dict(self.resources)) < len(self.resources):
            raise ValueError("a resource is named twice")
        if any(amount > WHOLE and amount % WHOLE for _, amount in self.resources):
            raise ValueError("an amount above one device must be whole")

    @property
    def gpus(self) -> int:
        """In shares. A request by memory counts as whole cards until it has been given some."""
        for resource, amount in self.resources:
            if resource == GPU:
                return amount
        return 0

    def describe(self, resource: str) -> str:
        text = describe_amount(resource, dict(self.resources)[resource])
        if resource != GPU:
            return text
        if self.gpu_models:
            text = text.replace("GPU", f"{'|'.join(self.gpu_models)} GPU")
        if self.min_gpu_memory_mib:
            text += f" of at least {format_size(self.min_gpu_memory_mib)}"
        return f"{format_size(self.gpu_memory_mib)} on {text}" if self.gpu_memory_mib else text

    def __str__(self) -> str:
        parts = [self.describe(resource) for resource, _ in self.resources]
        if self.millicores:
            parts.append(plural(ratio(self.millicores, CORE), "core"))
        if self.memory_mib:
            parts.append(format_size(self.memory_mib))
        parts += [f"on {name}={value}" for name, value in self.labels]
        return ", ".join(parts) or "nothing"


def describe_amount(resource: str, amount: int) -> str:
    if resource != GPU:
        return f"{ratio(amount, WHOLE)} {resource}"
    count = ratio(amount, WHOLE)
    return f"{count:.3g} of a GPU" if 0 < amount < WHOLE else plural(count, "GPU")


class Shipped(Struct, frozen=True, omit_defaults=True):
    """A file that travels through the master, and appears as `name` in a container's folder."""

    name: bytes
    digest: Digest
    size: Count
    unpack: bool = False
    executable: bool = False
    importable: bool = False
    spread: bool = False  # a folder whose contents go straight into the container's own

    def __post_init__(self) -> None:
        if self.name in (b"", b".", b"..") or b"/" in self.name or b"\0" in self.name:
            raise ValueError(f"{self.name!r} is not a plain file name")


class Entry(Struct, frozen=True, omit_defaults=True):
    """Starts one of gpuyard's own Python programs, under the user's interpreter."""

    role: Literal["driver", "executor"]
    python: bytes
    required: bool = False  # the user named this interpreter, so the worker's will not do


class Inherited(Struct, frozen=True, cache_hash=True):
    """What a shell's child gets from its parent, besides the environment and the folder."""

    umask: Annotated[int, Meta(ge=0, le=0o777)]
    nice: Annotated[int, Meta(ge=-20, le=19)]
    # Each is a name such as NOFILE, a soft limit and a hard limit. -1 means unlimited.
    limits: Annotated[tuple[tuple[Name, _Limit, _Limit], ...], Meta(max_length=32)]


class Program(Struct, frozen=True, omit_defaults=True):
    argv: tuple[bytes, ...]
    env: dict[bytes, bytes] = {}
    cwd: Annotated[bytes, Meta(max_length=4096)] | None = None  # None: a folder of its own
    files: tuple[Shipped, ...] = ()
    entry: Entry | None = None
    raw: bool = False  # leave {{placeholders}} alone
    stdin: bool = False  # its submitter will write to it
    terminal: Window | None = None
    cwd_optional: bool = False  # where it cannot be entered, a folder of its own will do
    inherited: Inherited | None = None  # None: the worker's own

    def __post_init__(self) -> None:
        if not self.argv and self.entry is None:
            raise ValueError("the command is empty")
        texts = (*self.argv, *self.env, *self.env.values(), self.cwd or b"")
        if b"\0" in b"".join(texts):
            raise ValueError("a NUL byte cannot be part of a command or its environment")
        if b"" in self.env or b"=" in b"".join(self.env):
            raise ValueError("the name of an environment variable is empty or contains '='")


class Policy(StrEnum):
    """What the end of one of a group's containers means."""

    DECIDE = "decide"  # the application succeeds when all have, and fails when one does
    EACH = "each"  # the array's next element starts, and the application ends after the last
    REPLACE = "replace"  # another takes its place
    GRANT = "grant"  # the application master hears of it; it also chooses each one's program


class Serving(Struct, frozen=True, omit_defaults=True):
    """How a service's replicas are reached, and known to be ready."""

    checked: bool = False
    path: Annotated[str, Meta(pattern=r"^/[!-~]{0,199}\Z")] | None = None  # None: only connect
    port: Annotated[int, Meta(gt=0, lt=65536)] | None = None  # None: a free one each
    ready_timeout_s: Seconds = 600
    unready_timeout_s: Seconds = 15
    min_ready_s: Seconds = 3  # before an update relies on a new one
    one_per_worker: bool = False
    avoid_failing: bool = False
    edition: Text = ""  # tells an update that changes nothing from a message sent twice


class GroupSpec(Struct, frozen=True, omit_defaults=True):
    name: Name
    ask: Ask
    program: Program | None = None  # None: hold the resources for a process outside gpuyard
    policy: Policy = Policy.DECIDE
    count: Count | None = 1  # None: as many as fit
    max_millicores: Count | None = None  # over all of its containers
    grows: bool = False  # a container takes a worker's free cores, in steps of the ask
    unstated: Amounts = frozenset()  # left to the master's defaults
    firm: Amounts = frozenset()  # stated by the user, and so a limit as well as a reservation
    retries: Count | None = 0  # reruns after a failure; None: no limit
    gang: bool = False  # all start together or none does, each on a worker of its own
    array: Indices | None = None  # for Policy.EACH, whose count is how many run at once
    prefer: Annotated[tuple[Name, ...], Meta(max_length=1000)] = ()  # workers
    avoid: Annotated[frozenset[Name], Meta(max_length=10_000)] = frozenset()
    serving: Serving | None = None

    @property
    def pool(self) -> bool:
        """Whether its size can change, and so its containers' ends decide nothing."""
        return self.policy in (Policy.REPLACE, Policy.GRANT)

    @property
    def is_client_driver(self) -> bool:
        return self.program is None and not self.pool

    def same_but_for_count(self, other: "GroupSpec") -> bool:
        return replace(other, count=self.count) == self


class Stopping(Struct, frozen=True, omit_defaults=True):
    """How containers are asked to end. Whatever is left after the grace period is killed."""

    grace_s: Seconds = DEFAULT_GRACE_S
    signal: Literal["TERM", "INT", "HUP", "QUIT", "USR1", "USR2", "KILL"] = "TERM"
    target: Literal["all", "leader"] = "all"


class Attachment(Struct, frozen=True, omit_defaults=True):
    """A client-mode driver: it runs where it was started, and the application ends with it."""

    host_id: str
    host: str
    found: Devices = {}  # what it sees on its own host
    chosen: frozenset[str] = frozenset()  # resources that its own script or file listed


class AppSpec(Struct, frozen=True, omit_defaults=True):
    name: Annotated[str, Meta(max_length=1000)]
    groups: Annotated[tuple[GroupSpec, ...], Meta(max_length=MAX_GROUPS)]
    queue: Name = "default"
    conf: dict[str, str] = {}
    attachment: Attachment | None = None
    wait_for_workers: bool = False
    stopping: Stopping = Stopping()
    priority: Priority = 0
    preemptible: bool = False
    time_limit_s: Seconds | None = None  # for each run of a job, an element or a driver
    after: Annotated[tuple[Count, ...], Meta(max_length=10_000)] = ()
    shipped: tuple[Shipped, ...] = ()  # uploaded by `submit`, for the driver to give its executors
    keep_containers: bool = False  # an application master's, into its next attempt
    fallback: GroupSpec | None = None  # a service's replicas before the update that is under way
    kind: Text = "GPUYARD"  # these two are YARN's, for its clients to filter by
    tags: Annotated[tuple[Text, ...], Meta(max_length=100)] = ()
    shown_conf: dict[str, str] = {}  # redacted by the submitter, since the pattern is theirs
    attended: bool = False  # its client gives it input, so it ends if that client is gone for long

    def __post_init__(self) -> None:
        if len({group.name for group in self.groups}) < len(self.groups):
            raise ValueError("two groups have one name")

    def files(self) -> list[Shipped]:
        programs = [
            group.program for group in (*self.groups, self.fallback) if group and group.program
        ]
        return [*self.shipped, *(file for program in programs for file in program.files)]

    def without_secrets(self) -> "AppSpec":
        """What is kept of an application that has ended."""
        groups = tuple(
            replace(group, program=group.program and replace(group.program, env={}))
            for group in self.groups
        )
        return replace(self, groups=groups, conf={}, fallback=None)
