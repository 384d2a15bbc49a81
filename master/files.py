"""Shipped files, by content hash. Each user has a folder, so knowing a hash reveals nothing."""

import hashlib
import os
import shutil
from contextlib import suppress
from pathlib import Path

from gpuyard.model import keys
from gpuyard.model.errors import GpuyardError
from gpuyard.model.spec import Shipped
from gpuyard.model.units import format_size
from gpuyard.wire.home import private_folder
from gpuyard.wire.requests import CHUNK_BYTES, FileStatus, PutFile

FLUSH_BYTES = 8 << 20
"""Flushing as it goes keeps the last flush, during which the master waits, short."""

RESERVE_BYTES = 256 << 20
"""Uploads stop short of the space that the store needs."""


class Files:
    def __init__(self, folder: Path, limit_mib: int) -> None:
        self._folder, self._limit_mib = private_folder(folder), limit_mib
        self._partial: dict[Path, tuple[int, hashlib._Hash]] = {}
        for leftover in folder.glob("*/*.part"):
            leftover.unlink()

    def put(self, user: str, piece: PutFile) -> FileStatus:
        """Takes the piece if it is the next one. Either way, says how much is here."""
        path = self._folder / user / piece.digest
        if path.exists():
            return FileStatus(piece.size, complete=True)
        received, digest = self._partial.get(path) or (0, hashlib.sha256())
        if not received:
            self._check_room(piece.size)
        if piece.offset != received or (piece.size and not piece.data):
            return FileStatus(received, complete=False)

        self._partial.pop(path, None)
        part = path.with_suffix(".part")
        digest.update(piece.data)
        total = received + len(piece.data)
        complete = total >= piece.size
        try:
            if complete and (total, digest.hexdigest()) != (piece.size, piece.digest):
                raise GpuyardError("it changed while it was being sent; submit again")
            path.parent.mkdir(exist_ok=True)
            with open(part, "ab" if received else "wb") as file:
                file.write(piece.data)
                if complete or total // FLUSH_BYTES > received // FLUSH_BYTES:
                    file.flush()
                    os.fsync(file.fileno())
            if complete:
                part.rename(path)
                _flush_folder(path.parent)
                _flush_folder(self._folder)
        except (OSError, GpuyardError) as error:
            with suppress(OSError):
                part.unlink()
            raise GpuyardError(f"the master could not keep it: {error}") from None
        if not complete:
            self._partial[path] = total, digest
        return FileStatus(total, complete)

    def _check_room(self, size: int) -> None:
        if size > self._limit_mib << 20:
            raise GpuyardError(
                f"it is over the master's limit of {format_size(self._limit_mib)} "
                f"({keys.MAX_FILE_SIZE.name}); put it on a file system that the workers share"
            )
        free = shutil.disk_usage(self._folder).free
        if size > CHUNK_BYTES and size + RESERVE_BYTES > free:
            raise GpuyardError(f"the master's disk has only {format_size(free >> 20)} free")

    def require(self, user: str, files: list[Shipped]) -> None:
        for file in files:
            path = self._folder / user / file.digest
            if not path.exists() or path.stat().st_size != file.size:
                name = file.name.decode(errors="replace")
                raise GpuyardError(f"{name} has not been uploaded to this master; submit again")

    def read(self, user: str, digest: str, offset: int) -> bytes:
        try:
            with open(self._folder / user / digest, "rb") as file:
                file.seek(offset)
                return file.read(CHUNK_BYTES)
        except OSError as error:
            raise GpuyardError(f"the master cannot read its copy: {error.strerror}") from None


def _flush_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
