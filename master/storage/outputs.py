"""Keeps the parts of output folders; see gpuyard/model/outputs.py.

A part's blocks and snapshots are objects. The snapshot with the highest name is the current one,
so a late write by an old attempt or a deposed master replaces nothing. The database has one row
for each part, which is used to find, count and expire parts. A database that was restored from a
backup therefore still reads the current snapshot from a bucket.
"""

from collections.abc import Iterable

import msgspec
from msgspec import msgpack

from gpuyard.model.errors import GpuyardError, NotFound, Unavailable
from gpuyard.model.outputs import Part, PartId, Snapshot

from .database import Database, upsert
from .objects import ObjectStore, open_url

TABLE = """
    CREATE TABLE IF NOT EXISTS outputs (
        app INTEGER, element INTEGER, number INTEGER, owner TEXT NOT NULL, size INTEGER NOT NULL,
        at REAL NOT NULL, problem TEXT, record BLOB NOT NULL,
        PRIMARY KEY (app, element, number)) WITHOUT ROWID;
    CREATE INDEX IF NOT EXISTS output_problems ON outputs (app, element) WHERE problem IS NOT NULL;
"""
_SAVE = upsert("outputs", "app, element, number", "owner, size, at, problem, record")
_ONE = "app = ? AND element = ? AND number = ?"
_SNAPSHOT = "snapshot-"


class PartObjects:
    """The objects of one part. Every method may block, so callers use a thread."""

    def __init__(self, objects: ObjectStore, part: PartId) -> None:
        self._objects, self._folder = objects, f"{part.app}_{part.element}_{part.number}"

    def put(self, block: bytes, data: bytes) -> None:
        self._objects.put(self._folder, block.hex(), data)

    def get(self, block: bytes) -> bytes:
        return self._objects.get(self._folder, block.hex())

    def blocks(self, writer: int) -> dict[bytes, int]:
        """Returns the size of each stored block, for a container that is about to upload."""
        sizes = self._objects.sizes(self._folder)
        _next_snapshot(sizes, writer)
        return {bytes.fromhex(name): size for name, size in sizes.items() if len(name) == 64}

    def current(self) -> Snapshot | None:
        name = _latest(self._objects.sizes(self._folder))
        return (
            msgpack.decode(self._objects.get(self._folder, name), type=Snapshot) if name else None
        )

    def commit(self, writer: int, snapshot: Snapshot) -> None:
        """Makes `snapshot` the current one, and deletes the objects that it does not use."""
        sizes = self._objects.sizes(self._folder)
        name = _next_snapshot(sizes, writer)
        if any(sizes.pop(block.hex(), None) != size for block, size in snapshot.blocks.items()):
            raise Unavailable("a block of the output did not arrive, and will be sent again")
        self._objects.flush(self._folder)
        self._objects.put(self._folder, name, msgpack.encode(snapshot))
        self._objects.flush(self._folder)
        self._objects.delete(self._folder, sizes)

    def delete_uncommitted(self) -> None:
        sizes, snapshot = self._objects.sizes(self._folder), self.current()
        used = {_latest(sizes), *(block.hex() for block in (snapshot.blocks if snapshot else ()))}
        self._objects.delete(self._folder, sizes.keys() - used)

    def delete(self) -> None:
        self._objects.delete(self._folder, self._objects.sizes(self._folder))

    def copy_to(self, other: "PartObjects") -> None:
        """Copies the current snapshot. If it is replaced meanwhile, this copies the new one."""
        copied: set[bytes] = set()
        for _ in range(100):
            try:
                name = _latest(self._objects.sizes(self._folder))
                if name and (snapshot := self.current()):
                    for block in snapshot.blocks.keys() - copied:
                        other.put(block, self.get(block))
                        copied.add(block)
                    other.commit(int(name.split("-")[1]), snapshot)
                return
            except NotFound:
                pass
        raise GpuyardError(f"the output {self._folder} is damaged, or changes too fast to copy")


