"""`gpuyard submit`, in each mode, and the files that it ships."""

import json
import os
import pty
import signal
import subprocess
import sys
import sysconfig
import tarfile
import zipfile

import psutil
import pytest

from tests.support.harness import GPUYARD, ROOT, alive, conf, until

MAIN_JOB = ["--properties-file", ROOT / "examples/gpus.properties"]
ANSWER = "5,761,455 primes below 100,000,000: correct"
WAIT = conf({"spark.standalone.submit.waitAppCompletion": "true"})

BUSY_APP = """
    import gpuyard, json, os, subprocess, sys, time
    folder, tasks = sys.argv[1], int(sys.argv[2])

    def hold(n):
        task = gpuyard.task_context()
        seen = [task.worker, task.resources["gpu"], os.environ["CUDA_VISIBLE_DEVICES"]]
        with open(f"{folder}/new-{n}", "w") as file:
            json.dump(seen, file)
        os.rename(f"{folder}/new-{n}", f"{folder}/task-{n}")
        while not os.path.exists(f"{folder}/gate"):
            time.sleep(0.02)

    subprocess.Popen(["sleep", "300"], start_new_session=True)
    with gpuyard.Context() as ctx:
        print(json.dumps([ctx.resources.get("gpu"), os.environ["CUDA_VISIBLE_DEVICES"]]))
        list(ctx.map(hold, range(tasks)))
"""


@pytest.fixture
def two_workers(master):
    """Eight GPUs each: one found by a discovery script, the other by NVML."""
    master.start_worker(
        "scripted", settings={"spark.worker.resource.gpu.discoveryScript": "simulated"}
    )
    master.start_worker("nvml", env=master.machine("dgx-a100").env)
    return master


def busy(yard, *flags, tasks):
    submit = yard.start("submit", *flags, yard.write("busy.py", BUSY_APP), yard.folder, tasks)
    until(lambda: len(list(yard.folder.glob("task-*"))) == tasks or submit.poll(), "the tasks")
    assert not submit.poll(), submit.err
    return submit


@pytest.mark.parametrize("mode", ["client", "cluster"])
def test_the_main_job(two_workers, mode):
    done = two_workers.cli(
        "submit", *MAIN_JOB, *WAIT, "--deploy-mode", mode, ROOT / "examples/primes.py"
    )
    assert ANSWER in (done.out if mode == "client" else two_workers.cli("logs", done.out).out)
    two_workers.assert_all_free()


@pytest.mark.parametrize("mode", ["client", "cluster"])
def test_the_main_job_on_a_local_cluster(bare, mode):
    flags = ["--master", "local-cluster[2,8,8192]", "--simulate-gpus", 8, "--deploy-mode", mode]
    done = bare.cli("submit", *MAIN_JOB, *flags, ROOT / "examples/primes.py")
    assert "driver holds GPUs 0,1,2,3 (simulated)" in done.out and ANSWER in done.out
    assert bare.processes() == []


@pytest.mark.parametrize("mode", ["client", "cluster"])
def test_the_driver_holds_4_gpus_each_executor_2_and_each_task_1(two_workers, mode):
    yard = two_workers
    submit = busy(yard, *MAIN_JOB, *WAIT, "--deploy-mode", mode, tasks=12)
    containers = yard.client.status(1).containers
    sizes = [(c.group, len(c.resources["gpu"])) for c in containers]
    assert sizes == [("driver", 4)] + [("executor", 2)] * 6
    held = [(c.worker, address) for c in containers for address in c.resources["gpu"]]
    assert len(set(held)) == 16

    seen = [json.loads(path.read_text()) for path in yard.folder.glob("task-*")]
    assert sorted((worker, visible) for worker, _, visible in seen) == sorted(held[4:])
    assert all(addresses == [visible] for _, addresses, visible in seen)
    for container in containers:
        pid = container.pid or psutil.Process(submit.pid).children()[0].pid
        argv = psutil.Process(pid).cmdline()
        assert argv[argv.index("--addresses") + 1] == "gpu=" + ",".join(container.resources["gpu"])
        with open(argv[argv.index("--resourcesFile") + 1]) as file:
            identity = {"componentName": f"spark.{container.group}", "resourceName": "gpu"}
            assert json.load(file) == [{"id": identity, "addresses": container.resources["gpu"]}]

    yard.open_gate()
    assert submit.ends() == 0
    output = submit.out if mode == "client" else yard.client.app(1).logs()
    assert json.loads(output) == [list("0123"), "0,1,2,3"]
    yard.assert_all_free()


