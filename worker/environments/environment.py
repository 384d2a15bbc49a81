"""Builds what a container's environment lacks, and turns a command into one that runs inside it."""

import os
from collections.abc import Callable

from . import builds, mounts, venvs
from .apptainer import Apptainer
from .builds import Command
from .plan import READY, Mount, Plan
from .podman import Podman

_RUNTIMES: dict[str, type[Apptainer | Podman]] = {"apptainer": Apptainer, "podman": Podman}
_INSIDE = ["/bin/sh", "-c", 'export PATH="$1$PATH" HOME="$2"; shift 2; exec "$@"', "gpuyard"]
"""Runs first inside an image, since only there is the image's own PATH known."""


class Environment:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._scratch = plan, plan["scratch"]
        image, self._venv = plan["image"], plan["venv"]
        self._runtime = None
        if image:
            self._runtime = _RUNTIMES[image["runtime"]](image, self._scratch, plan["build_env"])

    def build(self, announce: Callable[[str], object]) -> None:
        """Calls `announce` before each build. Nothing happens if the cache has everything."""
        image, submission = self._plan["image"], self._plan["submission"]
        if image and self._runtime and not builds.is_ready(image["entry"]):
            announce("unpacking its image")
            builds.build_once(image["entry"], submission, self._runtime.unpack)
        if self._venv and not builds.is_ready(self._venv["entry"]):
            announce("installing its requirements")
            builds.build_once(self._venv["entry"], submission, self._build_venv)
        builds.remove(f"{self._scratch}/files")

    def _build_venv(self, folder: str) -> None:
        venv, env, cwd = self._venv, self._plan["build_env"], f"{self._scratch}/files"
        assert venv
        os.makedirs(cwd, exist_ok=True)
        tools = [(venv["uv"], venv["uv"], True), (venv["downloads"], venv["downloads"], False)]

        def run(argv: list[str]) -> str:
            if not self._runtime:
                return builds.run(Command(argv, env), cwd)
            inside = {
                name: env[name] for name in env.keys() - {"PATH", "LD_LIBRARY_PATH", "TMPDIR"}
            }
            job, mounted = self._in_image(Command(argv, inside), cwd, tools)
            return builds.run(self._runtime.command(job, cwd, mounted, is_main=False), cwd)

        venvs.build(venv, folder, cwd, run, in_image=bool(self._runtime))

    def enter(self, job: Command, cwd: str, is_main: bool) -> Command:
        """`is_main` is false for a command of `gpuyard exec`, which joins the running job."""
        prefix, env = "", job.env
        if self._venv:
            venv = os.path.realpath(f"{self._venv['entry']}/{READY}/venv")
            prefix = f"{venv}/bin:"
            env = {name: env[name] for name in env.keys() - {"PYTHONHOME"}} | {"VIRTUAL_ENV": venv}
        if not self._runtime:
            return Command(job.argv, env | {"PATH": prefix + env.get("PATH", os.defpath)})
        job, mounted = self._in_image(Command(job.argv, env), cwd, [], prefix)
        if is_main:
            return self._runtime.command(job, cwd, mounted, is_main=True)
        return self._runtime.join(job, cwd, mounted)

    def _in_image(
        self, job: Command, cwd: str, extra: list[Mount], path_prefix: str = ""
    ) -> tuple[Command, list[Mount]]:
        assert self._plan["image"]
        folders = [cwd, *([self._venv["entry"]] if self._venv else [])]
        wanted = [*((path, path, False) for path in folders), *extra]
        home = job.env.get("HOME", "")
        home = home if os.path.isabs(home) else "/tmp"
        mounted = mounts.arrange(wanted + self._plan["image"]["mounts"], self._scratch, home)
        return Command([*_INSIDE, path_prefix, home, *job.argv], job.env), mounted
