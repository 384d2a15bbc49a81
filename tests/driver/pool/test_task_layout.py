from concurrent.futures import Future

import pytest

from gpuyard.driver.pool.dynamic_allocation import DynamicAllocation
from gpuyard.driver.pool.task_scheduler import Task, TaskScheduler
from gpuyard.driver.submission import spark_spec
from gpuyard.model.errors import BadInput
from gpuyard.model.settings import Settings
from gpuyard.wire.messages import tasks


def settings(executor, task, **more):
    amounts = {
        "spark.executor.resource.gpu.amount": executor,
        "spark.task.resource.gpu.amount": task,
    }
    return Settings(amounts, {key.replace("_", "."): value for key, value in more.items()})


@pytest.mark.parametrize(("task", "slots"), [(0.25, 8), (0.3, 6), (0.5, 4), (1, 2), (2, 1)])
def test_slots_on_two_gpus_are_sparks(task, slots):
    assert spark_spec.slots_per_executor(settings(2, task), 64_000) == slots


def test_each_slot_gets_its_own_part():
    def parts(task, cores, **more):
        layout = spark_spec.slot_addresses(
            settings(4, task, **more), cores * 1000, {"gpu": list("4567")}
        )
        return ["".join(slot["gpu"]) for slot in layout]

    assert parts(2, cores=8) == ["45", "67"]
    assert parts(0.5, cores=8) == list("45674567")
    assert parts(0.5, cores=6, spark_task_cpus=2) == list("456")


@pytest.mark.parametrize("executor", [0, 1])
def test_a_task_that_no_executor_could_run_is_refused(executor):
    with pytest.raises(BadInput, match=r"spark\.executor\.resource\.gpu\.amount to at least 2"):
        spark_spec.checked(settings(executor, 2))


class Elastic:
    """The real pool and allocation on a fake clock, with executors of two slots."""

    def __init__(self, **more):
        chosen = settings(2, 1, **more)
        self.pool = TaskScheduler(chosen, lambda *_: None, b"", lambda: None)
        self.allocation = DynamicAllocation(chosen)

    def add_tasks(self, count):
        self.pool.pending.extend(Task(n, Future(), b"", b"") for n in range(count))

    def connect(self, name):
        hello = tasks.ExecutorHello(name, "w", 2000, {"gpu": ["0", "1"]})
        self.pool.receive(name.encode(), hello, [])

    def targets(self, *times):
        return [
            (self.allocation.decide(self.pool, now), self.allocation.target)[1] for now in times
        ]


def test_an_elastic_application_grows_in_doubling_steps_up_to_its_need():
    elastic = Elastic()
    assert elastic.targets(0) == [0]
    elastic.add_tasks(19)
    assert elastic.targets(1, 1.5, 2, 3, 4, 5) == [1, 1, 3, 7, 10, 10]
    elastic.pool.pending.clear()
    assert elastic.targets(6) == [0]


def test_idle_executors_are_released_down_to_the_minimum():
    elastic = Elastic(spark_dynamicAllocation_minExecutors=1, spark_executor_instances=3)
    for name in "abc":
        elastic.connect(name)
    assert elastic.targets(0, 59) == [3, 3]
    assert (elastic.allocation.decide(elastic.pool, 60), elastic.allocation.target) == (
        ["a", "b"],
        1,
    )
