"""A task slot: a process that sees only its own devices, and runs one task at a time.

A slot talks straight to the driver, so large arguments and results skip the executor.
"""

import os
import pickle
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from gpuyard.model.devices import GPU, addresses, any_simulated
from gpuyard.wire.address import parse_url
from gpuyard.wire.codec import Decoder
from gpuyard.wire.link import Link, LinkDown
from gpuyard.wire.messages import tasks
from gpuyard.wire.tokens import Token

from . import functions, task

LONGEST_BATCH_S = 0.02


def serve(link: Link[tasks.FromDriver], context: task.TaskContext) -> None:
    folder = os.getcwd()
    shipped = [folder, *(path for path in sys.path if path.startswith(folder))]
    function = b""
    saved_globals: dict[str, Any] = {}

    def initialize(frame: memoryview) -> None:
        context.state, found = functions.initialize(frame)
        saved_globals.update(found)

    while True:
        if (packet := link.receive(None)) is None:
            continue
        message, frames = packet.message, packet.blobs
        if isinstance(message, tasks.Surroundings):
            driver_paths = filter(os.path.exists, map(os.fsdecode, message.import_path))
            sys.path[:] = dict.fromkeys([*shipped, *driver_paths, *sys.path])
            with suppress(OSError):
                os.chdir(message.folder or ".")
            continue
        began, tracebacks, results = time.perf_counter(), [], []
        if isinstance(message, tasks.Run):
            function = bytes(frames[1]) if frames[1:] else function
            load = partial(functions.unpack_function, function, saved_globals)
            calls = _calls(context, message, frames[0], load)
        else:
            calls = iter([partial(initialize, frames[0])])
        for call in calls:
            try:
                text, data = None, functions.pack(call())
            except BaseException as error:
                text, data = functions.pack_error(error)
            tracebacks.append(text)
            results.append(data)
            if time.perf_counter() > began + LONGEST_BATCH_S:
                break
        done = tasks.Done(tuple(tracebacks), time.perf_counter() - began)
        link.send(done, 0, functions.bundle(results))
        del packet, frames, calls, call, data  # These could hold GPU memory until the next task.


def _calls(
    context: task.TaskContext, run: tasks.Run, frame: memoryview, load: Callable[[], Any]
) -> Iterator[Callable[[], object]]:
    loaded: list[Any] = []

    def call(arguments: memoryview) -> object:
        loaded[:] = loaded or [load()]
        args, kwargs = pickle.loads(arguments)
        return loaded[0](*args, **kwargs)

    for ids, arguments in zip(run.calls, functions.unbundle(frame, len(run.calls)), strict=True):
        context.task_id, context.attempt = ids
        yield partial(call, arguments)


def main(ticket: int, driver_url: str) -> None:
    devices = task.assigned_devices()
    task.current = task.TaskContext(
        resources=addresses(devices),
        devices=list(range(len(devices.get(GPU, ())))),
        worker=os.environ["GPUYARD_WORKER"],
        executor=os.environ["GPUYARD_CONTAINER_ID"],
        simulated=any_simulated(devices),
    )
    token = Token.parse(os.environ.pop(tasks.TOKEN_VARIABLE), tasks.TOKEN_VARIABLE)
    try:
        link = Link(parse_url(driver_url)[0], token, Decoder[tasks.FromDriver](tasks.FromDriver))
        link.send(tasks.SlotHello(ticket))
        serve(link, task.current)
    except LinkDown:
        os._exit(0)  # a task's threads must not keep this process, and its GPU, alive


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
