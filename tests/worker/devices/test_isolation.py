import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import gpuyard
from gpuyard.driver.submission.upload import Upload
from gpuyard.model.spec import AppSpec, Ask, GroupSpec, Program
from gpuyard.worker.devices import isolation
from tests.support.busy_cluster import user
from tests.support.harness import until

ON = {"gpuyard.worker.isolation": "on"}
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
landlock = pytest.mark.skipif(isolation.obstacle() is not None, reason="needs Landlock")
TRY_ALL = """export CUDA_VISIBLE_DEVICES=0,1,2,3
for f in $0*; do (exec 3<>$f) 2>/dev/null && basename $f; done; true"""


def stand_ins(yard):
    files = [yard.write(f"dev/card{n}", "") for n in range(3)]
    devices = [{"address": str(n), "files": [str(file)]} for n, file in enumerate(files)]
    entry = {"id": {"componentName": "spark.worker", "resourceName": "gpu"}, "addresses": [0, 1, 2]}
    return {
        "spark.worker.resourcesFile": yard.write(
            "gpus.json", json.dumps([entry | {"devices": devices}])
        )
    }


@landlock
def test_a_container_opens_only_its_own_gpus_and_all_else_as_usual(master):
    master.start_worker(settings=ON | stand_ins(master))
    (work := master.folder / "work").mkdir()
    master.running(master.gated(), gpus=1)
    prefix = master.folder / "dev/card"
    for gpus, opened in ((2, "card1\ncard2\n"), (0, "")):
        assert master.cli("run", "--gpus", gpus, "--", "sh", "-c", TRY_ALL, prefix).out == opened
    usual = "import os; os.mkdir('a'); open('f', 'w'); os.rename('f', 'a/f'); "
    usual += "print(os.environ['CUDA_VISIBLE_DEVICES'])"
    assert (
        master.cli("run", "--gpus", 2, "--", sys.executable, "-c", usual, cwd=work).out == "0,1\n"
    )
    assert master.cli("exec", 1, "--", "sh", "-c", TRY_ALL, prefix).out == "card0\n"
    conf = {"spark.executor.resource.gpu.amount": 2, "spark.task.resource.gpu.amount": 1}
    with gpuyard.Context(conf) as context:
        both = lambda: (gpuyard.task_context().resources["gpu"], os.environ["CUDA_VISIBLE_DEVICES"])  # noqa: E731
        assert context.submit(both).result() == (["1"], "0")


@landlock
@as_root
def test_nvidia_nodes_go_by_minor_number_and_cuda_is_given_uuids(master):
    nodes = "for n in 0 1 2 3; do mknod -m 666 /dev/nvidia$n c 1 3; done"
    usual = "mknod -m 666 /dev/null c 1 3; mknod -m 666 /dev/zero c 1 5"
    via = [
        "unshare",
        "-m",
        "sh",
        "-ec",
        f'mount -t tmpfs none /dev; {usual}; {nodes}; exec "$@"',
        "-",
    ]
    machine = master.machine("workstation")
    master.start_worker(settings=ON, env=machine.env, via=via)
    script = f"echo $CUDA_VISIBLE_DEVICES; {TRY_ALL}"
    seen = master.cli("run", "--gpu-model", "4090", "--", "sh", "-c", script, "/dev/nvidia").out
    assert seen.split() == [machine.uuids[2], "nvidia1"]


def test_a_worker_that_cannot_isolate_does_not_start(master):
    script = master.write("find", '#!/bin/sh\necho \'{"name": "gpu", "addresses": ["0"]}\'', 0o755)
    settings = ON | {"spark.worker.resource.gpu.discoveryScript": script}
    worker = master.start_worker(settings=settings, ready=False)
    assert worker.ends() == 125 and "device files of GPU 0 are not known" in worker.err


HOG = """
import os, sys, time
data = b"x" * (int(sys.argv[1]) << 20)
for _ in range(3):
    if not os.fork():
        data = bytearray(data) if sys.argv[2] == "copy" else data
        break
else:
    print("up")
while not os.path.exists("gate"):
    time.sleep(0.02)
"""


