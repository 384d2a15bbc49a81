"""Cloned, wiped and renamed machines: a GPU keeps one owner, and a job one copy."""

import shutil
import signal

import psutil
import pytest

from tests.support.harness import NO_ACCOUNTS, alive, until
from tests.support.machines import as_root, host


def unnamed(yard, *flags, **options):
    worker = yard.start(
        "worker", "--simulate-gpus", 1, "--cores", 4, *NO_ACCOUNTS, *flags, **options
    )
    worker.name = worker.says(r"worker (\S+) registered")[1]
    return worker


def copy_folder(yard, marked=True):
    def unwanted(_, names):
        return ["keepers"] if marked else ["keepers", "origin.json"]

    return shutil.copytree(yard.home / "workers", yard.folder / "copy", ignore=unwanted)


def ran_once_and_well(yard, job):
    yard.open_gate()
    return (job.wait().state, job.view.launched) == ("FINISHED", 1)


@pytest.mark.parametrize("marked", [True, False], ids=["this release", "release 0.1.0"])
@pytest.mark.parametrize("busy", [False, True], ids=["copied idle", "copied busy"])
def test_a_copy_of_a_work_folder_joins_as_a_new_worker(master, marked, busy):
    original = unnamed(master)
    copy = None if busy else copy_folder(master, marked)
    job = master.running(master.gated(), gpus=1, retries=1)
    clone = unnamed(master, "--work-dir", copy or copy_folder(master, marked))
    assert "is a copy of" in clone.err and clone.name == f"{original.name}-2"
    other = master.client.run(["printenv", "GPUYARD_WORKER"], gpus=1)
    assert (other.wait().state, other.logs()) == ("FINISHED", f"{clone.name}\n")
    assert ran_once_and_well(master, job)


def test_a_copy_under_the_same_name_is_refused(yard):
    copy = copy_folder(yard, marked=False)
    job = yard.running(yard.gated(), gpus=4)
    assert "another --name" in yard.cli("worker", "--name", "w1", "-d", copy, code=125).err
    assert ran_once_and_well(yard, job)


@as_root
def test_a_cloned_vm_is_not_taken_for_a_reboot_while_the_original_is_away(master):
    original = unnamed(master, via=host(master, "vm", "first"))
    job = master.running(master.gated(), gpus=1, retries=1)
    copy = copy_folder(master)
    original.crash()
    clone = unnamed(master, "--work-dir", copy, via=host(master, "vm", "second", "another-boot"))
    assert "another machine's folder" in clone.err and clone.name == "vm-2"
    assert unnamed(master, via=host(master, "vm", "first")).name == "vm"
    assert ran_once_and_well(master, job)


def test_a_work_folder_that_was_moved_is_the_same_worker(master):
    original = unnamed(master)
    job = master.running(master.gated(then="exit 3"), gpus=1)
    original.crash()
    master.open_gate()
    until(lambda: list(master.home.glob("workers/*/*/apps/*/*/exit.json")))
    copy = copy_folder(master)
    shutil.rmtree(master.home / "workers")
    assert unnamed(master, "--work-dir", copy).name == original.name
    assert job.wait().exit_code == 3


@pytest.mark.parametrize("ending", ["by itself", "killed", "its keeper died"])
def test_a_gpu_is_held_for_a_job_whose_work_folder_was_deleted(master, ending):
    worker = unnamed(master)
    job = master.running(master.gated(then="exit 3"), gpus=1)
    pid = job.status().containers[0].pid
    worker.crash()
    shutil.rmtree(master.home / "workers")
    if ending == "its keeper died":
        psutil.Process(pid).parent().kill()
    still_runs = f"grep -s '^State:.[^Z]' /proc/{pid}/status"
    successor = master.client.run(["sh", "-c", f"! {still_runs}"], gpus=1)
    assert unnamed(master).name == worker.name
    if ending != "its keeper died":
        assert master.client.run(["true"]).wait().state == "FINISHED"
        assert alive(pid) and successor.status().state == "ACCEPTED"
        job.kill() if ending == "killed" else master.open_gate()
    expected = {"by itself": ("FAILED", 3), "killed": ("KILLED", 143)}.get(ending, ("FAILED", None))
    assert (job.wait().state, job.view.exit_code) == expected
    assert successor.wait().state == "FINISHED"


