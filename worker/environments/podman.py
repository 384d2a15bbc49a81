"""Unpacks an image with Podman, and runs commands in it.

Each container has a Podman store of its own, and the cached image is a plain folder. Podman's
helper processes therefore belong to one job, and a kill leaves nothing in the account's own store.
"""

import json
import os
import resource
from contextlib import suppress

from . import builds, mounts
from .builds import BuildFailed, Command
from .plan import READY, ImagePlan, Mount

_MAIN = "job"
_RUN_ROOTS, _RUN_ROOT_PREFIX = "/var/tmp", "gpuyard-podman-"
_READ_BY_PODMAN = ("PATH", "HOME", "TMPDIR", "LD_", "XDG_", "CONTAINER")
"""Podman would obey variables with these prefixes, so the job's values go on the command line."""
_INIT = ["/bin/sh", "-c", '"$@"; exit', "sh"]
"""Process 1 ignores any signal for which it has no handler, so a shell takes that place."""
_CONF = """
[containers]
default_ulimits = []
pids_limit = 0

[engine]
image_copy_tmp_dir = "storage"
cgroup_manager = "cgroupfs"
events_logger = "none"
lock_type = "file"
"""


class Podman:
    def __init__(self, image: ImagePlan, scratch: str, host_env: dict[str, str]) -> None:
        self._image, self._scratch, self._host_env = image, scratch, host_env

    def _podman(self, state: str, driver: str) -> Command:
        """Returns the start of a command that keeps all of Podman's state in one folder."""
        if not os.path.isdir(state):
            os.makedirs(f"{state}/run", 0o700)
            places = {"driver": driver, "graphroot": f"{state}/store", "runroot": _run_root(state)}
            lines = [f"{name} = {json.dumps(v, ensure_ascii=False)}" for name, v in places.items()]
            # An account with no subordinate ids cannot give files to an image's other users.
            lines += [f"[storage.options.{driver}]", 'ignore_chown_errors = "true"']
            builds.write(f"{state}/storage.conf", "\n".join(["[storage]", *lines]))
            builds.write(f"{state}/containers.conf", _CONF)
        env = self._host_env | {
            "CONTAINERS_STORAGE_CONF": f"{state}/storage.conf",
            "CONTAINERS_CONF": f"{state}/containers.conf",
            "XDG_RUNTIME_DIR": f"{state}/run",
            "XDG_DATA_HOME": state,
            "TMPDIR": state,
        }
        argv = [self._image["program"], "--log-level=fatal", f"--tmpdir={state}/run/libpod"]
        argv += [f"--network-config-dir={state}/networks", f"--runtime-flag=root={state}/run/oci"]
        # crun before 1.9 fails on hosts that mix both versions of cgroups.
        if any(os.access(f"{folder}/runc", os.X_OK) for folder in os.get_exec_path(env)):
            argv.append("--runtime=runc")
        return Command(argv, env)

    def unpack(self, folder: str) -> None:
        podman = self._podman(state := f"{folder}/podman", "overlay")

        def run(*words: str) -> str:
            command = Command(_private_mounts([*podman.argv, *words]), podman.env)
            return builds.run(command, self._scratch)

        try:
            image = run("pull", "--quiet", self._image["source"]).split()[-1]
            variables = run("image", "inspect", "--format={{json .Config.Env}}", image)
            builds.write(f"{folder}/env.json", variables)
            run("create", "--name=files", "--network=none", "--entrypoint=none", image)
            run("export", f"--output={state}/root.tar", "files")
        finally:
            with suppress(BuildFailed):  # Only Podman can delete files of subordinate users.
                run("rmi", "--all", "--force")
        os.mkdir(root := f"{folder}/root")
        options = "--no-same-owner", "--anchored", "--exclude=dev/*"
        builds.run(builds.tool("tar", "-xf", f"{state}/root.tar", "-C", root, *options))
        builds.remove(state)

    def command(self, job: Command, cwd: str, mounted: list[Mount], is_main: bool) -> Command:
        image, built = self._image, os.path.realpath(f"{self._image['entry']}/{READY}")
        podman = self._podman(f"{self._scratch}/podman", "vfs")
        flags = ["--cgroups=no-conmon", *_own_limits()]
        flags += ["--network=host", "--uts=host"]
        flags += ["--security-opt=label=disable", "--http-proxy=false", f"--umask={_umask():04o}"]
        flags += [f"--name={_MAIN}"] if is_main else ["--rm"]
        is_terminal = is_main and os.isatty(0)
        flags += ["--log-driver=none", "--interactive", "--detach-keys=", *["--tty"] * is_terminal]
        flags += map(mounts.flag, [*mounted, ("/dev/shm", "/dev/shm", False)])
        flags += [f"--device={path}" for path in image["device_files"]]
        flags += [f"--device=nvidia.com/gpu={name}" for name in image["nvidia_gpus"]]
        with open(f"{built}/env.json", "rb") as file:
            flags += [f"--env={variable}" for variable in json.load(file) or ()]
        flags += _variables(job.env)
        init = [] if image["signal_leader"] else _INIT  # Podman forwards signals to process 1.
        argv = ["run", *flags, f"--workdir={cwd}", "--rootfs", f"{built}/root:O", *init, *job.argv]
        return Command(_private_mounts([*podman.argv, *argv]), _passed(job.env) | podman.env)

    def join(self, job: Command, cwd: str, mounted: list[Mount]) -> Command:
        podman = self._podman(f"{self._scratch}/podman", "vfs")
        wait = Command([*podman.argv, "wait", "--condition=running", _MAIN], podman.env)
        while not _succeeds(wait):  # The job counts as started before Podman has its container.
            pass
        flags = ["--interactive", "--detach-keys=", *["--tty"] * os.isatty(0), *_variables(job.env)]
        argv = [*podman.argv, "exec", *flags, f"--workdir={cwd}", _MAIN, *job.argv]
        return Command(argv, _passed(job.env) | podman.env)


