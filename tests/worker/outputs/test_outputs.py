"""The output folder, in each of its homes, with real daemons."""

import os
import random
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import gpuyard
from gpuyard.model.errors import Forbidden
from gpuyard.wire.messages import outputs, replies
from tests.master.storage.test_standby import start_pair
from tests.support.busy_cluster import user
from tests.support.harness import alive, until

QUICK_SYNC = {"gpuyard.app.outputSync": "0.2s"}
SHORT_LEASE = {"spark.worker.timeout": "3s", "gpuyard.master.lease": "3s"}
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


def tree(top):
    def describe(path):
        if path.is_symlink():
            return f"-> {os.readlink(path)}"
        return None if path.is_dir() else path.read_bytes()

    return {str(path.relative_to(top)): describe(path) for path in Path(top).rglob("*")}


def in_output(script):
    return ["sh", "-ec", f'here=$PWD; cd "$GPUYARD_OUTPUT"; {script}']


def await_gate(name="gate"):
    return f'until [ -e "$here/{name}" ]; do sleep 0.02; done'


def got(yard, app_id, *paths, to="got", **options):
    fetched = yard.client.get(app_id, paths, to=yard.folder / to, **options)
    assert fetched.problems == []
    return tree(yard.folder / to)


def parts(yard, app_id):
    return yard.client.call(outputs.ListOutputs(app_id), outputs.Outputs).parts


def burn_down(yard, name):
    """Ends a worker, its keepers and its jobs, and destroys its disk."""
    daemon = yard.workers[name]
    victims = psutil.Process(daemon.pid).children(recursive=True)
    daemon.crash()
    for process in victims:
        with suppress(psutil.Error):
            process.kill()
    until(lambda: not any(alive(process.pid) for process in victims), "the machine's end")
    for folder in yard.home.glob(f"workers/{name}@*"):
        shutil.rmtree(folder)


def test_get_brings_back_every_kind_of_file_and_skips_them_the_second_time(yard):
    large = random.Random(1).randbytes(9 << 20)
    (yard.folder / "large").write_bytes(large)
    script = """cp $here/large .; mkdir -p a/b empty; echo hi > a/b/c; : > nothing; mkfifo pipe
        ln -s a/b relative; ln -s $PWD/large absolute; printf x > "$(printf 'caf\\351\\nx')"
        echo true > run; chmod 755 run"""
    yard.cli("run", "--", *in_output(script))
    assert "copied 5 files" in yard.cli("get", 1).err
    assert tree(yard.folder / "gpuyard-1") == {
        **dict.fromkeys(["a", "a/b", "empty"]),
        "large": large,
        "a/b/c": b"hi\n",
        "nothing": b"",
        "caf\udce9\nx": b"x",
        "run": b"true\n",
        "relative": "-> a/b",
        "absolute": "-> large",
    }
    assert os.access(yard.folder / "gpuyard-1/run", os.X_OK)
    again = yard.json("get", 1)
    assert (again["files"], again["bytes"], again["skipped"]) == (0, 0, 5)
    assert got(yard, 1, "a/b") == {"a": None, "a/b": None, "a/b/c": b"hi\n"}
    assert "has no file missing" in yard.cli("get", 1, "missing", code=125).err
    assert "not a path within" in yard.cli("get", 1, "../x", code=2).err


def test_a_retry_finds_what_the_last_attempt_wrote_at_its_very_end(yard):
    script = "n=$GPUYARD_ATTEMPT; echo $n >> runs; rm -f old-*; : > old-$n; [ $n = 3 ]"
    yard.cli("run", "--retries", 2, "--", *in_output(script))
    assert got(yard, 1) == {"runs": b"1\n2\n3\n", "old-3": b""}


def test_a_job_that_writes_nothing_has_a_folder_but_costs_the_master_nothing(yard):
    assert yard.cli("run", "--", "test", "-d", "{{output}}").err == ""
    assert not yard.client.status(1).containers[0].has_output and parts(yard, 1) == []
    assert "there are no files" in yard.cli("get", 1).err


