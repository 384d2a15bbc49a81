"""The parts of gpuyard that these tests need and that are not public.

They are found by name within a package, so moving one to another module breaks nothing here.
"""

import functools
import inspect
import pkgutil
from importlib import import_module

UNIONS = ("Request", "Reply", "FromWorker", "ToWorker", "ToDriver", "FromDriver")
"""Each names the messages that one kind of receiver accepts."""

RECORDS = {
    "application": ("gpuyard.master", "AppRecord"),
    "spec": ("gpuyard.model", "AppSpec"),
    "container": ("gpuyard.master", "Container"),
    "worker": ("gpuyard.master", "WorkerRecord"),
    "account": ("gpuyard.master", "Account"),
    "token": ("gpuyard.model", "TokenView"),
    "audit": ("gpuyard.model", "AuditEntry"),
    "worker's record": ("gpuyard.worker", "Record"),
    "saved login": ("gpuyard.wire", "Saved"),
}
"""The types that are stored as JSON: each with its package and its name."""


def modules(package):
    """Imports the modules of a package one by one, except those that are programs."""
    yield (top := import_module(package))
    for found in pkgutil.walk_packages(getattr(top, "__path__", []), f"{package}."):
        if not found.name.endswith((".__main__", ".dask")):  # Dask may not be installed
            yield import_module(found.name)


@functools.cache
def find(package, *names):
    """What a package defines under one of these names. A class that it imports does not count."""
    for module in modules(package):
        for value in (vars(module)[name] for name in names if name in vars(module)):
            if not isinstance(value, type) or value.__module__.startswith(package):
                return value
    raise LookupError(f"{package} has no {' or '.join(names)}; see tests/releases/internals.py")


def wire(name):
    return find("gpuyard.wire", name)


def record_type(kind):
    return find(*RECORDS[kind])


def exit_file_type():
    return find("gpuyard.worker", "News", "KeeperMessage")


def open_store(where):
    return find("gpuyard.master", "Store")(where)


def open_work_folder(base, name, cluster_id):
    cls = find("gpuyard.worker", "WorkFolder")
    if "numbered" in inspect.signature(cls).parameters:  # as in the first release
        return cls(base, name, False, cluster_id)
    return cls(base, name, cluster_id)


def load_saved(path):
    return wire("load")(path)


def parse_token(text):
    return wire("Token").parse(text, "a test")


def known_settings():
    return find("gpuyard.model", "KNOWN").values()


def http_routes():
    """Such as `GET,PUT /ws/v1/cluster/apps/{id}/state`."""
    tables = (vars(module).get("ROUTES", ()) for module in modules("gpuyard.master.web"))
    return {route for table in tables for route in table}


def command_line():
    """The click group of the `gpuyard` command."""
    return import_module("gpuyard.cli").gpuyard
