"""A job behaves as the same command does in a shell, and nobody waits for a time-out."""

import os
import signal
import subprocess

import pytest

from gpuyard.driver.client.follow import events
from gpuyard.wire.messages import relayed
from tests.support.harness import until
from tests.support.machines import shell

SHOW = "umask; ulimit -Sn; ulimit -Hn; ulimit -s; ulimit -c; ulimit -v; ulimit -t; ulimit -f; nice"


@pytest.mark.parametrize(
    "settings",
    ["umask 002; ulimit -Sn 700", "umask 077; ulimit -n 64; ulimit -s 4096; ulimit -v 4000000"],
)
def test_it_has_the_submitters_umask_limits_and_priority(yard, settings):
    via = ["nice", "-n", "3", *shell(settings, "ulimit -t 999", "ulimit -f 99999")]
    expected = subprocess.check_output([*via, "sh", "-c", SHOW], text=True)
    assert yard.cli("run", "sh", "-c", SHOW, via=via).out == expected
    job = yard.cli("run", "-d", *yard.gated(), via=via).out.strip()
    until(yard.client.app(job).logs)
    assert yard.cli("exec", job, "--", "sh", "-c", SHOW).out == expected
    driver = yard.write("driver.sh", f"#!/bin/sh\n{SHOW}", 0o755)
    app = yard.client.app(yard.cli("submit", "--deploy-mode", "cluster", driver, via=via).out)
    assert app.wait() and app.logs() == expected


def test_what_one_job_inherits_does_not_stay_with_its_keeper(yard):
    """A soft limit of open files is one that the keeper takes on itself for a moment."""
    for via in (shell("umask 027", "ulimit -Sn 300"), shell("umask 002")):
        expected = subprocess.check_output([*via, "sh", "-c", SHOW], text=True)
        assert yard.cli("run", "--array", "0-3%1", "sh", "-c", SHOW, via=via).out == expected * 4


def test_but_never_more_than_its_workers_hard_limits(master):
    master.start_worker(via=shell("ulimit -Sn 300", "ulimit -Hn 500", "ulimit -l 2048"))
    show = "ulimit -Sn; ulimit -Hn; ulimit -l"
    via = shell("ulimit -n 900", "ulimit -l 64")
    assert master.cli("run", "sh", "-c", show, via=via).out == "500\n500\n2048\n"


def test_it_starts_with_no_other_descriptor_and_no_signal_blocked_or_ignored(master):
    master.start_worker(via=shell("trap '' USR1 HUP"))
    done = master.cli("run", "grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status")
    assert [int(line.split()[1], 16) & (1 << 31) - 1 for line in done.out.splitlines()] == [0, 0]
    assert master.cli("run", "ls", "/proc/self/fd").out.split() == ["0", "1", "2", "3"]


def test_it_knows_its_folder_by_the_submitters_name_for_it(yard):
    (yard.folder / "real/sub").mkdir(parents=True)
    (link := yard.folder / "link").symlink_to("real")

    def seen(*flags, pwd=link):
        return yard.cli("run", *flags, "printenv", "PWD", cwd=link, env={"PWD": pwd}).out.strip()

    assert seen() == str(link)
    assert seen("--cwd", "./sub/") == str(link / "sub")
    assert seen("--cwd", "..") == str(yard.folder)
    assert seen(pwd="/stale") == str(yard.folder / "real")


def test_programs_are_found_and_run_as_execvp_does(yard):
    yard.write("bin/plain", 'echo "$0" "$@"', 0o755)
    yard.write("bin/data", "echo no")
    yard.write("bin/binary", "\x7fELF\0\0", 0o755)
    path = {"PATH": f"{yard.folder}/bin:{os.environ['PATH']}"}
    assert yard.cli("run", "bin/plain", "a b").out == "bin/plain a b\n"
    assert yard.cli("run", "plain", "x", env=path).out == f"{yard.folder}/bin/plain x\n"
    assert "Permission denied" in yard.cli("run", "data", env=path, code=126).err
    assert "neither a script nor" in yard.cli("run", "bin/binary", code=126).err


