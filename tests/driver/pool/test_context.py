"""`gpuyard.Context`, driven from this process as from a notebook."""

import concurrent.futures
import hashlib
import os
import signal
import sys
import threading
import time

import cloudpickle
import pytest

import gpuyard
from tests.support.harness import until

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def gpus(executor, task, **more):
    amounts = {
        "spark.executor.resource.gpu.amount": executor,
        "spark.task.resource.gpu.amount": task,
    }
    return amounts | {key.replace("_", "."): value for key, value in more.items()}


def meet(folder, count):
    """Returns only once `count` tasks are running at the same time."""
    task = gpuyard.task_context()
    open(f"{folder}/here-{task.task_id}", "w").close()
    while sum(name.startswith("here-") for name in os.listdir(folder)) < count:
        time.sleep(0.01)
    return task.resources["gpu"], task.devices, os.environ["CUDA_VISIBLE_DEVICES"]


def hold(folder):
    task = gpuyard.task_context()
    with open(f"{folder}/attempt-{task.attempt}", "w") as file:
        file.write(task.worker)
    while task.attempt == 1 and not os.path.exists(f"{folder}/gate"):
        time.sleep(0.01)
    return task.attempt, task.worker


@pytest.mark.parametrize(("task", "slots"), [(1, "0123"), (0.5, "00112233"), (2, ["01", "23"])])
def test_each_slot_sees_only_its_own_devices(yard, task, slots):
    with gpuyard.Context(gpus(2, task)) as ctx:
        seen = list(ctx.map(meet, [yard.folder] * len(slots), [len(slots)] * len(slots)))
    expected = [(list(part), list(range(len(part))), ",".join(part)) for part in slots]
    assert sorted(seen) == expected
    assert yard.client.status(ctx.app_id).state == "FINISHED"
    yard.assert_all_free()


def test_it_is_a_concurrent_futures_executor(yard):
    offset = 10
    with gpuyard.Context({"spark.executor.cores": 1, "spark.executor.instances": 1}) as ctx:
        assert isinstance(ctx, concurrent.futures.Executor)
        assert ctx.submit(lambda x, y: x + y + offset, 1, y=2).result() == 13
        assert list(ctx.map(pow, range(500), [2] * 500, chunksize=7)) == [n * n for n in range(500)]
        assert ctx.submit(os.getenv, "CUDA_VISIBLE_DEVICES").result() == ""
        busy, queued = ctx.submit(hold, yard.folder), ctx.submit(os.mkdir, yard.folder / "never")
        assert queued.cancel()
        with pytest.raises(TimeoutError):
            list(ctx.map(abs, [1], timeout=0.05))
        yard.open_gate()
        last = ctx.submit(abs, -1)
    assert busy.done() and last.result(0) == 1 and not (yard.folder / "never").exists()
    with pytest.raises(RuntimeError, match="after shutdown"):
        ctx.submit(abs, 1)
    with pytest.raises(gpuyard.GpuyardError, match="only inside a task"):
        gpuyard.task_context()


def test_an_exception_returns_with_its_remote_traceback_and_is_not_retried(yard):
    class Odd(Exception):
        def __init__(self, needs, two):
            super().__init__(f"{needs} {two}")

    def fail(folder):
        os.mkdir(folder / "once")
        raise KeyError("missing")

    def fail_oddly():
        raise Odd("very", "odd")

    with gpuyard.Context({"spark.executor.cores": 1}) as ctx:
        error = ctx.submit(fail, yard.folder).exception()
        assert isinstance(error, KeyError)
        assert 'raise KeyError("missing")' in str(error.__cause__) and "w1" in str(error.__cause__)
        assert repr(ctx.submit(fail_oddly).exception()) == "Odd('very odd')"
        assert "pickle" in str(ctx.submit(threading.Lock).exception())
        assert "pickle" in str(ctx.submit(id, threading.Lock()).exception())
        assert ctx.submit(abs, -1).result() == 1


def test_a_crashed_slot_means_a_retry_up_to_max_failures(yard):
    def crash(until_attempt):
        if (attempt := gpuyard.task_context().attempt) < until_attempt:
            os.kill(os.getpid(), signal.SIGKILL)
        return attempt

    with gpuyard.Context(gpus(1, 1, spark_task_maxFailures=3, spark_executor_instances=1)) as ctx:
        assert ctx.submit(crash, 3).result() == 3
        with pytest.raises(gpuyard.GpuyardError, match=r"maxFailures=3.*signal 9"):
            ctx.submit(crash, 4).result()
        assert ctx.submit(crash, 0).result() == 1