@pytest.mark.parametrize(
    ("how", "code", "state"),
    [
        ("kill", 143, "KILLED"),
        ("ctrl-c", 143, "KILLED"),
        ("driver", 137, "FAILED"),
        ("submit", -9, "FAILED"),
    ],
)
def test_however_a_client_mode_application_ends_nothing_is_left(yard, how, code, state):
    submit = busy(yard, *MAIN_JOB, *conf({"spark.driver.resource.gpu.amount": 2}), tasks=2)
    match how:
        case "kill":
            yard.cli("kill", 1)
        case "ctrl-c":
            os.killpg(submit.pid, signal.SIGINT)
        case "driver":
            psutil.Process(submit.pid).children()[0].kill()
        case "submit":
            submit.kill()
    assert submit.ends() == code
    assert yard.client.app(1).wait().state == state
    yard.assert_all_free()


@pytest.mark.parametrize("mode", ["client", "cluster"])
def test_an_application_outlives_a_master_restart(yard, mode):
    flags = [
        *MAIN_JOB,
        *WAIT,
        *conf({"spark.driver.resource.gpu.amount": 2}),
        "--deploy-mode",
        mode,
    ]
    submit = busy(yard, *flags, tasks=2)
    before = yard.client.status(1).containers
    yard.master.crash()
    yard.start_master()
    yard.workers["w1"].says("registered again")
    assert yard.client.status(1).containers == before
    yard.open_gate()
    assert submit.ends() == 0


def test_a_drivers_own_script_is_used_in_client_mode_and_ignored_in_cluster_mode(yard):
    def submit(listed, *flags):
        output = json.dumps({"name": "gpu", "addresses": listed})
        script = yard.write("find.sh", f"#!/bin/sh\necho '{output}'", 0o755)
        own = {
            "spark.driver.resource.gpu.amount": 1,
            "spark.driver.resource.gpu.discoveryScript": script,
        }
        return yard.cli("submit", *conf(own), *flags, app, "{{gpus}}")

    app = yard.write(
        "app.py", "import os, sys; print(sys.argv[1], os.environ['CUDA_VISIBLE_DEVICES'])"
    )
    assert submit(["2", "3"]).out == "2 2\n"
    assert submit(["6", "7"]).out == "6 6\n"
    assert "(unmanaged)" in yard.cli("status", 2).out
    assert "warning: ignoring" in submit(["6"], "--deploy-mode", "cluster", *WAIT).err
    assert yard.client.app(3).logs() == "0 0\n"


def test_a_driver_on_a_host_with_no_gpu_worker_finds_its_own_by_nvml(master):
    app = master.write("app.py", "import os; print(os.environ['CUDA_VISIBLE_DEVICES'])")
    env = master.machine("workstation").env | {"CUDA_VISIBLE_DEVICES": "1,2,3"}
    done = master.cli("submit", *conf({"spark.driver.resource.gpu.amount": 2}), app, env=env)
    assert done.out == "1,2\n"


def test_a_failed_driver_gives_its_exit_code_and_supervise_runs_it_again(yard):
    app = yard.write(
        "app.py", "import os, sys; sys.exit(7 * (os.environ['GPUYARD_ATTEMPT'] == '1'))"
    )
    yard.cli("submit", app, code=7)
    yard.cli("submit", "--deploy-mode=cluster", *WAIT, app, code=7)
    assert yard.cli("submit", "--deploy-mode=cluster", "--supervise", app).out == "3\n"
    assert [c.exit_code for c in yard.client.app(3).wait().containers] == [7, 0]
    assert "FINISHED" in yard.cli("submit", "--status", 3).out
    assert "already FINISHED" in yard.cli("submit", "--kill", 3).err
    crash = yard.cli("submit", yard.write("crash.py", "1 / 0"), code=1)
    assert "ZeroDivisionError" in crash.err and "boot.py" not in crash.err


def test_precedence_is_spark_submits(yard):
    app = yard.write(
        "app.py",
        """
        import gpuyard, sys
        with gpuyard.Context(dict(arg.split("=") for arg in sys.argv[1:])) as ctx:
            print(gpuyard.connect().status(ctx.app_id).containers[0].memory_mib)
        """,
    )
    key = "spark.executor.memory"
    yard.write("conf/spark-defaults.conf", f"{key} 102")
    env, flags = {"SPARK_EXECUTOR_MEMORY": "101m"}, ["--num-executors", 1]

    def memory(*args):
        return int(yard.cli("submit", *flags, app, *args, env=env).out)

    assert memory() == 101
    env["SPARK_CONF_DIR"] = yard.folder / "conf"
    assert memory() == 102
    flags += ["--properties-file", yard.write("p.conf", "# replaces the defaults file")]
    assert memory() == 101
    flags += ["--load-spark-defaults"]
    assert memory() == 102
    yard.write("p.conf", f"{key}=103")
    assert memory() == 103
    flags += ["-c", f"{key}=104"]
    assert memory() == 104
    flags = ["--executor-memory", "1", "--executor-memory=105m", *flags]
    assert memory() == 105
    assert memory(f"{key}=106") == 106