def test_stated_memory_is_a_limit_on_the_tree_with_shared_pages_counted_once(bare):
    bare.start_master({"gpuyard.master.memoryPerGpu": "10m"})
    bare.start_worker(gpus=1)
    hog = [sys.executable, bare.write("hog.py", HOG), 100]
    sharing = bare.running([*hog, "share"], memory="200m")
    by_default = bare.running([*hog, "copy"], gpus=1)
    copying = bare.client.run([*hog, "copy"], memory="200m").wait()
    assert (copying.exit_code, copying.containers[0].cause) == (137, "memory")
    assert "over its memory limit of 200 MiB" in copying.reason
    bare.open_gate()
    assert sharing.wait().state == by_default.wait().state == "FINISHED"


@pytest.mark.skipif(not {0, 1} <= os.sched_getaffinity(0), reason="needs CPUs 0 and 1")
def test_stated_cores_are_pinned_near_the_gpu(master):
    machine = master.machine("workstation", "gpu 2 cpus=1")
    master.start_worker(settings={"gpuyard.worker.pinCores": True}, env=machine.env)
    where = [sys.executable, "-c", "import os; print(sorted(os.sched_getaffinity(0)))"]
    assert master.cli("run", "--gpu-model", "4090", "--cores", 1, "--", *where).out == "[1]\n"
    assert (
        master.cli("run", "--gpus", 1, "--", *where).out == f"{sorted(os.sched_getaffinity(0))}\n"
    )


@pytest.fixture
def rooted(master):
    work = Path(tempfile.mkdtemp())
    work.chmod(0o755)
    master.start("worker", "--name", "w1", "--work-dir", work, "--simulate-gpus", 0).says(
        "registered"
    )
    yield master
    shutil.rmtree(work)


@as_root
def test_a_root_worker_runs_each_container_as_its_owner(rooted):
    nobody, daemon = user(rooted, "nobody"), user(rooted, "daemon")
    script = "id -un; echo $USER; cat note; echo x > mine && echo wrote > /dev/stdout; sleep 999"
    first = nobody.run(
        ["sh", "-c", script], files=[rooted.write("note", "shipped\n")], clean_env=True
    )
    until(lambda: first.logs() == "nobody\nnobody\nshipped\nwrote\n")
    container = first.status().containers[0]
    keeper = subprocess.check_output(["ps", "-o", "ppid=", str(container.pid)], text=True).strip()
    secrets = [
        rooted.home / "local.json",
        f"{container.folder}/mine",
        f"{container.folder}/../../files",
    ]
    secrets += [f"/proc/{pid}/environ" for pid in (keeper, container.pid)]
    prying = daemon.run(["cat", *secrets], cwd="/", clean_env=True)
    prying.wait()
    assert prying.logs() == "" and prying.logs("stderr").count("Permission denied") == len(secrets)
    assert "Permission denied" in daemon.run(["true"], cwd=rooted.home).wait().reason
    assert rooted.cli("exec", first.id, "--", "id", "-un").out == "nobody\n"

    link = f"ln -s {rooted.home}/local.json ../cannot-start.txt; exit 1"
    assert (
        "gy1_" not in nobody.run(["sh", "-c", link], files=["note"], clean_env=True).wait().reason
    )


@as_root
def test_shipped_folders_cannot_lead_root_out_through_a_link(rooted):
    (outside := rooted.folder / "outside").mkdir()
    (rooted.folder / "first").mkdir()
    (rooted.folder / "first/x").symlink_to(outside)
    rooted.write("second/x/marker", "")
    nobody = user(rooted, "nobody")
    files = nobody.ship(
        [Upload(rooted.folder / name, name, True, spread=True) for name in ("first", "second")]
    )
    job = GroupSpec("job", Ask(1000), Program((b"true",), files=files))
    assert "only one folder" in nobody.submit_spec(AppSpec("x", (job,))).wait().reason
    assert not any(outside.iterdir())


@as_root
def test_root_and_strangers_are_refused(rooted):
    assert (
        "no Unix account named nosuchuser" in user(rooted, "nosuchuser").run(["true"]).wait().reason
    )
    namesake = user(rooted, "root")
    assert "it would run as root" in namesake.run(["true"]).wait().reason
    own = rooted.running(rooted.gated())
    refused = rooted.cli("exec", "--token-file", "root.token", own.id, "--", "id", code=125)
    assert "takes the master's own token" in refused.err