def test_a_job_resumes_on_another_worker_when_its_machine_is_gone_for_good(bare):
    bare.start_master(QUICK_SYNC | SHORT_LEASE)
    bare.start_worker("w1")
    script = (
        "[ -e step ] && echo resumed from $(cat step) && exit; echo 7 > step; echo up; sleep 99"
    )
    job = bare.running(in_output(script), retries=1, grace=0)
    until(lambda: any(part.file_bytes for part in parts(bare, job.id)), "the periodic copy")
    burn_down(bare, "w1")
    bare.start_worker("w2")
    last = job.wait(60).containers[-1]
    assert (last.worker, job.logs(container=last.id)) == ("w2", "resumed from 7\n")
    assert got(bare, job.id) == {"step": b"7\n"}


def test_get_is_current_while_the_job_runs_but_never_takes_half_a_checkpoint(yard):
    script = f"""echo whole > ckpt-1; echo old > best; echo up; {await_gate("next")}
        exec 3> ckpt-2 4> best; echo half >&3; echo half >&4; rm ckpt-1; echo writing
        {await_gate()}; echo rest >&3; echo rest >&4"""
    job = yard.running(in_output(script))
    first = {"ckpt-1": b"whole\n", "best": b"old\n"}
    assert got(yard, job.id, to="a") == first
    yard.open_gate("next")
    until(lambda: "writing" in job.logs())
    assert got(yard, job.id, to="b") == first
    assert got(yard, job.id, to="c") == first
    assert "out of date or missing: best, ckpt-2" in yard.cli("get", job.id).err
    yard.open_gate()
    job.wait()
    assert got(yard, job.id, to="d") == dict.fromkeys(["ckpt-2", "best"], b"half\nrest\n")


def test_ranks_write_one_tree_and_each_element_has_its_own(yard):
    yard.start_worker("w2", gpus=4)
    script = """r=$GPUYARD_RANK; if [ $GPUYARD_ATTEMPT = 1 ]; then
            echo $r > clash; echo $r > own-$r; echo 0 > later; : > doomed-$r; : > $here/wrote-$r
            until [ -e $here/wrote-0 -a -e $here/wrote-1 ]; do sleep 0.02; done; exit 1
        fi
        cat own-0 own-1 clash > saw-$r; [ $r = 0 ] || { echo 1 > later; rm doomed-0; }"""
    yard.cli("run", "--nodes", 2, "--retries", 1, "--", *in_output(script))
    assert got(yard, 1) == {
        "clash": b"0\n",
        "own-0": b"0\n",
        "own-1": b"1\n",
        "later": b"1\n",
        "doomed-1": b"",
        **dict.fromkeys(["saw-0", "saw-1"], b"0\n1\n0\n"),
    }
    yard.cli("run", "--array", "7,9", "--", *in_output("echo {{index}} > n"))
    assert got(yard, 2, to="all") == {"7": None, "7/n": b"7\n", "9": None, "9/n": b"9\n"}
    assert got(yard, "2.9", to="one") == {"n": b"9\n"}


def test_a_rank_that_deletes_or_links_its_copy_of_a_shard_does_not_undo_the_new_shard(yard):
    yard.start_worker("w2", gpus=4)
    script = """r=$GPUYARD_RANK n=$GPUYARD_ATTEMPT
        mkdir tmp; echo $n > tmp/$r; rm -rf ckpt; mv tmp ckpt
        echo $n > shard$r; chmod 600 shard*; : > $here/$n-$r
        until [ -e $here/$n-0 -a -e $here/$n-1 ]; do sleep 0.02; done; [ $n = 2 ]"""
    yard.cli("run", "--nodes", 2, "--retries", 1, "--", *in_output(script))
    shards = dict.fromkeys(["ckpt/0", "ckpt/1", "shard0", "shard1"], b"2\n")
    assert got(yard, 1) == {"ckpt": None, **shards}


