"""Finds the program with which this worker can run images, or the reason why there is none."""

import os
import shutil
from pathlib import Path
from typing import NamedTuple

from gpuyard.model import features, keys
from gpuyard.model.settings import Settings

from ..devices.probe import run_bounded

TRIAL_TIMEOUT_S = 10


class ImageRuntime(NamedTuple):
    name: str
    program: str

    @property
    def features(self) -> frozenset[str]:
        return frozenset({features.IMAGE, *[features.SIF] * (self.name == "apptainer")})


class NoRuntime(NamedTuple):
    why: str
    fix: str


def find(settings: Settings) -> ImageRuntime | NoRuntime:
    chosen, setting = settings[keys.IMAGE_RUNTIME], keys.IMAGE_RUNTIME.name
    if chosen == "none":
        return NoRuntime(f"{setting} is none", "remove that setting")
    if settings[keys.ISOLATION]:
        why = f"{keys.ISOLATION.name} is on, and Landlock forbids the mounts that an image needs"
        return NoRuntime(why, "turn isolation off on the workers that are to run images")
    problems = []
    for name in [chosen] if chosen else ["apptainer", "podman"]:
        if not (program := shutil.which(name)):
            problems.append(f"{name} is not on the worker's PATH")
        elif failure := _failure([program, "--version"]):
            problems.append(f"{program} does not work: {failure}")
        elif not (chosen or _is_setuid(name, program)) and (failure := _namespace_failure()):
            problems.append(f"{name} needs user namespaces, which fail here: {failure}")
        else:
            return ImageRuntime(name, os.path.abspath(program))
    fix = f"install {chosen or 'Apptainer or Podman'}, and restart the worker"
    return NoRuntime("; ".join(problems), fix if chosen else f"{fix}; or see {setting}")


def _is_setuid(name: str, program: str) -> bool:
    starter = Path(program).resolve().parent.parent / "libexec/apptainer/bin/starter-suid"
    return name == "apptainer" and starter.exists()


def _namespace_failure() -> str | None:
    return _failure(["unshare", "--user", "--map-root-user", "--mount", "true"])


def _failure(argv: list[str]) -> str | None:
    try:
        done = run_bounded(argv, TRIAL_TIMEOUT_S)
    except OSError as error:
        return f"cannot run {argv[0]}: {error.strerror}"
    if done.exit_code is None:
        return "it hangs"
    said = done.stderr.strip()[-200:] or f"it exits with code {done.exit_code}"
    return said if done.exit_code else None
