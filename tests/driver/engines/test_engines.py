import ast
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from gpuyard.driver.engines.node import spark_home
from tests.support.harness import ROOT, conf, until

pytestmark = [pytest.mark.engines, pytest.mark.timeout(400)]

SIZE = conf({"spark.executor.resource.gpu.amount": 2, "spark.task.resource.gpu.amount": 1})
SIZE += ["--num-executors", 2]
WAIT = ["--deploy-mode", "cluster", *conf({"spark.standalone.submit.waitAppCompletion": "true"})]
ASSIGNED = [("w1", "1"), ("w1", "2"), ("w2", "1"), ("w2", "2")]
MEET = """
def meet(gpu):
    "Returns once four tasks run at the same time."
    import os, time
    me = os.environ["GPUYARD_WORKER"], gpu
    open(os.path.join({folder!r}, "-".join(me)), "w").close()
    while len(os.listdir({folder!r})) < 4:
        time.sleep(0.05)
    return me
"""


def script(yard, text):
    (folder := yard.folder / "met").mkdir()
    path = yard.write("job.py", text)
    path.write_text(MEET.format(folder=str(folder)) + path.read_text())
    return path


def result(text):
    return sorted(ast.literal_eval(re.search("RESULT (.*)", text)[1]))


def test_ddp_is_preempted_and_resumes_from_its_checkpoint(bare):
    bare.start_master({"gpuyard.queue.prod.guarantee": 2})
    for name in ("w1", "w2"):
        bare.start_worker(name, gpus=2)
    torchrun = [
        Path(sys.executable).with_name("torchrun"),
        ROOT / "examples/ddp.py",
        "saved.pt",
        250,
    ]
    flags = [
        "--nodes",
        2,
        "--gpus",
        2,
        "--preemptible",
        "--grace",
        "60s",
        "--env",
        "GLOO_SOCKET_IFNAME=lo",
    ]
    training = bare.start("run", *flags, "--", *torchrun)
    training.says("4 ranks, from step 0", 200)
    assert bare.client.run(["true"], gpus=2, queue="prod").wait().state == "FINISHED"
    assert training.ends(200) == 0, training.err
    last = re.findall(r"saved step (\d+), loss (\S+)", training.out)[-1]
    resumed = re.findall(r"from step (\d+)", training.out)[1]
    assert 0 < int(resumed) < 250 and f"saved step {resumed}," in training.out
    assert last[0] == "250" and float(last[1]) < 0.01
    bare.assert_all_free()


def test_an_unchanged_pyspark_job(cluster):
    job = script(
        cluster,
        """
        import os, sys, urllib.request
        from pyspark import SparkContext, TaskContext

        def where(_):
            import helper
            (address,) = TaskContext.get().resources()["gpu"].addresses
            return meet(os.environ["CUDA_VISIBLE_DEVICES"].split(",")[int(address)])

        with SparkContext() as sc:
            assert sc.getConf().get("spark.authenticate") == "true"
            print("RESULT", sc.parallelize(range(4), 4).map(where).collect())
        sys.exit(int(sys.argv[1]))
        """,
    )
    flags = [
        "--py-files",
        cluster.write("lib/helper.py", ""),
        *WAIT,
    ]
    submitted = cluster.start("submit", *SIZE, *flags, job, 3)
    assert submitted.ends(300) == 3, submitted.err[-3000:]
    assert result(cluster.client.app(3).logs()) == ASSIGNED
    assert "needs Spark" in submitted.err


def test_a_jar(cluster):
    source = cluster.write(
        "Sum.java",
        """
        public class Sum {
            public static void main(String[] args) {
                var spark = new org.apache.spark.api.java.JavaSparkContext();
                var numbers = spark.parallelize(java.util.List.of(1, 2, 3));
                System.out.println("sum " + numbers.reduce(Integer::sum));
                spark.stop();
            }
        }
        """,
    )
    subprocess.run(["javac", "-proc:none", "-cp", f"{spark_home()}/jars/*", source], check=True)
    subprocess.run(["jar", "cf", "sum.jar", "Sum.class"], check=True)
    submitted = cluster.start("submit", "--engine", "spark", "--class", "Sum", "sum.jar")
    assert submitted.ends(300) == 0 and "sum 6" in submitted.out, submitted.err[-3000:]


