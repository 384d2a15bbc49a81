"""Decides which of the host's paths appear inside an image."""

import os

from .plan import Mount


class MissingMount(Exception):
    pass


def arrange(wanted: list[Mount], scratch: str, home: str) -> list[Mount]:
    """Returns the mounts, outermost first. Of two with the same target, the later one is kept.

    The temporary folders and the home folder are empty folders on the worker's disk, unless
    `wanted` covers them.
    """
    by_target = {os.path.normpath(inside): (host, read_only) for host, inside, read_only in wanted}
    by_target.pop("/", None)  # A job that starts in / starts in the image's own root.
    for host, _ in by_target.values():
        if not os.path.exists(host):
            raise MissingMount(f"{host} does not exist there, or the job's account cannot reach it")
    private = {"/tmp": "tmp", "/var/tmp": "var-tmp", os.path.normpath(home): "home"}
    shared = list(by_target)
    for target, name in private.items():
        if target == "/" or any(_within(target, other) for other in shared):
            continue
        os.makedirs(host := f"{scratch}/{name}", exist_ok=True)
        by_target[target] = host, False
    for target in private.keys() & by_target.keys():
        if (host := by_target[target][0]).startswith(f"{scratch}/"):
            for inner in by_target.keys() - {target}:
                if _within(inner, target):
                    _make_mount_point(host + inner.removeprefix(target), by_target[inner][0])
    return [(host, inside, read_only) for inside, (host, read_only) in sorted(by_target.items())]


def _within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")


def _make_mount_point(path: str, source: str) -> None:
    """Apptainer does not create a mount point inside another mount."""
    os.makedirs(path if os.path.isdir(source) else os.path.dirname(path), exist_ok=True)
    if not os.path.lexists(path):
        open(path, "xb").close()


def flag(mount: Mount) -> str:
    """Both runtimes read this flag's value as a line of CSV."""
    host, inside, read_only = mount
    fields = ["type=bind", f"source={host}", f"destination={inside}", *["ro"] * read_only]
    return "--mount=" + ",".join('"{}"'.format(field.replace('"', '""')) for field in fields)