@pytest.mark.parametrize("victim", ["executor", "worker"])
def test_a_lost_executor_is_replaced_and_its_task_retried(bare, victim):
    bare.start_master({"spark.worker.timeout": 2})
    bare.start_worker("w1", gpus=1)
    with gpuyard.Context(gpus(1, 1, spark_executor_instances=1)) as ctx:
        future = ctx.submit(hold, bare.folder)
        until((bare.folder / "attempt-1").exists)
        bare.start_worker("w2", gpus=2)
        if victim == "worker":
            bare.workers["w1"].crash()
        else:
            os.kill(bare.client.status(ctx.app_id).containers[0].pid, signal.SIGKILL)
        assert future.result() == (2, "w2" if victim == "worker" else "w1")


def test_tasks_go_on_while_the_master_is_away(yard):
    with gpuyard.Context(gpus(1, 1, spark_driver_resource_gpu_amount=1)) as ctx:
        assert (ctx.resources, os.environ["CUDA_VISIBLE_DEVICES"]) == ({"gpu": ["0"]}, "0")
        pid = ctx.submit(os.getpid).result()
        yard.master.crash()
        assert ctx.submit(os.getpid).result() == pid
        yard.start_master()
        assert len(list(ctx.map(meet, [yard.folder] * 3, [3] * 3))) == 3
    assert "CUDA_VISIBLE_DEVICES" not in os.environ
    assert yard.client.status(ctx.app_id).state == "FINISHED"


def test_an_initializer_runs_once_per_slot(yard):
    script = yard.write(
        "app.py",
        """
        import gpuyard, os
        model, cache, scale = None, {}, 1

        def load(name):
            global model
            model = f"{name} on {gpuyard.task_context().resources['gpu']}"
            cache["loads"] = cache.get("loads", 0) + scale
            return os.getpid()

        def use(_):
            return model, cache["loads"], scale, gpuyard.task_context().state == os.getpid()

        conf = {"spark.executor.resource.gpu.amount": 1, "spark.task.resource.gpu.amount": 1}
        conf["spark.executor.instances"] = 1
        ctx = gpuyard.Context(conf, initializer=load, initargs=["net"])
        scale = 2
        print(set(ctx.map(use, range(20))))
        """,
    )
    done = yard.spawn([sys.executable, script])
    assert (done.ends(), done.out, done.err) == (0, "{(\"net on ['0']\", 1, 2, True)}\n", "")
    assert "left open" in yard.client.app(1).wait().reason


@pytest.mark.parametrize(
    ("initializer", "words"), [(lambda: 1 / 0, "ZeroDivisionError"), (os.abort, "keep dying")]
)
def test_a_failing_initializer_breaks_the_context(yard, initializer, words):
    with gpuyard.Context(gpus(1, 1), initializer=initializer) as ctx:
        error = ctx.submit(abs, 1).exception()
    assert isinstance(error, concurrent.futures.BrokenExecutor) and words in str(error)


def test_100_mb_arguments_and_results(yard):
    data = os.urandom(1 << 20) * 100
    with gpuyard.Context({"spark.executor.cores": 1}) as ctx:
        digest, back = ctx.submit(lambda b: (hashlib.md5(b).digest(), b[::-1]), data).result()
    assert digest == hashlib.md5(data).digest() and back == data[::-1]


def test_with_no_size_it_holds_gpus_only_while_it_has_work(yard):
    with gpuyard.Context(gpus(1, 1, spark_dynamicAllocation_executorIdleTimeout=0.5)) as ctx:
        assert yard.client.status(ctx.app_id).containers == []
        assert len(list(ctx.map(meet, [yard.folder] * 3, [3] * 3))) == 3
        until(lambda: yard.client.status(ctx.app_id).gpus == 0)
        assert len(yard.client.status(ctx.app_id).containers) == 3
        assert ctx.submit(abs, -1).result() == 1


def test_a_kill_or_an_exception_ends_the_tasks_too(yard):
    with gpuyard.Context(gpus(4, 1)) as ctx:
        future = ctx.submit(time.sleep, 300)
        until(future.running)
        yard.cli("kill", ctx.app_id)
        assert "KILLED" in str(future.exception())
    with pytest.raises(ZeroDivisionError), gpuyard.Context(gpus(4, 1)) as ctx:
        until(ctx.submit(time.sleep, 300).running)
        raise ZeroDivisionError
    assert yard.client.status(ctx.app_id).state == "FAILED"
    yard.assert_all_free()


