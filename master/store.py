"""The master's memory: one SQLite file, written once per batch and flushed before any reply.

Records are JSON, with columns only for what is looked up. A new field with a default needs no
migration; anything else appends a step to `MIGRATIONS`, whose length is the format's version.
"""

import fcntl
import os
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.json import encode

from gpuyard.master.core.records import Account, AppRecord, Container, WorkerRecord
from gpuyard.master.core.recovery import Stored
from gpuyard.master.core.state import Effects
from gpuyard.model.errors import GpuyardError
from gpuyard.model.spec import AppSpec
from gpuyard.model.states import AppState, ContainerState
from gpuyard.model.views import AuditEntry, TokenView
from gpuyard.wire.home import network_file_system, private_folder

T = TypeVar("T")
RESERVED_S = 86400

MIGRATIONS = [
    """
    CREATE TABLE meta (name TEXT PRIMARY KEY, value BLOB NOT NULL);
    CREATE TABLE apps (
        id INTEGER PRIMARY KEY, owner TEXT NOT NULL, submit_key TEXT NOT NULL,
        live INTEGER NOT NULL, record BLOB NOT NULL, UNIQUE (owner, submit_key));
    CREATE INDEX live_apps ON apps (id) WHERE live;
    CREATE TABLE specs (app INTEGER PRIMARY KEY, record BLOB NOT NULL);
    CREATE TABLE containers (
        app INTEGER, serial INTEGER, element INTEGER, verdict TEXT, ended_at REAL, news INTEGER,
        record BLOB NOT NULL,
        PRIMARY KEY (app, serial)) WITHOUT ROWID;
    CREATE INDEX by_end ON containers (app, ended_at);
    CREATE INDEX by_element ON containers (app, element, verdict) WHERE element IS NOT NULL;
    CREATE INDEX by_news ON containers (app, news) WHERE news IS NOT NULL;
    CREATE TABLE reserved (id INTEGER PRIMARY KEY, owner TEXT NOT NULL, at REAL NOT NULL);
    CREATE TABLE accounts (owner TEXT PRIMARY KEY, record BLOB NOT NULL);
    CREATE TABLE usage (owner TEXT, queue TEXT, shares INTEGER, since REAL, until REAL);
    CREATE INDEX usage_by_end ON usage (until);
    CREATE TABLE workers (name TEXT PRIMARY KEY, record BLOB NOT NULL);
    CREATE TABLE tokens (public_key TEXT PRIMARY KEY, record BLOB NOT NULL);
    CREATE TABLE audit (id INTEGER PRIMARY KEY, record BLOB NOT NULL);
    """
]


class StoreError(GpuyardError):
    """A batch could not be saved. Nothing of it was."""


