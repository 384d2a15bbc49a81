"""Chooses the workers for one start of a group: enough distinct workers, or none at all."""

from collections.abc import Iterable
from typing import TypeVar

from .worker import Worker

T = TypeVar("T")


def choose_workers(ranked: Iterable[tuple[Worker, T]], width: int) -> dict[Worker, T]:
    """Returns the first `width` distinct workers, or an empty dict if there are too few.

    The caller ranks the candidates, best first, and may attach a value to each. No candidate is
    read after the last one chosen, so a caller can rank lazily.
    """
    chosen: dict[Worker, T] = {}
    for worker, value in ranked:
        chosen.setdefault(worker, value)
        if len(chosen) == width:
            return chosen
    return {}