def _run_root(state: str) -> str:
    """Makes a folder with a short path, since Podman 4 takes at most 50 characters for this one.

    A killed job cannot delete its folder, so this also deletes those whose state is gone.
    """
    for name in os.listdir(_RUN_ROOTS):
        with suppress(OSError):
            old = f"{_RUN_ROOTS}/{name}"
            is_own = name.startswith(_RUN_ROOT_PREFIX) and os.lstat(old).st_uid == os.geteuid()
            if is_own and os.path.islink(f"{old}/state") and not os.path.exists(f"{old}/state"):
                builds.remove(old)
    os.mkdir(folder := f"{_RUN_ROOTS}/{_RUN_ROOT_PREFIX}{os.urandom(8).hex()}", 0o700)
    os.symlink(state, f"{folder}/state")
    return folder


def _succeeds(wait: Command) -> bool:
    try:
        builds.run(wait)
    except BuildFailed as error:
        if "no such container" not in str(error):
            raise
        return False
    return True


def _private_mounts(argv: list[str]) -> list[str]:
    """Podman run by root would leave its mounts on the host when it is killed."""
    return ["unshare", "--mount", "--propagation=slave", *argv] if os.geteuid() == 0 else argv


def _passed(env: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if not name.startswith(_READ_BY_PODMAN)}


def _variables(env: dict[str, str]) -> list[str]:
    """Names most variables without their values, which may be secrets."""
    passed = _passed(env)
    return [f"--env={name}" if name in passed else f"--env={name}={env[name]}" for name in env]


def _own_limits() -> list[str]:
    """Podman replaces these two limits unless they are stated. The job inherits all others."""
    with open("/proc/sys/kernel/pid_max", "rb") as file:
        most = int(file.read())  # Podman lowers its own limit to this, and may not raise it again.
    processes = (n if 0 <= n < most else most for n in resource.getrlimit(resource.RLIMIT_NPROC))
    files = resource.getrlimit(resource.RLIMIT_NOFILE)
    return ["--ulimit=nofile={}:{}".format(*files), "--ulimit=nproc={}:{}".format(*processes)]


def _umask() -> int:
    os.umask(mask := os.umask(0))
    return mask
