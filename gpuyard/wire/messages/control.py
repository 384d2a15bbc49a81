"""What a worker and the master say to each other.

Each connection opens with `Register`, which holds all that the worker knows, so a message lost
with the previous connection needs no retry of its own.
"""

from ...model.devices import Reading
from ...model.spec import Amounts, Program, Serving, Stopping
from ...model.states import Allocation, ContainerId, Offer, Outcome, Place, Report
from ..codec import Message
from .refusal import Refusal
from .relayed import Relayed, RelayedReply
from .replies import Ping

BEAT_S = 5.0


class Register(Message, frozen=True):
    offer: Offer
    reports: list[Report]
    readings: dict[str, Reading]  # by GPU address
    sent_at: float  # on the worker's clock; only ever echoed
    daemon: str | None = None  # chosen by each daemon at its start


class Heartbeat(Message, frozen=True):
    sent_at: float
    readings: dict[str, Reading] | None = None  # None: as before


class Update(Message, frozen=True):
    report: Report


class Prepared(Message, frozen=True):
    id: ContainerId
    port: int


class Goodbye(Message, frozen=True):
    pass


FromWorker = Register | Heartbeat | Update | Prepared | Goodbye | RelayedReply | Refusal


class Welcome(Message, frozen=True):
    name: str
    timeout_s: float
    sent_at: float
    pace_s: float = 0


class Heard(Message, frozen=True):
    """Renews the leases of the worker's containers, counting from `sent_at`."""

    sent_at: float
    pace_s: float = 0  # routine news is to come no more often than this


class Resync(Message, frozen=True):
    """The master does not count this connection as a live worker: connect and register again."""


class Prepare(Message, frozen=True):
    """A rank of a gang is about to be launched here. Answered with a free port."""

    id: ContainerId


class Launch(Message, frozen=True):
    id: ContainerId
    allocation: Allocation
    program: Program | None
    place: Place
    token: str
    tag: int
    stopping: Stopping
    lease_s: float | None = None
    serving: Serving | None = None
    owner: str = ""
    may_be_root: bool = False
    firm: Amounts = frozenset()


class Recover(Message, frozen=True):
    """The master has this container here, and the worker has no record of it.

    The worker looks for its processes and for the outcome that its keeper saved, and reports what
    it finds. Only a worker with the feature `recover` is sent this.
    """

    id: ContainerId
    allocation: Allocation
    tag: int
    otherwise: Outcome  # what to report if there is no trace of it


class Stop(Message, frozen=True):
    id: ContainerId
    grace_s: float


class Forget(Message, frozen=True):
    """The container's end is on the master's disk."""

    id: ContainerId


class Pardon(Message, frozen=True):
    """An admin says that these GPUs are fit for work, whatever they have reported so far."""

    gpus: tuple[str, ...]


_Order = Prepare | Launch | Recover | Stop | Forget | Pardon
ToWorker = Welcome | Heard | Resync | _Order | Relayed | Ping | Refusal
