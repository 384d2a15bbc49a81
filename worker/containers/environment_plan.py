"""Decides where a container's environment is cached, and what its keeper needs to build it."""

import functools
import glob
import hashlib
import importlib.metadata
import os
import re
import sys
import sysconfig
from pathlib import Path

import msgspec
import uv
from msgspec.structs import replace

import gpuyard
from gpuyard.driver import boot
from gpuyard.model.devices import GPU, Device, Devices
from gpuyard.model.errors import GpuyardError
from gpuyard.model.spec import Image, Program, Requirements, Shipped
from gpuyard.wire.messages.control import Launch

from ..accounts import Account
from ..devices import isolation
from ..environments.plan import ImagePlan, Library, Plan, VenvPlan
from ..environments.venvs import CONSTRAINTS
from ..files import environment_cache
from ..files.work_folder import SCRATCH, WorkFolder
from .image_runtime import ImageRuntime, NoRuntime

_FROM_WORKER = re.compile(
    r"PATH|HOME|USER|LOGNAME|LANG|LC_\w+|LD_LIBRARY_PATH|CUDA_HOME|UV_\w+|SSL_CERT_(FILE|DIR)"
    r"|(?i:(https?|all|no)_proxy)"
)
_NOT_FROM_JOB = re.compile(
    r"PATH|HOME|TMPDIR|LD_\w+|PYTHON\w+|(APPTAINER|CONTAINERS)_(?!DOCKER_)\w+"
)
_CHOOSES_PACKAGES = re.compile(r"UV_\w+(?<!_USERNAME)(?<!_PASSWORD)")
_ABI = sysconfig.get_config_var("SOABI")
"""This is read at import, because the first use of `sysconfig` is not safe in several threads."""
_DRIVERS_NEED = (
    "cloudpickle",
    "javaproperties",
    "msgspec",
    "orjson",
    "pathspec",
    "platformdirs",
    "psutil",
    "python-dotenv",
    "pyzmq",
)


class EnvironmentPlanner:
    """Plans one container's environment. It touches the disk, so it runs in the background."""

    def __init__(
        self,
        folder: WorkFolder,
        runtime: ImageRuntime | NoRuntime,
        launch: Launch,
        program: Program,
        account: Account | None,
    ) -> None:
        self._launch, self._program = launch, program
        self._own = folder.container(launch.id, lent=bool(account))
        self.scratch = self._own / SCRATCH
        self._build_env = _build_variables(program, account)
        owner = account.ids[:2] if account else None
        self._image_entry = self._venv_entry = self._runtime = None
        image_key = None
        if image := program.image:
            if isinstance(runtime, NoRuntime):
                raise GpuyardError(f"it has no image runtime: {runtime.why}")
            self._runtime = runtime
            image_key = _key("image", runtime.name, image.file.digest if image.file else image)
            self._image_entry = environment_cache.entry(folder, owner, image_key)
        if wanted := program.requirements:
            env = self._build_env
            choices = sorted(item for item in env.items() if _CHOOSES_PACKAGES.fullmatch(item[0]))
            library = wanted.with_gpuyard and (_library(), os.stat(gpuyard.__file__).st_mtime)
            wanted = replace(wanted, python=_python_for(wanted))
            key = _key("venv", wanted, sys.version, image_key, repr(choices), repr(library))
            self._venv_entry = environment_cache.entry(folder, owner, key)
        entries = [path for path in (self._image_entry, self._venv_entry) if path]
        if self._venv_entry:
            entries.append(self._venv_entry.with_name(environment_cache.DOWNLOADS))
        environment_cache.reserve(folder, launch.id, owner, entries)

    def files_to_fetch(self) -> list[Shipped]:
        """Returns the shipped files that a build will read. A cached environment needs none."""
        image, wanted, files = self._program.image, self._program.requirements, []
        if image and image.file and self._image_entry and _is_missing(self._image_entry):
            files.append(image.file)
        if wanted and self._venv_entry and _is_missing(self._venv_entry):
            files += wanted.files
        return files

    def devices_inside(self, devices: Devices) -> Devices:
        """Renames the devices, since those that are left out of an image change the numbering."""
        if not self._runtime:
            return devices
        devices = isolation.as_seen_inside(devices)
        if self._runtime.name == "podman" and GPU in devices:
            gpus = enumerate(devices[GPU])
            renamed = (replace(gpu, inside=str(n)) if _is_nvidia(gpu) else gpu for n, gpu in gpus)
            devices = devices | {GPU: tuple(renamed)}
        return devices

    def plan(self, devices: Devices, output: Path | None) -> Plan:
        image, wanted, serving = (
            self._program.image,
            self._program.requirements,
            self._launch.serving,
        )
        app_id = self._launch.id.partition("-")[0]
        return {
            "venv": self._venv_plan(wanted) if wanted else None,
            "image": self._image_plan(image, devices, output) if image else None,
            "scratch": str(self.scratch),
            "build_env": self._build_env,
            "submission": f"{app_id} {serving.edition if serving else ''}",
        }

    def _venv_plan(self, wanted: Requirements) -> VenvPlan:
        assert self._venv_entry
        main = "pyproject.toml" if wanted.is_pyproject else "requirements.txt"
        texts = {main: wanted.text, CONSTRAINTS: wanted.constraints}
        return {
            "entry": str(self._venv_entry),
            "downloads": str(self._venv_entry.with_name(environment_cache.DOWNLOADS)),
            "uv": _uv(),
            "python": _python_for(wanted),
            "files": {name: text for name, text in texts.items() if text},
            "library": _library() if wanted.with_gpuyard else None,
        }

    def _image_plan(self, image: Image, devices: Devices, output: Path | None) -> ImagePlan:
        assert self._runtime
        source = image.reference
        if image.file:  # The path is relative, because a colon in it would start the image's tag.
            path = f"files/{os.fsdecode(image.file.name)}"
            source = path if image.is_sif else f"{source.partition(':')[0]}:{path}"
        shared = [self._own, *([output] if output and output.parent != self._own else [])]
        mounts = [(str(path), str(path), False) for path in shared]
        mounts += [(boot.__file__, boot.__file__, True)] if self._program.entry else []
        for mount in self._program.mounts:
            mounts.append((os.fsdecode(mount.host), os.fsdecode(mount.inside), mount.read_only))
        nvidia = [gpu for gpu in devices.get(GPU, ()) if _is_nvidia(gpu)]
        others = [device for held in devices.values() for device in held if device not in nvidia]
        files = [file for device in others for file in device.files]
        files += ["/dev/kfd"] * any(device.vendor == "amd" for device in others)
        hidden: set[str] = set()
        if nvidia and all(gpu.files for gpu in nvidia):
            own_files = {file for gpu in nvidia for file in gpu.files}
            hidden = set(glob.glob("/dev/nvidia[0-9]*")) - own_files
        return {
            "entry": str(self._image_entry),
            "runtime": self._runtime.name,
            "program": self._runtime.program,
            "source": source,
            "mounts": mounts,
            "device_files": list(filter(os.path.exists, [*files, "/dev/infiniband"])),
            "nvidia_gpus": [gpu.uuid or gpu.address for gpu in nvidia],
            "hidden_files": sorted(hidden),
            "signal_leader": self._launch.stopping.target == "leader",
        }


