"""Turns `--requirements`, `--image` and `--mount` into the fields of a program."""

import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.model import keys
from gpuyard.model.errors import BadInput
from gpuyard.model.settings import Settings
from gpuyard.model.spec import EXECUTOR, AppSpec, Image, Mount, Program, Requirements, Shipped

if TYPE_CHECKING:
    from .upload import Upload

Ship = Callable[[Sequence["Upload"]], tuple[Shipped, ...]]
PathText = str | os.PathLike[str]

PYTHON = "python3"
"""The name under which an environment's interpreter is found on its PATH."""
_ARCHIVES = ("oci-archive", "docker-archive")


class AppEnvironment(Struct, frozen=True):
    """What all of an application's containers run in."""

    requirements: Requirements | None = None
    image: Image | None = None
    mounts: tuple[Mount, ...] = ()
    variables: dict[bytes, bytes] = {}  # The variables that were given with --env or --env-file.

    @classmethod
    def parse(
        cls,
        requirements: PathText | None,
        image: PathText | None,
        mounts: Sequence[PathText] | PathText | None,
        ship: Ship,
    ) -> "AppEnvironment":
        """Checks all three before it uploads anything."""
        listed = [mounts] if isinstance(mounts, str | os.PathLike) else mounts or ()
        parsed = tuple(_mount(os.fspath(each)) for each in listed)
        reference, path = _locate(os.fspath(image)) if image else (None, None)
        wanted = file = None
        if requirements:
            from .requirements import read

            wanted = read(os.fspath(requirements), ship)
        if path:
            from .upload import Upload

            (file,) = ship([Upload(path, "image.sif" if reference == "sif:" else "image.tar")])
        return cls(wanted, Image(reference, file) if reference else None, parsed)

    @classmethod
    def of_settings(
        cls, settings: Settings, ship: Ship, variables: Mapping[str, object] | None = None
    ) -> "AppEnvironment":
        found = cls.parse(
            settings[keys.REQUIREMENTS], settings[keys.IMAGE], settings[keys.MOUNTS], ship
        )
        encoded = {os.fsencode(k): os.fsencode(str(v)) for k, v in (variables or {}).items()}
        return replace(found, variables=encoded)

    @classmethod
    def of_program(cls, program: Program) -> "AppEnvironment":
        variables = {name: program.env[name] for name in program.stated_env if name in program.env}
        return cls(program.requirements, program.image, program.mounts, variables)

    @classmethod
    def of_app(cls, spec: AppSpec) -> "AppEnvironment":
        """Returns what `submit` left in the executors' group for the driver to find."""
        program = next((group.program for group in spec.groups if group.name == EXECUTOR), None)
        return cls.of_program(program) if program else cls()

    @property
    def has_own_python(self) -> bool:
        return bool(self.requirements or self.image)

    def __or__(self, later: "AppEnvironment") -> "AppEnvironment":
        return AppEnvironment(
            later.requirements or self.requirements,
            later.image or self.image,
            later.mounts or self.mounts,
            self.variables | later.variables,
        )

    def with_gpuyard(self, like_this_python: bool) -> "AppEnvironment":
        """Makes gpuyard importable. Functions travel only between Pythons of the same version."""
        wanted = self.requirements or Requirements()
        if wanted.with_gpuyard or not self.has_own_python:
            return self
        python = "{}.{}".format(*sys.version_info) if like_this_python else wanted.python
        return replace(self, requirements=replace(wanted, python=python, with_gpuyard=True))

    def applied_to(self, program: Program) -> Program:
        entry = program.entry
        if entry and not entry.required and self.has_own_python:
            entry = replace(entry, python=PYTHON.encode(), required=True)
        try:
            return replace(
                program,
                entry=entry,
                env=program.env | self.variables,
                stated_env=tuple(dict.fromkeys([*program.stated_env, *self.variables])),
                requirements=self.requirements,
                image=self.image,
                mounts=self.mounts,
            )
        except ValueError as error:
            raise BadInput(str(error)) from None


def _locate(text: str) -> tuple[str, Path | None]:
    """Returns the image's reference, and its file if it is on this machine."""
    scheme, _, rest = text.partition(":")
    if re.fullmatch(r"docker://\w[\w.:/@-]{0,500}", text, re.ASCII):
        return text, None
    if scheme not in _ARCHIVES and (not text.endswith(".sif") or "://" in text):
        guess = f"docker-archive:{text}" if os.path.isfile(text) else f"docker://{text}"
        hint = "" if "://" in text or " " in text else f"; did you mean {guess}?"
        forms = "docker://NAME, oci-archive:FILE, docker-archive:FILE or FILE.sif"
        raise BadInput(f"--image {text}: write {forms}{hint}")
    scheme, name = (scheme, rest) if scheme in _ARCHIVES else ("sif", text)
    if not os.path.isfile(name := os.path.expanduser(name)):
        raise BadInput(f"--image {text}: there is no file {name}")
    return f"{scheme}:", Path(os.path.abspath(name))


def _mount(text: str) -> Mount:
    parts = text.split(":")
    mode = parts.pop() if len(parts) > 1 and parts[-1] in ("ro", "rw") else "rw"
    if len(parts) > 2 or not all(map(str.strip, parts)) or re.search(r"[\0\n\r]", text):
        raise BadInput(f"--mount {text!r} is not of the form HOST[:INSIDE][:ro]")
    host = os.path.abspath(os.path.expanduser(parts[0]))
    inside = os.path.normpath(parts[1]) if len(parts) == 2 else host
    if not os.path.isabs(inside) or not inside.strip("/"):
        raise BadInput(f"--mount {text}: the path inside must be absolute, and cannot be / itself")
    return Mount(os.fsencode(host), os.fsencode(inside), read_only=mode == "ro")
