"""Reads the parts of one output folder from the master, and writes their merged files."""

import errno
import hashlib
import itertools
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from gpuyard.model.errors import GpuyardError
from gpuyard.model.outputs import Item, PartId, merge
from gpuyard.wire.messages.outputs import BUSY_PAUSE_S, Busy, CurrentIndex, GetBlock, GetIndex
from gpuyard.wire.messages.replies import FileData, Reply
from gpuyard.wire.session import Session, expect

from ..host.notices import printable
from .target import Target, is_plain

BLOCKS_IN_FLIGHT = 4
Winners = Mapping[bytes, tuple[PartId, Item]]


@dataclass
class Tally:
    """What a download has done so far."""

    files: int = 0
    bytes: int = 0
    skipped: int = 0  # These files were there already.
    problems: list[str] = field(default_factory=list)
    on_bytes: Callable[[int], object] = lambda _: None

    def failed(self, path: "os.PathLike[str] | str", error: OSError) -> None:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO):
            raise GpuyardError(f"cannot write {printable(str(path))}: {error.strerror}") from None
        self.problems.append(f"cannot write {printable(str(path))}: {error.strerror}")


class _File(NamedTuple):
    path: bytes
    part: PartId
    item: Item
    written: int  # How many of its pieces are there already.


def listing(session: Session, parts: Iterable[PartId]) -> Winners:
    def items(part: PartId) -> list[Item]:
        index = session.call(GetIndex(part), CurrentIndex).blocks
        data = b"".join(fetch(session, [(part, block) for block in index]))
        try:
            return msgspec.msgpack.decode(data, type=list[Item]) if index else []
        except msgspec.DecodeError as error:
            raise GpuyardError(f"the list of the output's files is damaged: {error}") from None

    return merge([(part, items(part)) for part in parts])


def fetch(session: Session, wanted: Iterable[tuple[PartId, bytes]]) -> Iterator[bytes]:
    """Yields the blocks in order, and asks for the next few meanwhile."""
    todo, arrived = iter(wanted), dict[int, Reply]()
    asked: deque[tuple[int, GetBlock]] = deque()

    def reply_to(ref: int) -> Reply:
        while ref not in arrived:
            arrived.update(filter(None, [session.take()]))
        return arrived.pop(ref)

    try:
        while True:
            for part, block in itertools.islice(todo, BLOCKS_IN_FLIGHT - len(asked)):
                asked.append((session.post(request := GetBlock(part, block)), request))
            if not asked:
                return
            ref, request = asked.popleft()
            while isinstance(reply := reply_to(ref), Busy):
                time.sleep(BUSY_PAUSE_S)
                ref = session.post(request)
            data = expect(reply, FileData).data
            if hashlib.sha256(data).digest() != request.block:
                raise GpuyardError("the master's copy of the output is damaged")
            yield data
    finally:
        session.abandon()


def write(session: Session, winners: Winners, target: Target, prefix: bytes, tally: Tally) -> None:
    """Writes each item to `prefix` + its path. A file that is there already is skipped."""
    files = list(_missing_files(winners, target, prefix, tally))
    # Small files that share a block come together, so that the block is fetched once.
    files.sort(key=lambda file: file.item.pieces[:1])
    needed = ((f.part, piece.block) for f in files for piece in f.item.pieces[f.written :])
    blocks = fetch(session, (key for key, _ in itertools.groupby(needed)))
    current, data = None, memoryview(b"")

    def chunks(file: _File) -> Iterator[memoryview]:
        nonlocal current, data
        for block, start, length in file.item.pieces[file.written :]:
            if current != (file.part, block):
                current, data = (file.part, block), memoryview(next(blocks))
            yield data[start : start + length]

    for file in files:
        offset, rest = sum(piece.length for piece in file.item.pieces[: file.written]), chunks(file)
        tally.on_bytes(offset)
        try:
            with target.writing(file.path, file.item, resume=bool(offset)) as descriptor:
                for chunk in rest:
                    tally.bytes += len(chunk)
                    tally.on_bytes(len(chunk))
                    while chunk:
                        count = os.pwrite(descriptor, chunk, offset)
                        chunk, offset = chunk[count:], offset + count
            tally.files += 1
        except OSError as error:
            tally.failed(os.fsdecode(file.path), error)
            deque(rest, maxlen=0)


def _missing_files(
    winners: Winners, target: Target, prefix: bytes, tally: Tally
) -> Iterator[_File]:
    """Creates the folders and links, and yields the files that have yet to be written."""
    for name, (part, item) in sorted(winners.items()):
        path = prefix + name
        try:
            if not is_plain(path) or b"\0" in item.target:
                raise OSError(errno.EINVAL, "the name is not a path within the folder")
            if item.kind == "folder":
                target.folder(path, item.mode)
            elif item.kind == "link":
                target.link(path, item.target)
            elif item.kind == "file" and target.has(path, item):
                tally.skipped += 1
                tally.on_bytes(item.size)
            elif item.kind == "file":
                written = target.pieces_written(path, item) if len(item.pieces) > 1 else 0
                yield _File(path, part, item, written)
        except OSError as error:
            tally.failed(os.fsdecode(path), error)
