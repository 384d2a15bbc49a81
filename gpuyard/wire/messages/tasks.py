"""What a driver says to its executors and their slots. Pickles travel in frames of their own.

A driver can outlive an upgrade and then get executors of a later release. So these messages follow
the rule of the rest of the wire: fields are only added, and each new field has a default.
"""

from ..codec import Message

TOKEN_VARIABLE = "GPUYARD_DRIVER_TOKEN"


class ExecutorHello(Message, frozen=True):
    container: str
    worker: str
    millicores: int
    addresses: dict[str, list[str]]


class SlotEnded(Message, frozen=True):
    ticket: int
    how: str


class SlotHello(Message, frozen=True):
    ticket: int


class Done(Message, frozen=True):
    """Answers `Setup` and `Run`. One frame follows, with each call's result or exception.

    A batch that takes longer than expected is cut short, so there may be fewer than were sent.
    """

    tracebacks: tuple[str | None, ...]
    seconds: float = 0


ToDriver = ExecutorHello | SlotEnded | SlotHello | Done


class Accepted(Message, frozen=True):
    pass


class StartSlot(Message, frozen=True):
    ticket: int  # new for each process, so that a dead one's late message is known for what it is
    addresses: dict[str, list[str]]


class Surroundings(Message, frozen=True):
    """The driver's, for a slot to take on where its worker has them. Sent when they change."""

    import_path: list[bytes]
    folder: bytes | None


class Setup(Message, frozen=True):
    """One frame follows: the initializer and its arguments."""


class Run(Message, frozen=True):
    """The arguments follow, and then the function, unless it is the same as last time."""

    calls: list[tuple[int, int]]  # each task's id and attempt


FromDriver = Accepted | StartSlot | Surroundings | Setup | Run
