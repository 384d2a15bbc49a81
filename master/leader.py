"""A master while it leads: drain a batch, decide, commit once, then send.

When a commit fails, the master goes back to what is on disk and becomes read-only. It then answers
questions, relays logs and renews leases, but decides nothing until a trial write succeeds.
"""

import gc
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import suppress

from gpuyard.model import keys
from gpuyard.model.errors import GpuyardError, NotLeading, Unavailable
from gpuyard.model.settings import Settings
from gpuyard.wire.codec import Decoder, Malformed
from gpuyard.wire.listener import Listener, Peer
from gpuyard.wire.messages import control, replies, requests
from gpuyard.wire.messages.refusal import Refusal

from .api.change_feed import ChangeFeed
from .api.client_requests import ClientRequests
from .api.outbox import REVOKED, Call, Outbox
from .api.relays import Relays
from .api.watches import Watches
from .api.worker_connections import WorkerConnections
from .auth import roles
from .auth.keyring import Keyring
from .auth.submit_rate import SubmitRate
from .core.config import Config, Queue, queues_of
from .core.events import apps, recovery, timeouts
from .core.scheduling import scheduler
from .core.state import Cluster, Effects
from .steady_clock import SteadyClock
from .storage import retention
from .storage.database import StoreError
from .storage.files import Files
from .storage.store import Store

log = logging.getLogger(__name__)

SAVE_CLOCK_S = 60.0
"""A cluster with work saves its clock this often, even when nothing else changes."""
LEAST_PAUSE_S, FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.1, 0.5, 30.0
"""Between trial writes to a store that has failed."""
MAX_BUGS_IN_A_ROW = 3
_FAILED = "the master failed ({!r}); its log has more"

_decode = Decoder[requests.Request | control.FromWorker](requests.Request | control.FromWorker)


