"""Builds a virtual environment with uv."""

import json
import os
from collections.abc import Callable

from . import builds
from .builds import BuildFailed
from .plan import Library, VenvPlan

CONSTRAINTS = "constraints.txt"

Run = Callable[[list[str]], str]
"""Runs a command where the job will run, which may be inside an image, and returns its stdout."""

_DESCRIBE = """
import json, site, sys, sysconfig
print(json.dumps([sys.executable, sysconfig.get_config_var("SOABI"), site.getsitepackages()]))
"""


def build(plan: VenvPlan, folder: str, scratch: str, run: Run, in_image: bool) -> None:
    """Makes the environment in `folder`/venv. `run` must start its commands in `scratch`."""
    uv = [plan["uv"], "--cache-dir", plan["downloads"], "--quiet", "--color", "never"]
    venv, also_importable = f"{folder}/venv", list[str]()
    choice = ["--python", plan["python"]]
    if in_image:
        try:
            python, _, also_importable = _describe("python3", run)
        except BuildFailed as error:
            raise BuildFailed(f"the image needs python3 on its PATH: {error}") from None
        choice = ["--python", python]
    run([*uv, "venv", "--no-project", *choice, venv])
    _, abi, (site_packages, *_) = _describe(python := f"{venv}/bin/python", run)

    wanted = []
    for name, text in plan["files"].items():
        builds.write(f"{scratch}/{name}", text)
        wanted += ["--constraint" if name == CONSTRAINTS else "--requirement", name]
    if library := plan["library"]:
        also_importable.append(_copy(library, abi, f"{folder}/library"))
        wanted += [] if abi == library["abi"] else library["requirements"]
    if wanted:
        run([*uv, "pip", "install", "--python", python, *wanted])
    if also_importable:  # These folders come last, so the user's own versions take precedence.
        builds.write(f"{site_packages}/gpuyard.pth", "\n".join(also_importable))


def _describe(python: str, run: Run) -> tuple[str, str, list[str]]:
    executable, abi, folders = json.loads(run([python, "-Ic", _DESCRIBE]).splitlines()[-1])
    return executable, abi, folders


def _copy(library: Library, abi: str, folder: str) -> str:
    """Copies gpuyard, so that it is visible in an image and survives an upgrade of the worker."""
    os.mkdir(folder)
    sources = [library["package"], *(library["dependencies"] if abi == library["abi"] else ())]
    builds.run(builds.tool("cp", "-RL", "--preserve=timestamps", *sources, folder))
    return folder
