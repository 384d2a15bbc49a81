"""Runs the site's own health script, which checks whatever NVML does not cover.

A line `ERROR gpu=3: why` takes one device out of use. Any other `ERROR` line, a time-out, or a
non-zero exit with no `ERROR` line takes the whole worker out. Only the latest run counts.
"""

import os
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from gpuyard.driver.host.threads import in_thread
from gpuyard.model import keys
from gpuyard.model.errors import BadInput
from gpuyard.model.settings import Settings
from gpuyard.wire.loop import Loop

from .probe import run_bounded

_ERROR = re.compile(r"(?im)^[ \t]*ERROR\b:?[ \t]*(?:([\w-]+)=([^\s]+?):?(?!\S))?[ \t]*(.*?)\s*$")
MAX_REASON = 300


class Findings(NamedTuple):
    worker: str | None = None
    devices: dict[tuple[str, str], str] = {}  # noqa: RUF012  (never changed)


def check(script: str, timeout_s: float) -> Findings:
    try:
        done = run_bounded([script], timeout_s)
    except OSError as error:
        return Findings(f"its health script cannot be run: {error.strerror}")
    if done.exit_code is None:
        how = "printed too much" if done.flooded else f"did not end in {timeout_s:g} s"
        return Findings(f"its health script {how}")
    devices, general = {}, []
    for resource, address, why in _ERROR.findall(done.stdout):
        said = f"health script: {why[:MAX_REASON] or 'ERROR'}"
        if resource:
            devices[resource.lower(), address] = said
        else:
            general.append(said)
    if done.exit_code and not (devices or general):
        last = (done.stdout + done.stderr).strip().rpartition("\n")[2][:MAX_REASON]
        general.append(f"its health script exited with code {done.exit_code}: {last}")
    return Findings(general[0].rstrip(": ") if general else None, devices)


class HealthScript:
    def __init__(self, loop: Loop, settings: Settings, on_change: Callable[[], object]) -> None:
        self.findings = Findings()
        self._loop, self._on_change = loop, on_change
        self._interval_s = settings[keys.HEALTH_INTERVAL]
        if script := settings[keys.HEALTH_SCRIPT]:
            if not (os.path.isfile(script) and os.access(script, os.X_OK)):
                raise BadInput(f"{keys.HEALTH_SCRIPT.name}: {script} is not an executable file")
            self._check = partial(check, os.path.abspath(script), settings[keys.DISCOVERY_TIMEOUT])
            self.findings = self._check()  # The first check runs before anything is offered.
            loop.later(self._interval_s, self._start)

    def _start(self) -> None:
        if not in_thread(lambda: self._loop.soon(partial(self._finished, self._check()))):
            self._loop.later(1, self._start)

    def _finished(self, findings: Findings) -> None:
        self._loop.later(self._interval_s, self._start)
        if findings != self.findings:
            self.findings = findings
            self._on_change()
