"""Defines what the store needs from a database. All SQL must suit both SQLite and PostgreSQL."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

from gpuyard.model.errors import BadInput, GpuyardError

from .objects import ObjectStore

Row = Sequence[Any]
Batch = Sequence[tuple[str, Sequence[Row]]]
"""A list of SQL statements, each with the rows of values to execute it with."""


class StoreError(GpuyardError):
    """The store could not be read or written. Nothing of a batch was saved."""


class BlobStore(Protocol):
    """Holds the contents of uploaded files, by owner and hash."""

    def size(self, user: str, digest: str) -> int | None:
        """Returns a file's size, or None unless it is complete. The file is marked as just used."""

    def write(self, user: str, digest: str, offset: int, data: bytes, last: bool) -> None: ...

    def read(self, user: str, digest: str, offset: int) -> bytes: ...

    def remove(self, user: str, digest: str) -> None: ...

    def listing(self) -> Iterator[tuple[str, str, int | None, float]]:
        """Yields each file's owner, hash, size (None if incomplete) and time of last use."""

    def free_bytes(self) -> int | None: ...


class Database(Protocol):
    name: str  # contains no password, so messages may show it
    blobs: BlobStore
    objects: ObjectStore

    @property
    def in_use(self) -> bool:
        """Whether another master is using this database."""

    def rows(self, query: str, *values: object) -> list[Row]: ...

    def write(self, batch: Batch) -> None:
        """Writes the whole batch or none of it. The batch is on disk when this returns."""

    def version(self) -> int: ...

    def migrate(self, script: str, version: int) -> None: ...

    def add_tables(self, script: str) -> None:
        """Creates tables that an older master may safely ignore, without raising the format."""

    def has_table(self, name: str) -> bool: ...

    def snapshot(self) -> AbstractContextManager[object]:
        """Returns a context in which all reads see the database as of one moment."""

    def scrub(self) -> bool:
        """Overwrites deleted data. Returns False if the caller should try again later."""

    def leave_untouched(self) -> None:
        """Notes that the database is damaged, so that closing it changes none of its files."""

    def lead(self, url: str) -> bool:
        """Returns whether this master leads now. The first call joins the election."""

    def standby_reason(self) -> str:
        """Says why this master does not lead."""

    def masters(self) -> list[str]: ...

    def close(self) -> None: ...


def upsert(table: str, key: str, rest: str) -> str:
    changes = ", ".join(f"{column} = excluded.{column}" for column in rest.split(", "))
    marks = ", ".join("?" for _ in f"{key}, {rest}".split(", "))
    head = f"INSERT INTO {table} ({key}, {rest}) VALUES ({marks})"
    return f"{head} ON CONFLICT ({key}) DO UPDATE SET {changes}"


def open_database(where: str | Path, read_only: bool = False, salvage: bool = False) -> Database:
    scheme, is_url, _ = str(where).partition("://")
    if not is_url:
        from .sqlite import SQLite

        return SQLite(Path(where), read_only, salvage)
    if scheme.lower() not in ("postgresql", "postgres"):
        raise BadInput(f"{scheme}://… is neither a folder nor a postgresql:// URL")
    try:
        from .postgres import Postgres
    except ImportError as error:
        raise GpuyardError(f"PostgreSQL needs `pip install 'gpuyard[postgres]'`: {error}") from None
    return Postgres(str(where))
