"""Keeps the end of each container's log, so that it can be read when the worker is gone."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import DecodeError, msgpack

from gpuyard.wire.messages.control import LogEnd

from .database import Database, Row, upsert

TABLE = """
    CREATE TABLE IF NOT EXISTS log_ends (
        app INTEGER, serial INTEGER, at REAL NOT NULL, record BLOB NOT NULL,
        PRIMARY KEY (app, serial));
    CREATE INDEX IF NOT EXISTS log_ends_by_age ON log_ends (at);
"""
STEP_ROWS = 200
_SAVE = upsert("log_ends", "app, serial", "at, record")
_ONE = "app = ? AND serial = ?"


class Saved(NamedTuple):
    app: int
    serial: int
    at: float  # When the master received it.
    end: LogEnd


def statement(ends: Sequence[Saved]) -> tuple[str, Sequence[Row]]:
    return _SAVE, [(app, serial, at, msgpack.encode(end)) for app, serial, at, end in ends]


def find(db: Database, app: int, serial: int) -> LogEnd | None:
    rows = db.rows(f"SELECT record FROM log_ends WHERE {_ONE}", app, serial)
    try:
        return msgpack.decode(rows[0][0], type=LogEnd) if rows else None
    except DecodeError:  # Nothing else depends on this copy, so damage to it stops nothing.
        return None


def expire(db: Database, before: float) -> Iterator[None]:
    """Deletes the ends of the containers that ended before that time, a step at a time."""
    recent = "SELECT 1 FROM containers c WHERE c.app = log_ends.app AND c.serial = log_ends.serial"
    recent += " AND (ended_at IS NULL OR ended_at >= ?)"
    return _delete(db, f"at < ? AND NOT EXISTS ({recent})", before, before)


def delete_for_apps(db: Database, apps: Sequence[int]) -> Iterator[None]:
    return _delete(db, f"app IN ({', '.join('?' * len(apps))})", *apps)


def _delete(db: Database, where: str, *values: object) -> Iterator[None]:
    query = f"SELECT app, serial FROM log_ends WHERE {where} LIMIT {STEP_ROWS}"
    while keys := db.rows(query, *values):
        db.write([(f"DELETE FROM log_ends WHERE {_ONE}", keys)])
        yield
