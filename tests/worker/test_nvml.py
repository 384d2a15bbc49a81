"""Workers that find their GPUs through the real pynvml, on the simulated library."""

import ctypes.util

import pytest

from tests.support.harness import until

QUICK = {"gpuyard.worker.readingInterval": "100ms", "gpuyard.worker.discoveryTimeout": 2}
SHOW = ["sh", "-c", "echo $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER; sleep 300"]


def handed_out(yard, count):
    return [yard.running(SHOW, gpus=1).logs().split() for _ in range(count)]


def probes(yard):
    return [pid for pid, line in yard.command_lines().items() if "gpuyard.worker.nvml" in line]


def test_identity_topology_and_live_readings(master):
    machine = master.machine("workstation")
    master.start_worker(env=machine.env, settings=QUICK)
    gpus = master.client.gpus()
    assert [g.uuid for g in gpus] == machine.uuids
    assert [(g.model, g.memory_mib, g.numa_node, g.nvlinks) for g in gpus] == [
        ("NVIDIA RTX A6000", 49140, 0, {"1": 4}),
        ("NVIDIA RTX A6000", 49140, 0, {"0": 4}),
        ("NVIDIA GeForce RTX 4090", 24564, 1, {}),
        ("NVIDIA T400 4GB", 4096, 1, {}),
    ]
    machine.add("gpu 2 util=97 temp=88 power=300 used=1000")
    until(lambda: master.client.gpus()[2].memory_used_mib == 1000)
    until(lambda: "97%   88C   300W" in master.cli("gpus").out)
    assert "simulated" not in master.cli("gpus").out
    assert sorted(handed_out(master, 4)) == [[str(n), "PCI_BUS_ID"] for n in range(4)]


@pytest.mark.parametrize(
    ("name", "links"),
    [("dgx-a100", dict.fromkeys("1234567", 12)), ("dgx1-v100", {"1": 1, "2": 1, "3": 2, "4": 2})],
)
def test_switched_and_meshed_nvlink(master, name, links):
    master.start_worker(env=master.machine(name).env)
    assert master.client.gpus()[0].nvlinks == links
    until(lambda: master.client.gpus()[0].temperature_c)


def test_the_workers_own_uuids_are_handed_over_as_indices(master):
    machine = master.machine("workstation")
    chosen = f"{machine.uuids[3]},{machine.uuids[1][:12]}"
    master.start_worker(env=machine.env | {"CUDA_VISIBLE_DEVICES": chosen})
    assert sorted(handed_out(master, 2)) == [["1", "PCI_BUS_ID"], ["3", "PCI_BUS_ID"]]
    assert len(master.client.gpus()) == 2


def test_mig_slices_are_offered_and_their_parent_is_not(master):
    machine = master.machine("a100-mig")
    master.start_worker(env=machine.env)
    whole, _parent, *slices = machine.uuids
    sizes = dict(zip([whole, *slices], [40960, 19968, 9856, 4864], strict=True))
    assert {g.uuid: g.memory_mib for g in master.client.gpus()} == sizes
    assert {ids for ids, _ in handed_out(master, 4)} == {"0", *slices}


def test_a_gpu_with_unified_memory_is_schedulable(master):
    master.start_worker(env=master.machine("gb10").env)
    assert "shared" in master.cli("gpus").out
    assert handed_out(master, 1) == [["0", "PCI_BUS_ID"]]


def test_past_a_lost_card_indices_may_shift_so_uuids_are_handed_over(master):
    machine = master.machine("workstation", "fault 1 error=GPU_IS_LOST")
    assert "GPU 1 is not usable" in master.start_worker(env=machine.env).err
    assert {ids for ids, _ in handed_out(master, 3)} == {"0", *machine.uuids[2:]}


@pytest.mark.skipif(bool(ctypes.util.find_library("nvidia-ml")), reason="there is a driver here")
def test_a_machine_with_no_driver_is_quietly_a_cpu_worker(master):
    assert master.start_worker(settings=QUICK).err == ""
    assert (master.client.workers()[0].problem, master.client.gpus()) == (None, [])
    until(lambda: not probes(master))


