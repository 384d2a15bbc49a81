"""A task slot: one process that sees its own devices only, and runs one task at a time.

It talks straight to the driver, so a large argument or result is not copied through the executor.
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
    own = os.getcwd()
    shipped = [own, *(path for path in sys.path if path.startswith(own))]
    function = b""
    kept: dict[str, Any] = {}

    def initialize(frame: memoryview) -> None:
        context.state, found = functions.initialize(frame)
        kept.update(found)

    while True:
        if (packet := link.receive(None)) is None:
            continue
        message, frames = packet.message, packet.blobs
        if isinstance(message, tasks.Surroundings):
            drivers = filter(os.path.exists, map(os.fsdecode, message.import_path))
            sys.path[:] = dict.fromkeys([*shipped, *drivers, *sys.path])
            with suppress(OSError):
                os.chdir(message.folder or ".")
            continue
        began, tracebacks, results = time.perf_counter(), [], []
        if isinstance(message, tasks.Run):
            function = bytes(frames[1]) if frames[1:] else function
            calls = _calls(
                context, message, frames[0], partial(functions.unpack_function, function, kept)
            )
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
        link.send(
            tasks.Done(tuple(tracebacks), time.perf_counter() - began), 0, functions.bundle(results)
        )
        del packet, frames, calls, call, data  # or they would hold GPU memory until the next task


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
    devices = task.holdings()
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
