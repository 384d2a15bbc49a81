"""Decides whether this worker can take work, and how many containers it can hold."""

import logging
import os
import resource
from collections.abc import Callable

from gpuyard.model import keys
from gpuyard.model.settings import Settings
from gpuyard.wire.background import Background, Result
from gpuyard.wire.loop import Loop

from ..files.work_folder import WorkFolder

log = logging.getLogger(__name__)

RETRY_S = 5.0
DISK_TIMEOUT_S = 30.0
HUNG = "its work folder does not answer"

_OWN_DESCRIPTORS, _DESCRIPTORS_EACH = 96, 4
_PROCESSES_EACH = 8
_BYTES_EACH = 64 << 20  # A keeper takes about a fifth of this.
_LANE = "work folder"


def container_limit(settings: Settings) -> int:
    """How many containers this machine's limits leave room for, each with its keeper."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _OWN_DESCRIPTORS
    wanted = settings[keys.MAX_CONTAINERS] or installed // _BYTES_EACH
    bounds = [wanted, descriptors // _DESCRIPTORS_EACH]
    if os.geteuid() != 0 and (processes := resource.getrlimit(resource.RLIMIT_NPROC)[0]) > 0:
        bounds.append(processes // _PROCESSES_EACH)
    return max(1, min(bounds))


class Availability:
    """Refuses work while the worker has a fault, which would otherwise fail every queued job."""

    def __init__(self, loop: Loop, background: Background, folder: WorkFolder) -> None:
        self._loop, self._background, self._folder = loop, background, folder
        self.refusing: str | None = None
        self.on_change: Callable[[], object] = lambda: None
        self.on_shortage: Callable[[], object] = lambda: None

    def refuse(self, why: str) -> None:
        if self.refusing is None:
            self._loop.later(RETRY_S, self._try_again)
            self._set(why)

    def check_space(self) -> None:
        if not self._background.waiting(_LANE):
            self._background.run(_LANE, self._folder.shortage, self._checked, DISK_TIMEOUT_S)

    def _checked(self, result: Result[str | None]) -> None:
        if why := fault_from(result):
            self.refuse(why)
            self.on_shortage()

    def _try_again(self) -> None:
        self._background.run(_LANE, self._folder.fault, self._tried)

    def _tried(self, result: Result[str | None]) -> None:
        if why := fault_from(result):
            self._loop.later(RETRY_S, self._try_again)
        self._set(why)

    def _set(self, why: str | None) -> None:
        if why != self.refusing:
            if why:
                log.error("taking no work for now: %s", why)
            self.refusing = why
            self.on_change()


def fault_from(result: Result[str | None]) -> str | None:
    try:
        return result()
    except TimeoutError:
        return HUNG
    except OSError as error:
        return f"cannot use its work folder: {error.strerror}"
