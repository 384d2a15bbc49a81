"""Descriptors, disk space and shared memory that run out, and what a job's own token may do."""

import os
import resource
import socket
import sys
import uuid
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from gpuyard.driver.client.channel import Channel
from gpuyard.driver.client.client import Client
from gpuyard.model.errors import Forbidden
from gpuyard.wire.messages import replies, requests
from gpuyard.wire.tokens import Token
from tests.support.busy_cluster import user
from tests.support.harness import until
from tests.support.machines import as_root, shell


def test_a_worker_with_few_descriptors_says_how_many_containers_it_holds(master):
    worker = master.start_worker(via=shell("ulimit -n 128"))
    assert master.client.workers()[0].max_containers == 8
    note = master.write("note", "")
    array = master.client.run(master.gated(), cores=0.001, array="0-59", files=[note])
    until(lambda: array.logs().count("up") == 8)
    assert "holds its limit of 8 containers" in master.client.why(array.id).reason
    master.open_gate()
    assert array.wait().elements == {"FINISHED": 60}

    # A job can put anything where gpuyard's own programs say why they cannot start.
    before = psutil.Process(worker.pid).num_fds()
    script = "mkdir ../cannot-start.txt; exit 1"
    failing = master.client.run(["sh", "-c", script], array="0-39%1", files=[note])
    assert failing.wait().elements == {"FAILED": 40}
    assert psutil.Process(worker.pid).num_fds() < before + 10


@pytest.mark.parametrize("spare", [0, 3])
def test_a_keeper_that_cannot_start_a_process_fails_no_job(yard, spare):
    first = yard.running(yard.gated())
    keeper = psutil.Process(first.status().containers[0].pid).parent()
    yard.open_gate()
    first.wait()
    until(lambda: not list(yard.home.glob("workers/*/*/records/*")))
    few = keeper.num_fds() + spare
    resource.prlimit(keeper.pid, resource.RLIMIT_NOFILE, (few, 1000))
    jobs = []

    def refused():
        jobs.append(yard.client.run(["true"]))
        return "cannot start more containers: Too many open files" in yard.workers["w1"].err

    until(refused)
    resource.prlimit(keeper.pid, resource.RLIMIT_NOFILE, (1000, 1000))
    assert {job.wait().state for job in jobs} == {"FINISHED"}


def test_a_master_out_of_descriptors_says_so_and_recovers(yard):
    job = yard.running(yard.gated())
    resource.prlimit(yard.master.pid, resource.RLIMIT_NOFILE, (64, 64))
    with ExitStack() as crowd:
        for _ in range(80):
            crowd.enter_context(socket.create_connection(("127.0.0.1", yard.port)))
        yard.master.says("out of file descriptors")
        yard.open_gate()
        assert job.wait().state == "FINISHED"
    yard.master.says("free again")
    assert yard.cli("run", "echo", "fine").out == "fine\n"


@as_root
def test_the_oldest_ended_logs_go_first_when_space_is_short(bare):
    bare.start_master({"spark.worker.timeout": 4})
    (volume := bare.folder / "volume").mkdir()
    via = shell(f"mount -t tmpfs -o size=16m none {volume}", namespaces=["-m"])
    bare.start_worker("w1", "--work-dir", volume, gpus=1, via=via)
    flood = "head -c 500000 /dev/zero"
    live = bare.running(["sh", "-c", f"{flood}; {bare.gated()[2]}"])
    small = bare.client.run(["echo", "why it failed"], gpus=1)
    jobs = [bare.client.run(flood.split(), gpus=1) for _ in range(45)]
    assert {job.wait().state for job in jobs} == {"FINISHED"}
    until(lambda: len(jobs[0].logs()) < 500_000)
    assert "has cleaned up the log" in bare.cli("logs", jobs[0].id).err
    assert small.logs() == "why it failed\n" and len(live.logs()) > 500_000
    last = until(lambda: (job := bare.client.run(["echo", "fine"])).wait() and job.logs())
    assert last == "fine\n"


