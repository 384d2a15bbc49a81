"""Sends the changes in one folder to the master, as a new snapshot.

While the job runs, a snapshot must never hold half of a checkpoint. A file that is being written
therefore keeps its previous version, and so do the files that it is about to replace.
"""

import fcntl
import hashlib
import os
import stat
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator

from msgspec import Struct, field, msgpack
from msgspec.structs import replace

from gpuyard.driver.host.notices import printable
from gpuyard.model.errors import NotFound
from gpuyard.model.outputs import BLOCK_BYTES, MAX_BLOCKS, MAX_FILES, Item, Piece, Snapshot
from gpuyard.model.text import escaped
from gpuyard.model.units import format_size
from gpuyard.wire.messages import outputs, replies
from gpuyard.wire.session import Session, expect

from ..files.work_folder import OutputFolder

BLOCKS_IN_FLIGHT = 4
SMALL_BYTES = BLOCK_BYTES // 4  # Files that are smaller than this share blocks.
MAX_BYTES = MAX_BLOCKS * BLOCK_BYTES // 3  # Blocks may be only partly filled.
MAX_QUIET_S = 300.0
CLOCK_TICK_NS = 20_000_000
"""A file that changed this recently could change again without getting a later time."""

Signature = tuple[int, ...]


class Known(Struct, array_like=True, gc=False):
    """A file as the master has it."""

    item: Item
    signature: Signature
    is_own: bool = True  # Otherwise it was restored from another rank's part.


class State(Struct):
    known: dict[bytes, Known] = field(default_factory=dict)
    problem: str | None = None


def signature(found: os.stat_result) -> Signature:
    if stat.S_ISDIR(found.st_mode):
        return (stat.S_IFDIR,)
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _is_unwritten(old: Known, found: os.stat_result) -> bool:
    """A change of mode or a new hard link must not make an old file win against a new one."""
    return old.item.kind == "file" and old.signature[:3] == signature(found)[:3]


def _shown(path: bytes) -> str:
    return printable(escaped(os.fsdecode(path)))[:400]


