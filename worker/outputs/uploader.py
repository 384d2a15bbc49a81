"""Decides when each output folder is sent: now and then while its job runs, and at the end.

A folder that has yet to reach the master is noted on disk, so a later daemon carries on with it.
"""

import logging
import os
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import msgspec

from gpuyard.model.errors import GpuyardError
from gpuyard.model.settings import Settings
from gpuyard.model.states import Report
from gpuyard.wire.background import Background, Result
from gpuyard.wire.home import Contact
from gpuyard.wire.loop import Loop, Timer
from gpuyard.wire.messages.relayed import Synced, SyncOutput

from ..accounts import account_for
from ..files.logs import OUTPUT_STATE_FILE
from ..files.work_folder import OutputFolder, WorkFolder
from . import transfer
from .transfer import Transfer

log = logging.getLogger(__name__)

MAX_AT_ONCE = 4
LONGEST_PAUSE_S = 300.0


@dataclass
class _Ticket:
    """One caller's request for an upload."""

    result: Synced | None = None
    waiting: list[int] = field(default_factory=list)  # The requests to answer.


@dataclass(eq=False)
class _Folder:
    folder: OutputFolder | None  # A copy's is looked up in the background.
    copy: SyncOutput | None = None
    ended: bool = False
    busy: bool = False
    due: bool = False
    timer: Timer | None = None
    pause_s: float = 0.5
    tickets: list[_Ticket] = field(default_factory=list)  # The next upload answers these.


@dataclass
class Uploader:
    loop: Loop
    background: Background
    work_folder: WorkFolder
    contact: Contact
    settings: Settings
    send: Callable[[Synced, int], object]
    _folders: dict[str, _Folder] = field(default_factory=dict)  # by container
    _queue: dict[_Folder, None] = field(default_factory=dict)
    _tickets: OrderedDict[tuple[str, str], _Ticket] = field(default_factory=OrderedDict)
    _running: int = 0

    def resume(self) -> None:
        """Takes over the folders that an earlier daemon had yet to send."""
        for path in self.work_folder.unsent.glob("*"):
            with suppress(OSError, msgspec.DecodeError):
                folder = msgspec.msgpack.decode(path.read_bytes(), type=OutputFolder)
                self._folders[folder.container] = own = _Folder(folder, ended=True)
                self._request(own)

    def unsent(self) -> set[str]:
        return set(self._folders)

    def follow(self, folder: OutputFolder, report: Report, is_intact: bool) -> None:
        """Acts on a container's report. After a crash of the machine, a folder is not intact."""
        own = self._folders.get(report.id)
        if report.outcome is None:
            if own is None:
                own = self._folders[report.id] = _Folder(folder)
                self._after(folder.sync_s, own)
        elif report.no_output or not (is_intact and report.started):
            if own:
                self._forget(own)
        elif not (own and own.ended):
            own = self._folders[report.id] = own or _Folder(folder)
            own.ended = True
            self.background.run(report.id, partial(self._note_unsent, folder))
            self._request(own)

    def _note_unsent(self, folder: OutputFolder) -> None:
        self.work_folder.unsent.mkdir(0o700, exist_ok=True)
        (self.work_folder.unsent / folder.container).write_bytes(msgspec.msgpack.encode(folder))

    def sync(self, request: SyncOutput, ref: int) -> None:
        """Replies when an upload that began after this ticket was first seen has ended."""
        if (ticket := self._tickets.get(key := (request.container, request.ticket))) is None:
            own = self._folders.get(request.container)
            if request.folder != "output":
                own = _Folder(None, copy=request)
            ticket = self._tickets[key] = _Ticket(None if own else Synced(True))
            if len(self._tickets) > 10_000:
                self._tickets.popitem(last=False)
            if own:
                own.tickets.append(ticket)
                self._request(own)
        if ticket.result:
            self.send(ticket.result, ref)
        else:
            ticket.waiting.append(ref)
            self.loop.later(request.wait_s, partial(self._not_yet, ticket, ref))

    def _not_yet(self, ticket: _Ticket, ref: int) -> None:
        if ref in ticket.waiting:
            ticket.waiting.remove(ref)
            self.send(Synced(False), ref)

    def _answer(self, tickets: list[_Ticket], problem: str | None) -> None:
        for ticket in tickets:
            ticket.result = Synced(True, problem)
            while ticket.waiting:
                self.send(ticket.result, ticket.waiting.pop())

    def _after(self, delay_s: float, own: _Folder) -> None:
        own.timer = self.loop.later(delay_s, partial(self._request, own))

    def _request(self, own: _Folder) -> None:
        if own.timer:
            own.timer.cancel()
        own.due = True
        if not own.busy:
            self._queue[own] = None
            self._start_next()

    def _start_next(self) -> None:
        while self._queue and self._running < MAX_AT_ONCE:
            own = next((each for each in self._queue if each.tickets), next(iter(self._queue)))
            del self._queue[own]
            tickets, own.tickets, own.busy, own.due = own.tickets, [], True, False
            self._running += 1
            done = partial(self._finished, own, own.ended, tickets)
            self.background.run(f"upload {id(own)}", partial(self._upload, own, own.ended), done)

    def _upload(self, own: _Folder, final: bool) -> transfer.Result:
        url, token = self.contact.url, self.contact.token.reveal()
        if own.copy:
            return transfer.run(Transfer("copy", self._to_copy(own.copy), None, url, token))
        assert own.folder
        state = bytes(self.work_folder.container(own.folder.container) / OUTPUT_STATE_FILE)
        if not os.path.exists(state) and _is_empty(own.folder.path):
            return transfer.Result()
        return transfer.run(Transfer("final" if final else "sync", own.folder, state, url, token))

    def _to_copy(self, request: SyncOutput) -> OutputFolder:
        account = account_for(request.owner, request.may_be_root, self.settings)
        work = self.work_folder.container(request.container, lent=bool(account)) / "work"
        path = os.fsencode(work if request.folder == "work" else request.shared or "")
        return OutputFolder(request.container, request.tag, path, account and account.ids, 0, 0)

    def _finished(
        self, own: _Folder, final: bool, tickets: list[_Ticket], outcome: Result[transfer.Result]
    ) -> None:
        try:
            result = outcome()
        except (OSError, GpuyardError) as error:
            result = transfer.Result(str(error), try_again=True)
        own.busy, self._running = False, self._running - 1
        self._answer(tickets, result.problem)
        if own.folder and self._folders.get(own.folder.container) is own:
            if result.problem and own.pause_s < 1:
                log.warning(
                    "cannot send the output of %s: %s", own.folder.container, result.problem
                )
            own.pause_s = min(2 * own.pause_s, LONGEST_PAUSE_S) if result.try_again else 0.5
            if final and not result.try_again:
                self._forget(own)
            elif own.due:
                self._queue[own] = None
            elif final:
                self._after(own.pause_s, own)
            else:
                sync_s = own.folder.sync_s
                self._after(min(own.pause_s, sync_s) if result.try_again else sync_s, own)
        self._start_next()

    def _forget(self, own: _Folder) -> None:
        assert own.folder
        name = own.folder.container
        del self._folders[name]
        self._queue.pop(own, None)
        self._answer(own.tickets, None)
        if own.timer:
            own.timer.cancel()
        if own.ended:
            self.background.run(name, partial((self.work_folder.unsent / name).unlink, True))


def _is_empty(path: bytes) -> bool:
    """Looks as the worker, so it follows no link that the job has put in the folder's place."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    try:
        with os.scandir(descriptor) as entries:
            return next(entries, None) is None
    finally:
        os.close(descriptor)
