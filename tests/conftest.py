import os
import signal
import subprocess
from contextlib import closing

import pytest
from hypothesis import settings

from tests.support.harness import ROOT, Yard
from tests.support.postgres import Postgres

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell starts background commands with SIGINT ignored, which the tests' children would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nvml")
    subprocess.run(["sh", ROOT / "tests/support/fake_nvml/build", folder], check=True)
    return folder


@pytest.fixture(scope="session")
def postgres():
    with closing(Postgres()) as server:
        yield server


@pytest.fixture
def bare(tmp_path, nvml_library, monkeypatch):
    """No daemon yet. This process has the same environment as those that it starts."""
    yard = Yard(tmp_path, nvml_library)
    for name in os.environ.keys() - yard.env.keys():
        monkeypatch.delenv(name)
    for name, value in yard.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    yield yard
    yard.close()


@pytest.fixture
def master(bare):
    bare.start_master()
    return bare


@pytest.fixture
def yard(master):
    """A master, and one worker with four simulated GPUs."""
    master.start_worker(gpus=4)
    return master
