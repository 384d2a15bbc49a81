"""A busy, mixed, partly sick cluster on the simulated NVML library."""

import sys

import gpuyard
from tests.support.harness import until

QUICK = {"gpuyard.worker.readingInterval": "100ms"}
QUEUES = {"gpuyard.queue.research.guarantee": 8, "gpuyard.queue.serving.ceiling": 4}


def user(yard, name):
    path = yard.write(f"{name}.token", yard.client.create_token(name))
    return gpuyard.connect(token_file=path)


def fill(yard, idle_after="200ms"):
    yard.start_master({"gpuyard.master.idleAfter": idle_after} | QUEUES)
    kinds = {"dgx-1": "dgx-a100", "dgx-2": "dgx-a100", "volta": "dgx1-v100", "desk": "workstation"}
    machines = {name: yard.machine(kind) for name, kind in kinds.items()}
    for name, machine in machines.items():
        flags = ["--label", f"at={name}", "--host", "127.0.0.1"]
        yard.start_worker(name, *flags, env=machine.env, settings=QUICK, ready=False)
    for worker in yard.workers.values():
        worker.says("registered")
    machines["dgx-2"].add("xid 5 code=79")
    machines["volta"].add("process 7 pid=4194303 memory=9000")
    until(lambda: sum(gpu.health != "ok" for gpu in yard.client.gpus()) == 2)

    users = {name: user(yard, name) for name in ("ana", "bo", "chen", "dev")}

    def run(who, name, on, gpus, load, used_gib, **options):
        command = ["sh", "-c", "echo loading; echo epoch 1, loss 2.31; exec sleep 100000"]
        app = users[who].run(command, name=name, on={"at": on}, gpus=gpus, **options)
        until(lambda: app.status().state == "RUNNING")
        for at, address in enumerate(app.view.containers[0].resources["gpu"]):
            machines[on].add(
                f"gpu {address} util={max(0, load - at)} temp=64 power={60 + 3 * load}"
            )
            machines[on].add(
                f"process {address} pid={app.view.containers[0].pid} memory={used_gib << 10}"
            )
        return app

    failed = users["bo"].run(["sh", "-c", "exit 3"], name="typo.py", on={"at": "desk"})
    failed.wait()
    run("ana", "pretrain.py", "dgx-1", 8, 99, 36, queue="research")
    run("bo", "finetune.py", "dgx-2", 4, 83, 22)
    run("chen", "notebook", "dgx-2", 1, 0, 6)
    run("chen", "eval.py", "volta", 2, 41, 9)
    run("dev", "render", "desk", 0.5, 7, 3, gpu_model="4090")
    server = [sys.executable, "-m", "http.server", "--bind", "127.0.0.1", "{{port}}"]
    on = {"at": "volta"}
    service = users["dev"].start_service(
        "embed", server, gpus=1, on=on, queue="serving", ready_tcp=True
    )
    address = service.wait(60).replicas[0].resources["gpu"][0]
    machines["volta"].add(f"gpu {address} util=24 used=5000")
    users["bo"].run(["true"], name="big-run.py", gpus=8, gpu_model="a100")
    until(lambda: [gpu.worker for gpu in yard.client.gpus() if gpu.idle_since] == ["dgx-2"])
    return machines, users
