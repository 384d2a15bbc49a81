"""Defines the part of a keeper's order that describes the container's environment."""

from typing import TypedDict

READY = "ready"
"""In an entry of the cache, this link leads to the finished build."""

Mount = tuple[str, str, bool]
"""The path on the host, the path inside the image, and whether the mount is read-only."""


class Library(TypedDict):
    """What a driver or an executor needs in order to import gpuyard."""

    package: str
    dependencies: list[str]  # The worker's own copies, which suit only a Python with its `abi`.
    abi: str
    requirements: list[str]  # Any other Python gets the dependencies from the package index.


class VenvPlan(TypedDict):
    entry: str  # The folder in the cache.
    downloads: str  # uv's own cache.
    uv: str
    python: str  # A version, or a range of versions.
    files: dict[str, str]  # The text of the requirements and of the constraints, by file name.
    library: Library | None


class ImagePlan(TypedDict):
    entry: str
    runtime: str
    program: str  # The runtime's executable.
    source: str
    mounts: list[Mount]
    device_files: list[str]
    nvidia_gpus: list[str]  # These are UUIDs where the worker knows them, and else indices.
    hidden_files: list[str]  # The device files of the NVIDIA GPUs that belong to others.
    signal_leader: bool


class Plan(TypedDict):
    venv: VenvPlan | None
    image: ImagePlan | None
    scratch: str  # A folder of this container's own. It holds any files that the build needs.
    build_env: dict[str, str]
    submission: str  # Containers with the same value do not repeat each other's failed build.