class Store:
    def __init__(self, folder: Path) -> None:
        if kind := network_file_system(folder):
            raise GpuyardError(
                f"{folder} is on a network file system ({kind}), where SQLite is not safe. "
                "Give --state a folder on this machine's own disk"
            )
        self.path = private_folder(folder) / "state.db"
        self._lock = os.open(folder / "lock", os.O_CREAT | os.O_RDWR, 0o600)
        self._secrets_in_log = True
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._lock)
            raise GpuyardError(
                f"another master is using {folder}. Stop it, or give this one its own --state"
            ) from None
        os.close(os.open(self.path, os.O_CREAT | os.O_RDWR, 0o600))
        try:
            self._db = sqlite3.connect(self.path)
            self._migrate()
        except sqlite3.Error as error:
            raise self.damaged(error) from None

    def damaged(self, error: Exception) -> GpuyardError:
        return GpuyardError(
            f"cannot read the cluster's state in {self.path}: {error}. It was left as it is. "
            "Restore a copy, or give another --state to start an empty cluster"
        )

    def _migrate(self) -> None:
        version = self._db.execute("PRAGMA user_version").fetchone()[0]
        if version > len(MIGRATIONS):
            raise GpuyardError(
                f"{self.path} has format {version}, and this gpuyard reads up to "
                f"{len(MIGRATIONS)}. Upgrade gpuyard"
            )
        for setting in ("journal_mode=WAL", "synchronous=FULL", "secure_delete=ON"):
            self._db.execute(f"PRAGMA {setting}")
        for number, step in enumerate(MIGRATIONS[version:], version + 1):
            self._db.executescript(f"BEGIN; {step}; PRAGMA user_version={number}; COMMIT;")

    def close(self) -> None:
        self._db.close()
        os.close(self._lock)

    def save(self, effects: Effects, tokens: dict[str, TokenView] | None = None) -> None:
        """All of a batch or none of it. On return it is on disk."""
        if not (effects.apps or effects.workers or effects.audit or effects.reserved or tokens):
            return
        try:
            with self._db:
                self._write(effects, tokens or {})
        except sqlite3.Error as error:
            raise StoreError(f"the master cannot save to {self.path}: {error}") from None

    def _write(self, effects: Effects, tokens: dict[str, TokenView]) -> None:
        run = self._db.execute
        for app in effects.apps.values():
            record, live = app.record, not app.record.state.ended
            run(
                "INSERT INTO apps VALUES (?, ?, ?, ?, ?) "
                "ON CONFLICT (id) DO UPDATE SET live = excluded.live, record = excluded.record",
                (app.id, record.user, record.key, live, encode(record)),
            )
            if app.id in effects.specs:
                run("REPLACE INTO specs VALUES (?, ?)", (app.id, encode(app.spec)))
                self._secrets_in_log |= not live
        for c in effects.containers.values():
            if c.state is ContainerState.WITHDRAWN:
                run("DELETE FROM containers WHERE app = ? AND serial = ?", (c.app, c.serial))
            else:
                row = (
                    c.app,
                    c.serial,
                    c.index,
                    c.verdict and c.verdict.state,
                    c.ended_at,
                    c.news,
                    encode(c),
                )
                run("REPLACE INTO containers VALUES (?, ?, ?, ?, ?, ?, ?)", row)
        for name, node in effects.workers.items():
            if node is None:
                run("DELETE FROM workers WHERE name = ?", (name,))
            else:
                worker = WorkerRecord(node.offer, node.state, node.drain)
                run("REPLACE INTO workers VALUES (?, ?)", (name, encode(worker)))
        for user, account in effects.accounts.items():
            run("REPLACE INTO accounts VALUES (?, ?)", (user, encode(account)))
        for app_id, user in effects.reserved.items():
            run("INSERT INTO reserved VALUES (?, ?, ?)", (app_id, user, time.time()))
        for used in effects.usage:
            run("INSERT INTO usage VALUES (?, ?, ?, ?, ?)", used)
        for entry in effects.audit:
            run("INSERT INTO audit (record) VALUES (?)", (encode(entry),))
        for key, token in tokens.items():
            run("REPLACE INTO tokens VALUES (?, ?)", (key, encode(token)))

    def scrub(self) -> None:
        """Empties the write-ahead log, which holds the environments of applications now ended."""
        if self._secrets_in_log:
            self._db.execute("PRAGMA busy_timeout=0")  # an outside reader must not stall us
            try:
                busy = self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
            except sqlite3.OperationalError:
                busy = True
            self._secrets_in_log = bool(busy)

    def secret(self) -> bytes:
        """Made on first use. Every key of the cluster's own derives from it."""
        with self._db:
            self._db.execute("INSERT OR IGNORE INTO meta VALUES ('secret', ?)", (os.urandom(32),))
        return bytes(self._db.execute("SELECT value FROM meta WHERE name = 'secret'").fetchone()[0])

    def _rows(self, kind: type[T], query: str, *values: object) -> list[T]:
        return [msgspec.json.decode(row[0], type=kind) for row in self._db.execute(query, values)]

    def load(self) -> Stored:
        """All that is live."""
        decode, run = msgspec.json.decode, self._db.execute
        live = "SELECT id FROM apps WHERE live"
        containers = f"SELECT record FROM containers WHERE app IN ({live}) AND ended_at IS NULL"
        return Stored(
            max(
                run(f"SELECT coalesce(max(id), 0) FROM {t}").fetchone()[0]
                for t in ("apps", "reserved")
            ),
            self._rows(WorkerRecord, "SELECT record FROM workers ORDER BY name"),
            {user: decode(row, type=Account) for user, row in run("SELECT * FROM accounts")},
            self._live_apps(),
            self._rows(Container, f"{containers} ORDER BY app, serial"),
        )

    def _live_apps(self) -> Iterator[tuple[AppRecord, AppSpec]]:
        query = "SELECT apps.record, specs.record FROM apps JOIN specs ON app = id WHERE live"
        decode = msgspec.json.decode
        for record, spec in self._db.execute(f"{query} ORDER BY id"):
            yield decode(record, type=AppRecord), decode(spec, type=AppSpec)

    def spec(self, app_id: int) -> AppSpec:
        return self._rows(AppSpec, "SELECT record FROM specs WHERE app = ?", app_id)[0]

    def tokens(self) -> dict[str, TokenView]:
        rows = self._db.execute("SELECT public_key, record FROM tokens")
        return {key: msgspec.json.decode(record, type=TokenView) for key, record in rows}

    def submitted(self, user: str, key: str) -> int | None:
        query = "SELECT id FROM apps WHERE owner = ? AND submit_key = ?"
        row = self._db.execute(query, (user, key)).fetchone()
        return int(row[0]) if row else None

    def app(self, app_id: int) -> AppRecord | None:
        return next(
            iter(self._rows(AppRecord, "SELECT record FROM apps WHERE id = ?", app_id)), None
        )

    def apps(self, ended_too: bool, after: int, limit: int) -> list[AppRecord]:
        where = "id > ?" if ended_too else "live AND id > ?"
        query = f"SELECT record FROM apps WHERE {where} ORDER BY id LIMIT ?"
        return self._rows(AppRecord, query, after, limit)

    def latest_ended(self, limit: int) -> list[AppRecord]:
        query = "SELECT record FROM apps WHERE NOT live ORDER BY id DESC LIMIT ?"
        return self._rows(AppRecord, query, limit)

    def container(self, app_id: int, serial: int) -> Container | None:
        query = "SELECT record FROM containers WHERE app = ? AND serial = ?"
        return next(iter(self._rows(Container, query, app_id, serial)), None)

    def news(self, app_id: int, seen: int, limit: int) -> list[Container]:
        query = "SELECT record FROM containers WHERE app = ? AND news > ? ORDER BY news LIMIT ?"
        return self._rows(Container, query, app_id, seen, limit)

    def reserved_for(self, app_id: int) -> str | None:
        query = "SELECT owner FROM reserved WHERE id = ? AND at > ?"
        row = self._db.execute(query, (app_id, time.time() - RESERVED_S)).fetchone()
        return row and str(row[0])

    def last_ended(self, app_id: int, limit: int) -> list[Container]:
        query = "SELECT record FROM containers WHERE app = ? AND ended_at IS NOT NULL"
        return self._rows(Container, f"{query} ORDER BY ended_at DESC LIMIT ?", app_id, limit)

    def containers(self, app_id: int, after: int, limit: int, index: int | None) -> list[Container]:
        """By serial number; with `index`, only that element's."""
        query, order = "SELECT record FROM containers WHERE app = ?", "ORDER BY serial LIMIT ?"
        if index is None:
            return self._rows(Container, f"{query} AND serial > ? {order}", app_id, after, limit)
        found = self.elements(app_id, index, index)
        return [container for container in found if container.serial > after][:limit]

    def elements(self, app_id: int, first: int, last: int) -> list[Container]:
        query = "SELECT record FROM containers WHERE app = ? AND element BETWEEN ? AND ?"
        return self._rows(Container, f"{query} ORDER BY element, serial", app_id, first, last)

    def elements_that_ended(
        self, app_id: int, state: AppState, start: int, limit: int
    ) -> list[int]:
        query = "SELECT element FROM containers WHERE app = ? AND element >= ? AND verdict = ?"
        rows = self._db.execute(f"{query} ORDER BY element LIMIT ?", (app_id, start, state, limit))
        return [index for (index,) in rows]

    def usage(self, since: float, until: float) -> list[tuple[str, str, float]]:
        """Share-seconds by user and queue, of containers that have ended."""
        overlap = "sum(shares * (min(until, :until) - max(since, :since)))"
        query = f"SELECT owner, queue, {overlap} FROM usage WHERE until > :since AND since < :until"
        period = {"since": since, "until": until}
        return self._db.execute(f"{query} GROUP BY owner, queue", period).fetchall()

    def audit(self, limit: int) -> list[AuditEntry]:
        query = "SELECT record FROM audit ORDER BY id DESC LIMIT ?"
        return self._rows(AuditEntry, query, limit)[::-1]
