"""Implements `get`, which copies an application's output or working folder to this machine."""

import itertools
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.model import keys
from gpuyard.model.errors import BadInput, GpuyardError, NotFound, Unavailable
from gpuyard.model.outputs import Item, Part, PartId, Piece
from gpuyard.model.spec import EXECUTOR
from gpuyard.model.states import ContainerState, parse_id
from gpuyard.model.views import AppView, ContainerView
from gpuyard.wire.messages.outputs import DiscardOutputs, Outputs
from gpuyard.wire.session import Session

from ..host import tree
from ..host.notices import printable
from . import download, sync
from .download import Tally
from .target import Target, is_plain

MAX_TRIES = 10
OnProgress = Callable[[int, int | None], object]
"""Is told how many bytes are done, and how many there are in all if that is known."""


class Fetched(Struct, frozen=True):
    """What `get` has done. If `problems` is not empty, the copy is incomplete or out of date."""

    folder: str
    files: int
    bytes: int
    skipped: int  # These files were there already.
    problems: list[str]
    being_written: list[str]  # A running job has these files open, so they are old or missing.


def get(
    session: Session,
    view: AppView,
    paths: Sequence[str],
    to: str,
    workdir: bool,
    on_progress: OnProgress,
) -> Fetched:
    job = _Get(session, view, paths, to, on_progress)
    try:
        if view.output_folder and not workdir and os.path.isdir(view.output_folder):
            job.copy_from(view.output_folder)
        elif workdir or view.output_folder:
            job.fetch_copies("work" if workdir else "shared")
        else:
            job.fetch_output()
    except OSError as error:
        where = printable(os.fsdecode(error.filename or to))
        raise GpuyardError(f"cannot copy to {printable(to)}: {where}: {error.strerror}") from None
    tally = job.tally
    for path in sorted(job.paths - job.matched):
        tally.problems.append(f"application {view.id} has no file {printable(os.fsdecode(path))}")
    return Fetched(
        to,
        tally.files,
        tally.bytes,
        tally.skipped,
        list(dict.fromkeys(tally.problems)),
        job.being_written,
    )


def discard(session: Session, app_id: int | str, only_temporary: bool = False) -> int:
    """Deletes an output from the master. Returns the size of its files."""
    request, freed = DiscardOutputs(*parse_id(app_id), only_temporary), 0
    while parts := session.call(request, Outputs).parts:
        freed += sum(part.file_bytes for part in parts)
    return freed


