"""Receives, serves and expires output folders. Objects are read and written only in threads."""

import hmac
import logging
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar, assert_never

from msgspec.structs import replace

from gpuyard.model import features, keys
from gpuyard.model.errors import Forbidden, GpuyardError, NotFound, Unavailable
from gpuyard.model.outputs import Part, PartId, Snapshot, part_of
from gpuyard.model.settings import Settings
from gpuyard.model.units import format_size
from gpuyard.wire.background import Background, Result
from gpuyard.wire.codec import Message
from gpuyard.wire.messages import outputs, replies
from gpuyard.wire.messages.limits import PAGE_ROWS
from gpuyard.wire.messages.refusal import Refusal

from ..auth import ownership
from ..auth.keyring import Keyring
from ..core.state import Cluster
from ..storage.objects import MISSING
from ..storage.store import Store
from .outbox import Call, Outbox

log = logging.getLogger(__name__)
T = TypeVar("T")

LANES = 8
MAX_QUEUED = 8  # For each lane. This bounds the memory that waiting blocks take.
KEEP_TEMPORARY_S = 6 * 3600.0
_UNSENT, _UNREADABLE = "its output is still on its worker", "its output could not be read"
_FIRST = PartId(0, -1, 0)


def home_of(settings: Settings, cluster_id: str) -> str:
    """The URL for new outputs, or "" for the master's own store."""
    root = settings[keys.OUTPUT_ROOT] or ""
    return f"{root.rstrip('/')}/{cluster_id}" if "://" in root else ""


