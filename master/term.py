"""A master while it leads: drain a batch, decide, commit once, then send."""

import gc
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from gpuyard.master import roles
from gpuyard.master.core import apps, clock, recovery, scheduler
from gpuyard.master.core.config import Config, Queue, queues_of
from gpuyard.master.core.state import Cluster
from gpuyard.master.desk import Desk
from gpuyard.master.feed import Feed
from gpuyard.master.fleet import Fleet
from gpuyard.master.keyring import Keyring
from gpuyard.master.outbox import REVOKED, Call, Outbox
from gpuyard.master.storage import retention
from gpuyard.master.storage.database import StoreError
from gpuyard.master.storage.files import Files
from gpuyard.master.storage.store import Store
from gpuyard.master.watches import Watches
from gpuyard.model import keys
from gpuyard.model.errors import GpuyardError, NotLeading
from gpuyard.model.settings import Settings
from gpuyard.wire import control
from gpuyard.wire import requests as rq
from gpuyard.wire.codec import Decoder, Malformed
from gpuyard.wire.listener import Listener, Peer

log = logging.getLogger(__name__)

MAX_STEP_S = 2.0
"""The most that the core's clock moves at once. A stalled master must not blame its workers."""
MAX_BUGS_IN_A_ROW = 3
_FAILED = "the master failed ({!r}); its log has more"

_decode = Decoder[rq.Request | control.FromWorker](rq.Request | control.FromWorker)


class Term:
    def __init__(
        self,
        store: Store,
        keyring: Keyring,
        wire: Listener,
        settings: Settings,
        read_settings: Callable[[], Settings],
        info: Callable[[], rq.ClusterInfo],
    ) -> None:
        self._store, self._keyring, self._wire, self._info = store, keyring, wire, info
        self._settings, self._read_settings = settings, read_settings
        self._files = Files(store.db.shelf, settings[keys.MAX_FILE_SIZE])
        self._rate = roles.SubmitRate(settings[keys.SUBMITS_PER_MINUTE])
        self._outbox = Outbox()
        self._bugs, self._abandoned = 0, False
        self._recover(self._queues_or(queues_of(settings)))

    def _queues_or(self, before: dict[str, Queue]) -> dict[str, Queue]:
        try:
            return queues_of(self._read_settings())
        except GpuyardError as error:
            log.error("the queues stay as they were: %s", error)
            return before

    def _recover(self, queues: dict[str, Queue]) -> None:
        """Builds all that is in memory from what is on disk. Workers then register again."""
        store, keyring, outbox = self._store, self._keyring, self._outbox
        self.cluster = cluster = Cluster(Config.of(self._settings), queues, time.time())
        keyring.reset(store.tokens())
        try:
            gc.disable()  # all that is made here is to stay
            recovery.recover(cluster, store.load())
        finally:
            gc.enable()
        for app in cluster.apps.values():
            if app.containers:
                keyring.app_token(app.record)
        shared = cluster, keyring, outbox, self._wire
        self._desk = Desk(
            *(cluster, store, keyring, self._files, outbox),
            *(Fleet(*shared), Watches(*shared), Feed(cluster, store, keyring, outbox)),
            *(self._info, lambda: queues_of(self._read_settings()), self._rate),
        )
        self._sweep: Iterator[None] = iter(())
        self._sweep_at = 0.0
        self._stepped_at = time.monotonic()

    def reload_queues(self) -> None:
        apps.set_queues(self.cluster, "SIGHUP", self._queues_or(self.cluster.queues))

    def _set_clock(self) -> None:
        before, self._stepped_at = self._stepped_at, time.monotonic()
        self.cluster.now += min(self._stepped_at - before, MAX_STEP_S)
        self.cluster.wall = time.time()

    def tick(self) -> None:
        self._set_clock()
        self._desk.fleet.tick()
        self._desk.watches.tick()
        self._desk.feed.tick()
        self._store.scrub()
        if self._abandoned:  # the cluster that was in memory before a failed save
            self._abandoned = False
            gc.collect()
        try:
            if next(self._sweep, "done") and self.cluster.now >= self._sweep_at:
                self._sweep_at = self.cluster.now + self._settings[keys.SWEEP_INTERVAL]
                self._sweep = retention.sweep(
                    self.cluster, self._store, self._files, self._settings
                )
        except StoreError as error:
            log.error("cannot clean up: %s", error)

    def receive(self, peer: Peer, frames: list[memoryview]) -> None:
        self._set_clock()
        ref, message = 0, None
        try:
            ref, message = _decode(frames[0])
            if (who := self._keyring.identify(peer.key)) is None:
                self._outbox.reply(peer, ref, REVOKED)
                return
            roles.check(who.role, message)
            if isinstance(message, control.FromWorker):
                self._desk.fleet.handle(Call(peer, ref, who), message)
            else:
                self._desk.handle(Call(peer, ref, who), message)
        except GpuyardError as error:
            ref = error.ref if isinstance(error, Malformed) else ref
            self._outbox.reply(peer, ref, rq.Refusal.of(error))
        except Exception as error:  # our bug, and nobody's message may stop the master
            refusal = rq.Refusal(_FAILED.format(error))
            self._outbox.reply(
                peer, ref, control.Resync() if isinstance(message, control.FromWorker) else refusal
            )
            self._start_over(error)

    def settle(self) -> None:
        try:
            while self._commit():
                pass
            self._bugs = 0
        except NotLeading:
            return
        except Exception as error:
            self._bugs += not isinstance(error, StoreError)
            if self._bugs > MAX_BUGS_IN_A_ROW:
                raise
            self._start_over(error)
        self._outbox.flush(self._wire)

    def _commit(self) -> bool:
        """Sending can itself be news, when a worker turns out to be gone. True if it was."""
        cluster = self.cluster
        clock.advance(cluster)
        scheduler.schedule(cluster)
        effects = cluster.take_effects()
        self._store.save(effects, self._keyring.take_changes())
        self._outbox.kept_promises()
        self._desk.fleet.dispatch(effects.orders)
        self._desk.saved(effects)
        if log.isEnabledFor(logging.INFO):
            for note in effects.notes:
                log.info("%s", note.text)
            for entry in effects.audit:
                log.info("%s: %s %s %r", entry.user, entry.action, entry.app or "", entry.detail)
        return bool(cluster.effects.apps)

    def _start_over(self, error: Exception) -> None:
        ours = not isinstance(error, GpuyardError)
        log.error("%s; going back to what is on disk", error, exc_info=ours)
        why = _FAILED.format(error) if ours else str(error)
        self._outbox.break_promises(GpuyardError(why))
        self._desk.watches.release(lambda _: True)  # so that drivers attach again at once
        self._desk.fleet.dismiss()
        before = self._desk
        with suppress(
            NotLeading
        ):  # then this term is over, and nothing more of it is saved or sent
            self._recover(self.cluster.queues)
        before.cluster = self.cluster  # answers that are held must show what is on disk
        self.cluster.take_effects()
        self._abandoned = True