def test_what_a_killed_job_leaves_in_shared_memory_is_removed(yard):
    names = ("open", "mapped", "shared", "read", "older", "finished")
    paths = {name: Path(f"/dev/shm/gpuyard-test-{uuid.uuid4().hex}") for name in names}
    script = f"""if True:
        import mmap, os, time
        held = [open("{paths["open"]}", "w"), open("{paths["shared"]}", "w")]
        held.append(open("{paths["older"]}", "a"))
        with open("{paths["mapped"]}", "w+b") as file:
            file.truncate(4096)
            held.append(mmap.mmap(file.fileno(), 4096))
        print("up")
        while not os.path.exists("{paths["read"]}"):
            time.sleep(0.02)
        held.append(open("{paths["read"]}"))
        print("reading")
        time.sleep(300)
    """
    try:
        paths["older"].touch()
        job = yard.running([sys.executable, "-c", script])
        paths["read"].touch()
        until(lambda: "reading" in job.logs())
        assert yard.client.run(["touch", paths["finished"]]).wait().state == "FINISHED"
        with open(paths["shared"]):
            job.kill()
            job.wait()
        assert [name for name in names if paths[name].exists()] == list(names[2:])
    finally:
        for path in paths.values():
            path.unlink(missing_ok=True)


def acting_as(yard, owner):
    """A running job of that client's, and a client that holds the job's own token."""
    job = owner.run(["sh", "-c", f"echo $GPUYARD_TOKEN; {yard.gated()[2]}"], env=yard.mark)
    token = Token.parse(until(job.logs).split()[0], "the job")
    return job, Client(yard.contact._replace(token=token))


def test_a_jobs_token_reads_only_its_own_environment_and_that_of_what_it_submits(yard):
    ana = user(yard, "ana")
    job, inside = acting_as(yard, ana)
    sibling, _ = acting_as(yard, ana)
    child, _ = acting_as(yard, inside)
    for app in (job, child):
        assert (
            inside.call(requests.GetDriverSetup(app.id), replies.DriverSetup)
            .spec.groups[0]
            .program.env
        )
    with pytest.raises(Forbidden, match="may not enter"):
        inside.call(requests.GetDriverSetup(sibling.id), replies.DriverSetup)
    with pytest.raises(Forbidden, match="may not enter"):
        Channel(inside, f"{sibling.id}-1").run(["env"], None, None)
    assert inside.app(sibling.id).kill().ending == "KILLED"


@as_root
def test_a_jobs_token_does_not_pass_on_the_right_to_run_as_root(yard):
    _, inside = acting_as(yard, yard.client)
    assert "it would run as root" in inside.run(["id"]).wait().reason


def test_a_revoked_users_jobs_run_on_but_submit_nothing(yard):
    job, inside = acting_as(yard, user(yard, "ana"))
    _, in_child = acting_as(yard, inside)
    yard.client.revoke_token("ana")
    newer, _ = acting_as(yard, user(yard, "ana"))
    yard.master.crash()
    yard.start_master()
    for client in (inside, in_child):
        with pytest.raises(Forbidden, match="It runs on, but may not submit"):
            client.run(["true"])
        with pytest.raises(Forbidden, match="revoked"):
            client.app(newer.id).kill()
    yard.open_gate()
    assert yard.client.app(job.id).wait().state == "FINISHED"


def test_forwarding_is_audited_and_a_root_worker_allows_only_the_jobs_own_ports(yard):
    listen = "import socket, time; s = socket.create_server(('127.0.0.1', 0)); "
    job = yard.running(
        [sys.executable, "-c", f"{listen}print(s.getsockname()[1]); time.sleep(300)"]
    )
    own = int(until(lambda: job.logs().endswith("\n") and job.logs()))
    for _ in range(3):
        Channel(yard.client, f"{job.id}-1").connect(own)
    assert [e.detail for e in yard.client.audit() if e.action == "forward"] == [f"port {own}"]
    if os.geteuid() == 0:
        with (
            socket.create_server(("127.0.0.1", 0)) as other,
            pytest.raises(Forbidden, match="not listen"),
        ):
            Channel(yard.client, f"{job.id}-1").connect(other.getsockname()[1])
