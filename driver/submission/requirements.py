"""Reads a requirements.txt or a pyproject.toml into a form that needs no file of this machine."""

import os
import re
import tomllib
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from gpuyard.model.errors import BadInput
from gpuyard.model.settings import read_text
from gpuyard.model.spec import MAX_REQUIREMENTS, Requirements, Shipped

from .upload import ARCHIVE_ENDINGS, Upload

_INCLUDE = re.compile(r"(?:-(r|c)|--(r)equirement|--(c)onstraint)[=\s]*(.+)")
_FIND_LINKS = re.compile(r"(?:-f|--find-links)[=\s]*(.+)")
_PACKAGE = re.compile(r"(-e\s*|--editable[=\s]+)?([\w.,\[\]-]+\s*@\s*)?([^\s\[;-][^\s\[;]*)(.*)")


def read(path: str, ship: Callable[[Sequence[Upload]], tuple[Shipped, ...]]) -> Requirements:
    file = Path(os.path.expanduser(path))
    if file.suffix == ".toml":
        return _pyproject(file)
    if file.suffix in (".yml", ".yaml") or file.name in ("uv.lock", "poetry.lock", "Pipfile"):
        raise BadInput(
            f"--requirements takes a requirements.txt or a pyproject.toml, and {file} is neither. "
            "Export one, or use --image"
        )
    reader = _Reader()
    reader.include(file, is_constraint=False)
    text, constraints = ("".join(f"{line}\n" for line in reader.lines[k]) for k in (False, True))
    if max(len(text), len(constraints)) > MAX_REQUIREMENTS:
        raise BadInput(f"{file} and its includes are over {MAX_REQUIREMENTS >> 20} MiB")
    files = tuple(replace(each, spread=False) for each in ship(list(reader.uploads.values())))
    return Requirements(text, constraints, files=files)


def _pyproject(file: Path) -> Requirements:
    text = read_text(file, "the requirements file")
    try:
        tables = tomllib.loads(text)
        project = tables.get("project")
        is_static = project and "dependencies" not in project.get("dynamic", ())
        python = str(project.get("requires-python", "")) if project else ""
        sources = tables.get("tool", {}).get("uv", {}).get("sources", {})
        choices = [(n, s) for n, v in sources.items() for s in (v if isinstance(v, list) else [v])]
        local = [n for n, s in choices if s.get("workspace") or s.get("path", "/")[:1] != "/"]
    except (tomllib.TOMLDecodeError, AttributeError, TypeError) as error:
        raise BadInput(f"{file} is not a valid pyproject.toml: {error}") from None
    if not is_static:
        raise BadInput(
            f"{file} does not list its dependencies under [project]. List them there, or give "
            "--requirements a requirements.txt"
        )
    if local:
        raise BadInput(
            f"{file} takes {local[0]} from a folder on this machine. Name that folder in a "
            "requirements.txt, which ships it"
        )
    return Requirements(text, is_pyproject=True, python=python)


class _Reader:
    """Joins a file and its includes, and notes the relative paths that have to be shipped."""

    def __init__(self) -> None:
        self.lines: dict[bool, list[str]] = {False: [], True: []}  # True holds the constraints.
        self.uploads: dict[Path, Upload] = {}
        self._seen: set[tuple[str, bool]] = set()

    def include(self, file: Path, is_constraint: bool, parent: Path | None = None) -> None:
        if (key := (os.path.realpath(file), is_constraint)) in self._seen:
            return
        self._seen.add(key)
        text = read_text(file, f"{parent}'s include" if parent else "the requirements file")
        text = re.sub(r"\\[ \t]*\n", " ", re.sub(r"(?m)(^|[ \t])#.*", "", text))
        for line in filter(None, map(str.strip, text.split("\n"))):
            if (found := _INCLUDE.fullmatch(line)) and "://" not in found[4]:
                constrains = is_constraint or "c" in found.groups()[:3]
                self.include(file.parent / _unquoted(found[4]), constrains, file)
            else:
                self.lines[is_constraint].append(self._portable(line, file))

    def _portable(self, line: str, file: Path) -> str:
        if found := _FIND_LINKS.fullmatch(line):
            if not _is_relative(path := _unquoted(found[1])):
                return line
            return f"--find-links {self._ship(path, file, is_project=False)}"
        if not (found := _PACKAGE.fullmatch(line)):
            return line
        editable, name, path, rest = found.groups("")
        is_path = editable or name or "/" in path or path.startswith(".")
        if _is_relative(path) and (is_path or path.endswith((".whl", *ARCHIVE_ENDINGS))):
            return name + self._ship(path, file, is_project=True) + rest
        return name + path + rest if "://" in path else line  # uv cannot make a URL editable.

    def _ship(self, text: str, file: Path, is_project: bool) -> str:
        """Returns the path under which the build will find this file or folder."""
        # pip looks for a package from the current folder, and for links from the file's folder.
        places = [Path(text), file.parent / text][:: 1 if is_project else -1]
        if not (found := next(filter(os.path.exists, places), None)):
            raise BadInput(f"{file} names {text}, and there is no such file or folder")
        path = Path(os.path.abspath(found))
        is_folder = path.is_dir()
        name = f"local-{len(self.uploads)}" if is_folder else path.name
        # A project is packed as --upload packs it, without the files that git ignores.
        upload = Upload(path, name, unpack=is_folder, spread=is_folder and is_project)
        return f"./{self.uploads.setdefault(path, upload).name}"


def _unquoted(text: str) -> str:
    return text.strip("\"'")


def _is_relative(path: str) -> bool:
    return not (path.startswith("/") or ":" in path or "${" in path)
