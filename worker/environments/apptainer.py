"""Unpacks an image with Apptainer, and runs commands in it."""

import os

from . import builds, mounts
from .builds import Command
from .plan import READY, ImagePlan, Mount


class Apptainer:
    def __init__(self, image: ImagePlan, scratch: str, host_env: dict[str, str]) -> None:
        self._image, self._scratch = image, scratch
        self._program = [image["program"], "--silent"]
        self._host_env = host_env

    def unpack(self, folder: str) -> None:
        """Makes a plain folder, which starts faster than a SIF file and needs no FUSE."""
        os.mkdir(temporary := f"{folder}/temporary")
        env = self._host_env | {"APPTAINER_TMPDIR": temporary, "APPTAINER_CACHEDIR": temporary}
        argv = ["build", "--sandbox", "--fix-perms", f"{folder}/root", self._image["source"]]
        builds.run(Command([*self._program, *argv], env), self._scratch)
        builds.remove(temporary)

    def command(self, job: Command, cwd: str, mounted: list[Mount], is_main: bool) -> Command:
        image = self._image
        # With --contain, /dev holds no GPU. With --no-eval, no shell expands the job's words.
        flags = ["--contain", "--cleanenv", "--no-eval", "--no-mount=home,tmp,cwd", f"--pwd={cwd}"]
        if os.geteuid() == 0:
            flags.append("--no-privs")
        mounted = mounted + [(path, path, False) for path in image["device_files"]]
        if image["nvidia_gpus"]:  # --nv brings the driver's libraries, but also every GPU.
            builds.write(empty := f"{self._scratch}/hidden", "")
            mounted += [(empty, path, True) for path in image["hidden_files"]]
            flags.append("--nv")
        if os.path.exists("/etc/hosts"):  # Ranks find each other by name.
            mounted.insert(0, ("/etc/hosts", "/etc/hosts", True))
        names = (name for name in job.env if name.isascii() and name.isidentifier())
        env = {f"APPTAINERENV_{name}": job.env[name] for name in names if name != "HOME"}
        root = f"{image['entry']}/{READY}/root"
        argv = [*self._program, "exec", *flags, *map(mounts.flag, mounted), root, *job.argv]
        return Command(argv, self._host_env | env)

    def join(self, job: Command, cwd: str, mounted: list[Mount]) -> Command:
        """A second instance has the same files as the first, and sees the same processes."""
        return self.command(job, cwd, mounted, is_main=False)
