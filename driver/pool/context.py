"""Defines `Context`, a `concurrent.futures.Executor` that runs on an application's executors."""

import atexit
import concurrent.futures
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, ParamSpec, Self, TypeVar

from gpuyard.model import keys
from gpuyard.model.devices import GPU, Devices, addresses, any_simulated, visibility
from gpuyard.model.errors import BadInput, GpuyardError
from gpuyard.model.settings import Settings
from gpuyard.model.spec import Shipped
from gpuyard.model.text import unpacked
from gpuyard.model.units import WHOLE
from gpuyard.wire.home import find_contact
from gpuyard.wire.messages import replies, requests

from .. import functions, task
from ..client.client import Client, open_client
from ..client.client_mode import AppWatcher, ClientModeApp, main_script
from ..host import processes
from ..host.notices import notify, printable
from ..submission import spark_spec
from ..submission.app_environment import AppEnvironment
from ..submission.empty_values import refuse_empty
from ..submission.job_spec import Amount, Path, stated_variables
from .io_thread import SET_GROUP_PATIENCE_S, IoThread
from .task_scheduler import Pace, Task

P = ParamSpec("P")
T = TypeVar("T")

_TASK_GPUS = keys.TASK_AMOUNT.name.replace("*", GPU)
_EXECUTOR_GPUS = keys.EXECUTOR_AMOUNT.name.replace("*", GPU)