def test_tasks_share_the_drivers_folder_and_path_as_they_change(yard, monkeypatch):
    yard.write("late/late_module.py", "VALUE = 7")
    with gpuyard.Context({"spark.executor.cores": 1}) as ctx:
        assert ctx.submit(os.getcwd).result() == str(yard.folder)
        monkeypatch.syspath_prepend(yard.folder / "late")
        assert ctx.submit(lambda: __import__("late_module").VALUE).result() == 7


def test_a_context_that_is_dropped_or_aborted_gives_its_gpus_back(yard):
    ctx = gpuyard.Context(gpus(4, 1, spark_executor_instances=1))
    future, first = ctx.submit(abs, -1), ctx.app_id
    ctx = gpuyard.Context(gpus(4, 1, spark_executor_instances=1))
    assert future.result() == 1 and yard.client.app(first).wait().state == "FINISHED"
    stuck = ctx.submit(time.sleep, 300)
    until(stuck.running)
    ctx.abort()
    assert "aborted" in str(stuck.exception())
    yard.assert_all_free()


FORKING_DRIVER = """
    import gpuyard, os, sys, time
    with gpuyard.Context({"spark.driver.resource.gpu.amount": int(sys.argv[1])}) as ctx:
        if os.fork() == 0:
            try:
                ctx.submit(abs, 1)
            except gpuyard.GpuyardError as error:
                print(error)
            sys.exit(0)
        os.wait()
        if os.fork() == 0:
            print("child", os.getpid())
        time.sleep(300)
"""


def test_a_forked_child_neither_uses_a_context_nor_keeps_a_dead_drivers_alive(yard):
    driver = yard.spawn([sys.executable, "-u", yard.write("app.py", FORKING_DRIVER), 0])
    driver.says(r"forked child.*\nchild \d+")
    driver.crash()
    assert "died" in yard.client.app(1).wait().reason


def test_a_killed_drivers_gpus_are_handed_on_only_when_its_processes_are_dead(yard):
    driver = yard.spawn([sys.executable, "-u", yard.write("app.py", FORKING_DRIVER), 2])
    driver.says(r"child \d+")
    yard.cli("kill", "--grace", 0, 1)
    yard.assert_all_free()


def test_an_impossible_executor_is_refused(yard):
    with pytest.raises(gpuyard.GpuyardError, match="the largest, w1, has 4 GPUs"):
        gpuyard.Context(gpus(8, 1))


class TestAnExecutorThatCannotWorkSaysSo:
    def failure(self, conf):
        with gpuyard.Context({"spark.executor.cores": 1} | conf) as ctx:
            return str(ctx.submit(abs, 1).exception())

    def python_with(self, yard, startup):
        """This interpreter, altered by a few lines that run first."""
        yard.write("site/sitecustomize.py", startup)
        return {"spark.executorEnv.PYTHONPATH": yard.folder / "site"}

    def test_it_cannot_reach_its_driver(self, yard):
        conf = {"spark.driver.host": "127.0.0.2", "spark.driver.bindAddress": "127.0.0.1"}
        assert "w1 cannot reach the driver at 127.0.0.2" in self.failure(conf)

    def test_another_python(self, yard):
        conf = self.python_with(yard, "import sys, argparse; sys.version_info = (3, 9, 0)")
        assert "is Python 3.9" in self.failure(conf)

    def test_but_another_release_of_gpuyard_can(self, yard):
        conf = self.python_with(yard, "import gpuyard; gpuyard.__version__ = '0.0.9'")
        assert self.failure(conf) == "None"  # which is what its task raised

    def test_no_gpuyard(self, yard):
        python = yard.write("python", f'#!/bin/sh\nexec {sys.executable} -S "$@"', 0o755)
        assert "No module named 'gpuyard'" in self.failure({"spark.pyspark.python": python})

    def test_no_such_python(self, yard):
        assert "/no/python on worker w1" in self.failure({"spark.pyspark.python": "/no/python"})


def test_map_batches_short_calls_and_each_keeps_its_own_fate(yard):
    def call(n):
        if n == 3000 and gpuyard.task_context().attempt == 1:
            os._exit(1)
        time.sleep(0.03 * (n == 2000))  # which cuts its batch short
        return 1 // (n - 4000) * 0 + n, gpuyard.task_context().task_id

    with gpuyard.Context({"spark.executor.instances": 1, "spark.executor.cores": 2}) as context:
        results = context.map(call, range(5000))
        assert [next(results) for _ in range(4000)] == [(n, n) for n in range(4000)]
        with pytest.raises(ZeroDivisionError):
            next(results)
