"""Nothing that was acknowledged is lost without a word: damage, restores, and refused writes."""

import resource
import signal
import sys
import time

import pytest

from tests.support.busy_cluster import user
from tests.support.harness import until
from tests.support.machines import as_root, inside, own_volume


def files_of(state):
    return {path.name: path.read_bytes() for path in state.iterdir() if path.is_file()}


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at : at + 8] = bytes(byte ^ 0xFF for byte in data[at : at + 8])
    path.write_bytes(data)


DAMAGE = {
    "log's middle": lambda db, log: flip(log, log.stat().st_size // 2),
    "log's header": lambda db, log: flip(log, 16),
    "log's last commit": lambda db, log: flip(log, log.stat().st_size - 100),
    "log cut": lambda db, log: log.write_bytes(log.read_bytes()[:50_000]),
    "log deleted": lambda db, log: log.unlink(),
    "file cut": lambda db, log: db.write_bytes(db.read_bytes()[:8192]),
}


@pytest.fixture
def crashed(master):
    """The state of a master that was killed with twelve jobs in its write-ahead log."""
    state = next(master.home.glob("master@*"))
    master.client.info()
    until(lambda: (state / "state.db-wal").stat().st_size == 0, "the log to be emptied")
    for _ in range(12):
        master.client.run(["true"])
    master.master.crash()
    return state


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_master_that_has_lost_commits_refuses_to_start_and_changes_no_byte(
    master, crashed, damage
):
    DAMAGE[damage](crashed / "state.db", crashed / "state.db-wal")
    before = files_of(crashed)
    refused = master.cli("master", "-h", "127.0.0.1", "-p", 0, code=125)
    assert "Start from a backup" in refused.err and files_of(crashed) == before


def test_what_is_left_can_be_salvaged_and_no_id_is_given_twice(master, crashed):
    DAMAGE["log's middle"](crashed / "state.db", crashed / "state.db-wal")
    before = files_of(crashed)
    assert "--salvage" in master.cli("backup", "refused", code=125).err
    master.cli("backup", "--salvage", "rest")
    master.start_master(flags=["--state", "rest"])
    assert 0 < len(master.client.apps()) < 12 and master.client.run(["true"]).id > 12
    assert files_of(crashed) == before


def test_a_restored_master_believes_its_workers_and_warns_of_tokens(yard):
    user(yard, "ana")
    jobs = [yard.running(yard.gated(then=f"exit {code}")) for code in (0, 3)]
    array = yard.running(yard.gated(), array="0-1")
    until(lambda: array.logs() == "up\n" * 2)
    waiting = yard.client.run(["echo", "after"], after=jobs[0].id)
    yard.cli("backup", "copy")
    yard.open_gate()
    assert [job.wait().exit_code for job in (*jobs, array, waiting)] == [0, 3, 0, 0]
    yard.client.revoke_token("ana")
    until(lambda: not list(yard.home.glob("workers/*/*/records/*")))
    yard.master.crash()

    yard.start_master(flags=["--state", "copy"]).says("gpuyard token revoke")
    restored = [yard.client.app(job.id) for job in (*jobs, array, waiting)]
    assert [job.wait().exit_code for job in restored] == [0, 3, 0, 0]
    assert restored[-1].logs() == "after\n"
    assert "restore" in [entry.action for entry in yard.client.audit()]
    yard.master.crash()
    assert "token" not in yard.start_master(flags=["--state", "copy"]).err


def test_a_master_that_cannot_write_answers_renews_leases_and_does_not_reload(bare):
    bare.start_master({"spark.worker.timeout": 2, "gpuyard.master.lease": 2})
    bare.start_worker(gpus=2)
    leased = bare.running(bare.gated("long"), gpus=1, retries=1, grace=0)
    ending = bare.running(bare.gated("short", then="exit 3"), gpus=1)
    waiting = bare.client.run(["true"], gpus=1)
    resource.prlimit(bare.master.pid, resource.RLIMIT_FSIZE, (1 << 12, resource.RLIM_INFINITY))
    bare.open_gate("short")
    until(lambda: "cannot save" in (waiting.status().reason or ""))
    assert "nothing starts" in bare.cli("run", "true", code=125).err
    assert "nothing starts" in bare.cli("kill", leased.id, code=125).err

    heard_at = until(lambda: (w := bare.client.workers()[0]).state == "ALIVE" and w.heard_at)
    until(lambda: bare.client.workers()[0].heard_at > heard_at + 3, "more than a lease to pass")
    assert leased.logs() == "up\n" and bare.master.err.count("going back") == 1
    resource.prlimit(bare.master.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert (ending.wait().exit_code, waiting.wait().state) == (3, "FINISHED")
    bare.open_gate("long")
    assert (leased.wait().state, leased.view.launched) == ("FINISHED", 1)


@as_root
def test_a_master_starts_again_on_a_disk_that_is_full(bare):
    volume = bare.folder / "volume"
    holder = bare.spawn([*own_volume(bare, volume), "sh", "-c", "echo mounted; exec sleep 300"])
    holder.says("mounted")
    options = {"flags": ["--state", volume / "state"], "via": ["nsenter", "-m", "-t", holder.pid]}
    bare.start_master(**options)
    job = bare.client.run(["true"])
    bare.master.crash()
    fill = "cat /dev/zero > $0/a; sync -f $0; for n in $(seq 300); do mkdir $0/$n; done; true"
    inside(holder, "sh", "-c", fill, volume, capture_output=True)
    bare.start_master(**options)
    assert job.status().state == "ACCEPTED"


def test_a_multi_node_job_outlasts_a_daemon_that_is_declared_dead(bare):
    bare.start_master({"spark.worker.timeout": 2})
    stopped, _ = bare.start_worker("w1", gpus=1), bare.start_worker("w2", gpus=1)
    job = bare.running(bare.gated(), gpus=1, nodes=2)
    until(lambda: job.logs() == "up\n" * 2)
    stopped.send_signal(signal.SIGSTOP)
    until(lambda: bare.client.workers()[0].state == "DEAD")
    stopped.send_signal(signal.SIGCONT)
    bare.open_gate()
    assert (job.wait().state, job.view.launched) == ("FINISHED", 2)


DATED = """
import runpy, sys, time
real, offset = time.time, float(sys.argv[1])
time.time = lambda: real() + offset
sys.argv = sys.argv[sys.argv.index("gpuyard") :]
runpy.run_module("gpuyard", run_name="__main__")
"""


@pytest.mark.parametrize("days", [400, -400])
def test_a_master_that_restarts_with_a_wrong_date_ends_and_deletes_nothing(yard, days):
    ended = [yard.client.run(["true"]).wait() for _ in range(2)]
    job = yard.running(yard.gated(), time="1h")
    service = yard.client.start_service("s", yard.gated(), time="1h")
    service.wait()
    short = yard.running(yard.gated("never"), time=3, grace=0)
    yard.client.drain("w1", deadline="1h")
    yard.master.crash()
    yard.start_master(via=[sys.executable, "-c", DATED, days * 86400])
    assert abs(yard.client.info().at - time.time() - days * 86400) < 3600
    assert "time limit" in short.wait().reason
    assert [app.state for app in yard.client.apps()] == ["RUNNING"] * 2
    assert yard.client.status(ended[0].id).state == "FINISHED"
    yard.open_gate()
    assert job.wait().state == "FINISHED"
