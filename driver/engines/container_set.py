"""Keeps an engine's containers running, and runs the user's program beside them."""

import errno
import os
import subprocess
import sys
import time
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from gpuyard.model import keys
from gpuyard.model.errors import GpuyardError
from gpuyard.model.settings import Settings
from gpuyard.model.units import CORE, WHOLE

from ..client.application_master import ApplicationMaster, Container
from ..host import processes
from ..host.notices import notify
from ..submission import app_environment
from ..submission.job_spec import ProgramOptions, gpu_models, stated_variables

POLL_S = 0.2
MAX_FAILURES = 3  # consecutive failures allowed for each wanted container
STEADY_S = 60


class ContainerSet:
    """Keeps one container running for each name in `wanted`, which another thread may replace."""

    def __init__(
        self,
        master: ApplicationMaster,
        size: dict[str, Any],
        start: Callable[[Container, Hashable], None],
        count: int = 0,
    ) -> None:
        self.master, self._size, self._start = master, size, start
        self.wanted: frozenset[Hashable] = frozenset(range(count))
        self._names: dict[Container, Hashable] = {}
        self._failures, self._failed_at = 0, 0.0
        self._last_reason: str | None = None
        self._explain_at = time.monotonic() + 2

    def step(self) -> None:
        master, wanted = self.master, self.wanted
        for container in [each for each, name in self._names.items() if name not in wanted]:
            del self._names[container]
            container.stop()
        if (missing := len(wanted) - len(self._names) - master.waiting) < 0:
            master.cancel("worker")
        elif missing:
            master.ask(missing, name="worker", **self._size)
        for kind, container in master.poll(POLL_S):
            if kind == "granted" and (free := wanted - set(self._names.values())):
                name = self._names[container] = min(free, key=str)
                self._start(container, name)
            elif kind == "granted":
                container.release()
            elif kind == "completed" and container in self._names:
                del self._names[container]
                self._ended(container)
            elif kind == "completed" and container.name != "worker":
                raise GpuyardError(f"its {container.name} {last_words(container)}")
        if master.waiting and not self._names and time.monotonic() > self._explain_at:
            self._explain_at = time.monotonic() + 2
            reason = master.client.status(master.app_id).reason
            if reason and not self._last_reason:
                notify(f"application {master.app_id}: {reason}")
            self._last_reason = reason

    def _ended(self, container: Container) -> None:
        if container.exit_code == 0:  # The engine shut this worker down on purpose.
            return
        notify(f"warning: worker {container.id} ended ({container.cause}); replacing it")
        if container.cause in ("exit", "memory", "cannot start"):
            recent = time.monotonic() - self._failed_at < STEADY_S
            self._failures, self._failed_at = self._failures * recent + 1, time.monotonic()
            if self._failures >= MAX_FAILURES * max(1, len(self.wanted)):
                raise GpuyardError(f"its workers keep failing; the last {last_words(container)}")


def last_words(container: Container) -> str:
    try:
        lines = container.logs("stderr").strip().splitlines()[-3:]
    except GpuyardError:
        lines = []
    how = container.view.reason or f"exited with code {container.exit_code}"
    return f"{how} on {container.worker}: {' | '.join(lines)[-600:]}".rstrip(": ")


def executor_size(settings: Settings, extra_mib: int = 0) -> tuple[int, dict[str, Any]]:
    """Returns how many workers Spark's settings ask for, and the keywords of `ask` for each."""
    amounts = {r: n // WHOLE for r, n in settings.amounts(keys.EXECUTOR_AMOUNT).items()}
    slots = max(1, amounts.get("gpu", 1))
    if per_task := settings.amounts(keys.TASK_AMOUNT).get("gpu"):
        slots = max(1, slots * WHOLE // per_task)
    millicores = settings[keys.EXECUTOR_CORES] or slots * settings[keys.TASK_CPUS]
    size: dict[str, Any] = {"resources": amounts, "cores": -(-millicores // CORE)}
    if keys.EXECUTOR_MEMORY in settings:
        size["memory"] = settings[keys.EXECUTOR_MEMORY] + extra_mib
    if "gpu" in amounts:
        models = "|".join(gpu_models(settings[keys.GPU_MODEL])) or None
        size |= {"gpu_model": models, "min_gpu_memory": settings[keys.MIN_GPU_MEMORY]}
    count = settings[keys.EXECUTOR_INSTANCES] or (settings[keys.CORES_MAX] or 0) // millicores
    return max(1, count), size


def start_node(
    container: Container,
    settings: Settings,
    words: list[Any],
    env: Mapping[str, str],
    options: ProgramOptions | None = None,
) -> None:
    """Runs `node.py` with `words` in the container, in the current folder if its worker has it."""
    given: ProgramOptions = {"clean_env": settings[keys.CLEAN_ENV], **(options or {})}
    chosen = (
        settings[keys.REQUIREMENTS],
        settings[keys.IMAGE],
        given.get("requirements"),
        given.get("image"),
    )
    default = app_environment.PYTHON if any(chosen) else sys.executable
    python = settings[keys.PYTHON] or os.environ.get("PYSPARK_PYTHON") or default
    given["env"] = {**settings.under(keys.EXECUTOR_ENV_PREFIX), **stated_variables(given), **env}
    given.setdefault("cwd_optional", given.get("cwd") is None)
    container.start([python, "-P", "-m", "gpuyard.driver.engines.node", *words], **given)


def run_beside(argv: list[str], env: Mapping[str, str], step: Callable[[], object]) -> int:
    """Runs the user's program to its end, calling `step`, which raises if the engine fails."""
    with _start(argv, {**os.environ, **env}) as program:
        try:
            while program.poll() is None:
                step()
        finally:
            program.terminate()
    return processes.exit_code(program.returncode)


def _start(argv: list[str], env: Mapping[str, str]) -> subprocess.Popen[bytes]:
    """Starts a program. A script with no #! line runs under sh, as with execvp."""
    try:
        return subprocess.Popen(argv, env=env)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise GpuyardError(f"cannot run {argv[0]}: {error.strerror}") from None
    return subprocess.Popen(["/bin/sh", *argv], env=env)


def as_command(program: list[str]) -> list[str]:
    runs_itself = not program[0].endswith(".py") and os.access(program[0], os.X_OK)
    path, arguments = program[0], program[1:]
    return [os.path.abspath(path), *arguments] if runs_itself else [sys.executable, *program]
