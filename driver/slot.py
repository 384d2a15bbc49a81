"""A task slot: one process that sees its own devices only, and runs one task at a time.

It talks straight to the driver, so a large argument or result is not copied through the executor.
"""

import os
import pickle
import sys
from contextlib import suppress
from typing import Any

from gpuyard.driver import functions, task
from gpuyard.model.devices import GPU, addresses, any_simulated
from gpuyard.wire import tasks
from gpuyard.wire.address import parse_url
from gpuyard.wire.codec import Decoder
from gpuyard.wire.link import Link, LinkDown
from gpuyard.wire.tokens import Token


def serve(link: Link[tasks.FromDriver], context: task.TaskContext) -> None:
    own = os.getcwd()
    shipped = [own, *(path for path in sys.path if path.startswith(own))]
    function = b""
    kept: dict[str, Any] = {}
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
        try:
            result = None
            if isinstance(message, tasks.Setup):
                context.state, kept = functions.initialize(frames[0])
            elif isinstance(message, tasks.Run):
                context.task_id, context.attempt = message.task, message.attempt
                function = bytes(frames[1]) if frames[1:] else function
                args, kwargs = pickle.loads(frames[0])
                result = functions.unpack_function(function, kept)(*args, **kwargs)
            text, data = None, functions.pack(result)
        except BaseException as error:
            text, data = functions.pack_error(error)
        link.send(tasks.Done(text), 0, data)
        del packet, frames, data
        args = kwargs = result = None  # or they would hold GPU memory until the next task is over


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
