"""Pins a release: `python -m tests.releases.pin COMMIT FOLDER_NAME`, as root.

The release writes its data in namespaces of its own. There it has a neutral host name, boot id,
folder and environment, and no network but loopback, so nothing of this machine gets into the data.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.releases.installation import Installation, export, package
from tests.releases.pinned import HERE, Release
from tests.releases.reading import HOST
from tests.support.harness import ROOT

STAGE = Path("/srv/gpuyard")
BOOT_ID = "00000000-0000-4000-8000-000000000000"
ENV = {
    "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
    "HOME": str(STAGE),
    "LANG": "C.UTF-8",
    "PYTHONUNBUFFERED": "1",
}
UNSHARE = ["unshare", "--mount", "--uts", "--net", "--pid", "--fork", "--mount-proc"]


def run(*command, **options):
    return subprocess.run(command, check=True, **options)


def disguise_this_machine():
    run("mount", "-t", "tmpfs", "none", STAGE.parent)
    STAGE.mkdir()
    (STAGE / "boot_id").write_text(BOOT_ID)
    run("mount", "--bind", STAGE / "boot_id", "/proc/sys/kernel/random/boot_id")
    if (machine_id := Path("/etc/machine-id")).exists():
        (STAGE / "machine-id").write_text(BOOT_ID.replace("-", ""))
        run("mount", "--bind", STAGE / "machine-id", machine_id)
    run("hostname", HOST)
    run("ip", "link", "set", "lo", "up")


def write_with(release):
    """Runs `writing.py` under the release, with the release's own test harness."""
    installation = Installation(STAGE / "venv", package(STAGE / "packages", release))
    with tempfile.TemporaryDirectory() as scratch:
        export(release.commit, scratch)
        shutil.copytree(Path(scratch) / "tests", STAGE / "tests")
    shutil.copytree(HERE, STAGE / "tests/releases", dirs_exist_ok=True)
    run(installation.python, "-m", "tests.releases.writing", release.folder, cwd=STAGE, env=ENV)


def inside_namespaces(name):
    disguise_this_machine()
    write_with(Release(HERE / name))


def main(commit, name):
    release = Release(HERE / name)
    full = run("git", "-C", ROOT, "rev-parse", "--verify", commit, stdout=subprocess.PIPE).stdout
    release.folder.mkdir()  # fails if the release is pinned already
    (release.folder / "commit").write_bytes(full)
    code = f"from tests.releases import pin; pin.inside_namespaces({name!r})"
    try:
        run(*UNSHARE, sys.executable, "-c", code, cwd=ROOT)
    except BaseException:
        shutil.rmtree(release.folder)
        raise


if __name__ == "__main__":
    main(*sys.argv[1:])
