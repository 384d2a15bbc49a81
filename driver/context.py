"""`gpuyard.Context`: a `concurrent.futures.Executor` over an application's executors."""

import atexit
import concurrent.futures
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from typing import Any, ParamSpec, Self, TypeVar

from gpuyard.driver import functions, spark, task
from gpuyard.driver.attach import Attached, Watcher
from gpuyard.driver.client import Client, Path, open_client
from gpuyard.driver.foreman import SET_GROUP_PATIENCE_S, Foreman
from gpuyard.driver.notices import notify, printable
from gpuyard.driver.pool import Task
from gpuyard.model import keys
from gpuyard.model.devices import GPU, Devices, addresses, any_simulated, visibility
from gpuyard.model.errors import BadInput, GpuyardError
from gpuyard.model.settings import Settings
from gpuyard.model.spec import Shipped
from gpuyard.wire import requests as rq
from gpuyard.wire.home import find_contact

P = ParamSpec("P")
T = TypeVar("T")


class Context(concurrent.futures.Executor):
    """Runs functions on the cluster's GPUs.

    Under `gpuyard submit` it takes that application's settings, with `conf` on top. Anywhere else
    it is the driver of a new application, which ends when the Context is shut down.

    `initializer(*initargs)` runs once in each slot's process, before its first task. Tasks find
    its result in `task_context().state`, and see the globals that it set.
    """

    app_id: int
    resources: dict[str, list[str]]
    """The driver's own addresses, as the host names them."""
    devices: list[int]
    """The driver's own GPUs, as CUDA numbers them in this process."""
    simulated: bool
    """Whether the driver's devices are simulated."""

    def __init__(
        self,
        conf: Mapping[str, object] | None = None,
        *,
        master: str | None = None,
        token_file: Path | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[object] = (),
    ) -> None:
        packed = functions.pack_function((initializer, tuple(initargs)), with_globals=True)
        self._with_globals = initializer is not None
        self._ids = itertools.count()
        self._lock, self._closing = threading.Lock(), threading.RLock()
        self._shut_down = False
        self._ending: tuple[int, str | None] = 0, None
        self._pid = os.getpid()
        stated = Settings(conf or {}, {keys.MASTER.name: master})
        with ExitStack() as cleanup:
            # Taken, so that a second Context here or in a child process is its own application.
            if app_id := os.environ.pop(task.DRIVER_VARIABLE, None):
                cleanup.callback(os.environ.__setitem__, task.DRIVER_VARIABLE, app_id)
                parts = self._join(cleanup, int(app_id), stated)
            else:
                parts = self._attach(cleanup, stated, token_file)
            client, watcher, settings, shipped, devices = parts
            spark.warn_of_waste(settings)
            self.app_id = watcher.view.id
            self.resources = addresses(devices)
            self.devices = list(range(len(devices.get(GPU, ()))))
            self.simulated = any_simulated(devices)
            self._ending = 125, "its Context could not start"
            self._foreman = Foreman(client, watcher, settings, shipped, packed)
            self._ending = 0, None
            self._cleanup = cleanup.pop_all()
        atexit.register(self._at_exit)

    def _join(self, cleanup: ExitStack, app_id: int, stated: Settings) -> "_Parts":
        client = cleanup.enter_context(Client(find_contact()))
        spec = client.call(rq.GetDriverSetup(app_id), rq.DriverSetup, SET_GROUP_PATIENCE_S).spec
        settings = Settings(spec.conf, stated.text)
        settings.warnings = stated.warnings  # `submit` has given its own
        if late := {
            name
            for name in stated.text
            if name.startswith(("spark.master", "spark.driver.resource", "spark.driver.cores"))
            and stated.text[name] != spec.conf.get(name)
        }:
            notify(f"warning: ignoring {', '.join(sorted(late))}: the driver is already running")
        spark.checked(settings)
        shipped = {
            file.name: file for file in (*spec.shipped, *client.ship(spark.parcels_of(stated)))
        }
        watcher = Watcher(client, client.status(app_id), attach=False)
        cleanup.callback(watcher.stop)
        return client, watcher, settings, tuple(shipped.values()), task.holdings()

    def _attach(self, cleanup: ExitStack, settings: Settings, token_file: Path | None) -> "_Parts":
        todo = spark.parcels_of(spark.checked(settings))
        client = cleanup.enter_context(open_client(settings[keys.MASTER], token_file, settings))
        shipped = client.ship(todo)
        script = os.path.basename(getattr(sys.modules["__main__"], "__file__", "interactive"))
        attached = Attached(client, settings, script, shipped)
        cleanup.callback(lambda: attached.finish(*self._ending))
        if devices := attached.setup.devices:  # in time only if CUDA has not started yet
            for name, value in visibility(devices).items():
                cleanup.callback(_restore_variable, name, os.environ.get(name))
                os.environ[name] = value
        return client, attached.watcher, settings, shipped, devices

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        try:
            function = fn.data if isinstance(fn, _Packed) else self._pack(fn)
            todo = Task(next(self._ids), future, function, functions.pack((args, kwargs)))
        except Exception as error:
            todo = None
            future.set_exception(error)
        with self._lock:
            if self._shut_down:
                raise _ShutDown("cannot schedule new futures after shutdown")
            if broken := self._foreman.pool.broken:
                raise broken
            if todo:
                self._foreman.add(todo)
        return future

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        **options: Any,
    ) -> Iterator[T]:
        """With `chunksize`, that many calls make one task, which suits very short ones."""
        if chunksize < 1:
            raise BadInput("chunksize must be 1 or more")
        calls = zip(*iterables, strict=False)
        chunks = iter(lambda: list(itertools.islice(calls, chunksize)), [])
        each: Any = _Packed(self._pack(partial(functions.run_each, fn)))
        results = super().map(each, chunks, timeout=timeout, **options)
        return (result for chunk in results for result in chunk)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._shut_down = True
        self._foreman.drain(cancel_futures)
        if wait and threading.current_thread() is not self._foreman.thread:
            self._close()
        else:
            threading.Thread(target=self._close, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """Waits for the tasks. After an exception it abandons them, since GPUs cost too much."""
        if error is not None and not (isinstance(error, SystemExit) and not error.code):
            self._fail(error)
        self.shutdown()

    def _pack(self, function: object) -> bytes:
        return functions.pack_function(function, self._with_globals)

    def _fail(self, error: BaseException) -> None:
        code = error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 1
        code = 130 if isinstance(error, KeyboardInterrupt) else code % 256 or 1
        self._ending = code, printable(f"the driver raised {type(error).__name__}")
        self._foreman.abort(f"the Context was closed by {type(error).__name__}")

    def _close(self) -> None:
        with self._closing:
            try:
                self._foreman.thread.join()
            except KeyboardInterrupt as interrupt:
                self._fail(interrupt)
                raise
            finally:
                self._cleanup.close()
                atexit.unregister(self._at_exit)

    def _at_exit(self) -> None:
        if os.getpid() == self._pid:  # and not a forked child
            interactive = hasattr(sys, "ps1")
            self.__exit__(None, None if interactive else getattr(sys, "last_value", None), None)


_Parts = tuple[Client, Watcher, Settings, tuple[Shipped, ...], Devices]


class _Packed:
    """A function that `map` has pickled once for all of its tasks."""

    def __init__(self, data: bytes) -> None:
        self.data = data


class _ShutDown(GpuyardError, RuntimeError):
    pass


def _restore_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