class Upload:
    def __init__(self, session: Session, folder: OutputFolder, kind: str, state: State) -> None:
        self._session, self._folder, self._kind, self._before = session, folder, kind, state
        self._writer = outputs.Writer(folder.container, folder.tag, temporary=kind == "copy")
        self._stored: dict[bytes, int] = {}
        self._known: dict[bytes, Known] = {}
        self._changing: set[bytes] = set()  # These files are being written.
        self._unreadable: dict[bytes, str] = {}
        self._packed: list[tuple[Known, bytes]] = []
        self._packed_bytes = self._copied_bytes = 0
        self._in_flight: dict[int, outputs.PutBlock] = {}
        self.is_complete = False  # Every file has reached the master.

    def run(self) -> State:
        before, final = self._before, self._kind != "sync"
        found = self._within_limit(dict(self._scan()))
        present = {path: known.signature for path, known in before.known.items() if known.signature}
        is_same = present == {path: signature(each) for path, each in found.items()}
        if is_same and not final and not self._unreadable:
            return before
        foreign = {path for path, known in before.known.items() if not known.is_own}
        files = (each for path, each in found.items() if path not in foreign)
        size = sum(each.st_size for each in files if stat.S_ISREG(each.st_mode))
        begin = outputs.BeginUpload(self._writer, size)
        self._stored = self._session.call(begin, outputs.StoredBlocks).blocks
        reusable = self._worth_keeping()
        for path, each in found.items():
            old = before.known.get(path)
            if old and old.signature == signature(each) and reusable(old):
                self._known[path] = old
            elif old and not old.is_own and _is_unwritten(old, each):
                self._known[path] = Known(old.item, signature(each), is_own=False)
            else:
                self._read(path, each)
        self._send_packed()
        self._carry_over(found.keys())
        problem = None
        if self._unreadable:
            path, why = min(self._unreadable.items())
            others = f", and {len(self._unreadable) - 1} more" * (len(self._unreadable) > 1)
            where = f"The worker keeps {_shown(self._folder.path)} for some days"
            problem = f"cannot copy {_shown(path)} ({why}){others}. {where}"
        self._commit(self._snapshot(), problem)
        self.is_complete = not (self._unreadable or self._changing)
        return State(self._known, problem)

    def _scan(self) -> Iterator[tuple[bytes, os.stat_result]]:
        """Yields the files, folders and links. Devices, pipes and sockets are left out."""
        top, todo, count = self._folder.path, deque([b""]), 0
        while todo:
            above = todo.popleft()
            try:
                with os.scandir(top + b"/" + above) as listing:
                    entries = sorted(listing, key=lambda entry: entry.name)
            except OSError as error:
                if not above and isinstance(error, FileNotFoundError | NotADirectoryError):
                    raise NotFound("the folder has been deleted from its worker") from None
                self._failed(above.rstrip(b"/") or b".", error)
                continue
            if count + len(entries) > MAX_FILES:
                self._unreadable[above.rstrip(b"/") or b"."] = f"the limit is {MAX_FILES:,} files"
                continue
            count += len(entries)
            for entry in entries:
                path = above + entry.name
                try:
                    found = entry.stat(follow_symlinks=False)
                except OSError as error:
                    self._failed(path, error)
                    continue
                if stat.S_IFMT(found.st_mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
                    todo += [path + b"/"] * stat.S_ISDIR(found.st_mode)
                    yield path, found

    def _within_limit(self, found: dict[bytes, os.stat_result]) -> dict[bytes, os.stat_result]:
        """Leaves out the largest files, if the folder is too large as a whole."""
        total = sum(each.st_size for each in found.values())
        for path in (
            sorted(found, key=lambda path: -found[path].st_size) if total > MAX_BYTES else ()
        ):
            if total > MAX_BYTES:
                total -= found.pop(path).st_size
                self._unreadable[path] = f"the limit is {format_size(MAX_BYTES >> 20)} in all"
        return found

    def _failed(self, path: bytes, error: OSError) -> None:
        if isinstance(error, FileNotFoundError):
            self._changing.add(path)
        else:
            self._unreadable[path] = error.strerror or ""

    def _worth_keeping(self) -> Callable[[Known], bool]:
        """A file is sent again if its block is lost, or is mostly filled with replaced files."""
        live: Counter[bytes] = Counter()
        for known in self._before.known.values():
            for piece in known.item.pieces if known.is_own else ():
                live[piece.block] += piece.length
        good = {block for block, size in self._stored.items() if 2 * live[block] >= size}
        return lambda old: not old.is_own or all(piece.block in good for piece in old.item.pieces)

    def _read(self, path: bytes, found: os.stat_result) -> None:
        full, attempt = self._folder.path + b"/" + path, self._folder.attempt
        try:
            if stat.S_ISDIR(found.st_mode):
                self._known[path] = Known(
                    Item(path, "folder", attempt, stat.S_IMODE(found.st_mode)), signature(found)
                )
            elif stat.S_ISLNK(found.st_mode):
                target = os.readlink(full)
                if (target + b"/").startswith(self._folder.path + b"/"):  # The folder will move.
                    target = os.path.relpath(target, os.path.dirname(full))
                item = Item(path, "link", attempt, target=target)
                self._known[path] = Known(item, signature(found))
            else:
                descriptor = os.open(full, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
                try:
                    self._read_file(path, descriptor)
                finally:
                    os.close(descriptor)
        except OSError as error:
            self._failed(path, error)

    def _read_file(self, path: bytes, descriptor: int) -> None:
        first, began_ns, careful = os.fstat(descriptor), time.time_ns(), self._kind == "sync"
        quiet_ns = min(self._folder.sync_s, MAX_QUIET_S) * 1e9
        is_recent = began_ns - first.st_ctime_ns < quiet_ns
        if not stat.S_ISREG(first.st_mode) or (
            careful and is_recent and _is_open_for_writing(descriptor)
        ):
            self._changing.add(path)
            return

        def has_changed() -> bool:
            now = os.fstat(descriptor)
            return careful and (now.st_size, now.st_mtime_ns) != (first.st_size, first.st_mtime_ns)

        pieces, small = [], b""
        for offset in range(0, first.st_size, BLOCK_BYTES):
            data = os.pread(descriptor, min(BLOCK_BYTES, first.st_size - offset), offset)
            if has_changed():
                self._changing.add(path)
                return
            if first.st_size < SMALL_BYTES:
                small = data
            else:
                pieces.append(Piece(self._send(data), 0, len(data)))
        old, mode = self._before.known.get(path), stat.S_IMODE(first.st_mode)
        attempt = old.item.attempt if old and _is_unwritten(old, first) else self._folder.attempt
        item = Item(path, "file", attempt, mode, first.st_mtime_ns, tuple(pieces))
        is_settled = began_ns - first.st_ctime_ns > CLOCK_TICK_NS
        known = self._known[path] = Known(item, signature(first) if is_settled else (0,))
        self._copied_bytes += first.st_size
        if small:
            if self._packed_bytes + len(small) > BLOCK_BYTES:
                self._send_packed()
            self._packed.append((known, small))
            self._packed_bytes += len(small)

    def _send_packed(self) -> None:
        if self._packed:
            block, start = self._send(b"".join(data for _, data in self._packed)), 0
            for known, data in self._packed:
                known.item = replace(known.item, pieces=(Piece(block, start, len(data)),))
                start += len(data)
        self._packed, self._packed_bytes = [], 0

    def _carry_over(self, found: Collection[bytes]) -> None:
        """Decides what becomes of the files that the master has, but that were not read now."""
        missing = {p: old for p, old in self._before.known.items() if p not in self._known}
        largest = max((old.item.size for p, old in missing.items() if p not in found), default=0)
        # A job may delete its old checkpoint while the new one is still being written. So while
        # any file is changing, deletions wait until something of a like size has been sent.
        keep_all = self._kind == "sync" and self._changing and 2 * self._copied_bytes < largest
        hidden = tuple(b"" if path == b"." else path + b"/" for path in self._unreadable)
        for path, old in missing.items():
            is_there = path in found or path in self._unreadable or path.startswith(hidden)
            if is_there or keep_all or old.item.kind == "deleted":
                if not old.is_own or all(p.block in self._stored for p in old.item.pieces):
                    self._known[path] = old
            elif not old.is_own:
                self._known[path] = Known(Item(path, "deleted", self._folder.attempt), ())

    def _snapshot(self) -> Snapshot:
        items = [known.item for known in self._known.values() if known.is_own]
        data = msgpack.encode(items)
        index = [self._send(data[at : at + BLOCK_BYTES]) for at in range(0, len(data), BLOCK_BYTES)]
        used = {*index, *(piece.block for item in items for piece in item.pieces)}
        blocks = {block: self._stored[block] for block in used}
        return Snapshot(tuple(index), blocks, sum(item.size for item in items))

    def _send(self, data: bytes) -> bytes:
        block = hashlib.sha256(data).digest()
        if self._stored.get(block) != len(data):
            self._await_replies(BLOCKS_IN_FLIGHT - 1)
            request = outputs.PutBlock(self._writer, block, data)
            self._in_flight[self._session.post(request)], self._stored[block] = request, len(data)
        return block

    def _await_replies(self, leaving: int) -> None:
        while len(self._in_flight) > leaving:
            if answer := self._session.take():
                request = self._in_flight.pop(answer[0])
                if isinstance(answer[1], outputs.Busy):
                    time.sleep(outputs.BUSY_PAUSE_S)
                    self._in_flight[self._session.post(request)] = request
                else:
                    expect(answer[1], replies.Ping)

    def _commit(self, snapshot: Snapshot, problem: str | None) -> None:
        self._await_replies(0)
        final, changing = self._kind != "sync", tuple(map(_shown, sorted(self._changing)[:10]))
        commit = outputs.CommitUpload(self._writer, snapshot, final, problem, changing)
        self._session.call(commit, replies.Ping)


def _is_open_for_writing(descriptor: int) -> bool:
    """Linux refuses a read lease on a file that any process has open for writing."""
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError:
        return True
    return False