def test_a_broken_driver_is_said_out_loud_and_its_repair_is_noticed(master):
    machine = master.machine("mismatch")
    demanding = QUICK | {"spark.worker.resource.gpu.amount": 1}
    refused = master.start_worker(env=machine.env, settings=demanding, ready=False)
    assert refused.ends() == 125 and "amount is 1, but this worker found 0" in refused.err

    assert "driver is broken" in master.start_worker(env=machine.env, settings=QUICK).err
    assert "version mismatch" in master.cli("workers").out
    assert "version mismatch" in master.cli("run", "--gpus", 1, "true", code=125).err
    machine.add("fault system error=SUCCESS")
    until(master.client.gpus)
    assert master.client.workers()[0].problem is None


@pytest.mark.parametrize("from_the_start", [True, False])
def test_nvml_that_blocks_for_good_stalls_nothing(bare, from_the_start):
    bare.start_master({"spark.worker.timeout": 4})
    machine = bare.machine("gb10", *["fault system error=HANG"] * from_the_start)
    bare.start_worker(env=machine.env, settings=QUICK)
    job = bare.running(bare.gated(), gpus=int(not from_the_start))
    if not from_the_start:
        machine.add("fault system error=HANG")
        until(lambda: bare.client.gpus()[0].health == "stale")

    seen = set()

    def replaced_twice():
        current = probes(bare)
        assert len(current) <= 1
        seen.update(current)
        return len(seen) >= 3

    until(replaced_twice)
    assert "NVML has not answered" in bare.client.workers()[0].problem
    job.kill()
    assert job.wait().state == "KILLED"
    assert "is dead" not in bare.master.err
    machine.add("fault system error=SUCCESS")
    until(lambda: [gpu.health for gpu in bare.client.gpus()] == ["ok"])


def test_two_workers_on_one_host_never_both_offer_one_uuid(master):
    machine = master.machine("workstation")
    master.start_worker("w1", env=machine.env | {"CUDA_VISIBLE_DEVICES": "0,1"})
    elsewhere = master.folder / "elsewhere"
    assert "another worker" in master.start_worker("w2", "-d", elsewhere, env=machine.env).err
    offered = [(g.worker, g.address) for g in master.client.gpus()]
    assert offered == [("w1", "0"), ("w1", "1"), ("w2", "2"), ("w2", "3")]


def test_nor_does_the_master_use_one_twice_where_they_cannot_see_each_others_locks(master):
    """Each is told that it is in a network namespace of its own, and cannot see the other's."""
    machine = master.machine("gb10")
    for name in ("w1", "w2"):
        blind = f"""
            from gpuyard.worker.keeper import device_locks as locks
            locks.namespace = lambda: "{name}"
            locks._bind = lambda name, bind=locks._bind: bind("{name}/" + name)
        """
        site = master.write(f"{name}/sitecustomize.py", blind)
        master.start_worker(name, env=machine.env | {"PYTHONPATH": site.parent})
    master.running(master.gated(), gpus=1)
    assert master.client.run(["true"], gpus=1).view.containers == []
    assert "worker w1 offers the same GPU" in master.client.workers()[1].problem


def test_a_gpu_stays_taken_while_a_dead_workers_job_runs_on_it(master):
    machine = master.machine("gb10")
    master.start_worker("w1", env=machine.env)
    master.running(master.gated(), gpus=1)
    master.workers["w1"].crash()
    master.start_worker("w2", env=machine.env, settings=QUICK)
    successor = master.client.run(["true"], gpus=1)
    assert (master.client.gpus()[1].health, successor.view.containers) == ("foreign", [])
    master.open_gate()
    assert successor.wait().state == "FINISHED"


def test_local_divides_the_real_gpus_among_its_workers(bare):
    machine = bare.machine("dgx-a100")
    bare.start("local", "--workers", 2, "--port", 0, env=machine.env).says("ready at")
    offered = [(g["worker"], g["address"]) for g in bare.json("gpus")]
    assert offered == [(f"local-{1 + n // 4}", str(n)) for n in range(8)]


def test_any_resource_by_script_and_a_bad_script_stops_the_worker(master):
    script = master.write("f.sh", """#!/bin/sh\necho '{"name":"fpga","addresses":["a"]}'""", 0o755)
    key = "spark.worker.resource.fpga.discoveryScript"
    master.start_worker(gpus=0, settings={key: script})
    assert (
        '"addresses":["a"]'
        in master.cli("run", "--resource", "fpga=1", "cat", "{{resources_file}}").out
    )
    script.write_text("#!/bin/sh\necho broken")
    refused = master.start_worker("w2", settings={key: script}, ready=False)
    assert refused.ends() == 125 and "broken" in refused.err
