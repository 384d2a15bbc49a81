"""Unpacks zip and tar archives so that nothing is written outside the target folder.

Symbolic links may point anywhere, as a packed virtual environment's do. They are made last, and
never beneath another link, so no write can follow one. `tarfile`'s filters either refuse such
links or let hard links out.
"""

import lzma
import os
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Literal, NamedTuple

from gpuyard.model import keys
from gpuyard.model.errors import GpuyardError

MAX_MEMBERS = 2_000_000


class _Member(NamedTuple):
    name: str
    kind: Literal["folder", "file", "symlink", "hardlink"]
    mode: int = 0
    content: IO[bytes] | None = None
    target: str = ""
    modified: float | None = None


def unpack(archive: Path, into: Path, limit_mib: int) -> None:
    try:
        _write(_members(archive), into, limit_mib)
    except (tarfile.TarError, zipfile.BadZipFile, EOFError, zlib.error, lzma.LZMAError) as error:
        problem = str(error).partition("\n")[0].removesuffix(":")
        raise GpuyardError(f"it is not a whole zip or tar archive ({problem})") from None
    except (RuntimeError, ValueError, OverflowError) as error:  # It is encrypted or malformed.
        raise GpuyardError(f"it cannot be unpacked ({error})") from None


def _members(archive: Path) -> Iterator[_Member]:
    with open(archive, "rb") as file:
        is_zip = file.read(4) in (b"PK\3\4", b"PK\5\6")
    if is_zip:
        with zipfile.ZipFile(archive) as zipped:
            for entry in zipped.infolist():
                name, mode = entry.filename.replace("\\", "/"), entry.external_attr >> 16
                with zipped.open(entry) as content:
                    if name.endswith("/"):
                        yield _Member(name, "folder")
                    elif stat.S_ISLNK(mode):
                        yield _Member(name, "symlink", target=os.fsdecode(content.read(4096)))
                    else:
                        yield _Member(name, "file", mode, content)
        return
    with tarfile.open(archive) as tar:
        for info in tar:
            if info.isdir():
                yield _Member(info.name, "folder")
            elif info.issym():
                yield _Member(info.name, "symlink", target=info.linkname)
            elif info.islnk():
                yield _Member(info.name, "hardlink", target=info.linkname)
            elif info.isfile():
                yield _Member(info.name, "file", info.mode, tar.extractfile(info), "", info.mtime)
            else:
                raise GpuyardError(f"its member {info.name!r} is a device or a pipe")


def _inside(into: Path, name: str) -> Path:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts:
        raise GpuyardError(f"its member {name!r} would be outside the archive's folder")
    return into / path


def _write(members: Iterator[_Member], into: Path, limit_mib: int) -> None:
    into.mkdir()
    symlinks: dict[Path, _Member] = {}
    bytes_left = limit_mib << 20
    for count, member in enumerate(members):
        if count >= MAX_MEMBERS:
            raise GpuyardError(f"it has more than {MAX_MEMBERS} members")
        path = _inside(into, member.name)
        (path if member.kind == "folder" else path.parent).mkdir(parents=True, exist_ok=True)
        if member.kind == "symlink":
            symlinks[path] = member
        elif member.kind == "hardlink":
            path.unlink(missing_ok=True)
            os.link(_inside(into, member.target), path)
        elif member.content:
            with open(path, "wb") as file:
                while chunk := member.content.read(1 << 20):
                    if (bytes_left := bytes_left - len(chunk)) < 0:
                        raise GpuyardError(f"it unpacks to more than {keys.MAX_UNPACKED_SIZE.name}")
                    file.write(chunk)
            path.chmod(0o755 if member.mode & 0o111 else 0o644)
            if member.modified is not None:  # This keeps .pyc files valid.
                os.utime(path, (member.modified, member.modified))
    # Every parent already exists as a real folder, so no link can take a parent's place.
    for path, member in symlinks.items():
        if os.path.lexists(path):
            raise GpuyardError(f"it writes through its own link {member.name!r}")
        path.symlink_to(member.target)
