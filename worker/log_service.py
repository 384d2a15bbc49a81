"""Answers reads of containers' logs. One that finds nothing new waits for the next print."""

import os
from collections.abc import Callable
from functools import partial

from gpuyard.wire.loop import Loop, Timer
from gpuyard.wire.requests import CHUNK_BYTES, LogData, ReadLog
from gpuyard.worker import logs
from gpuyard.worker.runner import Runner


class LogService:
    def __init__(self, loop: Loop, runner: Runner, send: Callable[[LogData, int], object]) -> None:
        self._loop, self._runner, self._send = loop, runner, send
        self._waiting: dict[str, dict[int, tuple[ReadLog, Timer]]] = {}

    def read(self, request: ReadLog, ref: int) -> None:
        data = self._fetch(request)
        if request.wait_s and _nothing_new(data):
            timer = self._loop.later(request.wait_s, partial(self._expire, request, ref))
            self._waiting.setdefault(request.container, {})[ref] = request, timer
            self._runner.watch_output(request.container)
        else:
            self._send(data, ref)

    def wake(self, container_id: str) -> None:
        for ref, (request, timer) in self._waiting.pop(container_id, {}).items():
            timer.cancel()
            self.read(request, ref)

    def forget_readers(self) -> None:
        """Their references died with the connection. The master asks again."""
        for readers in self._waiting.values():
            for _, timer in readers.values():
                timer.cancel()
        self._waiting.clear()

    def _expire(self, request: ReadLog, ref: int) -> None:
        readers = self._waiting[request.container]
        del readers[ref]
        if not readers:
            del self._waiting[request.container]
        self._send(self._fetch(request), ref)

    def _fetch(self, request: ReadLog) -> LogData:
        folder = str(self._runner.folder.container(request.container))
        read = logs.read_tail if request.tail else logs.read
        (out, out_at, out_all), (err, err_at, err_all) = (
            read(folder, stream, offset, min(request.tail or CHUNK_BYTES, CHUNK_BYTES))
            for stream, offset in zip(logs.STREAMS, request.offsets, strict=True)
        )
        known = self._runner.knows(request.container)
        ended = not (self._runner.is_live(request.container) if known else request.live)
        gone = ended and not os.path.exists(folder)
        return LogData((out, err), (out_at, err_at), out_all and err_all, ended, gone=gone)


def _nothing_new(data: LogData) -> bool:
    return data.caught_up and not data.ended and not any(data.streams)
