"""Tells viewers, such as `gpuyard top` and the status page, what changed since they last asked.

A journal lists workers and applications in the order of their last change, and each viewer holds a
cursor into it. The master therefore keeps nothing for each viewer. A viewer that falls behind reads
each row once, however often the row changed, and no reply is longer than a page. The journal is
dropped when nobody has read it for `UNWATCHED_S`.
"""

import bisect
import itertools
import random
from collections import Counter, deque
from functools import partial

from gpuyard.model.states import AppState
from gpuyard.model.views import Event
from gpuyard.wire.messages.replies import Changes
from gpuyard.wire.messages.requests import Cursor, GetChanges

from ..auth.keyring import Keyring
from ..core.state import Cluster, Effects
from ..storage.store import Store
from ..views import cluster_views
from ..views.app_views import AppViews
from .outbox import REVOKED, Answer, Call, Outbox

Subject = int | str
"""An application's id, or a worker's name."""

PAGE_ROWS = 400  # Each GPU counts as a row.
MAX_DEPARTED = 50_000  # how many ended applications and removed workers the journal remembers
ENDED_IN_FIRST_PAGE = 200
MAX_EVENTS = 500
UNWATCHED_S = 300.0


class _Journal:
    def __init__(self, subjects: list[Subject]) -> None:
        self.epoch = random.getrandbits(62) + 1
        self.entries: list[tuple[int, Subject]] = list(enumerate(subjects, 1))
        self.latest = {subject: serial for serial, subject in self.entries}
        self.departed: deque[tuple[int, Subject]] = deque()
        self.serial = len(subjects)
        self.floor = 0  # A cursor older than this has missed a departure, and must start again.

    def add(self, subject: Subject, departed: bool) -> None:
        self.serial += 1
        self.latest[subject] = self.serial
        self.entries.append((self.serial, subject))
        if departed:
            self.departed.append((self.serial, subject))
        if len(self.departed) > MAX_DEPARTED:
            self.floor, oldest = self.departed.popleft()
            if self.latest.get(oldest) == self.floor:
                del self.latest[oldest]
        if len(self.entries) > 2 * len(self.latest) + 1000:
            self.entries = [(at, each) for at, each in self.entries if self.latest.get(each) == at]


class ChangeFeed:
    def __init__(self, cluster: Cluster, store: Store, keyring: Keyring, outbox: Outbox) -> None:
        self._cluster, self._store, self._keyring, self._outbox = cluster, store, keyring, outbox
        self._journal: _Journal | None = None
        self._read_at = 0.0
        self._waiting: list[tuple[Call, Cursor, float]] = []
        self._events: deque[Event] = deque(maxlen=MAX_EVENTS)
        self._event_count = 0
        self._ended_counts: Counter[AppState] = Counter()

    def after_commit(self, effects: Effects) -> None:
        events = [*effects.notes, *_events_of(effects)]
        self._events.extend(events)
        self._event_count += len(events)
        states = (app.record.state for app in effects.apps.values())
        self._ended_counts.update(state for state in states if state.ended)
        if journal := self._journal:
            for name in effects.touched | effects.workers.keys():
                journal.add(name, name not in self._cluster.workers)
            for app in effects.apps.values():
                journal.add(app.id, app.record.state.ended)

    def take_over(self, earlier: "ChangeFeed") -> None:
        """Adopts the earlier feed's waiting viewers, who get a full copy at the next tick."""
        self._waiting = earlier._waiting

    def read(self, call: Call, request: GetChanges) -> Answer | None:
        if request.wait_s:  # A tick answers these, so a viewer gets at most two replies a second.
            self._waiting.append((call, request.cursor, self._cluster.now + request.wait_s))
            return None
        return partial(self._page, request.cursor)

    def tick(self) -> None:
        waiting, self._waiting = self._waiting, []
        now, journal = self._cluster.now, self._journal
        head = journal and (journal.epoch, journal.serial, self._event_count)
        for call, cursor, deadline in waiting:
            if self._keyring.identify(call.peer.key) is None:
                self._outbox.reply(call.peer, call.ref, REVOKED)
            elif now >= deadline or head != (cursor.epoch, cursor.at, cursor.events):
                self._outbox.reply(call.peer, call.ref, partial(self._page, cursor))
            else:
                self._waiting.append((call, cursor, deadline))
        if now - self._read_at > UNWATCHED_S:
            self._journal = None

    def _page(self, cursor: Cursor) -> Changes:
        cluster, views = self._cluster, AppViews(self._cluster, self._store)
        self._read_at = cluster.now
        journal = self._journal = self._journal or _Journal([*cluster.workers, *cluster.apps])
        records, worker_rows, gone = [], [], []
        if cursor.epoch != journal.epoch or max(cursor.at, cursor.began) < journal.floor:
            cursor = Cursor(journal.epoch, journal.serial)
            records = self._store.latest_ended(ENDED_IN_FIRST_PAGE)

        at, rows = cursor.at, 0.0
        position = bisect.bisect_right(journal.entries, at, key=lambda entry: entry[0])
        while position < len(journal.entries) and rows < PAGE_ROWS:
            at, subject = journal.entries[position]
            position, rows = position + 1, rows + 0.05
            if journal.latest.get(subject) != at:
                continue
            if isinstance(subject, str):
                if worker := cluster.workers.get(subject):
                    gpus = cluster_views.gpus_of(cluster, worker)
                    worker_rows.append((cluster_views.worker_view(cluster, worker), gpus))
                    rows += 1 + len(gpus)
                else:
                    gone.append(subject)
            elif (app := cluster.apps.get(subject)) or at > cursor.began:
                records += filter(None, [app.record if app else self._store.app(subject)])
                rows += 1
        more = position < len(journal.entries)
        unseen = min(max(0, self._event_count - cursor.events), len(self._events))
        services = [record for record in records if record.service and not record.state.ended]
        return Changes(
            Cursor(journal.epoch, cursor.began, at if more else journal.serial, self._event_count),
            more,
            cluster.wall,
            worker_rows,
            gone,
            [views.summary(record, explained=False) for record in records],
            cluster_views.queues(cluster),
            [] if more else cluster_views.users(cluster),
            list(itertools.islice(self._events, len(self._events) - unseen, None)),
            [views.service(record) for record in services],
            self._ended_counts,
        )


def _events_of(effects: Effects) -> list[Event]:
    events = []
    for entry in effects.audit:
        if not entry.action.startswith("token"):  # Only admins may see changes to tokens.
            text = f"{entry.user}: {entry.action} {entry.app or ''} {entry.detail}"
            events.append(Event(entry.at, text.replace("  ", " "), False, entry.app))
    for app in effects.apps.values():
        if (record := app.record).state.ended and record.verdict:
            why = f": {record.verdict.reason}" if record.verdict.reason else ""
            text = f"application {app.id} ({record.name}) {record.state}{why}"
            failed = record.state is AppState.FAILED
            events.append(Event(record.history[-1].at, text, failed, app.id))
    return events