@dataclass(kw_only=True)
class OutputRequests:
    cluster: Callable[[], Cluster]
    store: Store
    keyring: Keyring
    outbox: Outbox
    background: Background
    settings: Settings
    _used: Counter[str] | None = None  # The bytes that each user has stored, or is uploading.
    _uploading: Counter[PartId] = field(default_factory=Counter)  # These bytes have no row yet.
    _expiring: bool = False

    def handle(self, call: Call, request: outputs.OutputRequest) -> None:
        if (
            hasattr(request, "block")
            and self.background.waiting(_lane(request.block)) >= MAX_QUEUED
        ):
            self.outbox.reply(call.peer, call.ref, outputs.Busy())
            return
        if isinstance(request, outputs.UploadRequest):
            self._upload(call, request)
            return
        table = self.store.outputs
        app_id = request.part.app if hasattr(request, "part") else request.app
        if (record := self.store.app(app_id)) is None:
            raise NotFound(f"there is no application {app_id}; see `gpuyard apps --all`")
        ownership.check_owner(self.keyring, call.who, record, "get or discard its output")
        match request:
            case outputs.ListOutputs(_, index, after):
                parts = list(map(_for_clients, table.page(app_id, index, after, PAGE_ROWS)))
                self.outbox.reply(call.peer, call.ref, outputs.Outputs(parts))
            case outputs.GetIndex(part_id):
                read = table.objects(self._existing(part_id)).current
                failed = partial(self._failed, part_id, record.user, _UNREADABLE)
                self._run(call, part_id, read, partial(self._index, part_id, record.user), failed)
            case outputs.GetBlock(part_id, block):
                get = partial(table.objects(self._existing(part_id)).get, block)
                failed = partial(self._failed, part_id, record.user, _UNREADABLE)
                self._run(call, block, get, replies.FileData, failed)
            case outputs.DiscardOutputs():
                self._discard(call, request)
            case _:
                assert_never(request)

    def _index(self, part_id: PartId, user: str, snapshot: Snapshot | None) -> Message:
        if (part := self._existing(part_id)).read_problem:
            self._save(replace(part, read_problem=None), user)
        return outputs.CurrentIndex(snapshot.index if snapshot else ())

    def _existing(self, part_id: PartId) -> Part:
        if (part := self.store.outputs.find(part_id)) is None:
            raise NotFound(MISSING)
        return part

    def _run(
        self,
        call: Call,
        key: PartId | bytes,
        work: Callable[[], T],
        then: Callable[[T], Message],
        failed: Callable[[GpuyardError], object] = lambda _: None,
    ) -> None:
        """Runs `work` in a thread. Work with the same key runs in order."""

        def done(result: Result[T]) -> None:
            try:
                answer = then(result())
            except GpuyardError as error:
                answer = Refusal.of(error)
                with suppress(GpuyardError):
                    failed(error)
            except Exception as error:
                log.exception("a request for an output failed")
                answer = Refusal(f"the master failed ({error!r}); its log has more")
            self.outbox.reply(call.peer, call.ref, answer)

        self.background.run(_lane(key), work, done)

    # Uploads

    def _upload(self, call: Call, request: outputs.UploadRequest) -> None:
        part_id, serial, user = self._identify(request.writer)
        if self.cluster().read_only:
            raise Unavailable(self.cluster().read_only)
        if (part := self.store.outputs.find(part_id)) is None:
            self.store.require_feature(features.OUTPUT)
            part = Part(part_id, home_of(self.settings, self.keyring.cluster_id))
            self._save(part, user, 0)
        is_over = part.final and part.writer >= serial and not request.writer.temporary
        if part.discarded or (is_over and isinstance(request, outputs.BeginUpload)):
            # The worker may have deleted some of its copy since, so that copy must not count.
            raise NotFound("the master wants no more of this output")
        objects, failed = (
            self.store.outputs.objects(part),
            partial(self._failed, part_id, user, _UNSENT),
        )

        def begun(blocks: dict[bytes, int]) -> Message:
            stored = self.store.outputs.owner_and_size(part_id)[1]
            self._count_uploading(part_id, user, sum(blocks.values()) - stored)
            return outputs.StoredBlocks(blocks)

        match request:
            case outputs.BeginUpload(_, file_bytes):
                self._check_quota(part, user, file_bytes - self._uploading[part_id])
                self._run(call, part_id, partial(objects.blocks, serial), begun, failed)
            case outputs.PutBlock(_, block, data):
                self._check_quota(part, user, len(data))
                put = partial(objects.put, block, data)
                self._run(call, block, put, lambda _: replies.Ping(), failed)
                self._count_uploading(part_id, user, self._uploading[part_id] + len(data))
            case outputs.CommitUpload(_, snapshot):
                commit = partial(objects.commit, serial, snapshot)
                saved = partial(self._committed, part_id, user, serial, request)
                self._run(call, part_id, commit, saved, failed)

    def _identify(self, writer: outputs.Writer) -> tuple[PartId, int, str]:
        app_id, serial = map(int, writer.container.split("-"))
        if not hmac.compare_digest(str(writer.tag), str(self.keyring.tag(writer.container))):
            raise Forbidden(f"only the worker of container {writer.container} may send its output")
        record, c = self.store.app(app_id), self.store.container(app_id, serial)
        if not (record and c):
            raise NotFound(f"the master has no record of container {writer.container}")
        part = part_of(app_id, serial, c.group, c.index, c.rank)
        return replace(part, number=-serial) if writer.temporary else part, serial, record.user

    def _committed(
        self, part_id: PartId, user: str, serial: int, request: outputs.CommitUpload, _: object
    ) -> Message:
        part = replace(
            self._existing(part_id),
            writer=serial,
            final=request.final,
            file_bytes=request.snapshot.file_bytes,
            problem=request.problem,
            read_problem=None,
            being_written=request.being_written,
        )
        self._count_uploading(part_id, user, 0)
        self._save(part, user, sum(request.snapshot.blocks.values()))
        return replies.Ping()

    def _failed(self, part_id: PartId, user: str, what: str, error: GpuyardError) -> None:
        """Puts the problem where `status` shows it."""
        before, problem = self._existing(part_id), f"{what}: {error}"
        part = replace(before, **{"problem" if what is _UNSENT else "read_problem": problem})
        if part != before and not isinstance(error, NotFound):
            self._save(part, user)
            log.warning("application %d: %s", part_id.app, problem)

    # The quota

    def _usage(self) -> Counter[str]:
        if self._used is None:
            self._used = Counter(self.store.outputs.bytes_by_user())
        return self._used

    def _check_quota(self, part: Part, user: str, more: int) -> None:
        """The snapshot that is being replaced does not count, or it could never be replaced."""
        quota_mib, part_id = self.settings[keys.OUTPUT_QUOTA], part.id
        replaced = self.store.outputs.owner_and_size(part_id)[1]
        if more > 0 and self._usage()[user] - replaced + more > quota_mib << 20:
            if self._uploading[part_id]:  # Half an upload must not use up the quota.
                delete = self.store.outputs.objects(part).delete_uncommitted
                self.background.run(_lane(part_id), delete)
                self._count_uploading(part_id, user, 0)
            error = GpuyardError(
                f"{user} would exceed the quota of {format_size(quota_mib)} for outputs "
                f"({keys.OUTPUT_QUOTA.name}). `gpuyard discard ID` deletes an earlier job's"
            )
            self._failed(part_id, user, _UNSENT, error)
            raise error

    def _count_uploading(self, part_id: PartId, user: str, size: int) -> None:
        self._usage()[user] += size - self._uploading.pop(part_id, 0)
        if size:
            self._uploading[part_id] = size

    def _save(self, part: Part, user: str, size: int | None = None) -> None:
        """Without `size`, the part keeps the size that it has."""
        used, before = self._usage(), self.store.outputs.owner_and_size(part.id)[1]
        size = before if size is None else size
        self.store.outputs.save(part, user, size, self.cluster().wall)
        used[user] += size - before

    # Deleting

    def _discard(self, call: Call, request: outputs.DiscardOutputs) -> None:
        """Deletes one page of parts, and replies with them. The client repeats until done."""
        cluster, after, chosen = self.cluster(), None, list[Part]()
        if not request.only_temporary:
            if request.app in cluster.apps:
                raise GpuyardError(f"application {request.app} has not ended; kill it first")
            if cluster.read_only:
                raise Unavailable(cluster.read_only)
        while not chosen and (
            page := self.store.outputs.page(request.app, request.index, after, 100)
        ):
            chosen = [
                p
                for p in page
                if not p.discarded and (p.id.number < 0 or not request.only_temporary)
            ]
            after = page[-1].id
        if chosen and not request.only_temporary:
            cluster.audit(call.who.user, "discard", request.app, "")
        shown = outputs.Outputs(list(map(_for_clients, chosen)))

        def done(error: GpuyardError | None) -> None:
            self.outbox.reply(call.peer, call.ref, Refusal.of(error) if error else shown)

        self._delete(chosen, done, remember=True)

    def _delete(
        self,
        parts: list[Part],
        then: Callable[[GpuyardError | None], object],
        remember: bool = False,
    ) -> None:
        """With `remember`, a row stays, so that a worker does not send its own copy again."""
        objects = list(map(self.store.outputs.objects, parts))

        def delete() -> None:
            for each in objects:
                each.delete()

        def deleted(result: Result[object]) -> None:
            try:
                result()
                used, rows = self._usage(), [self.store.outputs.owner_and_size(p.id) for p in parts]
                self.store.outputs.remove(parts, remember)
                for part, (user, size) in zip(parts, rows, strict=True):
                    used[user] -= size + self._uploading.pop(part.id, 0)
            except GpuyardError as error:
                then(error)
            else:
                then(None)

        self.background.run("delete outputs", delete, deleted)

    def expire(self, today: float, after: PartId = _FIRST) -> None:
        """Deletes what is past its time, a page at a time."""
        if after is _FIRST and self._expiring:
            return
        keep_s = self.settings[keys.KEEP_OUTPUTS]
        page = self.store.outputs.older_than(today - min(keep_s, KEEP_TEMPORARY_S), after, 200)

        def is_expired(part: Part, at: float) -> bool:
            if part.id.number < 0:
                return at < today - KEEP_TEMPORARY_S
            if part.id.app in self.cluster().apps:
                return False
            record = self.store.app(part.id.app)
            return record is None or max(at, record.history[-1].at) < today - keep_s

        def go_on(error: GpuyardError | None) -> None:
            self._expiring = False
            try:
                if error:
                    raise error
                self.expire(today, page[-1][0].id)
            except GpuyardError as failure:
                log.error("cannot delete old outputs: %s", failure)

        if page:
            self._delete([part for part, at in page if is_expired(part, at)], go_on)
            self._expiring = True


def _for_clients(part: Part) -> Part:
    """The URL may hold a password. A reader finds out for itself whether the part is readable."""
    return replace(part, home="", read_problem=None)


def _lane(key: PartId | bytes) -> str:
    if isinstance(key, bytes):
        return f"block {key[0] % LANES}"
    return f"part {(key.app + key.element + key.number) % LANES}"
