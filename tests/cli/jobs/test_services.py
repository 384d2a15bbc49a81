import json
import os
import shutil
import signal
import socket
import sys
import threading
from contextlib import suppress

import pytest

import gpuyard
from tests.support.busy_cluster import user
from tests.support.harness import ROOT, http, until

EXAMPLE = ROOT / "examples/model_server"
SERVER = [sys.executable, "-m", "http.server", "--bind", "127.0.0.1", "{{port}}"]


def predict(endpoint):
    return json.loads(http(f"http://{endpoint}/predict?x=2,3").text)


@pytest.mark.slow
def test_the_model_server_from_start_to_stop(bare):
    settings = {"spark.worker.timeout": "4s"}
    bare.start_master(settings)
    for name in ("w1", "w2", "w3"):
        bare.start_worker(name, gpus=2)
    software = shutil.make_archive("software", "gztar", EXAMPLE / "software")
    shutil.copytree(EXAMPLE / "site", "site")

    def status():
        return bare.json("service", "status", "model")

    flags = [
        "--replicas",
        3,
        "--gpus",
        1,
        "--ready-path",
        "/health",
        "--min-ready",
        "0.5",
        "--files",
        "site",
    ]
    flags += ["--archives", f"{software}#app", "--", sys.executable, "app/server.py", "{{port}}"]
    endpoints = bare.cli("service", "start", "model", *flags).out.split()
    assert [predict(endpoint)["y"] for endpoint in endpoints] == [7.0] * 3
    assert "running already" in bare.cli("service", "start", "model", *flags, code=125).err
    assert sum(gpu.free == 0 for gpu in bare.client.gpus()) == 3
    assert len(bare.cli("service", "resize", "model", "+2").out.split()) == 5
    bare.cli("service", "resize", "model", "-3")
    assert (status()["target"], status()["ready"], len(bare.job_processes())) == (2, 2, 2)
    assert status()["replicas"][0].keys() >= {"worker", "host", "port", "ready"}

    service = bare.client.service("model")

    def survives(victim):
        gone = {replica.container for replica in service.status().replicas if victim(replica)}
        until(lambda: gone.isdisjoint(r.container for r in service.status().replicas))
        assert [predict(endpoint)["y"] for endpoint in service.wait(60).endpoints] == [7.0] * 2

    first = next(c for c in bare.client.status(service.id).containers if c.state == "RUNNING")
    os.kill(first.pid, signal.SIGKILL)
    until(lambda: service.status().failures)
    survives(lambda replica: replica.container == first.id)
    lost = service.view.replicas[0].worker
    bare.workers[lost].crash()
    survives(lambda replica: replica.worker == lost)
    bare.start_worker(lost, gpus=2)
    until(lambda: len(bare.job_processes()) == 2, "the returning worker to end its old replicas")
    before = service.status().endpoints
    bare.master.crash()
    assert [predict(endpoint)["y"] for endpoint in before] == [7.0] * 2
    bare.start_master(settings)
    assert service.status().endpoints == before

    bare.write("site/model.json", '{"name": "two", "weights": [1, 1], "listen": "127.0.0.1"}')
    done, answered = threading.Event(), []

    def keep_asking():
        while not done.is_set():
            answers = []
            for endpoint in bare.client.service("model").view.endpoints:
                with suppress(OSError):
                    answers.append(predict(endpoint))
            answered.append(len(answers))

    (asker := threading.Thread(target=keep_asking)).start()
    try:
        endpoints = bare.cli("service", "update", "model", "--files", "site").out.split()
    finally:
        done.set()
        asker.join()
    assert min(answered) >= 1
    assert [predict(endpoint)["y"] for endpoint in endpoints] == [5.0] * 2

    bare.write("site/model.json", "{")
    halted = bare.cli("service", "update", "model", "--files", "site", code=125)
    assert "halted" in halted.err and "JSONDecodeError" in halted.err.replace("Traceback", "")
    assert service.status().endpoints == endpoints

    assert "model" in bare.cli("service", "list").out
    bare.cli("service", "stop", "model")
    bare.assert_all_free()
    assert "no service named model" in bare.cli("service", "status", "model", code=125).err


def test_a_crash_loop_is_reported_with_its_last_lines(yard):
    failing = ["sh", "-c", "echo out of luck >&2; exit 9"]
    said = yard.cli("service", "start", "loop", "--", *failing, code=125).err
    assert "crash loop" in said and "| out of luck" in said and "code 9" in said
    until(lambda: "out of luck" in yard.cli("service", "status", "loop").out)


@pytest.mark.slow
def test_a_replica_that_hangs_is_replaced_even_after_its_worker_restarts(yard):
    service = yard.client.start_service(
        "web", SERVER, ready_path="/", unready_timeout="100ms", grace=0
    )
    before = service.wait(60).replicas[0]
    yard.workers["w1"].crash()
    yard.start_worker(gpus=4)
    assert service.status().replicas == [before]
    os.kill(yard.client.status(service.id).containers[0].pid, signal.SIGSTOP)
    until(lambda: service.status().failures)
    assert service.wait(60).replicas[0].port != before.port
    assert "stopped answering" in service.view.last_failure


def test_a_stray_copy_on_the_fixed_port_is_shown(yard):
    with socket.create_server(("127.0.0.1", 0)) as stray:
        port = stray.getsockname()[1]
        service = yard.client.start_service("web", SERVER, port=port, ready_tcp=True)
        until(lambda: service.status().skipped)
        assert f"skipping w1: port {port} is in use" in yard.cli("service", "status", "web").out
        with pytest.raises(TimeoutError):
            service.wait(0)
    assert service.wait(60).endpoints == [f"127.0.0.1:{port}"]


def test_an_update_keeps_what_it_is_not_given(yard):
    command = ["sh", "-c", "echo $A $B $CUDA_VISIBLE_DEVICES $(pwd); exec sleep 999"]
    service = yard.client.start_service("s", command, gpus=2, cores=3, env={"A": 1, "B": 1})
    service.wait(60)
    service.update(env={"B": 2}, memory="1g")
    new = yard.client.status(service.wait(60).id).containers[-1]
    assert (new.cores, new.memory_mib) == (3, 1024)
    assert yard.client.app(service.id).logs(container=new.id) == f"1 2 2,3 {yard.folder}\n"


def test_rest_serves_the_owner_alone(yard):
    ana, bo = user(yard, "ana"), user(yard, "bo")
    service = ana.start_service("web", ["sleep", "999"])
    url = f"{yard.web}/api/v1/services/web"
    assert http(url).status == 401
    assert json.loads(http(url, bo).text)["target"] == 1
    assert http(f"{url}/resize", bo, {"replicas": 3}).status == 403
    assert http(f"{url}/stop", bo, {}).status == 403
    assert http(f"{url}/resize", ana, {"replicas": "many"}).status == 400
    assert http(f"{url}/resize", ana, {"replicas": 9}, Origin="http://other.test").status == 403
    assert json.loads(http(f"{url}/resize", ana, {"replicas": "+2"}).text)["target"] == 3
    assert service.wait(60).ready == 3
    with pytest.raises(gpuyard.GpuyardError, match="belongs to ana"):
        bo.service("web").update(["true"])
    assert http(f"{url}/stop", ana, {}).status == 200
    until(lambda: http(url, ana).status == 404)
