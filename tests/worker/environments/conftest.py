import os
import pwd
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.support.harness import Yard

from . import packages


@pytest.fixture(autouse=True)
def no_index(monkeypatch):
    """Workers inherit this, so uv cannot reach an index even if a test's file forgets to say so."""
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_NO_CONFIG", "1")


@pytest.fixture(scope="session")
def wheels():
    """A folder of wheels that every account can read."""
    with tempfile.TemporaryDirectory(prefix="gpuyard-wheels-") as name:
        (folder := Path(name)).chmod(0o755)
        packages.wheel(folder, "alpha", requires=["beta"])
        packages.wheel(folder, "beta", "1.0")
        packages.wheel(folder, "beta", "2.0")
        yield folder


@pytest.fixture
def requirements(bare, wheels):
    def write(*lines, name="requirements.txt"):
        return bare.write(name, "\n".join(["--no-index", f"--find-links {wheels}", *lines, ""]))

    return write


def need(program):
    """Skips a test whose program is absent, except in CI, which installs all of them."""
    if not (path := shutil.which(program)):
        assert not os.environ.get("REQUIRE_IMAGE_RUNTIMES"), f"{program} is not on the PATH"
        pytest.skip(f"{program} is not installed")
    return path


def entries(yard: Yard, pattern="*-*"):
    return sorted(yard.folder.glob(f"home/workers/*/*/environments/*/{pattern}"))


def other_accounts(count):
    if os.geteuid() != 0:
        pytest.skip("only root can switch accounts")
    return [pwd.getpwnam(name) for name in ("daemon", "nobody")[:count]]


@pytest.fixture
def open_folder():
    """A folder that every account can reach, which pytest's own folders are not."""
    with tempfile.TemporaryDirectory(prefix="gpuyard-test-") as name:
        Path(name).chmod(0o755)
        yield Path(name)