def test_a_checkpoint_of_over_half_the_quota_can_be_replaced(bare):
    bare.start_master({"gpuyard.master.outputQuota": "10m"})
    bare.start_worker()
    script = "n=$GPUYARD_ATTEMPT; head -c 600000$n /dev/urandom > model; [ $n = 2 ]"
    bare.cli("run", "--retries", 1, "--", *in_output(script))
    assert len(got(bare, 1)["model"]) == 6_000_002


def test_a_file_over_the_limit_is_named_and_the_rest_is_kept(yard):
    yard.cli(
        "run", "--", *in_output("truncate -s 300G huge; mkdir -m 700 own; echo 1 > own/result")
    )
    assert "cannot copy huge (the limit is 195" in yard.cli("get", 1, code=125).err
    assert tree(yard.folder / "gpuyard-1") == {"own": None, "own/result": b"1\n"}
    assert (yard.folder / "gpuyard-1/own").stat().st_mode & 0o777 == 0o700


def test_over_the_quota_the_worker_keeps_its_copy_through_a_restart_until_there_is_room(bare):
    bare.start_master({"gpuyard.master.outputQuota": "3m"})
    bare.start_worker()
    for app_id in (1, 2):
        bare.client.run(in_output("head -c 2000000 /dev/urandom > model")).wait()
        until(lambda: parts(bare, app_id) and (parts(bare, app_id)[0].final or app_id == 2))  # noqa: B023
    until(lambda: "exceed the quota of 3 MiB" in str(bare.client.status(2).warnings))
    assert "gpuyard discard" in bare.cli("get", 2, code=125).err
    bare.workers["w1"].crash()
    bare.start_worker()
    assert bare.json("discard", 1) == [{"id": "1", "bytes": 2_000_000}]
    assert len(got(bare, 2)["model"]) == 2_000_000 and bare.client.status(2).warnings == []
    assert "has been discarded" in bare.cli("get", 1, code=125).err
    until(lambda: not list(bare.home.glob("workers/**/output")), "the worker to drop its copies")


def test_outputs_expire_but_not_while_their_job_lives(bare):
    soon = {"gpuyard.master.keepOutputs": "1s", "gpuyard.master.cleanupInterval": "0.1s"}
    bare.start_master(soon)
    bare.start_worker()
    live = bare.running(in_output("echo x > kept; echo up; sleep 99"))
    assert got(bare, live.id)
    ended = bare.client.run(in_output("echo x > old"))
    until(lambda: parts(bare, ended.id)), until(lambda: not parts(bare, ended.id))
    assert "has expired" in bare.cli("get", ended.id, code=125).err
    assert [path.name for path in bare.home.glob("master*/outputs/*")] == ["1_-1_0"]


def test_an_output_is_private_and_only_its_own_worker_may_write_it(yard):
    yard.cli("run", "--", *in_output("echo secret > f"))
    assert got(yard, 1)
    eve, (part,) = user(yard, "eve"), parts(yard, 1)
    for attempt in (
        lambda: eve.get(1),
        lambda: eve.discard(1),
        lambda: eve.call(outputs.GetIndex(part.id), outputs.CurrentIndex),
        lambda: eve.call(outputs.GetBlock(part.id, bytes(32)), replies.FileData),
        lambda: yard.client.call(outputs.BeginUpload(outputs.Writer("1-1", 1), 0), object),
    ):
        with pytest.raises(Forbidden):
            attempt()


def test_the_working_folder_comes_back_on_request_and_leaves_nothing_on_the_master(yard):
    yard.cli("run", "--files", yard.write("in", "a"), "--", "cp", "in", "out")
    assert got(yard, 1, workdir=True) == {"in": b"a", "out": b"a"}
    assert parts(yard, 1) == []
    yard.cli("run", "true")
    assert f"it ran in {yard.folder}" in yard.cli("get", 2, "--workdir", code=125).err