def _is_missing(entry: Path) -> bool:
    return not environment_cache.is_ready(entry)


def _is_nvidia(gpu: Device) -> bool:
    return not gpu.simulated and (gpu.vendor == "nvidia" or not (gpu.vendor or gpu.files))


def _key(kind: str, *parts: object) -> str:
    return f"{kind}-{hashlib.sha256(msgspec.msgpack.encode(parts)).hexdigest()[:24]}"


def _python_for(wanted: Requirements) -> str:
    return wanted.python or "{}.{}".format(*sys.version_info)


def _build_variables(program: Program, account: Account | None) -> dict[str, str]:
    """A build gets the worker's choice of index, and only the job's variables that were named."""
    preference = "only-system" if program.image else "system"
    env = {"UV_PYTHON_DOWNLOADS": "never", "UV_PYTHON_PREFERENCE": preference}
    env |= {name: value for name, value in os.environ.items() if _FROM_WORKER.fullmatch(name)}
    own_python = os.path.dirname(os.path.realpath(sys.executable))
    env["PATH"] = f"{own_python}:{env.get('PATH', os.defpath)}"
    wanted = program.requirements or Requirements()
    in_file = re.findall(rb"\$\{(\w+)\}", (wanted.text + wanted.constraints).encode())
    named = program.env.keys() & {*program.stated_env, *in_file}
    given = {n: program.env[n] for n in named if not _NOT_FROM_JOB.fullmatch(os.fsdecode(n))}
    given |= account.variables if account else {}
    return env | {os.fsdecode(name): os.fsdecode(value) for name, value in given.items()}


@functools.cache
def _uv() -> str:
    return os.path.realpath(uv.find_uv_bin())


@functools.cache
def _library() -> Library:
    paths = set()
    for name in _DRIVERS_NEED:
        found = importlib.metadata.distribution(name)
        tops = {file.parts[0] for file in found.files or ()} - {"..", "__pycache__"}
        paths |= {str(found.locate_file(top)) for top in tops if not top.endswith(".dist-info")}
    return {
        "package": os.path.dirname(gpuyard.__file__),
        "dependencies": sorted(paths),
        "abi": _ABI,
        "requirements": list(_DRIVERS_NEED),
    }
