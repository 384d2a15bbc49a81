"""How an error travels in place of a reply, and is raised again at the client."""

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
from ..codec import Message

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