@pytest.mark.parametrize("keeper_lives", [True, False])
def test_a_job_that_was_given_up_is_killed_even_if_its_records_are_lost(bare, keeper_lives):
    settings = {"spark.worker.timeout": 2, "gpuyard.master.returnGrace": 0}
    bare.start_master(settings)
    worker = unnamed(bare)
    job = bare.running(bare.gated(), gpus=1)
    pid = job.status().containers[0].pid
    worker.crash()
    shutil.rmtree(bare.home / "workers")
    if not keeper_lives:
        psutil.Process(pid).parent().kill()
    assert job.wait().state == "FAILED"
    bare.master.crash()
    bare.start_master(settings)
    successor = bare.client.run(
        ["sh", "-c", f"! grep -s '^State:.[^Z]' /proc/{pid}/status"], gpus=1
    )
    unnamed(bare)
    assert successor.wait().state == "FINISHED"


def test_a_job_that_nobody_has_a_record_of_stops_all_work_and_is_named(bare):
    forgetful = {"gpuyard.master.returnGrace": 0, "spark.dead.worker.persistence": 0}
    bare.start_master({"spark.worker.timeout": 1} | forgetful)
    worker = unnamed(bare)
    job = bare.running(bare.gated(), gpus=1)
    keeper = psutil.Process(job.status().containers[0].pid).parent()
    worker.crash()
    shutil.rmtree(bare.home / "workers")
    until(lambda: not bare.client.workers(), "the master to forget that worker")
    unnamed(bare)
    successor = bare.client.run(["true"], gpus=1)
    assert f"`kill {keeper.pid}`" in successor.status().reason
    keeper.send_signal(signal.SIGTERM)
    assert successor.wait().state == "FINISHED"


def test_an_exit_code_is_kept_when_a_job_ends_with_no_daemon_and_no_folder(master):
    worker = unnamed(master)
    job = master.running(master.gated(then="exit 3"))
    keeper = psutil.Process(job.status().containers[0].pid).ppid()
    worker.crash()
    shutil.rmtree(master.home / "workers")
    master.open_gate()
    until(lambda: not alive(keeper))
    unnamed(master)
    assert job.wait().exit_code == 3


def test_a_work_folder_deleted_under_its_daemon_is_made_again(yard):
    job = yard.running(yard.gated(then="exit 3"), gpus=1)
    shutil.rmtree(yard.home / "workers")
    later = yard.client.run(["cat", "note"], files=[yard.write("note", "fine")])
    assert (later.wait().state, later.logs()) == ("FINISHED", "fine")
    yard.open_gate()
    assert job.wait().exit_code == 3


@as_root
@pytest.mark.parametrize("marked", [True, False], ids=["this release", "release 0.1.0"])
def test_both_daemons_find_their_state_after_the_host_name_changes(bare, marked):
    bare.start_master(via=host(bare, "before"))
    daemons = [bare.master, unnamed(bare, via=host(bare, "before"))]
    daemons.append(bare.start_worker("w1", gpus=1, via=host(bare, "before")))
    jobs = [bare.running(bare.gated(then="exit 3"), gpus=1) for _ in range(2)]
    for daemon in daemons:
        daemon.crash()
    for mark in () if marked else list(bare.home.glob("**/machine.json")):
        mark.unlink()
    bare.start_master(via=host(bare, "after"))
    assert unnamed(bare, via=host(bare, "after")).name == "before"
    bare.start_worker("w1", gpus=1, via=host(bare, "after"))
    bare.open_gate()
    assert [(job.wait().exit_code, job.logs()) for job in jobs] == [(3, "up\n")] * 2
    assert "copied 2 applications" in bare.cli("backup", "copy", via=host(bare, "after")).err


@as_root
def test_a_worker_that_is_both_renamed_and_wiped_still_finds_its_job(master):
    worker = unnamed(master, via=host(master, "before"))
    job = master.running(master.gated(), gpus=1)
    worker.crash()
    shutil.rmtree(master.home / "workers")
    assert unnamed(master, via=host(master, "after")).name == "before"
    successor = master.client.run(["test", "-e", "gate"], gpus=1)
    assert master.client.run(["true"]).wait().state == "FINISHED"
    master.open_gate()
    assert successor.wait().state == "FINISHED" and "no record" in job.wait().reason


@as_root
def test_machines_that_share_a_home_keep_apart(bare):
    bare.start_master(via=host(bare, "head", "first"))
    unnamed(bare, via=host(bare, "head", "first")).crash()
    assert unnamed(bare, via=host(bare, "other", "second")).name == "other"
    bare.master.crash()
    second = bare.start_master(via=host(bare, "other", "second"))
    assert "master@other" in second.out and "seems to belong to another machine" in second.err


@as_root
def test_so_do_containers_from_one_image(master):
    job_host, other = (host(master, name, "image", f"boot-{name}") for name in ("a", "b"))
    worker = unnamed(master, via=job_host)
    job = master.running(master.gated(), gpus=1)
    worker.crash()
    assert (unnamed(master, via=other).name, unnamed(master, via=job_host).name) == ("b", "a")
    assert ran_once_and_well(master, job)
