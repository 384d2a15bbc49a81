"""Damage, full disks, clean-up, upgrades, and the doctor."""

import os
import shutil
import sys

import pytest

from tests.support.harness import ROOT, until


def stopped_state(yard):
    for _ in range(30):
        yard.client.run(["true"], gpus=4, env={"PAD": "x" * 3000}, wait_for_workers=True)
    yard.master.crash()
    return next(yard.home.glob("master@*"))


def test_a_torn_tail_of_the_log_loses_only_what_was_in_it(master):
    state = stopped_state(master)
    with open(state / "state.db-wal", "ab") as log:
        log.write(b"half a frame")
    master.start_master()
    assert len(master.client.apps()) == 30


@pytest.mark.parametrize("damage", ["zeroed", "cut", "emptied", "deleted"])
def test_other_damage_is_named_and_the_original_kept(master, damage):
    state = stopped_state(master)
    master.start_master().terminate()
    master.master.ends()
    data = (path := state / "state.db").read_bytes()
    data = {"zeroed": data[:8192] + bytes(32768) + data[40960:], "cut": data[:40960]}.get(
        damage, b""
    )
    path.unlink() if damage == "deleted" else path.write_bytes(data)
    refused = master.cli("master", "-h", "127.0.0.1", "-p", 0, code=125)
    assert str(path) in refused.err and "Start from a backup" in refused.err
    assert damage == "deleted" or path.read_bytes() == data


def test_a_worker_whose_records_were_emptied_gets_them_from_its_keepers(yard):
    job = yard.running(yard.gated(then="exit 3"), gpus=4)
    yard.workers["w1"].crash()
    for record in yard.home.glob("workers/*/*/records/*"):
        record.write_bytes(b"")
    yard.start_worker(gpus=4).says("its keeper had it")
    queued = yard.client.run(["true"], gpus=1)
    assert queued.view.state == "ACCEPTED"
    yard.open_gate()
    assert (job.wait().exit_code, queued.wait().state) == (3, "FINISHED")


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to mount")
def test_a_flood_does_not_fill_a_small_volume_and_a_full_one_only_pauses_work(master):
    (volume := master.folder / "volume").mkdir()
    via = [
        "unshare",
        "-m",
        "sh",
        "-ec",
        f'mount -t tmpfs -o size=16m none {volume}; exec "$@"',
        "-",
    ]
    worker = master.start_worker("w1", "--work-dir", volume, gpus=1, via=via)
    flood = master.client.run(["sh", "-c", "yes | head -c 100000000; echo the end"], gpus=1)
    rest = [master.client.run(["echo", "fine"], gpus=1) for _ in range(20)]
    assert {job.wait().state for job in (flood, *rest)} == {"FINISHED"}
    assert "bytes dropped here" in flood.logs() and flood.logs().endswith("the end\n")

    filler = f"/proc/{worker.pid}/root{volume}/filler"
    with open(filler, "wb") as file:
        file.write(bytes(shutil.disk_usage(filler).free))
    waiting = master.client.run(["echo", "fine"])
    until(lambda: "work folder" in (waiting.status().reason or ""))
    os.unlink(filler)
    assert waiting.wait().state == "FINISHED"


def test_old_folders_and_cached_files_go_and_a_live_jobs_stay(master):
    settings = {"spark.worker.cleanup.appDataTtl": "1s", "spark.worker.cleanup.interval": "100ms"}
    master.start_worker(gpus=0, settings=settings)
    live = master.client.run(master.gated(then="cat note"), files=[master.write("note", "kept")])
    until(live.logs)
    old = master.client.run(
        ["sh", "-c", f"mkdir -p {'a/' * 1200}; chmod 500 a"], files=[master.write("other", "x")]
    )
    old.wait()
    (folder,) = master.home.glob("workers/w1@*/*")
    until(
        lambda: os.listdir(folder / "apps") == [str(live.id)] and not os.listdir(folder / "cache")
    )
    assert "has cleaned up the log" in master.cli("logs", old.id, code=125).err
    master.open_gate()
    assert live.wait().state == "FINISHED"


def test_reinstalling_under_running_daemons(bare):
    def install():
        shutil.copytree(ROOT / "gpuyard", bare.folder / "site/gpuyard")

    install()
    env = {"PYTHONPATH": bare.folder / "site"}
    bare.start_master(env=env)
    bare.start_worker(gpus=2, env=env)
    first, second = (bare.running(bare.gated(name, "exit 3"), gpus=1, memory="1g") for name in "ab")
    shutil.rmtree(bare.folder / "site")
    bare.open_gate("a")
    assert first.wait().exit_code == 3
    install()
    for daemon in (bare.master, bare.workers["w1"]):
        daemon.terminate()
        daemon.ends()
    bare.start_master(env=env)
    bare.start_worker(gpus=2, env=env)
    bare.open_gate("b")
    assert (second.wait().exit_code, second.view.launched) == (3, 1)


def test_the_doctor_says_what_to_fix(bare):
    def findings(*flags, code, **options):
        return {each["topic"]: each for each in bare.json("doctor", *flags, code=code, **options)}

    assert "gpuyard login" in findings(code=1)["master"]["detail"]
    bare.start_master()
    assert findings(code=0, env=bare.machine("dgx-a100").env)["NVML"]["detail"] == "8 GPUs"
    sick = bare.machine(
        "dgx-a100", "gpu 2 ecc_uncorrected=1", f"process 4 pid={os.getpid()} memory=900"
    )
    found = findings(code=1, env=sick.env)
    assert (
        "--gpu-reset -i 2" in found["GPU 2"]["fix"]
        and f"pid {os.getpid()}" in found["GPU 4"]["detail"]
    )
    assert "reboot" in bare.cli("doctor", code=1, env=bare.machine("mismatch").env).out
    script = f"--conf=spark.worker.resource.gpu.discoveryScript={sys.executable}"
    assert findings(script, code=1)["discovery"]["result"] == "problem"