def _latest(names: Iterable[str]) -> str | None:
    return max((name for name in names if name.startswith(_SNAPSHOT)), default=None)


def _next_snapshot(names: Iterable[str], writer: int) -> str:
    latest_writer, version = map(int, (_latest(names) or "-0-0").split("-")[1:])
    if latest_writer > writer:
        raise NotFound("a later attempt has replaced this output")
    return f"{_SNAPSHOT}{writer:018}-{version + 1:012}"


class OutputTable:
    """The rows that describe parts. Only the master's loop may use this."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._homes: dict[str, ObjectStore] = {"": db.objects}

    def home(self, url: str) -> ObjectStore:
        if url not in self._homes:
            self._homes[url] = open_url(url)
        return self._homes[url]

    def objects(self, part: Part) -> PartObjects:
        return PartObjects(self.home(part.home), part.id)

    def _parts(self, where: str, *values: object) -> list[Part]:
        rows = self._db.rows(f"SELECT record FROM outputs WHERE {where}", *values)
        return [msgspec.json.decode(record, type=Part) for (record,) in rows]

    def find(self, part: PartId) -> Part | None:
        return next(iter(self._parts(_ONE, part.app, part.element, part.number)), None)

    def page(self, app: int, index: int | None, after: PartId | None, limit: int) -> list[Part]:
        start = (
            (after.element, after.number) if after else (-2 if index is None else index, -1 << 62)
        )
        where = "app = ? AND (element, number) > (?, ?) AND element <= ?"
        last = 1 << 62 if index is None else index
        return self._parts(f"{where} ORDER BY element, number LIMIT ?", app, *start, last, limit)

    def older_than(self, at: float, after: PartId, limit: int) -> list[tuple[Part, float]]:
        query = "SELECT record, at FROM outputs WHERE at < ? AND (app, element, number) > (?, ?, ?)"
        query += " ORDER BY app, element, number LIMIT ?"
        rows = self._db.rows(query, at, after.app, after.element, after.number, limit)
        return [(msgspec.json.decode(record, type=Part), when) for record, when in rows]

    def problems(self, app: int, index: int | None) -> list[str]:
        query = "SELECT problem FROM outputs WHERE app = ? AND problem IS NOT NULL AND number >= 0"
        query += " AND element BETWEEN ? AND ? LIMIT 3"
        rows = self._db.rows(query, app, *((-1, 1 << 62) if index is None else (index, index)))
        return list(dict.fromkeys(problem for (problem,) in rows))

    def owner_and_size(self, part: PartId) -> tuple[str, int]:
        query = f"SELECT owner, size FROM outputs WHERE {_ONE}"
        rows = self._db.rows(query, part.app, part.element, part.number)
        return (rows[0][0], int(rows[0][1])) if rows else ("", 0)

    def bytes_by_user(self) -> dict[str, int]:
        rows = self._db.rows("SELECT owner, sum(size) FROM outputs GROUP BY owner")
        return {owner: int(size) for owner, size in rows}

    def save(self, part: Part, owner: str, size: int, at: float) -> None:
        key, record = (part.id.app, part.id.element, part.id.number), msgspec.json.encode(part)
        problem = (part.read_problem or part.problem or "").replace("\0", "") or None
        self._db.write([(_SAVE, [(*key, owner, size, at, problem, record)])])

    def remove(self, parts: list[Part], remember: bool) -> None:
        deleted, marked = [], []
        for part in parts:
            key = part.id.app, part.id.element, part.id.number
            if remember and part.id.number >= 0:
                marked.append((msgspec.json.encode(Part(part.id, part.home, discarded=True)), *key))
            else:
                deleted.append(key)
        mark = f"UPDATE outputs SET size = 0, problem = NULL, record = ? WHERE {_ONE}"
        batch = (f"DELETE FROM outputs WHERE {_ONE}", deleted), (mark, marked)
        if parts:
            self._db.write([statement for statement in batch if statement[1]])
