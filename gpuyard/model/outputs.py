"""How a job's output folder is described while it travels and while the master keeps it.

File contents are cut into *blocks*, which are named by their hash. Small files share a block. An
*index* lists each file with the pieces of blocks that it consists of, and is stored as blocks too.
A *snapshot* names all the blocks of one version of the folder.

Each rank writes its own snapshots, which form one *part* of the output. Readers merge the parts.
"""

from collections.abc import Iterable
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

from .spec import DRIVER, JOB, Count

BLOCK_BYTES = 4 << 20
MAX_BLOCKS = 150_000  # A snapshot with this many blocks still fits in one message.
MAX_FILES = 500_000

Hash = Annotated[bytes, Meta(min_length=32, max_length=32)]  # SHA-256
_Offset = Annotated[int, Meta(ge=0, le=BLOCK_BYTES)]


class Piece(NamedTuple):
    block: Hash
    start: _Offset
    length: _Offset


class Item(Struct, frozen=True, array_like=True, gc=False):
    """One line of an index. The kind "deleted" hides an older item of another rank."""

    path: bytes
    kind: Literal["file", "folder", "link", "deleted"]
    attempt: int  # The attempt that wrote it.
    mode: int = 0
    mtime_ns: Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)] = 0
    pieces: tuple[Piece, ...] = ()
    target: bytes = b""  # Where a link leads.

    @property
    def size(self) -> int:
        return sum(piece.length for piece in self.pieces)


class Snapshot(Struct, frozen=True):
    index: Annotated[tuple[Hash, ...], Meta(max_length=256)]
    blocks: Annotated[dict[Hash, _Offset], Meta(max_length=MAX_BLOCKS)]  # Each has its size.
    file_bytes: Count


class PartId(Struct, frozen=True, order=True):
    app: Count
    element: Annotated[int, Meta(ge=-1, le=10**15)]  # It is -1 unless the application is an array.
    # A negative number is a temporary copy for `get`, made by the container with that serial.
    number: Annotated[int, Meta(ge=-(1 << 48), le=1 << 48)]


class Part(Struct, frozen=True, omit_defaults=True):
    """The master's record of one part."""

    id: PartId
    home: str = ""  # The URL that holds the blocks. By default the master's own store does.
    writer: int = 0  # The serial of the container that wrote the latest snapshot.
    final: bool = False  # That container had ended, so it will write no other.
    file_bytes: int = 0
    problem: str | None = None  # Why the latest files are not all here.
    read_problem: str | None = None
    being_written: tuple[str, ...] = ()  # Some files that the last upload had to leave out.
    discarded: bool = False


def part_of(app: int, serial: int, group: str, index: int | None, rank: int | None) -> PartId:
    """Successive attempts of a rank write the same part. Each executor or replica has its own."""
    number = (rank or 0) if group in (JOB, DRIVER) else serial
    return PartId(app, -1 if index is None else index, number)


def merge(parts: Iterable[tuple[PartId, list[Item]]]) -> dict[bytes, tuple[PartId, Item]]:
    """Returns each path's winner: the item from the latest attempt, and then the lowest rank.

    Within one attempt, a write beats a deletion, because the deletion was of an older version.
    """

    def strength(item: Item) -> tuple[int, bool]:
        return item.attempt, item.kind != "deleted"

    winners: dict[bytes, tuple[PartId, Item]] = {}
    for part, items in parts:  # They come in order of rank.
        for item in items:
            if item.path not in winners or strength(item) > strength(winners[item.path][1]):
                winners[item.path] = part, item
    leaves = {path for path, (_, item) in winners.items() if item.kind in ("file", "link")}

    def is_beneath_a_leaf(path: bytes) -> bool:
        while path := path.rpartition(b"/")[0]:
            if path in leaves:
                return True
        return False

    return {path: winner for path, winner in winners.items() if not is_beneath_a_leaf(path)}
