"""The README's two-machine cluster: each machine a network namespace with a folder of its own."""

import os
import shutil
import subprocess
import sys
import uuid

import pytest

from tests.cli.jobs.test_submit import ANSWER, MAIN_JOB
from tests.support.harness import NO_ACCOUNTS, ROOT

pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("ip"), reason="network namespaces need root and iproute2"
)


@pytest.fixture
def machines(bare):
    """Options for running a command on the head or on the node. Neither sees the other's folder."""
    head, node = (f"gpuyard-{uuid.uuid4().hex[:8]}" for _ in range(2))

    def ip(line):
        subprocess.run(["ip", *line.split()], check=True)

    def on(namespace, name, hidden):
        (bare.folder / name).mkdir()
        setup = f'hostname {name} && mount -t tmpfs none {bare.folder / hidden} && exec "$@"'
        via = ["ip", "netns", "exec", namespace, "unshare", "-mu", "sh", "-c", setup, "-"]
        return {"via": via, "cwd": bare.folder / name, "env": {"GPUYARD_HOME": bare.folder / name}}

    try:
        for namespace in (head, node):
            ip(f"netns add {namespace}")
        ip(f"link add eth0 netns {head} type veth peer name eth0 netns {node}")
        for number, namespace in enumerate((head, node), 1):
            ip(f"-n {namespace} address add 10.77.0.{number}/24 dev eth0")
            ip(f"-n {namespace} link set eth0 up")
            ip(f"-n {namespace} link set lo up")
        yield on(head, "head", "node"), on(node, "node", "head")
    finally:
        for namespace in (head, node):
            subprocess.run(["ip", "netns", "delete", namespace])


@pytest.mark.slow
def test_drivers_and_executors_find_each_other(bare, machines):
    head, node = machines
    bare.start("master", **head).says("listening at gpuyard://head:7077")
    for role in (["--worker"], ["--user", "ana"]):
        with open(bare.cli("token", "create", *role, **head).out_path) as pasted:
            bare.cli("login", "gpuyard://10.77.0.1:7077", stdin=pasted, **node)
    size = ["--cores", 8, "--memory", "8g", "--simulate-gpus", 4]
    for machine in machines:
        bare.start("worker", *size, *NO_ACCOUNTS, **machine).says("registered")

    # Each driver takes its own machine's four GPUs, so its executors are on the other.
    for machine, other in ((head, "node"), (node, "head")):
        app = shutil.copy(ROOT / "examples/primes.py", machine["cwd"])
        done = bare.cli("submit", *MAIN_JOB, app, **machine)
        assert ANSWER in done.out and f" on {other}, GPU" in done.out
    app_id = bare.cli("submit", *MAIN_JOB, "--deploy-mode", "cluster", "primes.py", **node).out
    assert ANSWER in bare.cli("logs", "-f", app_id, **node).out

    # Rank 0 is on the master's host, which it knows as loopback and the other does not.
    meet = shutil.copy(ROOT / "tests/support/rendezvous.py", head["cwd"])
    gang = bare.cli("run", "--nodes", 2, "--files", meet, sys.executable, "rendezvous.py", **head)
    assert "ranks [1] met" in gang.out
    assert all(gpu["free"] == 1 for gpu in bare.json("gpus", **head))
