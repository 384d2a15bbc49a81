"""Runs a master and its workers on loopback, as child processes that end with their parent."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack, suppress

from gpuyard.model import keys
from gpuyard.model.errors import BadInput, GpuyardError
from gpuyard.model.settings import Settings
from gpuyard.wire import home
from gpuyard.wire.address import LOOPBACK
from gpuyard.wire.tokens import Token

from ..host.scratch import scratch_folder

MAX_WORKERS = 128
STOP_TIMEOUT_S = 30
_DAEMON_KEYS = (
    "spark.worker.",
    "spark.deploy.",
    "spark.dead.",
    "gpuyard.worker.",
    "gpuyard.master.",
    "gpuyard.queue.",
)


class LocalCluster:
    """The daemons of a local cluster. Each stops when its stdin delivers a byte or is closed."""

    def __init__(
        self,
        conf_flags: list[str],
        workers: int = 1,
        cores: str | None = None,
        memory: str | None = None,
        simulate_gpus: int | None = None,
        port: int = 0,
        private: bool = True,
    ) -> None:
        if not 1 <= workers <= MAX_WORKERS:
            raise BadInput(f"a local cluster has 1 to {MAX_WORKERS} workers, not {workers}")
        self._cleanup = ExitStack()
        self._home = self._cleanup.enter_context(scratch_folder()) if private else home.home()
        self.daemons: list[subprocess.Popen[bytes]] = []
        self._flags = ["--lifeline", "--log-level", "warning" if private else "info", *conf_flags]
        size = ["--cores", cores or _cores_each(workers, simulate_gpus or 0)]
        size += ["--memory", memory or _memory_each(workers, simulate_gpus or 0)]
        if simulate_gpus is not None:
            size += ["--simulate-gpus", str(simulate_gpus)]
        try:
            master = ["master", "--host", LOOPBACK, "--port", str(port)]
            master += [f"--conf={keys.WEB_ENABLED.name}=false"] * private
            self.announcements = [_first_line(self._start(master, {}))]
            saved = home.load(self._home / home.LOCAL)
            assert saved and saved.token and saved.worker_token
            self.contact = home.Contact(saved.addresses(), Token.parse(saved.token, home.LOCAL))
            env = {"GPUYARD_MASTER": self.contact.url, "GPUYARD_TOKEN": saved.worker_token}
            for number in range(1, workers + 1):
                part = f"{keys.DEVICE_PART.name}={number}/{workers}"
                self._start(["worker", "--name", f"local-{number}", *size, "--conf", part], env)
            self.announcements += [_first_line(worker) for worker in self.daemons[1:]]
        except BaseException:
            self.close()
            raise

    def _start(self, arguments: list[str], env: dict[str, str]) -> subprocess.Popen[bytes]:
        daemon = subprocess.Popen(
            [sys.executable, "-P", "-m", "gpuyard", *arguments, *self._flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env={**os.environ, **env, "GPUYARD_HOME": str(self._home)},
            start_new_session=True,  # Only the parent gets Ctrl-C, and stops them in order.
        )
        self.daemons.append(daemon)
        return daemon

    def close(self) -> None:
        """Stops the workers first, so that the master records how their containers ended."""
        daemons, self.daemons = self.daemons, []
        for batch in (daemons[1:], daemons[:1]):
            for daemon in batch:
                assert daemon.stdin
                with suppress(OSError):
                    daemon.stdin.write(b"\n")
            for daemon in batch:
                with daemon:
                    try:
                        daemon.wait(STOP_TIMEOUT_S)
                    except subprocess.TimeoutExpired:
                        daemon.kill()
        self._cleanup.close()


def _first_line(daemon: subprocess.Popen[bytes]) -> str:
    """Waits for the line that a daemon prints when it is ready. Its errors go to our stderr."""
    assert daemon.stdout
    if not (line := daemon.stdout.readline()):
        raise GpuyardError("the local cluster did not start; the reason is printed above")
    return line.decode().strip()


def _cores_each(workers: int, simulated: int) -> str:
    """Divides the cores among the workers, inventing more if the simulated GPUs need them."""
    return str(max((os.cpu_count() or 1) // workers, 2 * simulated, 2))


def _memory_each(workers: int, simulated: int) -> str:
    import psutil

    return str(max((psutil.virtual_memory().total >> 20) // workers, 2048 * simulated, 2048))


def private_cluster(master: str, settings: Settings) -> LocalCluster:
    """Starts `local-cluster[WORKERS,CORES,MiB]`, or Spark's `local[N]`, which has one worker."""
    text, gpus = "".join(master.lower().split()), settings[keys.SIMULATE_GPUS]
    flags = [f"--conf={k}={v}" for k, v in settings.text.items() if k.startswith(_DAEMON_KEYS)]
    if match := re.fullmatch(r"local-cluster\[([0-9]{1,9}),([1-9][0-9]*),([1-9][\w.]*)\]", text):
        return LocalCluster(flags, int(match[1]), match[2], match[3], gpus)
    if match := re.fullmatch(r"local(?:\[(?:\*|([1-9][0-9]*))\])?", text):
        return LocalCluster(flags, cores=match[1], simulate_gpus=gpus)
    raise BadInput(f"{master!r} is not of the form local-cluster[WORKERS,CORES,MiB]")
