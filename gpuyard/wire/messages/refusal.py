"""The reply that carries an error to a client, which raises the error again."""

from ...model import errors
from ...model.errors import GpuyardError
from ..codec import Message

_ERRORS = {
    "input": errors.BadInput,
    "standby": errors.NotLeading,
    "unavailable": errors.Unavailable,
    "denied": errors.Denied,
    "forbidden": errors.Forbidden,
    "missing": errors.NotFound,
    "duplicate": errors.DuplicateWorker,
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
