"""Leases are kept and kills work, whatever a disk, a mount or a job does to a keeper."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.harness import alive, until
from tests.support.machines import as_root, frozen, hung_mount, own_volume, shell

PRIVATE_MOUNTS = shell(namespaces=["-m"])


def others_work(yard):
    job = yard.client.run(["echo", "fine"])
    return (job.wait().state, job.logs()) == ("FINISHED", "fine\n")


def killed(job):
    job.kill(grace=0)
    return job.wait().state == "KILLED"


@as_root
def test_a_lease_is_kept_while_the_workers_disk_hangs(bare):
    bare.start_master({"spark.worker.timeout": 2, "gpuyard.master.lease": 3})
    volume = bare.folder / "volume"
    worker = bare.start_worker("w1", "-d", volume, gpus=1, via=own_volume(bare, volume))
    script = "[ $GPUYARD_ATTEMPT = 2 ] || while :; do echo x; sleep 0.05; done"
    job = bare.running(["flock", "-n", "only-copy", "sh", "-c", script], gpus=1, retries=1, grace=0)
    bare.start_worker("w2", gpus=1)
    with frozen(worker, volume):
        worker.send_signal(signal.SIGSTOP)
        assert job.wait().state == "FINISHED"
    assert [(c.worker, c.state) for c in job.view.containers] == [("w1", "LOST"), ("w2", "EXITED")]


@as_root
def test_a_worker_whose_disk_hangs_still_kills_and_reports_ends(master):
    volume = master.folder / "volume"
    worker = master.start_worker("w1", "-d", volume, gpus=3, via=own_volume(master, volume))
    doomed = master.running(["sh", "-c", "while :; do echo x; sleep 0.05; done"], gpus=1)
    ending = master.running(master.gated(then="echo last; exit 3"), gpus=1)
    attached = master.start("run", *master.gated(then="echo last"))
    attached.says("up")
    with frozen(worker, volume):
        waiting = master.client.run(["echo", "fine"], gpus=1)
        master.open_gate()
        assert killed(doomed) and ending.wait().exit_code == 3
        assert attached.ends() == 0 and "has not reached the worker's disk" in attached.err
    assert waiting.wait().state == "FINISHED"
    until(lambda: ending.logs() == "up\nlast\n")


@as_root
@pytest.mark.parametrize("forked", [False, True], ids=["vfork", "fork"])
def test_a_job_that_starts_on_a_hung_mount_can_be_killed(master, forked):
    """Only a fork can pin its cores before it runs the program."""
    pinning = {"gpuyard.worker.pinCores": forked}
    worker = master.start_worker(gpus=1, settings=pinning, via=PRIVATE_MOUNTS)
    (mount := master.folder / "nfs").mkdir()
    with hung_mount(worker, mount):
        ways = [("true", {"cwd": mount}), (mount / "x", {}), ("true", {"env": {"PATH": mount}})]
        for program, options in ways:
            job = master.client.run([program], gpus=1, cores=1, **options)
            assert others_work(master) and job.status().state == "ACCEPTED"
            assert killed(job) and master.client.gpus()[0].free == 1


@as_root
def test_a_job_whose_log_folder_hangs_can_be_killed(master):
    worker = master.start_worker(gpus=1, via=PRIVATE_MOUNTS)
    job = master.running(master.gated(), gpus=1)
    with hung_mount(worker, next(master.home.glob("workers/*/*/apps/1/1"))):
        reader = master.start("logs", job.id)  # The master may have the end of the log by now.
        assert reader.ends() in (0, 125) and "out of reach" in reader.err
        assert others_work(master) and killed(job) and others_work(master)


def test_a_job_that_puts_fifos_in_place_of_its_files_holds_up_nothing(yard):
    job = yard.running(yard.gated(then="exit 3"))
    folder = next(yard.home.glob("workers/*/*/apps/1/1"))
    for name in ("stdout", "stderr", "exit.json", "exit.json.new", "cannot-start.txt"):
        (folder / name).unlink(missing_ok=True)
        os.mkfifo(folder / name)
    assert job.logs() == "" and others_work(yard)
    yard.workers["w1"].crash()
    yard.start_worker(gpus=4)
    yard.open_gate()
    assert job.wait().exit_code == 3


@pytest.mark.parametrize("adopted", [False, True])
def test_a_job_whose_keeper_is_stopped_can_be_killed(yard, adopted):
    job = yard.running(yard.gated(), gpus=4)
    pid = job.status().containers[0].pid
    psutil.Process(pid).parent().suspend()
    if adopted:
        yard.workers["w1"].crash()
        yard.start_worker(gpus=4)
    assert others_work(yard) and killed(job) and not alive(pid)


@as_root
def test_a_keeper_that_cannot_be_continued_is_killed_with_its_job(yard):
    job = yard.running(yard.gated(), gpus=4)
    pid = job.status().containers[0].pid
    hold = (
        "import ctypes, sys; print(ctypes.CDLL(None).ptrace(16, int(sys.argv[1]), 0, 0)); input()"
    )
    debugger = yard.spawn(
        [sys.executable, "-uc", hold, psutil.Process(pid).ppid()], stdin=subprocess.PIPE
    )
    debugger.says("^0")
    assert killed(job) and not alive(pid)
    assert "does not answer" in yard.workers["w1"].err