def test_ray_sees_just_its_gpus_and_keeps_strangers_out(cluster):
    job = script(
        cluster,
        """
        import os, subprocess, sys, ray

        ray.init()
        assert ray.cluster_resources()["GPU"] == 4
        task = ray.remote(num_gpus=1)(lambda: meet(os.environ["CUDA_VISIBLE_DEVICES"]))
        print("RESULT", ray.get([task.remote() for _ in range(4)]))
        stranger = "import sys, ray._raylet as r; r.GcsClient(sys.argv[1]).get_all_node_info()"
        join = [sys.executable, "-c", stranger, os.environ["RAY_ADDRESS"]]
        assert subprocess.run(join).returncode == 0
        env = os.environ | {"RAY_AUTH_TOKEN": "0" * 64, "RAY_py_gcs_connect_timeout_s": "1"}
        assert subprocess.run(join, env=env, capture_output=True).returncode
        """,
    )
    submitted = cluster.start("submit", "--engine", "ray", *SIZE, job)
    assert submitted.ends(300) == 0, submitted.err[-3000:]
    assert result(submitted.out) == ASSIGNED


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, for a network namespace")
def test_ray_tries_no_outside_address(bare):
    job = bare.write(
        "job.py", "import ray\nray.init()\nassert ray.get(ray.remote(lambda: 1).remote()) == 1"
    )
    counted = 'ip link set lo up; "$@"; grep -m2 ^Ip: /proc/net/snmp'
    via = ["unshare", "-n", "sh", "-ec", counted, "-"]
    done = bare.start(
        "submit", "--master", "local-cluster[1,2,4096]", "--engine", "ray", job, via=via
    )
    assert done.ends(300) == 0, done.err[-3000:]
    names, values = (line.split() for line in done.out.splitlines()[-2:])
    assert values[names.index("OutNoRoutes")] == "0"


def test_the_dask_engine(cluster):
    job = script(
        cluster,
        """
        import os
        from distributed import Client

        with Client() as client:
            assert client.scheduler.address.startswith("tls://")
            client.wait_for_workers(4)
            found = client.run(lambda: meet(os.environ["CUDA_VISIBLE_DEVICES"]))
            print("RESULT", list(found.values()))
        """,
    )
    submitted = cluster.start("submit", "--engine", "dask", *SIZE, *WAIT, job)
    assert submitted.ends(300) == 0, cluster.client.app(3).logs("stderr")[-3000:]
    assert result(cluster.client.app(3).logs()) == ASSIGNED


def test_a_dask_cluster_scales_adapts_and_replaces_a_lost_worker(cluster):
    from distributed import Client

    from gpuyard.dask import GpuyardCluster

    def held():
        return sum(gpu.free == 0 for gpu in cluster.client.gpus()) - 2

    with GpuyardCluster(1, env={"MARK": "set"}) as dask, Client(dask) as client:
        assert client.submit(os.getenv, "MARK").result() == "set"
        dask.scale(6)  # two more than there is room for
        client.wait_for_workers(4)
        dask.scale(1)
        until(lambda: held() == len(client.nthreads()) <= 1)
        client.wait_for_workers(1)
        first = client.submit(os.getpid, pure=False).result()
        os.kill(first, signal.SIGKILL)
        assert client.submit(os.getpid, pure=False).result() != first
        dask.adapt(minimum=0, maximum=2, interval="100ms")
        until(lambda: held() == 0)
        assert client.submit(os.getenv, "CUDA_VISIBLE_DEVICES").result() in ("1", "2")
    assert cluster.client.status(3).state == "FINISHED"


def test_an_engine_whose_workers_cannot_start_says_why(cluster):
    job = cluster.write("job.py", "from distributed import Client\nClient().wait_for_workers(1)")
    broken = conf(
        {"spark.executorEnv.PYTHONHOME": "/nowhere", "spark.executor.resource.gpu.amount": 1}
    )
    failed = cluster.cli("submit", "--engine", "dask", *broken, job, code=125)
    assert "its workers keep failing" in failed.err
