"""What the store needs of a database. Statements are written once, in what both dialects share."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

from gpuyard.model.errors import BadInput, GpuyardError

Row = Sequence[Any]
Batch = Sequence[tuple[str, Sequence[Row]]]
"""Statements, each with the rows to run it for."""


class StoreError(GpuyardError):
    """The store could not be read or written. Nothing of a batch was saved."""


class BlobStore(Protocol):
    """Shipped files, by their owner and their hash."""

    def size(self, user: str, digest: str) -> int | None:
        """Of a whole one, which counts as used now."""

    def write(self, user: str, digest: str, offset: int, data: bytes, last: bool) -> None: ...

    def read(self, user: str, digest: str, offset: int) -> bytes: ...

    def remove(self, user: str, digest: str) -> None: ...

    def listing(self) -> Iterator[tuple[str, str, int | None, float]]:
        """Owner, hash, size (None for a part of one), and when it was last used."""

    def free_bytes(self) -> int | None: ...


class Database(Protocol):
    name: str  # safe to show
    blobs: BlobStore

    @property
    def in_use(self) -> bool:
        """By some other master."""

    def rows(self, query: str, *values: object) -> list[Row]: ...

    def write(self, batch: Batch) -> None:
        """All or nothing, and on disk when it returns."""

    def version(self) -> int: ...

    def migrate(self, script: str, version: int) -> None: ...

    def snapshot(self) -> AbstractContextManager[object]:
        """Reads inside see one moment."""

    def scrub(self) -> bool:
        """Overwrites what has been deleted. False if it has to be tried again."""

    def leave_untouched(self) -> None:
        """Damage has been found, so closing must change no byte of what is left."""

    def lead(self, url: str) -> bool:
        """Whether this master may act now. The first call enters it in the election."""

    def standing(self) -> str:
        """Why it may not."""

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
