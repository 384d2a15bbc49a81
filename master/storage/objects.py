"""Keeps named objects, for output folders. Every method may block, so callers use a thread."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

from gpuyard.model import keys
from gpuyard.model.errors import GpuyardError, NotFound, Unavailable

MISSING = "that version of the output has been replaced or deleted"


class ObjectStore(Protocol):
    def put(self, folder: str, name: str, data: bytes) -> None:
        """Stores the whole object or none of it. The object is durable after the next `flush`."""

    def flush(self, folder: str) -> None: ...

    def get(self, folder: str, name: str) -> bytes:
        """Raises `NotFound` if there is no such object."""

    def sizes(self, folder: str) -> dict[str, int]: ...

    def delete(self, folder: str, names: Iterable[str]) -> None: ...


class FolderObjects:
    def __init__(self, top: Path, reserve_bytes: int = 256 << 20) -> None:
        """`reserve_bytes` of the disk are left free, for the master's database."""
        self._top, self._reserve_bytes = top, reserve_bytes

    def put(self, folder: str, name: str, data: bytes) -> None:
        scratch = self._top / folder / f"part-{os.urandom(8).hex()}"
        with _failures("the master's disk"):
            self._top.mkdir(0o700, parents=True, exist_ok=True)
            if (free := shutil.disk_usage(self._top).free) < self._reserve_bytes + len(data):
                raise Unavailable(f"the master's disk has only {free >> 20} MiB free")
            scratch.parent.mkdir(0o700, exist_ok=True)
            with open(scratch, "wb") as file:
                file.write(data)
                file.flush()
                os.fdatasync(file.fileno())
            scratch.rename(scratch.with_name(name))

    def flush(self, folder: str) -> None:
        with _failures("the master's disk"):
            for path in (self._top / folder, self._top, self._top.parent):
                flush_folder(path)

    def get(self, folder: str, name: str) -> bytes:
        with _failures("the master's disk"):
            return (self._top / folder / name).read_bytes()

    def sizes(self, folder: str) -> dict[str, int]:
        found = {}
        with _failures("the master's disk"), suppress(FileNotFoundError):
            for entry in os.scandir(self._top / folder):
                with suppress(FileNotFoundError):
                    found[entry.name] = entry.stat().st_size
        return found

    def delete(self, folder: str, names: Iterable[str]) -> None:
        with _failures("the master's disk"):
            for name in names:
                (self._top / folder / name).unlink(missing_ok=True)
        with suppress(OSError):
            (self._top / folder).rmdir()


class UrlObjects:
    """Objects in a bucket, or anywhere else that fsspec can reach."""

    def __init__(self, url: str) -> None:
        scheme = url.partition("://")[0]
        self._name = f"the {scheme} store"  # The URL itself may hold a password.
        try:
            import fsspec

            self._fs, self._top = fsspec.url_to_fs(url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise GpuyardError(
                f"{keys.OUTPUT_ROOT.name} is a {scheme}:// URL, which needs fsspec and its driver "
                f"for {scheme}, as in `pip install 'gpuyard[s3]'`: {error}"
            ) from None

    def put(self, folder: str, name: str, data: bytes) -> None:
        with _failures(self._name, missing=False):
            try:
                self._fs.pipe_file(f"{self._top}/{folder}/{name}", data)
            except FileNotFoundError:
                self._fs.makedirs(f"{self._top}/{folder}", exist_ok=True)
                self._fs.pipe_file(f"{self._top}/{folder}/{name}", data)

    def flush(self, folder: str) -> None:
        pass  # An object store has made an object durable by the time that it answers.

    def get(self, folder: str, name: str) -> bytes:
        with _failures(self._name):
            return bytes(self._fs.cat_file(f"{self._top}/{folder}/{name}"))

    def sizes(self, folder: str) -> dict[str, int]:
        with _failures(self._name), suppress(FileNotFoundError):
            rows = self._fs.ls(f"{self._top}/{folder}", detail=True)
            return {row["name"].rpartition("/")[2]: row["size"] for row in rows}
        return {}

    def delete(self, folder: str, names: Iterable[str]) -> None:
        if paths := [f"{self._top}/{folder}/{name}" for name in names]:
            with _failures(self._name), suppress(FileNotFoundError):
                self._fs.rm(paths)


def open_url(url: str) -> ObjectStore:
    if url.startswith("file://"):
        return FolderObjects(Path(url.removeprefix("file://")), reserve_bytes=0)
    return UrlObjects(url)


@contextmanager
def _failures(where: str, missing: bool = True) -> Iterator[None]:
    try:
        yield
    except GpuyardError:
        raise
    except Exception as error:  # Each of fsspec's drivers raises errors of its own.
        if missing and isinstance(error, FileNotFoundError):
            raise NotFound(MISSING) from None
        why = getattr(error, "strerror", None) or error
        raise Unavailable(f"the master cannot use {where}: {str(why)[:300]}") from None


def flush_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