def test_a_work_folder_may_have_a_latin_1_name(master):
    folder = bytes(master.folder) + b"/caf\xe9"
    master.start_worker("w1", "--work-dir", folder, gpus=1)
    job = master.running(master.gated(then="exit 3"))
    master.workers["w1"].crash()
    master.start_worker("w1", "--work-dir", folder, gpus=1)
    master.open_gate()
    assert job.wait().exit_code == 3
    script = "cat note {{resources_file}} >/dev/null && printenv PWD"
    done = master.cli("run", "--files", master.write("note", ""), "sh", "-c", script)
    assert done.out_path.read_bytes().startswith(folder)


def test_a_key_that_is_used_for_another_command_gives_a_warning(yard):
    assert yard.cli("run", "--key", "k", "echo", "one").err == ""
    assert yard.cli("run", "--key", "k", "echo", "one").err == ""
    for other in (["echo", "two"], ["--gpus", 1, "echo", "one"], ["--array", "0-1", "echo", "one"]):
        again = yard.cli("run", "--key", "k", *other)
        assert again.out == "one\n" and "Nothing new was submitted" in again.err


def follow(yard, app, when_waiting=lambda: None):
    """Returns the log reads that were answered with nothing, which only a time-out does."""
    empty = []
    with yard.client.session() as session:
        take, post = session.take, session.post

        def taking():
            answer = take()
            data = answer[1]
            # A log that appears in the middle of a read is not caught up, and is answered at once.
            caught_up = isinstance(data, relayed.LogData) and data.caught_up
            if caught_up and not (data.ended or any(data.streams)):
                empty.append(data)
            return answer

        def posting(request):
            ref = post(request)
            if isinstance(request, relayed.ReadLog):
                when_waiting()
            return ref

        session.take, session.post = taking, posting
        try:
            list(events(session, app.view, lambda _: True, to_the_end=True))
        finally:
            del session.take, session.post
    return empty


def test_following_a_short_job_never_waits_for_a_time_out(yard):
    for _ in range(150):
        assert follow(yard, yard.client.run(["echo", "hi"])) == []


def test_nor_does_following_a_rank_that_is_never_launched(yard):
    yard.start_worker("w2", gpus=4).send_signal(signal.SIGSTOP)
    gang = yard.client.run(["true"], nodes=2)

    def kill():
        yard.cli("kill", gang.id)
        yard.workers["w2"].send_signal(signal.SIGCONT)

    assert follow(yard, gang, kill) == []


@pytest.fixture
def impatient(bare):
    bare.start_master({"gpuyard.master.clientGrace": 1, "spark.worker.timeout": 4})
    bare.start_worker(gpus=4)
    return bare


def test_a_job_that_waits_for_a_killed_clients_input_is_ended(impatient):
    def start(*flags, stdin=subprocess.PIPE, command=("sh", "-c", "echo up; cat")):
        client = impatient.start("run", "--gpus", 1, *flags, *command, stdin=stdin)
        client.says("up")
        return client, impatient.client.app(impatient.client.apps()[-1].id)

    with open(impatient.write("input", "all of it")) as file:
        fed = start(stdin=file, command=["sh", "-c", "cat; " + impatient.gated()[2]])
    plain = start(stdin=subprocess.DEVNULL, command=impatient.gated())
    stuck = [start(), start("--pty")]
    for client, _ in (fed, plain, *stuck):
        client.crash()
    for _, job in stuck:
        assert job.wait().state == "KILLED" and "its client was killed" in job.view.reason
    impatient.open_gate()
    assert [job.wait().state for _, job in (fed, plain)] == ["FINISHED"] * 2


def test_a_client_that_is_only_stopped_or_outlasts_the_master_keeps_its_job(impatient):
    clients = []
    for _ in range(2):
        clients.append(impatient.start("run", "sh", "-c", "echo up; cat", stdin=subprocess.PIPE))
        clients[-1].says("up")
    impatient.master.crash()
    clients[1].crash()
    impatient.start_master({"gpuyard.master.clientGrace": 1, "spark.worker.timeout": 4})
    until(lambda: impatient.client.status(1).reason is None, "its client to be back")
    clients[0].send_signal(signal.SIGSTOP)
    assert "its client was killed" in impatient.client.app(2).wait().reason
    clients[0].send_signal(signal.SIGCONT)
    clients[0].communicate(b"more")
    assert (clients[0].ends(), clients[0].out) == (0, "up\nmore")
