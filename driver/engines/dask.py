"""Defines `GpuyardCluster`, a Dask cluster with one Dask worker for each GPU."""

import asyncio
import threading
import time
from collections.abc import Hashable, Mapping
from contextlib import ExitStack, closing
from typing import Any

import dask
from distributed import Scheduler, Security, SpecCluster
from distributed.deploy.spec import ProcessInterface

from gpuyard.model.errors import GpuyardError
from gpuyard.model.settings import Settings

from ..client.application_master import ApplicationMaster, Container
from ..host.notices import notify
from ..host.scratch import scratch_folder
from ..submission.job_spec import ProgramOptions
from . import container_set

_TLS = "DASK_DISTRIBUTED__COMM__TLS__"


class _Worker(ProcessInterface):  # type: ignore[misc]
    """A Dask worker that reports an instant start, so that waiting for a GPU blocks no scaling."""

    def __init__(
        self, scheduler: str, name: Hashable, workers: container_set.ContainerSet, **_: object
    ) -> None:
        super().__init__()
        self._name, self._workers = name, workers

    async def start(self) -> None:
        self._workers.wanted |= {self._name}
        await super().start()

    async def close(self) -> None:
        self._workers.wanted -= {self._name}
        await super().close()


class GpuyardCluster(SpecCluster):  # type: ignore[misc]
    """A Dask cluster whose scheduler is in this process and whose workers run in containers.

    Extra keywords are those of `ApplicationMaster.ask` and `Container.start`, for each worker.
    """

    def __init__(
        self,
        n_workers: int = 0,
        *,
        conf: Mapping[str, object] | None = None,
        master: str | ApplicationMaster | None = None,
        token_file: str | None = None,
        scheduler_options: Mapping[str, Any] | None = None,
        **size: Any,
    ) -> None:
        self._own = ExitStack()
        if not isinstance(master, ApplicationMaster):
            created = ApplicationMaster(conf, master=master, token_file=token_file)
            master = self._own.enter_context(closing(created))
        self._master = master
        self._program: Any = {n: size.pop(n) for n in size.keys() & ProgramOptions.__annotations__}
        self._size = size if size.keys() & {"gpus", "resources"} else size | {"gpus": 1}
        self._workers = container_set.ContainerSet(self._master, self._size, self._start_worker)
        self._ending = threading.Event()
        self.error: GpuyardError | None = None
        self._thread = threading.Thread(target=self._keep_workers_running, daemon=True)
        try:
            self._master.ask(0, name="worker", **self._size)  # Refuses an impossible size early.
            security = Security.temporary()
            options = {"host": master.host, "port": 0, "protocol": "tls://", "security": security}
            overrides = scheduler_options or {}
            options |= {"dashboard": False, "dashboard_address": "127.0.0.1:0", **overrides}
            own = {"workers": self._workers, "nthreads": self._threads}
            super().__init__(
                scheduler={"cls": Scheduler, "options": options},
                worker={"cls": _Worker, "options": own},
                security=security,
                name=f"gpuyard application {self._master.app_id}",
            )
        except BaseException:
            self._own.close()
            raise
        self._thread.start()
        self.scale(n_workers)

    @property
    def _threads(self) -> int:
        return max(1, int(float(self._size.get("cores") or 1)))

    def environment(self) -> dict[str, str]:
        """Returns the variables with which another process's `distributed.Client()` can join."""
        security, address = self.security, self.scheduler_address
        env = {f"{_TLS}CA_FILE": security.tls_ca_file, "DASK_SCHEDULER_ADDRESS": address}
        cert, key = security.tls_worker_cert, security.tls_worker_key
        for role in ("CLIENT", "WORKER"):
            env |= {f"{_TLS}{role}__CERT": cert, f"{_TLS}{role}__KEY": key}
        return env | {"DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION": "True"}

    def _start_worker(self, container: Container, name: Hashable) -> None:
        address, host, threads = self.scheduler_address, container.host, self._threads
        words = ["distributed.cli.dask_worker", address, f"--name={name}", "--no-nanny"]
        words += [f"--host={host}", f"--nthreads={threads}", "--local-directory={scratch}"]
        words += ["--no-dashboard", "--dashboard-address=127.0.0.1:0", "--death-timeout=60"]
        words += [f"--memory-limit={container.view.memory_mib << 20}"]
        held = container.resources.get("gpu")
        words += [f"--resources=GPU={len(gpus)}" for gpus in filter(None, [held])]
        settings = Settings(self._master.conf)
        container_set.start_node(container, settings, words, self.environment(), self._program)

    def _keep_workers_running(self) -> None:
        try:
            while not self._ending.is_set():
                self._workers.step()
        except GpuyardError as error:
            self.error = error
            notify(f"the Dask cluster is closing: {error}")
            self.loop.add_callback(self._close)

    def _update_worker_status(self, op: str, msg: Any) -> None:
        """Skips SpecCluster, which would drop a lost worker that `ContainerSet` will replace."""
        super(SpecCluster, self)._update_worker_status(op, msg)

    async def _close(self) -> None:
        self._ending.set()
        await super()._close()
        if self._thread.is_alive():
            await asyncio.to_thread(self._thread.join)
        self._own.close()


def run(program: list[str]) -> int:
    with closing(ApplicationMaster()) as master, scratch_folder() as folder:
        dask.config.set(temporary_directory=str(folder))
        count, size = container_set.executor_size(Settings(master.conf))
        if gpus := size["resources"].get("gpu"):
            count, size["resources"]["gpu"] = count * gpus, 1
            size |= {name: max(1, size[name] // gpus) for name in size.keys() & {"cores", "memory"}}
        with GpuyardCluster(count, master=master, **size) as cluster:

            def step() -> None:
                time.sleep(container_set.POLL_S)
                if cluster.error:
                    raise cluster.error

            command = container_set.as_command(program)
            return container_set.run_beside(command, cluster.environment(), step)