class _Get:
    def __init__(
        self,
        session: Session,
        view: AppView,
        paths: Sequence[str],
        to: str,
        on_progress: OnProgress,
    ) -> None:
        self._session, self._view, self._to, self._on_progress = session, view, to, on_progress
        self._app, self._index = parse_id(view.id)
        self.paths = {os.fsencode(os.path.normpath(path)) for path in paths}
        if b"." in self.paths:
            self.paths = set()
        for path in (path for path in self.paths if not is_plain(path)):
            raise BadInput(f"{os.fsdecode(path)!r} is not a path within the job's folder")
        self.matched: set[bytes] = set()
        self.being_written: list[str] = []
        self._done = 0
        self._total: int | None = None
        self.tally = Tally(on_bytes=self._advance)

    def _advance(self, count: int) -> None:
        self._done += count
        self._on_progress(self._done, self._total)

    def _wanted(self, prefix: bytes, path: bytes) -> bool:
        """In an array, a path may start at an element's folder or at the array's."""
        hits = {
            each
            for each in self.paths
            if any((name + b"/").startswith(each + b"/") for name in (path, prefix + path))
        }
        self.matched |= hits
        return bool(hits) or not self.paths

    def _target(self) -> closing[Target]:
        os.makedirs(self._to, exist_ok=True)
        return closing(Target(self._to))

    def _last_runs(self, containers: list[ContainerView]) -> list[ContainerView]:
        last = {sync.part_written_by(c): c for c in containers if c.started_at and c.has_logs}
        return [last[part] for part in sorted(last)]

    def _note(self, container: ContainerView, problem: str) -> None:
        self.tally.problems.append(f"container {container.id} ({container.part}): {problem}")

    def fetch_output(self) -> None:
        session, app, index = self._session, self._app, self._index
        containers = [c for c in sync.containers_of(session, app, index) if c.has_output]
        parts = sync.parts_of(session, app, index)
        if unsent := [c for c in containers if sync.is_unsent(c, parts)]:
            problems = sync.sync(session, unsent)
            for last in (c for c in self._last_runs(containers) if c.id in problems):
                self._note(last, f"its latest files may be missing: {problems[last.id]}")
            parts = sync.parts_of(session, app, index)
        own = [part for part in parts.values() if part.id.number >= 0]
        if own and all(part.discarded for part in own):
            raise GpuyardError(f"the output of application {self._view.id} has been discarded")
        had_files = self._view.state.ended and any(
            c.state is ContainerState.EXITED for c in containers
        )
        if had_files and not (own or self.tally.problems):
            raise GpuyardError(
                f"the output of application {self._view.id} has expired "
                f"({keys.KEEP_OUTPUTS.name}), or the job deleted its output folder"
            )
        if not self.tally.problems:
            self.tally.problems += [part.problem for part in own if part.problem]
        self._fetch(own)

    def fetch_copies(self, folder: Literal["work", "shared"]) -> None:
        """Fetches a folder that the master does not keep, by way of temporary parts."""
        session, app, index = self._session, self._app, self._index
        runs = self._last_runs(list(sync.containers_of(session, app, index)))
        if folder == "shared":
            runs = list({c.index: c for c in runs}.values())
        elif not (runs := [c for c in runs if c.folder and c.group != EXECUTOR]):
            where = f"; it ran in {self._view.cwd}" if self._view.cwd else ""
            raise GpuyardError(
                f"application {self._view.id} has no working folder of its own{where}"
            )
        try:
            problems = sync.sync(session, runs, folder)
            parts = sync.parts_of(session, app, index)
            chosen = []
            for run in runs:
                part = parts.get(replace(sync.part_written_by(run), number=-run.serial))
                if problem := problems.get(run.id) or (part and part.problem):
                    self._note(run, problem)
                chosen += [part] if part else []
            self._fetch(chosen)
        except GpuyardError:
            self._discard_copies()
            raise
        self._discard_copies()  # After Ctrl-C they stay, so that the next `get` resumes.

    def _discard_copies(self) -> None:
        with suppress(GpuyardError):  # The master deletes them by itself, some hours later.
            discard(self._session, self._view.id, only_temporary=True)

    def _fetch(self, parts: list[Part]) -> None:
        self._total = None if self.paths else sum(part.file_bytes for part in parts)
        with self._target() as target:
            for element, own in itertools.groupby(parts, lambda part: part.id.element):
                prefix = b"%d/" % element if element >= 0 and self._index is None else b""
                ranks = list(own)
                self._fetch_element([part.id for part in ranks], target, prefix)
                names = (name for part in ranks for name in part.being_written)
                wanted = (name for name in names if self._wanted(prefix, name.encode()))
                self.being_written += (prefix.decode() + name for name in wanted)

    def _fetch_element(self, parts: list[PartId], target: Target, prefix: bytes) -> None:
        done, skipped, files = self._done, self.tally.skipped, self.tally.files
        for tries_left in reversed(range(MAX_TRIES)):
            self._done, self.tally.skipped = done, skipped - (self.tally.files - files)
            try:
                found = download.listing(self._session, parts)
                wanted = {path: each for path, each in found.items() if self._wanted(prefix, path)}
                download.write(self._session, wanted, target, prefix, self.tally)
                return
            except (NotFound, Unavailable) as error:  # A running job has replaced a file.
                if not tries_left:
                    raise
                time.sleep(0.5 * isinstance(error, Unavailable))

    def copy_from(self, source: str) -> None:
        """Copies a folder on a shared file system, with the caller's own rights."""
        if os.path.realpath(self._to + "/").startswith(os.path.realpath(source) + "/") or (
            os.path.exists(self._to) and os.path.samefile(source, self._to)
        ):
            raise BadInput(f"{self._to} is the job's output folder itself, or is inside it")
        with self._target() as target:
            for entry, path in self._local_entries(source):
                try:
                    self._copy(entry, path, target)
                except OSError as error:
                    self.tally.failed(os.fsdecode(path), error)

    def _local_entries(self, source: str) -> Iterator[tuple[tree.Entry, bytes]]:
        for entry in tree.walk(source):
            path = os.fsencode(os.path.relpath(entry.path, source))
            element, slash, rest = path.partition(b"/")
            is_array = self._view.elements is not None
            if self._wanted(element + slash, rest) if is_array else self._wanted(b"", path):
                yield entry, path

    def _copy(self, entry: tree.Entry, path: bytes, target: Target) -> None:
        if entry.is_symlink():
            target.link(path, os.fsencode(os.readlink(entry.path)))
        elif entry.is_dir():
            target.folder(path, entry.stat().st_mode)
        elif entry.is_file():
            found = entry.stat()
            item = Item(
                path, "file", 0, found.st_mode, found.st_mtime_ns, (Piece(b"", 0, found.st_size),)
            )
            if target.has(path, item):
                self.tally.skipped += 1
                return
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            with (
                open(os.open(entry.path, flags), "rb") as source,
                target.writing(path, item, resume=False) as descriptor,
                open(descriptor, "wb", closefd=False) as copy,
            ):
                shutil.copyfileobj(source, copy, 1 << 20)
            self.tally.files, self.tally.bytes = self.tally.files + 1, self.tally.bytes + item.size
            self._advance(item.size)
