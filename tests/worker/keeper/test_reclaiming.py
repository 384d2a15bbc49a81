"""A GPU is offered again only when every process of its last owner is dead."""

import ctypes
import os
import signal
import sys

import psutil
import pytest

from tests.support.harness import alive, until

STUBBORN_CHILD = """
    import os, signal, sys, time
    ready, tell = os.pipe()
    if os.fork() == 0:
        os.setsid()
        if os.fork() == 0:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            os.write(tell, str(os.getpid()).encode())
            os.closerange(0, 100)
            os.execve("/bin/sleep", ["sleep", "300"], {})
        os._exit(0)
    print(int(os.read(ready, 20)))
    while not os.path.exists("gate"):
        time.sleep(0.02)
"""


def leaky_job(yard):
    """The job, its escaped grandchild, and a successor that fails if that is still alive."""
    script = yard.write("leak.py", STUBBORN_CHILD)
    job = yard.running([sys.executable, script], gpus=4, grace=0.5)
    child = int(job.logs())
    check = f"! grep -qs '^State:.[RSDTt]' /proc/{child}/status"
    return job, child, yard.client.run(["sh", "-c", check], gpus=4)


@pytest.mark.parametrize(("how", "state"), [("kill", "KILLED"), ("exit", "FINISHED")])
def test_a_descendant_that_hides_and_ignores_sigterm_dies_first(yard, how, state):
    job, child, successor = leaky_job(yard)
    job.kill() if how == "kill" else yard.open_gate()
    assert job.wait().state == state
    assert not alive(child)
    assert successor.wait().state == "FINISHED"


@pytest.mark.parametrize("daemon_too", [False, True])
def test_when_the_keeper_is_killed_the_job_ends_for_that_reason(yard, daemon_too):
    job, child, successor = leaky_job(yard)
    leader = job.view.containers[0].pid
    if daemon_too:
        yard.workers["w1"].crash()
    psutil.Process(leader).parent().kill()
    if daemon_too:
        yard.start_worker(gpus=4)
    assert (job.wait().state, job.view.reason) == ("FAILED", "its keeper on w1 was killed")
    assert not alive(child) and not alive(leader)
    assert successor.wait().state == "FINISHED"


def test_a_process_that_sigkill_does_not_end_holds_its_gpus_back(yard):
    """A tracer can stop a process on its way out, just as a sick driver does."""
    seize, detach, stop_at_exit = 0x4206, 17, 0x40
    ptrace = ctypes.CDLL(None).ptrace
    ptrace.argtypes = [ctypes.c_long] * 4
    job, child, successor = leaky_job(yard)
    until(lambda: psutil.Process(child).name() == "sleep")
    if ptrace(seize, child, 0, stop_at_exit):
        pytest.skip("ptrace is not allowed here")
    try:
        job.kill()
        assert job.wait().state == "KILLED"
        assert f"SIGKILL did not end process {child}" in job.view.containers[0].reason
        assert f"SIGKILL did not end process {child}" in job.view.reason
        assert all(gpu.free == 0 and "held until" in gpu.reason for gpu in yard.client.gpus())
        assert successor.status().state == "ACCEPTED"
    finally:
        os.kill(child, signal.SIGKILL)
        ptrace(detach, child, 0, 0)
    assert successor.wait().state == "FINISHED"


def test_a_kill_gives_every_process_its_grace_period(yard):
    saver = "trap 'sleep 0.5; echo saved; exit 0' TERM; echo up; while :; do sleep 0.05; done"
    job = yard.running(["sh", "-c", 'sh -c "$0"; echo never', saver])
    job.kill()
    assert (job.wait().exit_code, job.logs()) == (143, "up\nsaved\n")


def test_killing_a_waiting_job_leaves_nothing_reserved(yard):
    holder = yard.running(yard.gated(), gpus=4)
    waiting = yard.client.run(["true"], gpus=1)
    yard.cli("kill", waiting.id, holder.id)
    yard.cli("wait", waiting.id, code=143)
    assert waiting.status().containers == []
    yard.assert_all_free()


def test_many_jobs_never_share_a_gpu(yard):
    script = "for g in $(echo {{gpus}} | tr , ' '); do mkdir gpu$g || exit 1; done; "
    script += "for g in $(echo {{gpus}} | tr , ' '); do rmdir gpu$g; done"
    jobs = [yard.client.run(["sh", "-c", script], gpus=1 + n % 3) for n in range(100)]
    assert {job.wait().state for job in jobs} == {"FINISHED"}
    yard.assert_all_free()
