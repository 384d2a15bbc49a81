"""Installs a release of gpuyard, or today's code, into a small virtual environment.

The environment borrows its dependencies from the one that runs the tests, so it needs no network.
It uses no PYTHONPATH, which jobs would inherit from their submitter.
"""

import compileall
import io
import os
import shutil
import subprocess
import sysconfig
import tarfile
import tempfile
import venv
from pathlib import Path

import pytest

from tests.releases import witness
from tests.support.harness import ROOT, until

TODAY = "today"


def export(commit, folder):
    """Writes out the files of a commit, or skips the test if this clone cannot."""
    if not shutil.which("git"):
        pytest.skip("earlier releases are installed from git's history, and git is missing")
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit], capture_output=True)
    if archive.returncode:
        why = archive.stderr.decode().strip()
        pytest.skip(f"this clone cannot give commit {commit[:7]}; fetch its history ({why})")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extraction_filter = getattr(tarfile, "tar_filter", None)
        files.extractall(folder)


def package(cache, release=None):
    """The compiled `gpuyard` package of a release, or of today. It is made once for each cache."""
    label = release.name if release else TODAY
    if not (target := cache / label).exists():
        with tempfile.TemporaryDirectory() as scratch:
            if release:
                export(release.commit, scratch)
            source = Path(scratch if release else ROOT) / "gpuyard"
            shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__"))
        (target / witness.LABEL_FILE).write_text(label)
        compileall.compile_dir(target, quiet=1)
    return target


class Installation:
    """Give its `python` to a `Yard`, as in `yard.start_worker(python=old.python)`."""

    def __init__(self, folder, package):
        venv.create(folder, symlinks=True)
        self.python = folder / "bin/python"
        self._site = next(folder.glob("lib/python*/site-packages"))
        self._notes = folder / "imported"
        self._notes.mkdir()
        shutil.copy(witness.__file__, self._site / "_witness.py")
        # Python runs no .pth file of a folder that is named in one, so the editable installation
        # of gpuyard that lies among the dependencies stays out of sight.
        lines = [*{sysconfig.get_path("purelib"), sysconfig.get_path("platlib")}]
        lines.append(f"import _witness; _witness.watch({str(self._notes)!r})")
        (self._site / "tests.pth").write_text("\n".join(lines) + "\n")
        self.install(package)

    def install(self, package):
        """Replaces the files of gpuyard, as pip does. Running processes keep what they imported."""
        target = self._site / "gpuyard"
        if target.exists():
            shutil.rmtree(target)
        shutil.copytree(package, target, copy_function=os.link)
        self.label = (target / witness.LABEL_FILE).read_text()

    def release_of(self, pid):
        """The label of the code that a process of this installation imported, such as `v0_1_0`."""
        note = self._notes / str(pid)
        what = f"process {pid} to import gpuyard under {self.python}"
        return until(lambda: note.exists() and note.read_text(), what)