class Leader:
    def __init__(
        self,
        store: Store,
        keyring: Keyring,
        wire: Listener,
        settings: Settings,
        read_settings: Callable[[], Settings],
        info: Callable[[], replies.ClusterInfo],
    ) -> None:
        self._store, self._keyring, self._wire, self._info = store, keyring, wire, info
        self._settings, self._read_settings = settings, read_settings
        self._files = Files(store.db.blobs, settings[keys.MAX_FILE_SIZE])
        self._rate = SubmitRate(settings[keys.SUBMITS_PER_MINUTE])
        self._outbox = Outbox()
        self._relays = Relays(self._outbox)
        self._clock = SteadyClock(store.clock())
        self._bugs, self._abandoned = 0, False
        self._saved_at = self._tried_at = self._retry_at = self._clock.now
        self._pause_s, self._writable_since, self._relapsed = FIRST_PAUSE_S, -math.inf, False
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
        self.cluster = cluster = Cluster(Config.of(self._settings), queues, self._clock.wall)
        cluster.now = self._clock.now
        keyring.reset(store.tokens())
        try:
            gc.disable()  # all that is made here is to stay
            recovery.recover(cluster, store.load())
        finally:
            gc.enable()
        for app in cluster.apps.values():
            if app.containers:
                keyring.app_token(app.record)
        self._workers = WorkerConnections(cluster, keyring, outbox, self._wire, self._relays)
        self._watches = Watches(cluster, keyring, outbox, self._wire)
        self._feed = ChangeFeed(cluster, store, keyring, outbox)
        self._clients = ClientRequests(
            cluster=cluster,
            store=store,
            keyring=keyring,
            files=self._files,
            outbox=outbox,
            workers=self._workers,
            watches=self._watches,
            feed=self._feed,
            info=self._info,
            read_queues=lambda: queues_of(self._read_settings()),
            rate=self._rate,
        )
        self._sweep: Iterator[None] = iter(())
        self._sweep_at = 0.0
        self._clock.step()  # However long that took, the workers are not to blame.

    def reload_queues(self) -> None:
        apps.set_queues(self.cluster, "SIGHUP", self._queues_or(self.cluster.queues))

    def _set_clock(self) -> None:
        self._clock.step()
        self.cluster.now, self.cluster.wall = self._clock.now, self._clock.wall

    def tick(self) -> None:
        self._set_clock()
        if self.cluster.read_only and self.cluster.now >= self._retry_at:
            self._try_writing()
        self._workers.tick()
        self._watches.tick()
        self._feed.tick()
        if self._abandoned:  # the cluster that was in memory before a failed save
            self._abandoned = False
            gc.collect()
        if not self.cluster.read_only:
            self._clean_up()

    def _clean_up(self) -> None:
        self._store.scrub()
        try:
            if next(self._sweep, "done") and self.cluster.now >= self._sweep_at:
                self._sweep_at = self.cluster.now + self._settings[keys.SWEEP_INTERVAL]
                self._sweep = retention.sweep(
                    self.cluster,
                    self._store,
                    self._files,
                    self._settings,
                    self._clock.believed_wall,
                )
        except (StoreError, OSError) as error:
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
            if isinstance(message, requests.Change) and self._worth_trying_now():
                self._try_writing()  # Whoever has just made room need not sit out the pause.
            if isinstance(message, control.FromWorker):
                self._workers.handle(Call(peer, ref, who), message)
            else:
                self._clients.handle(Call(peer, ref, who), message)
        except GpuyardError as error:
            ref = error.ref if isinstance(error, Malformed) else ref
            self._outbox.reply(peer, ref, Refusal.of(error))
        except Exception as error:  # our bug, and nobody's message may stop the master
            refusal = Refusal(_FAILED.format(error))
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
        if cluster.read_only:
            cluster.take_effects()
            self._workers.dispatch(Effects())
            return False
        timeouts.advance(cluster)
        scheduler.schedule(cluster)
        effects = cluster.take_effects()
        tokens = self._keyring.take_changes()
        clock_is_due = cluster.apps and cluster.now > self._saved_at + SAVE_CLOCK_S
        if effects.must_be_saved or tokens or clock_is_due:
            self._store.save(effects, tokens, self._clock.reading())
            self._saved_at = cluster.now
        self._outbox.kept_promises()
        self._workers.dispatch(effects)
        self._after_commit(effects)
        if log.isEnabledFor(logging.INFO):
            for note in effects.notes:
                log.info("%s", note.text)
            for entry in effects.audit:
                log.info("%s: %s %s %r", entry.user, entry.action, entry.app or "", entry.detail)
        return bool(cluster.effects.apps)

    def _after_commit(self, effects: Effects) -> None:
        self._clients.unsaved_keys.clear()
        self._watches.saved(effects)
        self._feed.saved(effects)
        for app in effects.apps.values():
            if app.record.state.ended:
                self._keyring.drop_app_token(app.id)
                # An application and its groups refer to each other. Break that cycle, so that the
                # memory is freed without garbage collection.
                app.groups = {}

    def _start_over(self, error: Exception) -> None:
        ours = not isinstance(error, GpuyardError)
        log.error("%s; going back to what is on disk", error, exc_info=ours)
        if not isinstance(error, StoreError):
            self._outbox.break_promises(GpuyardError(_FAILED.format(error) if ours else str(error)))
            self._reload()
            return
        why = f"{error}. Until it can, nothing starts or changes, and running work goes on"
        self._outbox.break_promises(Unavailable(why))
        self._reload()
        self.cluster.read_only = why
        # A store that takes the trial write and then fails again must not cost a reload each time.
        self._relapsed = self.cluster.now < self._writable_since + LONGEST_PAUSE_S
        if not self._relapsed:
            self._pause_s = FIRST_PAUSE_S
        self._pause()

    def _pause(self) -> None:
        self._retry_at = self.cluster.now + self._pause_s
        self._pause_s = min(2 * self._pause_s, LONGEST_PAUSE_S)

    def _worth_trying_now(self) -> bool:
        rested = self.cluster.now >= self._tried_at + LEAST_PAUSE_S
        return bool(self.cluster.read_only) and rested and not self._relapsed

    def _try_writing(self) -> None:
        self._tried_at = self.cluster.now
        try:
            self._store.try_writing()
        except StoreError:
            if self.cluster.now >= self._retry_at:
                self._pause()
            return
        log.warning("the master can save again")
        self._writable_since = self.cluster.now
        self._reload()  # so that every deadline starts afresh, and every worker reports again

    def _reload(self) -> None:
        old_clients, old_feed = self._clients, self._feed
        self._watches.release(lambda _: True)  # so that drivers attach again at once
        self._workers.dismiss()
        with suppress(NotLeading):  # then this term is over, and nothing more is saved or sent
            self._recover(self.cluster.queues)
        old_clients.cluster = self.cluster  # answers that are held must show what is on disk
        self._feed.take_over(old_feed)
        self._abandoned = True
