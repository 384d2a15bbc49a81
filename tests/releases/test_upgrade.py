"""Work that runs under an earlier release goes on through an upgrade to today's."""

import json
import os
import signal
import sys

import pytest

from tests.releases.installation import TODAY
from tests.releases.processes import keeper_of, web_process
from tests.releases.upgrading import install_over, restart_master, restart_worker
from tests.support.harness import alive, http, until

DRIVER = """
    import json, os, sys, time
    import gpuyard

    def where():
        return {"executor": os.getppid(), "slot": os.getpid()}

    def gated(n):
        open(f"began-{n}", "w").close()
        while not os.path.exists("gate"):
            time.sleep(0.02)
        return n * n, where()

    conf = {"spark.executor.instances": 1, "spark.executor.cores": 1}
    conf |= {"spark.executor.resource.gpu.amount": 1, "spark.task.resource.gpu.amount": 1}
    with gpuyard.Context(conf) as ctx:
        print("first", json.dumps(ctx.submit(where).result()), flush=True)
        results = list(ctx.map(gated, range(4), chunksize=2))
    print("last", json.dumps(results))
"""
GPUS = 8


@pytest.mark.parametrize("first", ["master", "worker"])
@pytest.mark.parametrize("in_place", [False, True], ids=["separate", "in place"])
def test_an_upgrade_disturbs_no_work(bare, earlier, today, todays_files, in_place, first):
    yard, before = bare, earlier.label
    yard.start_master(python=earlier.python)
    yard.start_worker(gpus=GPUS, python=earlier.python)
    driver = yard.spawn([earlier.python, yard.write("driver.py", DRIVER)])
    server = [sys.executable, "-m", "http.server", "--bind", "127.0.0.1", "{{port}}"]
    service = yard.client.start_service("model", server, gpus=1, ready_path="/", min_ready=0)
    job = yard.running(yard.gated(then="echo done; exit 3"), gpus=1)
    element = yard.gated(then="echo $GPUYARD_INDEX >> elements")
    array = yard.running(element, array="0-5%2", gpus=0.5)
    old_executor = json.loads(driver.says(r"first (.*)\n")[1])
    until((yard.folder / "began-0").exists)
    (replica,) = service.wait(60).replicas
    job_pid, keeper = job.status().containers[0].pid, keeper_of(job)
    pids = [yard.master.pid, yard.workers["w1"].pid, keeper, driver.pid, *old_executor.values()]
    assert {earlier.release_of(pid) for pid in pids} == {before}

    new = earlier if in_place else today
    if in_place:
        install_over(yard, earlier, todays_files)
        check_old_daemons_start_new_processes(yard, earlier)
    steps = [lambda: restart_master(yard, new), lambda: restart_worker(yard, new, "w1", GPUS)]
    for step in steps if first == "master" else reversed(steps):
        step()
        between = yard.client.run(["echo", "between"], gpus=1)
        assert (between.wait(60).state, between.logs()) == ("FINISHED", "between\n")

    assert alive(job_pid) and keeper_of(job) == keeper
    assert all(map(alive, old_executor.values()))
    assert [each.container for each in service.status().replicas] == [replica.container]
    assert http(f"http://{service.view.endpoints[0]}/").status == 200
    inside = yard.cli("exec", job.id, "--", "echo", "inside", python=new.python)
    assert inside.out == "inside\n"

    os.kill(old_executor["executor"], signal.SIGKILL)
    service.update(env={"EDITION": "second"})
    until(lambda: not alive(old_executor["slot"]))
    yard.open_gate()
    assert driver.ends() == 0, driver.err
    squares, places = zip(*json.loads(driver.says(r"last (.*)\n")[1]), strict=True)
    new_pids = {pid for place in places for pid in place.values()}
    assert squares == (0, 1, 4, 9) and new_pids.isdisjoint(old_executor.values())
    # Executors run under the driver's Python, which has new files only after an upgrade in place.
    assert {earlier.release_of(pid) for pid in new_pids} == {TODAY if in_place else before}

    assert (job.wait(60).exit_code, job.logs(), job.view.launched) == (3, "up\ndone\n", 1)
    assert (array.wait(60).state, array.view.launched) == ("FINISHED", 6)
    assert sorted((yard.folder / "elements").read_text().split()) == list("012345")
    assert [each.version for each in service.wait(60).replicas] == [2]
    assert new.release_of(keeper_of(yard.client.app(service.id))) == TODAY
    service.stop()
    until(lambda: not yard.client.apps(), "every application to end")
    yard.assert_all_free()


def check_old_daemons_start_new_processes(yard, installation):
    assert installation.release_of(web_process(yard)) == TODAY
    assert 'gpuyard_workers{state="alive"} 1' in http(f"{yard.web}/metrics", yard.client).text
    # The worker may have idle keepers from before, and it uses those first.
    jobs = []
    while not jobs or installation.release_of(keeper_of(jobs[-1])) != TODAY:
        jobs.append(yard.running(yard.gated("second-gate", then="exit 4"), cores=0.1))
    yard.open_gate("second-gate")
    assert {(job.wait(60).exit_code, job.logs()) for job in jobs} == {(4, "up\n")}
