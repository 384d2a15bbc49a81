"""Settings, routes, wire tags, and the modules and names that other processes rely on."""

import json
import re
import typing
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import gpuyard
from tests.releases import internals
from tests.releases.values import plain

PROGRAMS = [
    "gpuyard",
    # Stored jobs have these in their commands.
    "gpuyard.driver.engines",
    "gpuyard.driver.engines.node",
    # Processes that outlive an upgrade start these from the new files.
    "gpuyard.driver.boot",
    "gpuyard.driver.slot",
    "gpuyard.master.web",
    "gpuyard.worker.driver_devices",
    "gpuyard.worker.keeper",
    "gpuyard.worker.nvml",
    *(f"gpuyard.discovery_scripts.{name}" for name in ("amd", "intel", "neuron", "nvidia")),
]
NAMES = {
    # Installed scripts, or another installation's code, import these.
    "gpuyard.cli": "main",
    "gpuyard.driver.executor": "main",
    "gpuyard.worker.keeper.landlock": "forbid",
    # Pickles name these.
    "gpuyard.driver.functions": "RemoteTraceback _rebuild run_each",
    "gpuyard.driver.task": "TaskContext task_context",
    "gpuyard.model.errors": (
        "BadInput Denied Forbidden GpuyardError NotFound NotLeading Unavailable"
    ),
}
VARIABLES = [
    *("GPUYARD_HOME", "GPUYARD_MASTER", "GPUYARD_TOKEN", "MASTER", "DEPLOY_MODE", "PYSPARK_PYTHON"),
    *("SPARK_CONF_DIR", "SPARK_HOME", "SPARK_DRIVER_MEMORY"),
    *("SPARK_EXECUTOR_MEMORY", "SPARK_EXECUTOR_CORES"),
]
"""The documented variables that belong to no flag."""


def describe():
    for key in internals.known_settings():
        yield f"setting {key.name} defaults to {json.dumps(plain(key.default))}"
    for route in internals.http_routes():
        methods, path = route.split()
        path = re.sub(r"\{\w+", "{", path)  # a caller never sees what a path's part is named
        yield from (f"http {method} {path}" for method in methods.split(","))
    for union in internals.UNIONS:
        for message in typing.get_args(internals.wire(union)):
            yield f"wire {union} accepts {message.__struct_config__.tag}"
    yield from (f"module {name} is a program" for name in PROGRAMS if _is_program(name))
    for module, names in NAMES.items():
        found = vars(import_module(module)) if _spec(module) else {}
        yield from (f"module {module} has {name}" for name in names.split() if name in found)
    source = "".join(path.read_text() for path in Path(gpuyard.__file__).parent.glob("*/**/*.py"))
    yield from (f"variable ${name} is read" for name in VARIABLES if f'"{name}"' in source)


def _spec(name):
    try:
        return find_spec(name)
    except ModuleNotFoundError:
        return None


def _is_program(name):
    spec = _spec(name)
    if spec and spec.submodule_search_locations:
        return bool(_spec(f"{name}.__main__"))
    return bool(spec) and '__name__ == "__main__"' in Path(spec.origin).read_text()
