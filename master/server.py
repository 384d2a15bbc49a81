"""The master's one loop: drain a batch, decide, commit once, then send."""

import getpass
import logging
import re
import resource
import socket
import sqlite3
import time
from collections.abc import Callable
from pathlib import Path
from typing import get_args

import msgspec

from gpuyard.master.core import apps, clock, recovery, scheduler
from gpuyard.master.core.config import Config, Queue, queues_of
from gpuyard.master.core.state import Cluster
from gpuyard.master.desk import Desk
from gpuyard.master.feed import Feed
from gpuyard.master.files import Files
from gpuyard.master.fleet import Fleet
from gpuyard.master.keyring import Keyring
from gpuyard.master.outbox import REVOKED, Call, Outbox
from gpuyard.master.store import Store, StoreError
from gpuyard.master.watches import Watches
from gpuyard.master.web.launcher import Launcher
from gpuyard.model import keys
from gpuyard.model.errors import Forbidden, GpuyardError
from gpuyard.model.settings import Settings
from gpuyard.model.states import Role
from gpuyard.wire import control, home
from gpuyard.wire import requests as rq
from gpuyard.wire.address import EVERYWHERE, Address, format_url, is_loopback
from gpuyard.wire.codec import MAX_MESSAGE_BYTES, Decoder, Malformed
from gpuyard.wire.listener import Listener, Peer
from gpuyard.wire.loop import Loop

log = logging.getLogger(__name__)

TICK_S = 0.5
MAX_STEP_S = 2.0
"""The most that the core's clock moves at once. A stalled master must not blame its workers."""

_FROM_WORKER = frozenset(get_args(control.FromWorker))
_ADMIN_ONLY = {
    rq.CreateToken,
    rq.ListTokens,
    rq.RevokeToken,
    rq.ListAudit,
    rq.ReloadQueues,
    rq.Drain,
    rq.Resume,
}
_FROM_USER = frozenset(get_args(rq.Request)) - _ADMIN_ONLY - {rq.GetFile}
MAY_SEND = {
    Role.ADMIN: _FROM_WORKER | frozenset(get_args(rq.Request)),
    Role.USER: _FROM_USER,
    Role.CONTAINER: _FROM_USER,
    Role.WORKER: _FROM_WORKER | {rq.Hello, rq.GetFile},
}

_decode = Decoder[rq.Request | control.FromWorker](rq.Request | control.FromWorker)