def test_a_private_cluster_hands_over_the_output_before_it_ends(bare):
    bare.cli("run", "--master", "local[1]", "--", *in_output("echo hi > f"))
    only_the_first = in_output("[ {{index}} != 0 ] || echo ho > f")
    bare.cli("run", "--master", "local[1]", "--array", "0-19", "--", *only_the_first)
    assert tree(bare.folder / "gpuyard-1") == {"f": b"hi\n"}
    assert tree(bare.folder / "gpuyard-2") == {"0": None, "0/f": b"ho\n"}


def test_a_standby_and_a_backup_have_the_outputs(bare, postgres):
    leader, standby = start_pair(bare, url := postgres.database())
    bare.client.run(in_output("head -c 5000000 /dev/urandom > model")).wait()
    files = got(bare, 1)
    leader.crash()
    standby.says("this master leads")
    assert got(bare, 1, to="second") == files
    bare.cli("backup", "--state", url, "copy")
    standby.crash()
    bare.workers["w1"].crash()
    bare.start_master(flags=["--state", "copy"])
    assert got(bare, 1, to="third") == files


@pytest.fixture
def open_folder():
    """Unlike pytest's own folders, every account can reach this one."""
    folder = Path(tempfile.mkdtemp())
    folder.chmod(0o1777)
    yield folder
    shutil.rmtree(folder)


def start_root_worker(yard, folder):
    flags = "--name", "w1", "--work-dir", folder / "work", "--simulate-gpus", 0
    yard.start("worker", *flags).says("registered")


@as_root
def test_a_root_worker_reads_and_restores_only_with_the_owners_rights(master, open_folder):
    start_root_worker(master, open_folder)
    (secret := open_folder / "secret").mkdir(0o700)
    (secret / "key").write_text("hunter2")
    nobody = user(master, "nobody")

    def run(script, **options):
        job = nobody.run(in_output(script), cwd="/", clean_env=True, **options)
        assert job.wait().state == "FINISHED", job.logs("stderr")
        return nobody.get(job.id, to=master.folder / str(job.id)), tree(master.folder / str(job.id))

    fetched, files = run(f"ln -s {secret}/key link; echo x > locked; chmod 0 locked; echo y > ok")
    assert files == {"link": f"-> {secret}/key", "ok": b"y\n"}
    assert "cannot copy locked (Permission denied)" in fetched.problems[0]
    fetched, files = run(f"cd ..; rmdir output; ln -s {secret} output")
    assert files == {} and "Permission denied" in fetched.problems[0]
    assert (secret / "key").exists()
    _, files = run("mkdir -p d; echo $GPUYARD_ATTEMPT >> d/f; [ $GPUYARD_ATTEMPT = 2 ]", retries=1)
    assert files["d/f"] == b"1\n2\n"


@as_root
def test_on_a_shared_path_nothing_is_copied_and_get_works_from_anywhere(
    bare, open_folder, monkeypatch
):
    (root := open_folder / "outputs").mkdir()
    bare.start_master({"gpuyard.master.outputRoot": root})
    start_root_worker(bare, open_folder)
    nobody, script = user(bare, "nobody"), "echo {{index}} >> f; [ $GPUYARD_ATTEMPT = 2 ]"
    options = {"cwd": "/", "clean_env": True, "array": "0-1", "retries": 1}
    assert "be writable by every user" in nobody.run(["true"], **options).wait().reason
    root.chmod(0o1777)
    view = nobody.run(in_output(script), **options).wait()
    files = {"0": None, "0/f": b"0\n0\n", "1": None, "1/f": b"1\n1\n"}
    assert Path(view.output_folder).parent == root / "nobody" and tree(view.output_folder) == files
    assert got(bare, view.id) == files and parts(bare, view.id) == []
    isdir = os.path.isdir  # As on a laptop, which does not mount the folder.
    monkeypatch.setattr(os.path, "isdir", lambda path: path != view.output_folder and isdir(path))
    assert got(bare, view.id, to="laptop") == files and parts(bare, view.id) == []
    with pytest.raises(gpuyard.GpuyardError, match="shared file system"):
        nobody.discard(view.id)
