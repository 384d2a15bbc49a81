"""The messages between a driver and its executors and slots. Pickles travel in separate frames.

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
    """The driver's reply to `ExecutorHello`."""


class StartSlot(Message, frozen=True):
    ticket: int  # Each process gets a new one, so a late message from a dead slot is recognised.
    addresses: dict[str, list[str]]


class Surroundings(Message, frozen=True):
    """The driver's import path and folder, sent on each change. A slot uses those that exist."""

    import_path: list[bytes]
    folder: bytes | None


class Setup(Message, frozen=True):
    """One frame follows: the initializer and its arguments."""


class Run(Message, frozen=True):
    """Runs tasks. A frame of arguments follows, and then the function if it has changed."""

    calls: list[tuple[int, int]]  # each task's id and attempt


FromDriver = Accepted | StartSlot | Surroundings | Setup | Run
