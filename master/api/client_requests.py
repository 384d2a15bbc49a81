"""The master's side of its connections to clients: whose application is whose, and each answer."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import assert_never

from msgspec.structs import replace

from gpuyard.model import features
from gpuyard.model.devices import Devices
from gpuyard.model.errors import BadInput, GpuyardError, NotFound, Unavailable
from gpuyard.model.spec import DRIVER, AppSpec
from gpuyard.model.states import AppState, Role
from gpuyard.model.views import NewApplication
from gpuyard.wire.messages import requests as rq

from ..auth import ownership
from ..auth.keyring import Keyring
from ..auth.submit_rate import SubmitRate
from ..core.config import Queue
from ..core.events import app_masters, apps, drain, services
from ..core.records import AppRecord
from ..core.state import App, Cluster, Effects
from ..storage.files import Files
from ..storage.store import Store
from ..views import cluster_views
from ..views.app_views import AppViews, container_view
from .change_feed import ChangeFeed
from .outbox import REVOKED, Answer, Call, Outbox
from .watches import Watches
from .worker_connections import WorkerConnections


@dataclass
class ClientRequests:
    cluster: Cluster
    store: Store
    keyring: Keyring
    files: Files
    outbox: Outbox
    fleet: WorkerConnections
    watches: Watches
    feed: ChangeFeed
    info: Callable[[], rq.ClusterInfo]
    read_queues: Callable[[], dict[str, Queue]]
    rate: SubmitRate
    unsaved_keys: dict[tuple[str, str], int] = field(default_factory=dict)

    def handle(self, call: Call, request: rq.Request) -> None:
        if isinstance(request, rq.Change):
            self.outbox.reply(call.peer, call.ref, self._change(call, request), promises=True)
        elif (answer := self._query(call, request)) is not None:
            self.outbox.reply(call.peer, call.ref, answer)

    def saved(self, effects: Effects) -> None:
        self.unsaved_keys.clear()
        self.watches.saved(effects)
        self.feed.saved(effects)
        for app in effects.apps.values():
            if app.record.state.ended:
                self.keyring.drop_app_token(app.id)
                app.groups = {}  # its one cycle; see `Master.serve`

    def _change(self, call: Call, request: rq.Change) -> Answer:
        cluster, who = self.cluster, call.who
        if isinstance(request, rq.Submit) and (app_id := self._submitted(who.user, request.key)):
            self.watches.attach(call, cluster.apps.get(app_id))
            return partial(self._submitted_before, app_id, request)
        self._check_writable()
        match request:
            case rq.Submit():
                return partial(
                    self._status, self._submit(call, request), explained=not request.brief
                )
            case rq.ReserveId():
                ownership.check_not_revoked(self.keyring, who, "submit")
                self.rate.charge(who.user, cluster.now)
                new_id = apps.reserve_id(cluster, who.user)
                return rq.Reserved(NewApplication(new_id, cluster_views.capacity(cluster)))
            case rq.Retract(key):
                app_id = self._submitted(who.user, key)
                if app_id and (app := self._own(call, app_id, "kill it")):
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
            case rq.Drain(name, reason, within_s):
                drain.drain(cluster, drain.find(cluster, name), who.user, reason, within_s)
                return partial(self._worker, name)
            case rq.Resume(name, gpus):
                drain.resume(cluster, drain.find(cluster, name), who.user, gpus)
                return partial(self._worker, name)
            case _:
                killing = isinstance(request, rq.Kill)
                if app := self._own(call, request.app, "kill it" if killing else "change it"):
                    self._steer(call, app, request)
                status = partial(self._status, request.app, getattr(request, "index", None))
                if app and isinstance(request, rq.Demand) and request.group.name in app.groups:
                    progress = app.groups[request.group.name].progress
                    return lambda: replace(status(), granted=progress.granted)
                return status

    def _query(self, call: Call, request: rq.Query) -> Answer | None:
        match request:
            case rq.Hello():
                return replace(
                    self.info(),
                    role=call.who.role,
                    user=call.who.user or None,
                    at=self.cluster.wall,
                    features=features.OF_MASTER,
                )
            case rq.GetApp():
                return self._watch(call, request)
            case rq.GetNews():
                return self._news(call, request)
            case rq.GetCapacity():
                return lambda: rq.CapacityReport(cluster_views.capacity(self.cluster))
            case rq.ListServices(name):
                return lambda: rq.Services(self._views().services(name))
            case rq.Why(app_id, index):
                return lambda: rq.Explanation(self._views().why(self._record(app_id), index))
            case rq.ListApps(ended, after):
                rows = partial(self.store.apps, ended, after, rq.PAGE_ROWS)
                return lambda: rq.Apps(list(map(self._views().summary, rows())))
            case rq.ListElements(app_id, start, state):
                return lambda: rq.Apps(
                    self._views().elements(self._record(app_id), start, rq.PAGE_ROWS, state)
                )
            case rq.ListContainers(app_id, after, index, limit):
                self._own(call, app_id, "read its logs")
                found = partial(self.store.containers, app_id, after, limit, index)
                return lambda: rq.Containers(list(map(container_view, found())))
            case rq.GetDriverSetup(app_id):
                return self._driver_setup(call, app_id)
            case rq.ListWorkers(place):
                return lambda: cluster_views.workers(self.cluster, place)
            case rq.ListGpus(place):
                return lambda: cluster_views.gpus(self.cluster, place)
            case rq.ListQueues():
                return lambda: rq.Queues(cluster_views.queues(self.cluster))
            case rq.GetUsage():
                return lambda: cluster_views.usage(self.cluster, self.store, request)
            case rq.ReadLog():
                return self._read_log(call, request)
            case rq.OpenChannel() | rq.WriteChannel() | rq.ReadChannel() | rq.CloseChannel():
                self._talk(call, request)
                return None
            case rq.ReadHistory(worker_name):
                self._relay(call, request, "that history", worker_name)
                return None
            case rq.GetDetails(app_id):
                self._own(call, app_id, "see its command and settings")
                return lambda: rq.Details(self._views().details(app_id))
            case rq.GetOutline(app_id):
                return lambda: rq.Outlined(self._views().outline(self._record(app_id)))
            case rq.GetReasons(app_ids):
                return lambda: rq.Reasons(self._views().reasons(app_ids))
            case rq.GetChanges():
                return self.feed.read(call, request)
            case rq.PutFile():
                return self.files.put(call.who.user, request)
            case rq.GetFile(app_id, digest, offset):
                app = self.cluster.apps.get(app_id)
                if not app or all(file.digest != digest for file in app.files()):
                    raise GpuyardError(f"no running application {app_id} has that file")
                return rq.FileData(self.files.blobs.read(app.record.user, digest, offset))
            case rq.ListTokens():
                return rq.Tokens(sorted(self.keyring.tokens.values(), key=lambda t: t.created_at))
            case rq.ListAudit(limit):
                return lambda: rq.Audit(self.store.audit(limit))
            case _:
                assert_never(request)

    def _check_writable(self) -> None:
        if self.cluster.read_only:
            raise Unavailable(self.cluster.read_only)

    def _relay(self, call: Call, request: rq.Relayed, what: str, worker_name: str) -> None:
        self.fleet.relays.add(call, request, what, worker_name, self.cluster.now)

    def _submit(self, call: Call, request: rq.Submit) -> int:
        who, spec = call.who, request.spec
        key = who.user, request.key
        ownership.check_not_revoked(self.keyring, who, "submit")
        self.rate.charge(who.user, self.cluster.now)
        self.files.require(who.user, spec.files())
        after = [self._record(other) for other in sorted(set(spec.after))]
        self._check_reserved(who.user, request.id)
        admin = who.role is Role.ADMIN
        app = apps.submit(self.cluster, *key, spec, admin, who.app, after, request.id)
        app.record.root, app.record.token = who.root, who.token
        self.unsaved_keys[key] = app.id
        self.watches.attach(call, app)
        return app.id

    def _submitted_before(self, app_id: int, request: rq.Submit) -> rq.AppStatus:
        """A repeated request gets the same application. Another command gets a warning too."""
        view = self._status(app_id, explained=not request.brief).app
        if _work_of(self.store.spec(app_id)) != _work_of(request.spec):
            warning = (
                f"the key {request.key!r} belongs to application {app_id} ({view.name}), which was "
                "submitted with another command, other files or other resources. Nothing new was "
                "submitted; use another key for new work"
            )
            view = replace(view, warnings=[*view.warnings, warning])
        return rq.AppStatus(view)

    def _check_reserved(self, user: str, app_id: int | None) -> None:
        if app_id is not None:
            used = app_id in self.cluster.effects.apps or self.store.app(app_id)
            if used or self.store.reserved_for(app_id) != user:
                raise BadInput(
                    f"the id {app_id} is used, has expired, or is not yours; get another"
                )

    def _submitted(self, user: str, key: str) -> int | None:
        return self.unsaved_keys.get((user, key)) or self.store.submitted(user, key)

    def _steer(self, call: Call, app: App, request: rq.Steering) -> None:
        cluster, who = self.cluster, call.who
        if isinstance(request, rq.SetGroup | rq.StartContainer):
            ownership.check_may_enter(call.who, app.record)
        if isinstance(request, rq.FromAppMaster):
            app_masters.check_attempt(app, request.attempt)
        match request:
            case rq.Announce(_, _, progress, tracking_url):
                app_masters.announce(cluster, app, progress, tracking_url)
            case rq.Demand(_, _, group):
                app_masters.ask(cluster, app, group)
            case rq.StartContainer(_, _, container_id, program):
                self.files.require(app.record.user, list(program.files))
                app_masters.start(cluster, app, container_id, program)
            case rq.StopContainer(_, _, container_id, grace_s):
                app_masters.stop(cluster, app, container_id, grace_s)
            case rq.Conclude(_, _, state, reason):
                app_masters.finish(cluster, app, AppState(state), reason)
            case rq.ResizeService(_, count, key):
                services.resize(cluster, app, count, key)
            case rq.StopService():
                services.stop(cluster, app, who.user)
            case rq.Kill(_, grace_s, index):
                apps.kill(cluster, app, who.user, grace_s, index)
            case rq.Finish(_, exit_code, reason):
                apps.finish(cluster, app, exit_code, reason)
            case rq.Detach():
                apps.detach(cluster, app)
            case rq.SetPriority(_, priority):
                apps.set_priority(cluster, app, who.user, who.role is Role.ADMIN, priority)
            case rq.SetGroup(_, group):
                self.files.require(
                    app.record.user, list(group.program.files if group.program else ())
                )
                if app.record.service:
                    services.update(cluster, app, who.user, group)
                else:
                    apps.set_group(cluster, app, group)
            case rq.Resize(_, name, count, release):
                apps.resize(
                    cluster, app, name, count, set(app.containers if release == "all" else release)
                )

    def _record(self, app_id: int) -> AppRecord:
        app = self.cluster.apps.get(app_id) or self.cluster.effects.apps.get(app_id)
        record = app.record if app else self.store.app(app_id)
        if record is None:
            raise NotFound(f"there is no application {app_id}; see `gpuyard apps --all`")
        return record

    def _own(self, call: Call, app_id: int, verb: str) -> App | None:
        """The caller's application, or None if it has ended."""
        ownership.check_owner(self.keyring, call.who, self._record(app_id), verb)
        return self.cluster.apps.get(app_id)

    def _worker(self, name: str) -> rq.Workers:
        return rq.Workers([cluster_views.worker_view(self.cluster, drain.find(self.cluster, name))])

    def _views(self) -> AppViews:
        return AppViews(self.cluster, self.store)

    def _status(
        self, app_id: int, index: int | None = None, brief: bool = True, explained: bool = True
    ) -> rq.AppStatus:
        return rq.AppStatus(self._views().status(self._record(app_id), index, brief, explained))

    def _watch(self, call: Call, request: rq.GetApp) -> Answer | None:
        record = self._record(request.app)
        if request.attach:
            self.watches.attach(call, self._own(call, request.app, "be its driver"))
        answer = partial(self._status, request.app, request.index, request.brief)
        if request.wait_s and record.version == request.seen and not record.state.ended:
            self.watches.hold(call, request.app, request.wait_s, answer)
            return None
        return answer

    def _news(self, call: Call, request: rq.GetNews) -> Answer | None:
        def answer() -> rq.News:
            record = self._record(request.app)
            changed = self.store.news(record.id, request.seen, rq.PAGE_ROWS)
            seen = changed[-1].news if len(changed) == rq.PAGE_ROWS else record.version
            over = self._views().status(record, None, brief=True).over if record.verdict else None
            return rq.News(list(map(container_view, changed)), seen or 0, over)

        app = self._own(call, request.app, "be its application master")
        if app and request.wait_s and app.record.version == request.seen and not app.record.verdict:
            self.watches.hold(call, app.id, request.wait_s, answer)
            return None
        return answer

    def _driver_setup(self, call: Call, app_id: int) -> rq.DriverSetup:
        app = self._own(call, app_id, "read its environment")
        if app is None or app.record.verdict:
            verdict = self._record(app_id).verdict
            raise GpuyardError(f"application {app_id} has ended: {verdict and verdict.reason}")
        ownership.check_may_enter(call.who, app.record)
        devices: Devices = {}
        holder = str(app_id)
        for container in app.groups[DRIVER].live.values() if DRIVER in app.groups else ():
            holder = container.id
            if container.worker is not None:
                devices = container.allocation.among(self.cluster.workers[container.worker].devices)
            elif app.spec.attachment:
                devices = container.allocation.among(app.spec.attachment.found)
        return rq.DriverSetup(app.spec, devices, self.keyring.tag(holder))

    def _talk(self, call: Call, request: rq.Talk) -> None:
        app = self._own(call, int(request.container.partition("-")[0]), "reach into it")
        container = app.containers.get(request.container) if app else None
        if not (app and container and container.worker):
            raise GpuyardError(f"container {request.container} is not running")
        ownership.check_may_enter(call.who, app.record)
        if isinstance(request, rq.OpenChannel):
            self._audit_channel(call.who.user, app, request)
        self._relay(call, request, f"container {container.id}", container.worker)

    def _audit_channel(self, user: str, app: App, request: rq.OpenChannel) -> None:
        """A browser opens many connections, so a port is audited once for each user."""
        if not request.port:
            self._check_writable()
            self.cluster.audit(user, "exec", app.id, request.argv[0][:200].decode(errors="replace"))
        elif (user, request.port) not in app.forwarded:
            self._check_writable()
            self.cluster.audit(user, "forward", app.id, f"port {request.port}")
            app.forwarded |= {(user, request.port)}

    def _read_log(self, call: Call, request: rq.ReadLog) -> Answer | None:
        app_id, serial = map(int, request.container.split("-"))
        self._own(call, app_id, "read its logs")
        container = self.cluster.container(request.container) or self.store.container(
            app_id, serial
        )
        if container is None or container.worker is None:
            return rq.LogData((b"", b""), (0, 0), caught_up=True, ended=True)
        request = replace(request, container=container.id, live=container.outcome is None)
        self._relay(call, request, f"the log of {container.id}", container.worker)
        return None


def _work_of(spec: AppSpec) -> list[object]:
    """What a user would call the same submission. A driver's executors are no part of that."""
    return [
        (program.argv, program.cwd, program.files, group.array, group.count, group.ask.resources)
        for group in spec.groups
        if (program := group.program) and (group.serving or not group.pool)
    ]