class Master:
    def __init__(
        self,
        loop: Loop,
        address: Address,
        folder: Path,
        read_settings: Callable[[], Settings],
        web: Address,
    ) -> None:
        settings = read_settings()
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)  # each peer costs a descriptor
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 20), most))
        self._loop, self._config = loop, Config.of(settings)
        queues = queues_of(settings)
        self._store = Store(folder)
        self._files = Files(folder / "files", settings[keys.MAX_FILE_SIZE])
        self._outbox = Outbox()
        self._stepped_at = time.monotonic()
        self._load_keys()
        self._wire = Listener(
            loop,
            address,
            self._keyring.server,
            self._admits,
            self._receive,
            MAX_MESSAGE_BYTES,
            handshake_s=30,
        )
        bound = self._wire.address
        self.url = format_url(Address(address.host, bound.port).as_seen_from_outside())
        self._web = Launcher(loop, settings)
        self.web_url = self._web.listen(web)
        self._web.serve(format_url(bound.as_seen_from_here()), self._keyring.server.public)
        spark, local = self._config.spark is not None, is_loopback(bound.host)
        info = rq.ClusterInfo(self.url, Role.ADMIN, None, local, spark, self.web_url)
        parts = self._store, self._keyring, self._files, self._outbox
        self._desk = Desk(*parts, info, lambda: queues_of(read_settings()))
        self._recover(queues)
        self._save_local_identity(bound.host == EVERYWHERE)
        self._tick()

    def _load_keys(self) -> None:
        try:
            self._keyring = Keyring(self._store.secret(), self._store.tokens())
        except (sqlite3.Error, msgspec.DecodeError) as error:
            raise self._store.damaged(error) from None

    def _recover(self, queues: dict[str, Queue]) -> None:
        """Builds all that is in memory from what is on disk. Workers then register again."""
        store = self._store
        try:
            self._cluster = cluster = Cluster(self._config, queues, time.time())
            recovery.recover(cluster, store.load())
        except (sqlite3.Error, msgspec.DecodeError) as error:
            raise store.damaged(error) from None
        for app in cluster.apps.values():
            if app.containers:
                self._keyring.app_token(app.id, app.record.user)
        desk, shared = self._desk, (cluster, self._keyring, self._outbox, self._wire)
        desk.cluster, desk.fleet, desk.watches = cluster, Fleet(*shared), Watches(*shared)
        desk.feed = Feed(cluster, store, self._keyring, self._outbox)
        desk.unsaved_keys.clear()

    def _save_local_identity(self, on_loopback_too: bool) -> None:
        now, keyring = time.time(), self._keyring
        admin = keyring.local_token(Role.ADMIN, _unix_login(), now).reveal()
        worker = keyring.local_token(Role.WORKER, None, now).reveal()
        self._store.save(self._cluster.take_effects(), keyring.take_changes())
        here = socket.gethostname() if on_loopback_too else None
        home.save_local(home.Saved(home.FORMAT, self.url, admin, worker, here))

    def serve(self) -> None:
        while self._loop.running:
            self._loop.step()
            self._settle()

    def reload_queues(self) -> None:
        try:
            apps.set_queues(self._cluster, "SIGHUP", self._desk.read_queues())
        except GpuyardError as error:
            log.error("the queues stay as they were: %s", error)

    def close(self) -> None:
        self._web.close()
        self._wire.close(linger_s=0.5)
        self._store.close()

    def _admits(self, key: str) -> bool:
        return self._keyring.identify(key) is not None

    def _set_clock(self) -> None:
        before, self._stepped_at = self._stepped_at, time.monotonic()
        self._cluster.now += min(self._stepped_at - before, MAX_STEP_S)
        self._cluster.wall = time.time()

    def _tick(self) -> None:
        self._set_clock()
        self._desk.fleet.tick()
        self._desk.watches.tick()
        self._desk.feed.tick()
        self._store.scrub()
        self._loop.later(TICK_S, self._tick)

    def _receive(self, peer: Peer, frames: list[memoryview]) -> None:
        self._set_clock()
        try:
            ref, message = _decode(frames[0])
        except Malformed as error:
            self._outbox.reply(peer, error.ref, rq.Refusal.of(error))
            return
        who = self._keyring.identify(peer.key)
        if who is None:
            self._outbox.reply(peer, ref, REVOKED)
            return
        try:
            if type(message) not in MAY_SEND[who.role]:
                needed = next(r for r in reversed(Role) if type(message) in MAY_SEND[r])
                raise Forbidden(_forbidden(who.role, needed))
            if isinstance(message, control.FromWorker):
                self._desk.fleet.handle(Call(peer, ref, who), message)
            else:
                self._desk.handle(Call(peer, ref, who), message)
        except GpuyardError as error:
            self._outbox.reply(peer, ref, rq.Refusal.of(error))

    def _settle(self) -> None:
        """Sending can itself be news, when a worker turns out to be gone. Hence the loop."""
        again = True
        while again:
            cluster = self._cluster
            clock.advance(cluster)
            scheduler.schedule(cluster)
            effects = cluster.take_effects()
            try:
                self._store.save(effects, self._keyring.take_changes())
            except StoreError as error:
                log.error("%s; going back to what is on disk", error)
                self._outbox.break_promises(error)
                self._desk.watches.release(lambda _: True)  # so that drivers attach again at once
                self._keyring.tokens = self._store.tokens()
                self._recover(cluster.queues)
                self._cluster.take_effects()
                break
            for note in effects.notes:
                log.info("%s", note.text)
            for entry in effects.audit:
                log.info("%s: %s %s %r", entry.user, entry.action, entry.app or "", entry.detail)
            self._desk.fleet.dispatch(effects.orders)
            self._desk.saved(effects)
            again = bool(cluster.effects.apps)
        self._outbox.flush(self._wire)


def _forbidden(has: Role, needed: Role) -> str:
    wanted = {
        Role.ADMIN: "an admin's token",
        Role.WORKER: "a worker's token (`gpuyard token create --worker`)",
    }.get(needed, "a user's token (`gpuyard token create --user NAME`)")
    return f"that takes {wanted}, and this token's role is {has}"


def _unix_login() -> str:
    try:
        name = getpass.getuser()
    except (KeyError, OSError):  # a uid with no entry, as containers often have
        name = "admin"
    return re.sub(r"^\W|[^\w.@+-]", "_", name, flags=re.ASCII)[:128]
