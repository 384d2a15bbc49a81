"""The master's side of its connections to clients: who may ask what, and each answer."""

from dataclasses import dataclass
from functools import partial
from typing import assert_never

from msgspec.structs import replace

from gpuyard.master import views
from gpuyard.master.core import apps
from gpuyard.master.core.records import AppRecord
from gpuyard.master.core.state import App, Cluster, Effects
from gpuyard.master.files import Files
from gpuyard.master.fleet import Fleet
from gpuyard.master.keyring import Keyring
from gpuyard.master.outbox import Answer, Call, Outbox
from gpuyard.master.store import Store
from gpuyard.model.devices import Devices
from gpuyard.model.errors import Denied, GpuyardError
from gpuyard.model.spec import DRIVER
from gpuyard.model.states import Role
from gpuyard.wire import requests as rq
from gpuyard.wire.listener import Listener, Peer, Sent

REVOKED = rq.Refusal.of(
    Denied("the token was revoked, or its application has ended; ask an admin for a new one")
)


@dataclass
class _Watch:
    call: Call
    deadline: float


@dataclass
class Desk:
    cluster: Cluster
    store: Store
    keyring: Keyring
    files: Files
    fleet: Fleet
    outbox: Outbox
    wire: Listener
    info: rq.ClusterInfo

    def __post_init__(self) -> None:
        self._watches: dict[int, list[_Watch]] = {}
        self._drivers: dict[int, Peer] = {}  # the connection that keeps a client-mode app alive
        self._unsaved_keys: dict[tuple[str, str], int] = {}

    def handle(self, call: Call, request: rq.Request) -> None:
        if (answer := self._answer(call, request)) is not None:
            self.outbox.reply(call.peer, call.ref, answer)

    def _answer(self, call: Call, request: rq.Request) -> Answer | None:
        cluster, who = self.cluster, call.who
        match request:
            case rq.Hello():
                return replace(self.info, role=who.role, user=who.user or None)
            case rq.Submit():
                return partial(self._status, self._submit(call, request))
            case rq.GetApp():
                return self._watch(call, request)
            case rq.GetDriverSetup(app_id):
                return self._driver_setup(call, app_id)
            case rq.ListApps(ended, after):
                return lambda: rq.Apps(
                    views.summaries(cluster, self.store.apps(ended, after, rq.PAGE_ROWS))
                )
            case rq.Kill() | rq.Finish() | rq.SetGroup() | rq.Resize():
                verb = "kill" if isinstance(request, rq.Kill) else "steer"
                if app := self._own(call, request.app, verb):
                    self._steer(call, app, request)
                return partial(self._status, request.app)
            case rq.ListWorkers():
                return lambda: rq.Workers(views.workers(cluster))
            case rq.ListGpus():
                return lambda: rq.Gpus(views.gpus(cluster))
            case rq.ReadLog():
                self._read_log(call, request)
                return None
            case rq.PutFile():
                return self.files.put(who.user, request)
            case rq.GetFile(app_id, digest, offset):
                app = cluster.apps.get(app_id)
                if not app or all(file.digest != digest for file in app.spec.files()):
                    raise GpuyardError(f"no running application {app_id} has that file")
                return rq.FileData(self.files.read(app.record.user, digest, offset))
            case rq.CreateToken(key, role, user):
                new = key not in self.keyring.tokens
                token = self.keyring.add(key, role, user, cluster.wall)
                if new:
                    cluster.audit(
                        who.user, "token create", None, f"{token.id}: {role} {user or ''}"
                    )
                return rq.Tokens([token])
            case rq.ListTokens():
                return rq.Tokens(sorted(self.keyring.tokens.values(), key=lambda t: t.created_at))
            case rq.RevokeToken(which):
                return self._revoke(call, which)
            case rq.ListAudit(limit):
                return lambda: rq.Audit(self.store.audit(limit))
            case _:
                assert_never(request)

    def _submit(self, call: Call, request: rq.Submit) -> int:
        key = call.who.user, request.key
        app_id = self._unsaved_keys.get(key) or self.store.submitted(*key)
        if app_id is None:
            self.files.require(call.who.user, request.spec.files())
            app_id = self._unsaved_keys[key] = apps.submit(self.cluster, *key, request.spec).id
        self._attach(call, self.cluster.apps.get(app_id))
        return app_id

    def _steer(
        self, call: Call, app: App, request: rq.Kill | rq.Finish | rq.SetGroup | rq.Resize
    ) -> None:
        match request:
            case rq.Kill(_, grace_s):
                apps.kill(self.cluster, app, call.who.user, grace_s)
            case rq.Finish(_, exit_code, reason):
                apps.finish(self.cluster, app, exit_code, reason)
            case rq.SetGroup(_, group):
                shipped = group.program.files if group.program else ()
                self.files.require(app.record.user, list(shipped))
                apps.set_group(self.cluster, app, group)
            case rq.Resize(_, name, count, release):
                doomed = set(app.containers if release == "all" else release)
                apps.resize(self.cluster, app, name, count, doomed)

    def _record(self, app_id: int) -> AppRecord:
        app = self.cluster.apps.get(app_id) or self.cluster.effects.apps.get(app_id)
        record = app.record if app else self.store.app(app_id)
        if record is None:
            raise GpuyardError(f"there is no application {app_id}; see `gpuyard apps --all`")
        return record

    def _own(self, call: Call, app_id: int, verb: str) -> App | None:
        """The caller's application, or None if it has ended."""
        owner = self._record(app_id).user
        if call.who.role is not Role.ADMIN and call.who.user != owner:
            raise GpuyardError(
                f"application {app_id} belongs to {owner}, and you are {call.who.user}: "
                f"only its owner or an admin may {verb} it"
            )
        return self.cluster.apps.get(app_id)

    def _status(self, app_id: int) -> rq.AppStatus:
        ended = self.store.ended_containers(app_id)
        return rq.AppStatus(views.app_view(self.cluster, self._record(app_id), ended))

    def _watch(self, call: Call, request: rq.GetApp) -> Answer | None:
        record = self._record(request.app)
        if request.attach:
            self._attach(call, self._own(call, request.app, "steer"))
        if request.wait_s and record.version == request.seen and not record.state.ended:
            watch = _Watch(call, self.cluster.now + request.wait_s)
            self._watches.setdefault(request.app, []).append(watch)
            return None
        return partial(self._status, request.app)

    def _attach(self, call: Call, app: App | None) -> None:
        if app and app.spec.attachment:
            self._drivers[app.id] = call.peer
            apps.attached(self.cluster, app)

    def _driver_setup(self, call: Call, app_id: int) -> rq.DriverSetup:
        app = self._own(call, app_id, "read the environment of")
        if app is None or app.record.verdict:
            verdict = self._record(app_id).verdict
            raise GpuyardError(f"application {app_id} has ended: {verdict and verdict.reason}")
        devices: Devices = {}
        holder = str(app_id)
        for container in app.containers.values():
            if container.group == DRIVER:
                holder = container.id
                if container.worker is not None:
                    devices = container.allocation.among(
                        self.cluster.nodes[container.worker].devices
                    )
                elif app.spec.attachment:
                    devices = container.allocation.among(app.spec.attachment.found)
        return rq.DriverSetup(app.spec, devices, self.keyring.tag(holder))

    def _read_log(self, call: Call, request: rq.ReadLog) -> None:
        app_id, serial = map(int, request.container.split("-"))
        self._own(call, app_id, "read the logs of")
        container = self.cluster.container(request.container) or self.store.container(
            app_id, serial
        )
        if container is None or container.worker is None:
            self.outbox.reply(call.peer, call.ref, rq.LogData((b"", b""), (0, 0), True, True))
        else:
            self.fleet.read_log(call, replace(request, container=container.id), container.worker)

    def _revoke(self, call: Call, which: str) -> rq.Tokens:
        revoked = self.keyring.revoke(which, self.cluster.wall)
        self.cluster.audit(call.who.user, "token revoke", None, ", ".join(t.id for t in revoked))
        self.fleet.evict_revoked(REVOKED)
        for watches in self._watches.values():
            for watch in watches:
                if self.keyring.identify(watch.call.peer.key) is None:
                    watch.deadline = 0
        self.tick()
        return rq.Tokens(revoked)

    def saved(self, effects: Effects) -> None:
        """Tells those who wait for news of an application that there is some."""
        self._unsaved_keys.clear()
        for app in effects.apps.values():
            for watch in self._watches.pop(app.id, ()):
                self._wake(app.id, watch)
            if app.record.state.ended:
                self._drivers.pop(app.id, None)
                self.keyring.drop_app_token(app.id)

    def _wake(self, app_id: int, watch: _Watch) -> None:
        peer = watch.call.peer
        allowed = self.keyring.identify(peer.key)
        self.outbox.reply(
            peer, watch.call.ref, partial(self._status, app_id) if allowed else REVOKED
        )

    def tick(self) -> None:
        now = self.cluster.now
        for app_id, watches in list(self._watches.items()):
            for watch in watches:
                if watch.deadline <= now:
                    self._wake(app_id, watch)
            watches[:] = [watch for watch in watches if watch.deadline > now]
            if not watches:
                del self._watches[app_id]
        # The kernel answers for a driver that is stopped in a debugger or busy in a long C call.
        for app_id, peer in list(self._drivers.items()):
            allowed = self.keyring.identify(peer.key)
            if not allowed or self.wire.send(peer.route, rq.Ping()) is Sent.GONE:
                del self._drivers[app_id]
                if app := self.cluster.apps.get(app_id):
                    apps.detached(self.cluster, app)
