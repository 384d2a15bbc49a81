"""Limits how often each user may submit."""

from gpuyard.model import keys
from gpuyard.model.errors import GpuyardError


class SubmitRate:
    """A user may spend a whole minute's allowance in one burst."""

    def __init__(self, per_minute: int) -> None:
        self._per_minute = per_minute
        self._paid_until: dict[str, float] = {}

    def charge(self, user: str, now: float) -> None:
        until = max(now, self._paid_until.get(user, now)) + 60 / self._per_minute
        if until > now + 60.001:
            raise GpuyardError(
                f"{user} is over the limit of {self._per_minute:,} submissions a minute "
                f"({keys.SUBMITS_PER_MINUTE.name}). Wait a moment, or submit an --array"
            )
        self._paid_until[user] = until
