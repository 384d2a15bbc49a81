"""The master's side of its connections to clients: whose application is whose, and each answer."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import assert_never

from msgspec.structs import replace

from gpuyard.master import cluster_views
from gpuyard.master.app_views import AppViews, container_view
from gpuyard.master.core import apps
from gpuyard.master.core.config import Queue
from gpuyard.master.core.records import AppRecord
from gpuyard.master.core.state import App, Cluster, Effects
from gpuyard.master.files import Files
from gpuyard.master.fleet import Fleet
from gpuyard.master.keyring import Keyring
from gpuyard.master.outbox import REVOKED, Answer, Call, Outbox
from gpuyard.master.store import Store
from gpuyard.master.watches import Watches
from gpuyard.model.devices import Devices
from gpuyard.model.errors import GpuyardError
from gpuyard.model.spec import DRIVER
from gpuyard.model.states import Role
from gpuyard.wire import requests as rq


@dataclass
class Desk:
    store: Store
    keyring: Keyring
    files: Files
    outbox: Outbox
    info: rq.ClusterInfo
    read_queues: Callable[[], dict[str, Queue]]
    cluster: Cluster = field(init=False)  # these three are made anew when a save fails
    fleet: Fleet = field(init=False)
    watches: Watches = field(init=False)
    unsaved_keys: dict[tuple[str, str], int] = field(default_factory=dict)

    def handle(self, call: Call, request: rq.Request) -> None:
        if isinstance(request, rq.Change):
            self.outbox.reply(call.peer, call.ref, self._change(call, request), promises=True)
        elif (answer := self._query(call, request)) is not None:
            self.outbox.reply(call.peer, call.ref, answer)

    def saved(self, effects: Effects) -> None:
        self.unsaved_keys.clear()
        self.watches.saved(effects)
        for app in effects.apps.values():
            if app.record.state.ended:
                self.keyring.drop_app_token(app.id)

    def _change(self, call: Call, request: rq.Change) -> Answer:
        cluster, who = self.cluster, call.who
        match request:
            case rq.Submit():
                return partial(self._status, self._submit(call, request))
            case rq.Retract(key):
                app_id = self._submitted(who.user, key)
                if app := cluster.apps.get(app_id or 0):
                    apps.kill(cluster, app, who.user)
                return partial(self._status, app_id) if app_id else rq.Ping()
            case rq.CreateToken(key, role, user):
                new = key not in self.keyring.tokens
                token = self.keyring.add(key, role, user, cluster.wall)
                if new:
                    cluster.audit(
                        who.user, "token create", None, f"{token.id}: {role} {user or ''}"
                    )
                return rq.Tokens([token])
            case rq.RevokeToken(which):
                revoked = self.keyring.revoke(which, cluster.wall)
                cluster.audit(who.user, "token revoke", None, ", ".join(t.id for t in revoked))
                self.fleet.evict_revoked(REVOKED)
                self.watches.tick()
                return rq.Tokens(revoked)
            case rq.ReloadQueues():
                apps.set_queues(cluster, who.user, self.read_queues())
                return lambda: rq.Queues(cluster_views.queues(self.cluster))
            case _:
                killing = isinstance(request, rq.Kill)
                if app := self._own(call, request.app, "kill it" if killing else "change it"):
                    self._steer(call, app, request)
                return partial(self._status, request.app, getattr(request, "index", None))

    def _query(self, call: Call, request: rq.Query) -> Answer | None:
        match request:
            case rq.Hello():
                return replace(self.info, role=call.who.role, user=call.who.user or None)
            case rq.GetApp():
                return self._watch(call, request)
            case rq.Why(app_id, index):
                return lambda: rq.Explanation(self._views().why(self._record(app_id), index))
            case rq.ListApps(ended, after):
                rows = partial(self.store.apps, ended, after, rq.PAGE_ROWS)
                return lambda: rq.Apps(list(map(self._views().summary, rows())))
            case rq.ListElements(app_id, start, state):
                return lambda: rq.Apps(
                    self._views().elements(self._record(app_id), start, rq.PAGE_ROWS, state)
                )
            case rq.ListContainers(app_id, after, index):
                self._own(call, app_id, "read its logs")
                found = partial(self.store.containers, app_id, after, rq.PAGE_ROWS, index)
                return lambda: rq.Containers(list(map(container_view, found())))
            case rq.GetDriverSetup(app_id):
                return self._driver_setup(call, app_id)
            case rq.ListWorkers():
                return lambda: rq.Workers(cluster_views.workers(self.cluster))
            case rq.ListGpus():
                return lambda: rq.Gpus(cluster_views.gpus(self.cluster))
            case rq.ListQueues():
                return lambda: rq.Queues(cluster_views.queues(self.cluster))
            case rq.GetUsage(since, until):
                return lambda: rq.Usages(
                    cluster_views.usage(self.cluster, self.store, since, until)
                )
            case rq.ReadLog():
                return self._read_log(call, request)
            case rq.PutFile():
                return self.files.put(call.who.user, request)
            case rq.GetFile(app_id, digest, offset):
                app = self.cluster.apps.get(app_id)
                if not app or all(file.digest != digest for file in app.spec.files()):
                    raise GpuyardError(f"no running application {app_id} has that file")
                return rq.FileData(self.files.read(app.record.user, digest, offset))
            case rq.ListTokens():
                return rq.Tokens(sorted(self.keyring.tokens.values(), key=lambda t: t.created_at))
            case rq.ListAudit(limit):
                return lambda: rq.Audit(self.store.audit(limit))
            case _:
                assert_never(request)

    def _submit(self, call: Call, request: rq.Submit) -> int:
        who, spec = call.who, request.spec
        key = who.user, request.key
        app_id = self._submitted(*key)
        if app_id is None:
            self.files.require(who.user, spec.files())
            after = [self._record(other) for other in sorted(set(spec.after))]
            app = apps.submit(self.cluster, *key, spec, who.role is Role.ADMIN, who.app, after)
            app_id = self.unsaved_keys[key] = app.id
        self.watches.attach(call, self.cluster.apps.get(app_id))
        return app_id

    def _submitted(self, user: str, key: str) -> int | None:
        return self.unsaved_keys.get((user, key)) or self.store.submitted(user, key)

    def _steer(self, call: Call, app: App, request: rq.Steering) -> None:
        cluster, who = self.cluster, call.who
        match request:
            case rq.Kill(_, grace_s, index):
                apps.kill(cluster, app, who.user, grace_s, index)
            case rq.Finish(_, exit_code, reason):
                apps.finish(cluster, app, exit_code, reason)
            case rq.SetPriority(_, priority):
                apps.set_priority(cluster, app, who.user, who.role is Role.ADMIN, priority)
            case rq.SetGroup(_, group):
                self.files.require(
                    app.record.user, list(group.program.files if group.program else ())
                )
                apps.set_group(cluster, app, group)
            case rq.Resize(_, name, count, release):
                apps.resize(
                    cluster, app, name, count, set(app.containers if release == "all" else release)
                )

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
                f"only its owner or an admin may {verb}"
            )
        return self.cluster.apps.get(app_id)

    def _views(self) -> AppViews:
        return AppViews(self.cluster, self.store)

    def _status(self, app_id: int, index: int | None = None, brief: bool = True) -> rq.AppStatus:
        return rq.AppStatus(self._views().status(self._record(app_id), index, brief))

    def _watch(self, call: Call, request: rq.GetApp) -> Answer | None:
        record = self._record(request.app)
        if request.attach:
            self.watches.attach(call, self._own(call, request.app, "be its driver"))
        answer = partial(self._status, request.app, request.index, request.brief)
        if request.wait_s and record.version == request.seen and not record.state.ended:
            self.watches.hold(call, request.app, request.wait_s, answer)
            return None
        return answer

    def _driver_setup(self, call: Call, app_id: int) -> rq.DriverSetup:
        app = self._own(call, app_id, "read its environment")
        if app is None or app.record.verdict:
            verdict = self._record(app_id).verdict
            raise GpuyardError(f"application {app_id} has ended: {verdict and verdict.reason}")
        devices: Devices = {}
        holder = str(app_id)
        for container in app.groups[DRIVER].live.values() if DRIVER in app.groups else ():
            holder = container.id
            if container.worker is not None:
                devices = container.allocation.among(self.cluster.nodes[container.worker].devices)
            elif app.spec.attachment:
                devices = container.allocation.among(app.spec.attachment.found)
        return rq.DriverSetup(app.spec, devices, self.keyring.tag(holder))

    def _read_log(self, call: Call, request: rq.ReadLog) -> Answer | None:
        app_id, serial = map(int, request.container.split("-"))
        self._own(call, app_id, "read its logs")
        container = self.cluster.container(request.container) or self.store.container(
            app_id, serial
        )
        if container is None or container.worker is None:
            return rq.LogData((b"", b""), (0, 0), caught_up=True, ended=True)
        self.fleet.read_log(call, replace(request, container=container.id), container.worker)
        return None