def test_mistakes(yard):
    app = yard.write("app.py", "import sys; print(sys.argv[1:])")
    done = yard.cli(
        "submit", "--class", "X", "-v", "-c", "spark.executorEnv.TOKEN=abc", app, "--name", "x"
    )
    assert done.out == "['--name', 'x']\n"
    assert "ignoring --class" in done.err and "(redacted)" in done.err and "abc" not in done.err
    assert "did you mean spark.task.cpus" in yard.cli("submit", "-c", "spark.task.cpu=1", app).err
    assert "no application file" in yard.cli("submit", "gone.py", code=2).err
    assert "spark.executor.memory" in yard.cli("submit", "--executor-memory", "x", app, code=2).err
    assert "the largest" in yard.cli("submit", "--executor-cores", 99, app, code=125).err
    yard.cli("submit", "--no-such-flag", app, code=2)


@pytest.mark.parametrize("mode", ["client", "cluster"])
def test_tasks_import_the_submitters_packages_and_modules_beside_the_application(yard, mode):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "venv"], check=True)
    (site,) = yard.folder.glob("venv/lib/*/site-packages")
    (site / "base.pth").write_text(
        f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"
    )
    (site / "only_here.py").write_text("VALUE = 1")
    yard.write("project/worker.py", "VALUE = 2")
    app = yard.write(
        "project/app.py",
        """
        import gpuyard
        def task():
            import only_here, worker
            return only_here.VALUE, worker.VALUE
        with gpuyard.Context() as ctx:
            print(ctx.submit(task).result())
        """,
    )
    done = yard.spawn(
        ["venv/bin/python", "-m", "gpuyard", "submit", "--deploy-mode", mode, *WAIT, app]
    )
    assert done.ends() == 0, done.err
    assert (done.out if mode == "client" else yard.client.app(1).logs()) == "(1, 2)\n"


def test_files_reach_the_worker_after_the_originals_are_gone(master):
    yard = master
    yard.write("src/single.py", "VALUE = 'py'")
    yard.write("src/site/conf/a.txt", "folder")
    with zipfile.ZipFile(yard.folder / "src/lib.zip", "w") as zipped:
        zipped.writestr("zipped.py", "VALUE = 'zip'")
    python = yard.write("python", f'#!/bin/sh\nPACKED=yes exec {sys.executable} "$@"', 0o755)
    with tarfile.open(yard.folder / "src/env.tgz", "w:gz") as tar:
        tar.add(python, "bin/python")
    app = yard.write(
        "src/app.py",
        """
        import gpuyard, os
        def look():
            import single, zipped
            texts = [open(name).read() for name in ("renamed.txt", "site/conf/a.txt")]
            return [single.VALUE, zipped.VALUE, *texts, os.environ["PACKED"]]
        with gpuyard.Context() as ctx:
            print(look(), ctx.submit(look).result(), sep="\\n")
        """,
    )
    flags = ["--py-files", "src/single.py,src/lib.zip", "--archives", "src/env.tgz#env"]
    flags += ["--files", f"{yard.write('src/data.txt', 'file')}#renamed.txt,src/site"]
    yard.cli(
        "submit", "--deploy-mode", "cluster", *flags, app, env={"PYSPARK_PYTHON": "env/bin/python"}
    )
    subprocess.run(["rm", "-r", yard.folder / "src"], check=True)
    yard.master.crash()
    yard.start_master()
    yard.start_worker()
    submitted = yard.client.app(1)
    assert submitted.wait().state == "FINISHED", submitted.logs("stderr")
    assert submitted.logs() == "['py', 'zip', 'file', 'folder', 'yes']\n" * 2


def test_a_large_file_shows_progress_and_is_sent_and_fetched_once(yard):
    (yard.folder / "big.bin").write_bytes(os.urandom(1 << 20) * 20 + b"end")
    spoil = ["run", "--files", "big.bin", "sh", "-c", "tail -c 3 big.bin; echo spoilt >> big.bin"]
    terminal, child = pty.openpty()
    env = yard.env | {"TERM": "xterm"}
    with subprocess.Popen(
        [*GPUYARD, *spoil], stdout=subprocess.PIPE, stderr=child, env=env
    ) as first:
        shown = b""
        while b"20.0/20.0 MiB" not in shown:
            shown += os.read(terminal, 4096)
        assert first.stdout.read() == b"end"
    assert b"uploading big.bin" in shown
    (stored,) = yard.home.glob("master*/files/*/*")
    stored.write_bytes(bytes(stored.stat().st_size))  # so only the worker's cache can be right
    again = yard.cli(*spoil)
    assert (again.out, again.err) == ("end", "")


def test_a_hostile_archive_fails_its_job_and_nothing_else(yard):
    with zipfile.ZipFile(yard.folder / "bad.zip", "w") as zipped:
        zipped.writestr("../" * 20 + str(yard.folder / "escaped").lstrip("/"), "x")
    done = yard.cli("run", "--gpus", 1, "--archives", "bad.zip", "true", code=125)
    assert (
        "on worker w1: cannot set up bad.zip" in done.err and not (yard.folder / "escaped").exists()
    )
    yard.assert_all_free()
    assert alive(yard.workers["w1"].pid)
