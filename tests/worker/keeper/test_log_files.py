"""`run --stdout FILE --stderr FILE`, also where the file is forbidden, full or hung."""

import os
import pwd
import shutil
import tempfile
from pathlib import Path

import psutil

from gpuyard.driver.client.client import Client
from gpuyard.wire.home import Contact
from gpuyard.wire.tokens import Token
from tests.support.harness import alive, until
from tests.support.machines import as_root, hung_mount, shell

BOTH = ["sh", "-c", "echo out; echo err >&2"]


def test_folders_are_made_a_retry_appends_and_the_umask_is_the_jobs(yard):
    script = "echo out $GPUYARD_ATTEMPT; printf err >&2; [ $GPUYARD_ATTEMPT = 2 ]"
    files = ["--stdout", "a/b/{{id}}.out", "--stderr", b"\xff.err"]
    ran = yard.cli("run", "--retries", 1, *files, "sh", "-c", script, umask=0o002)
    out = yard.folder / "a/b/1.out"
    assert out.read_text() == ran.out == "out 1\nout 2\n"
    assert (yard.folder / os.fsdecode(b"\xff.err")).read_text() == "errerr"
    assert [path.stat().st_mode & 0o777 for path in (out, out.parent)] == [0o664, 0o775]


def test_elements_and_streams_that_share_a_file_keep_their_lines_whole(yard):
    script = "seq -f $GPUYARD_INDEX-%g 50000; echo $GPUYARD_INDEX-end >&2"
    yard.client.run(["sh", "-c", script], array="0-3", stdout="all", stderr="./all").wait()
    expected = [f"{index}-{n}" for index in range(4) for n in (*range(1, 50001), "end")]
    assert sorted((yard.folder / "all").read_text().split()) == sorted(expected)


def test_a_path_that_cannot_be_written_is_named_in_the_log_and_the_job_runs(yard):
    os.mkfifo(yard.folder / "fifo")
    yard.write("plain", "")
    problems = {"fifo": "not a regular", "plain/x": "Not a directory", "home": "Is a directory"}
    for path, why in problems.items():
        job = yard.client.run(BOTH, stdout=path, stderr="/dev/null")
        assert job.wait().state == "FINISHED" and job.logs() == "out\n"
        (note,) = set(job.logs("stderr").splitlines()) - {"err"}
        assert note.startswith(f"gpuyard: cannot write '{yard.folder}/{path}'") and why in note


def test_a_missing_working_folder_is_not_made_for_the_file(yard):
    job = yard.client.run(BOTH, cwd=yard.folder / "missing", stdout="out")
    assert job.wait().exit_code == 125 and not (yard.folder / "missing").exists()


@as_root
def test_a_root_worker_writes_with_only_the_jobs_rights(master):
    master.start_worker(settings={"gpuyard.worker.fallbackAccount": "nobody"})
    nobody, top = pwd.getpwnam("nobody"), Path(tempfile.mkdtemp())
    try:
        top.chmod(0o777)
        (top / "roots").write_text("untouched")
        (top / "roots").chmod(0o660)  # Neither root's user id nor its group may count.
        (top / "link").symlink_to(top / "roots")
        (top / "closed").mkdir(0o770)
        token = Token.parse(master.client.create_token("ana"), "test")
        with Client(Contact(master.contact.addresses, token)) as ana:
            for path in ("roots", "link", "closed/new/file"):
                job = ana.run(BOTH, cwd=top, stdout=path, stderr="new/err")
                assert job.wait().state == "FINISHED" and "Permission denied" in job.logs("stderr")
        assert (top / "roots").read_text() == "untouched" and not os.listdir(top / "closed")
        for made in (top / "new", top / "new/err"):
            assert (made.stat().st_uid, made.stat().st_gid) == (nobody.pw_uid, nobody.pw_gid)
    finally:
        shutil.rmtree(top)


@as_root
def test_a_full_disk_is_reported_and_the_log_is_whole(master):
    (small := master.folder / "small").mkdir()
    master.start_worker(via=shell(f"mount -t tmpfs -o size=64k none {small}", namespaces=["-m"]))
    job = master.client.run(["seq", 100_000], stdout=small / "out")
    assert job.wait().state == "FINISHED" and len(job.logs().split()) == 100_000
    assert job.logs("stderr").count("No space left") == 1


@as_root
def test_a_hung_path_holds_up_neither_the_job_nor_its_log_nor_the_next_job(master):
    worker = master.start_worker(gpus=1, via=shell(namespaces=["-m"]))
    (mount := master.folder / "nfs").mkdir()
    with hung_mount(worker, mount):
        script = "head -c 20000000 /dev/zero; " + master.gated()[2]
        flood = master.client.run(["sh", "-c", script], stdout=mount / "flood")
        short = master.client.run(BOTH, gpus=1, stdout=mount / "out")
        assert short.wait().state == "FINISHED" and master.client.gpus()[0].free == 1
        until(lambda: "may lack the last output" in short.logs("stderr"))
        until(lambda: "has not answered" in flood.logs("stderr"))
        until(lambda: len(flood.logs()) == 20_000_003)
        keeper = psutil.Process(flood.status().containers[0].pid).ppid()
        flood.kill(grace=0)
        assert flood.wait().state == "KILLED" and "left out" in flood.logs("stderr")
        assert master.cli("run", "--gpus", 1, "echo", "fine").out == "fine\n"
    until(lambda: not alive(keeper))
