"""On a machine with an NVIDIA GPU: `pytest -m gpu`."""

import subprocess

import pytest

from tests.cli.jobs.test_submit import ANSWER
from tests.support.harness import ROOT, conf, until

pytestmark = pytest.mark.gpu


@pytest.fixture
def real(master):
    master.start_worker(settings={"spark.worker.resource.gpu.amount": 1})
    return master


def test_nvml_agrees_with_nvidia_smi_and_with_the_bundled_script(real):
    listed = subprocess.check_output(["nvidia-smi", "-L"], text=True)
    by_nvml = {(gpu.address, gpu.uuid) for gpu in real.client.gpus()}
    assert by_nvml and all(uuid in listed for _, uuid in by_nvml)
    until(lambda: real.client.gpus()[0].memory_used_mib is not None)
    real.workers["w1"].terminate()
    real.workers["w1"].wait()
    real.start_worker(settings={"spark.worker.resource.gpu.discoveryScript": "nvidia"})
    assert {(gpu.address, gpu.uuid) for gpu in real.client.gpus()} == by_nvml


def test_the_example_runs_on_cuda(real):
    one = {"spark.executor.resource.gpu.amount": 1, "spark.task.resource.gpu.amount": 1}
    done = real.cli("submit", *conf(one), ROOT / "examples/primes.py")
    assert ANSWER in done.out and "by CUDA" in done.out and "by CPU" not in done.out
    real.assert_all_free()