class Context(concurrent.futures.Executor):
    """Runs functions on the cluster's GPUs.

    Under `gpuyard submit` it joins the submitted application, and `conf` overrides its settings.
    Anywhere else it creates a new application, which ends when the Context is shut down.

    `gpus` is the number of GPUs, or the share of one, that each task gets. `requirements`, `image`,
    `mount`, `env` and `env_file` describe where tasks run, and mean the same as in `Client.run`.

    `initializer(*initargs)` runs once in each process that runs tasks, before the first one. Tasks
    find its result in `task_context().state`, and see the globals that it set.
    """

    app_id: int
    resources: dict[str, list[str]]
    """The driver's own device addresses, as the host names them."""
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
        gpus: Amount | None = None,
        requirements: Path | None = None,
        image: Path | None = None,
        mount: Path | Sequence[Path] | None = None,
        env: Mapping[str, object] | Sequence[str] | None = None,
        env_file: Path | Sequence[Path] | None = None,
    ) -> None:
        if not isinstance(conf or {}, Mapping):
            raise BadInput(f"conf is a dictionary of settings; did you mean master={conf!r}?")
        refuse_empty(master=master, token_file=token_file, gpus=gpus, env=env, env_file=env_file)
        refuse_empty(requirements=requirements, image=image, mount=mount)
        variables = stated_variables({"env": env, "env_file": env_file})
        packed = functions.pack_function((initializer, tuple(initargs)), with_globals=True)
        self._with_globals = initializer is not None
        self._ids = itertools.count()
        self._last: tuple[bytes, bytes] | None = None
        self._lifecycle = lifecycle = _Lifecycle()
        mounts = [mount] if isinstance(mount, str | os.PathLike) else mount or ()
        keywords = {
            keys.MASTER.name: master,
            keys.REQUIREMENTS.name: requirements,
            keys.IMAGE.name: image,
            keys.MOUNTS.name: ",".join(os.fspath(each) for each in mounts) or None,
            _TASK_GPUS: gpus,
        }
        stated = Settings(conf or {}, keywords)
        self._sizes_executors, self._variables = gpus is not None, variables
        with ExitStack() as cleanup:
            # Remove the variable, so that any other Context, even a child's, is a new application.
            if app_id := os.environ.pop(task.DRIVER_VARIABLE, None):
                cleanup.callback(os.environ.__setitem__, task.DRIVER_VARIABLE, app_id)
                parts = self._join(cleanup, int(app_id), stated)
            else:
                parts = self._attach(cleanup, stated, token_file)
            client, watcher, settings, shipped, runs_in, devices = parts
            spark_spec.warn_of_waste(settings)
            self.app_id = watcher.app_id
            self.resources = addresses(devices)
            self.devices = list(range(len(devices.get(GPU, ()))))
            self.simulated = any_simulated(devices)
            io_thread = IoThread(client, watcher, settings, shipped, runs_in, packed)
            lifecycle.begin(io_thread, cleanup.pop_all())
        # Like a standard executor, a garbage-collected Context finishes its tasks and shuts down.
        weakref.finalize(self, lifecycle.shut_down, wait=False).atexit = False

    def _sized(self, settings: Settings) -> Settings:
        """With `gpus`, an executor holds the GPUs of one task, unless a setting says otherwise."""
        per_task = settings.amounts(keys.TASK_AMOUNT).get(GPU)
        if self._sizes_executors and per_task:
            settings.text.setdefault(_EXECUTOR_GPUS, str(max(1, per_task // WHOLE)))
        return spark_spec.checked(settings)

    def _join(self, cleanup: ExitStack, app_id: int, stated: Settings) -> "_Parts":
        client = cleanup.enter_context(Client(find_contact()))
        request = requests.GetDriverSetup(app_id)
        spec = client.call(request, replies.DriverSetup, SET_GROUP_PATIENCE_S).spec
        submitted = unpacked(spec.conf)
        settings = Settings(submitted, stated.text)
        settings.warnings = stated.warnings  # `submit` has already warned about its own settings.
        fixed = ("spark.master", "spark.driver.resource", "spark.driver.cores")
        changed = (name for name, value in stated.text.items() if value != submitted.get(name))
        if late := [name for name in changed if name.startswith(fixed)]:
            notify(f"warning: ignoring {', '.join(sorted(late))}: the driver is already running")
        self._sized(settings)
        own = AppEnvironment.of_settings(stated, client.ship, self._variables)
        runs_in = (AppEnvironment.of_app(spec) | own).with_gpuyard(like_this_python=True)
        added = client.ship(spark_spec.uploads_of(stated if spec.shipped else settings))
        shipped = {file.name: file for file in (*spec.shipped, *added)}
        watcher = AppWatcher(client, client.status(app_id), attach=False)
        cleanup.callback(watcher.stop)
        return client, watcher, settings, tuple(shipped.values()), runs_in, task.assigned_devices()

    def _attach(self, cleanup: ExitStack, settings: Settings, token_file: Path | None) -> "_Parts":
        uploads = spark_spec.uploads_of(self._sized(settings))
        client = cleanup.enter_context(open_client(settings[keys.MASTER], token_file, settings))
        shipped = client.ship(uploads)
        attached = ClientModeApp(client, settings, main_script(), shipped, self._variables)
        lifecycle = self._lifecycle
        cleanup.callback(lambda: attached.finish(*lifecycle.ending))
        if devices := attached.setup.devices:
            if sys.platform == "linux":  # A kill must end this process before freeing its devices.
                cleanup.callback(processes.untag, attached.setup.tag)
                cleanup.enter_context(processes.tagging(attached.setup.tag))
            for name, value in visibility(devices).items():  # This works only before CUDA starts.
                cleanup.callback(_restore_variable, name, os.environ.get(name))
                os.environ[name] = value
        runs_in = AppEnvironment.of_app(attached.setup.spec)
        return client, attached.watcher, settings, shipped, runs_in, devices

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Schedules `fn(*args, **kwargs)` as a task. A task whose process dies is run again."""
        future: Future[T] = Future()
        try:
            function, pace = fn if isinstance(fn, _Packed) else (self._pack(fn), None)
            arguments = functions.pack_arguments(args, kwargs)
        except Exception as error:
            self._lifecycle.add(None)
            future.set_exception(error)
            return future
        # Reuse equal bytes, so that a loop over one large closure or argument holds a single copy.
        last = self._last or (function, arguments)
        function = last[0] if last[0] == function else function
        arguments = last[1] if last[1] == arguments else arguments
        self._last = function, arguments
        self._lifecycle.add(Task(next(self._ids), future, function, arguments, pace))
        return future

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int | None = None,
        **options: Any,
    ) -> Iterator[T]:
        """Yields `fn`'s results in order. Short calls are batched; `chunksize` fixes the size."""
        each: Any
        if chunksize is None:
            each = _Packed(self._pack(fn), Pace())
            return super().map(each, *iterables, timeout=timeout, **options)
        if chunksize < 1:
            raise BadInput("chunksize must be 1 or more")
        calls = zip(*iterables, strict=False)
        chunks = iter(lambda: list(itertools.islice(calls, chunksize)), [])
        each = _Packed(self._pack(partial(functions.run_each, fn)), None)
        results = super().map(each, chunks, timeout=timeout, **options)
        return (result for chunk in results for result in chunk)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Accepts no more tasks, and releases the executors once the submitted ones are done."""
        self._last = None
        self._lifecycle.shut_down(wait, cancel_futures)

    def abort(self) -> None:
        """Shuts down without waiting for running tasks, which fail."""
        self._lifecycle.abandon("the Context was aborted")
        self.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """Waits for the tasks. After an exception it abandons them, to free the GPUs at once."""
        self._lifecycle.fail(error)
        self.shutdown()

    def _pack(self, function: object) -> bytes:
        return functions.pack_function(function, self._with_globals)


class _Lifecycle:
    """Ends a Context, whether by `shutdown`, by garbage collection or when the process exits."""

    def __init__(self) -> None:
        self.ending: tuple[int, str | None] = 125, "its Context could not start"
        self._pid = os.getpid()
        self._lock, self._closing = threading.RLock(), threading.RLock()
        self._shut_down = False

    def begin(self, io_thread: IoThread, cleanup: ExitStack) -> None:
        self._io_thread, self._cleanup, self.ending = io_thread, cleanup, (0, None)
        atexit.register(self._at_exit)

    def add(self, new_task: Task | None) -> None:
        if os.getpid() != self._pid:
            raise GpuyardError("a Context cannot be used in a forked child; open another there")
        with self._lock:
            if self._shut_down:
                raise _ShutDown("cannot schedule new futures after shutdown")
            if broken := self._io_thread.scheduler.broken:
                raise broken
            if new_task:
                self._io_thread.add(new_task)

    def abandon(self, why: str) -> None:
        if os.getpid() == self._pid:
            self._io_thread.abort(why)

    def fail(self, error: BaseException | None) -> None:
        code: object = error.code if isinstance(error, SystemExit) else error
        if code is not None and code != 0:
            code = 130 if isinstance(error, KeyboardInterrupt) else code
            reason = printable(f"the driver raised {type(error).__name__}")
            self.ending = code % 256 or 1 if isinstance(code, int) else 1, reason
            self.abandon(f"the Context was closed by {type(error).__name__}")

    def shut_down(self, wait: bool, cancel_futures: bool = False) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            first, self._shut_down = not self._shut_down, True
        self._io_thread.drain(cancel_futures)
        if wait and threading.current_thread() is not self._io_thread.thread:
            self._close()
        elif first:
            threading.Thread(target=self._close, daemon=True).start()

    def _close(self) -> None:
        with self._closing:
            try:
                self._io_thread.thread.join()
            except KeyboardInterrupt as interrupt:
                self.fail(interrupt)
                raise
            finally:
                self._cleanup.close()
                atexit.unregister(self._at_exit)

    def _at_exit(self) -> None:
        if not self._shut_down:
            self.ending = 0, "its Context was left open, so the driver's own exit code is unknown"
            self.fail(None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
        self.shut_down(wait=True)


_Parts = tuple[Client, AppWatcher, Settings, tuple[Shipped, ...], AppEnvironment, Devices]


class _Packed(NamedTuple):
    """A function that `map` has pickled once for all of its tasks."""

    data: bytes
    pace: Pace | None


class _ShutDown(GpuyardError, RuntimeError):
    pass


def _restore_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
