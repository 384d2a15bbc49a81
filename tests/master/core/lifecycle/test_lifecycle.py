from pathlib import Path

import pytest
from msgspec.structs import replace

from gpuyard.master.core.events import apps, workers
from gpuyard.model.errors import GpuyardError
from gpuyard.model.states import ContainerState
from tests.support.sim import executors

TIMEOUT_S, LEASE_S, RETURN_GRACE_S = 60, 600, 1800


@pytest.mark.parametrize(("code", "end"), [(0, "FINISHED"), (3, "FAILED")])
def test_a_job_passes_through_every_state(sim, code, end):
    sim.join("a")
    job = sim.run()
    sim.exit(f"{job}-1", code)
    status = sim.status(job)
    states = ["NEW", "NEW_SAVING", "SUBMITTED", "ACCEPTED", "RUNNING", end]
    assert [step.state for step in status.history] == states
    assert status.exit_code == code
    assert not sim.cluster.apps


def test_a_killed_jobs_gpu_is_held_until_its_processes_are_gone(sim):
    sim.join("a", gpus=1)
    sim.obedient = False
    first, second = sim.run(gpu=1), sim.run(gpu=1)
    sim.do(apps.kill, first, "bob")
    assert (sim.status(first).state, sim.status(first).ending) == ("RUNNING", "KILLED")
    assert sim.status(second).state == "ACCEPTED"
    sim.do(apps.kill, first, "bob", 0)
    assert sim.workers["a"].stopping == {f"{first}-1": 0}
    sim.exit(f"{first}-1", 137, ContainerState.KILLED)
    assert (sim.status(first).state, sim.status(first).exit_code) == ("KILLED", 137)
    assert sim.status(second).state == "RUNNING"
    assert [(e.user, e.action, e.app) for e in sim.store.audit(9)] == [
        ("ana", "submit", first),
        ("ana", "submit", second),
        ("bob", "kill", first),
    ]


def test_a_process_that_will_not_die_ends_the_job_and_holds_its_gpu_across_a_restart(sim):
    sim.join("a", gpus=1)
    first, second = sim.run(gpu=1), sim.run(gpu=1)
    sim.exit(f"{first}-1", 1, lingering=True)
    sim.restart_master()
    sim.reconnect("a")
    assert (sim.status(first).state, sim.status(second).state) == ("FAILED", "ACCEPTED")
    sim.exit(f"{first}-1", 1)
    assert sim.status(second).state == "RUNNING"


def test_the_end_of_a_driver_ends_its_executors(sim):
    sim.join("a", gpus=4)
    app = sim.run("driver")
    sim.do(apps.set_group, app, executors(2, gpu=2))
    sim.exit(f"{app}-1", 0)
    assert [c.state for c in sim.status(app).containers] == ["EXITED", "KILLED", "KILLED"]
    assert (sim.status(app).state, sim.status(app).exit_code) == ("FINISHED", 0)


def test_a_client_mode_driver_may_reconnect_but_not_stay_away(sim):
    sim.join("a", gpus=4, host="laptop")
    app = sim.attach(executors(1, gpu=2), gpu=2)
    sim.do(apps.client_disconnected, app)
    sim.advance(2)
    sim.do(apps.client_connected, app)
    sim.advance(100)
    assert sim.status(app).state == "RUNNING"
    sim.do(apps.client_disconnected, app)
    sim.advance(4)
    assert sim.status(app).state == "FAILED"
    assert "driver on laptop died" in sim.status(app).reason


def test_lowering_a_count_kills_nothing_and_releasing_is_no_failure(sim):
    sim.join("a")
    app = sim.attach(executors(3))
    sim.do(apps.resize, app, "executor", 1, ())
    assert len(sim.live(app)) == 3
    sim.do(apps.resize, app, "executor", 1, {f"{app}-1", f"{app}-2"})
    assert [c.id for c in sim.live(app)] == [f"{app}-3"]
    assert sim.cluster.apps[app].groups["executor"].progress.failures == 0


def test_a_repeated_set_group_changes_nothing(sim):
    sim.join("a")
    app = sim.attach()
    for _ in range(2):
        sim.do(apps.set_group, app, executors(2))
    assert len(sim.status(app).containers) == 2


class TestExecutorFailures:
    def test_they_are_replaced_up_to_the_limit(self, make_sim):
        sim = make_sim({"spark.deploy.maxExecutorRetries": 3})
        sim.join("a")
        app = sim.attach(executors(1))
        for _ in range(3):
            assert sim.status(app).state == "RUNNING"
            sim.exit(sim.live(app)[0].id, 1)
        assert sim.status(app).state == "FAILED"
        assert "spark.deploy.maxExecutorRetries=3" in sim.status(app).reason

    def test_rare_ones_never_add_up_over_a_long_run(self, make_sim):
        sim = make_sim({"spark.deploy.maxExecutorRetries": 2})
        sim.join("a")
        app = sim.attach(executors(1))
        for _ in range(5):
            sim.exit(sim.live(app)[0].id, 1)
            sim.advance(3600)
        assert len(sim.live(app)) == 1

    @pytest.mark.parametrize(("limit", "count"), [(-1, 1), (1, 2)])
    def test_a_crash_loop_that_cannot_end_the_application_slows_down(self, make_sim, limit, count):
        sim = make_sim({"spark.deploy.maxExecutorRetries": limit})
        sim.join("a")
        app = sim.attach(executors(count))
        for delay_s in (1, 2, 4):
            sim.exit(sim.live(app)[-1].id, 1)
            sim.advance(delay_s - 0.5)
            assert len(sim.live(app)) == count - 1
            sim.advance(0.5)

    def test_a_worker_on_which_one_cannot_start_is_tried_once(self, sim):
        sim.join("a")
        sim.join("b")
        app = sim.attach(executors(1))
        sim.exit(f"{app}-1", 125, ContainerState.FAILED)
        assert sim.placement(app) == [("b", [])]
        sim.exit(f"{app}-2", 125, ContainerState.FAILED)
        assert "no worker can start its executors" in sim.status(app).reason


class TestSupervise:
    def test_a_failed_driver_backs_off_and_starts_without_its_old_executors(self, sim):
        sim.join("a")
        app = sim.run("driver", retries=None)
        for attempt, delay_s in enumerate((1, 2, 4), 1):
            sim.do(apps.set_group, app, replace(executors(2), max_millicores=attempt * 9000))
            (driver,) = sim.live(app, "driver")
            assert driver.attempt == attempt
            sim.exit(driver.id, 1)
            sim.advance(delay_s - 0.5)
            assert sim.live(app) == []
            assert "starts again" in sim.status(app).reason
            sim.advance(0.5)
            assert [c.group for c in sim.live(app)] == ["driver"]
        sim.exit(sim.live(app)[0].id, 0)
        assert sim.status(app).state == "FINISHED"

    def test_after_a_silent_worker_it_waits_out_the_lease(self, sim):
        sim.join("a")
        app = sim.run("driver", retries=None)
        sim.join("b")
        sim.disconnect("a")
        sim.advance(LEASE_S + 10)  # and the kill's grace period
        assert sim.placement(app) == [("a", [])]
        sim.advance(3)
        sim.advance(1)
        assert sim.placement(app) == [("b", [])]


class TestSilentWorker:
    def test_its_executors_are_replaced_at_once_as_one_failure(self, make_sim):
        sim = make_sim({"spark.deploy.maxExecutorRetries": 2})
        sim.join("a", gpus=4)
        app = sim.attach(executors(4, gpu=1))
        sim.join("b", gpus=4)
        sim.disconnect("a")
        sim.advance(TIMEOUT_S - 1)
        assert {c.worker for c in sim.live(app)} == {"a"}
        sim.advance(1)
        assert sim.cluster.workers["a"].state == "DEAD"
        assert [c.worker for c in sim.live(app)] == ["b"] * 4

    def test_when_it_returns_what_was_replaced_dies_before_its_gpus_are_offered(self, sim):
        sim.join("a", gpus=1)
        app = sim.attach(executors(1, gpu=1))
        sim.disconnect("a")
        sim.advance(TIMEOUT_S)
        sim.obedient = False
        sim.reconnect("a")
        assert f"{app}-1" in sim.workers["a"].stopping
        assert sim.live(app) == []
        sim.exit(f"{app}-1", 143, ContainerState.KILLED)
        assert sim.placement(app) == [("a", ["0"])]

    def test_its_job_is_adopted_if_it_returns_in_time(self, sim):
        sim.join("a")
        job = sim.run()
        sim.disconnect("a")
        sim.advance(TIMEOUT_S + RETURN_GRACE_S - 1)
        assert "worker a is out of reach" in sim.status(job).reason
        sim.reconnect("a")
        sim.advance(10_000)
        assert (sim.status(job).state, sim.status(job).reason) == ("RUNNING", None)

    def test_otherwise_its_job_fails_and_is_never_rerun(self, sim):
        sim.join("a")
        job = sim.run()
        sim.join("b")
        sim.disconnect("a")
        sim.advance(TIMEOUT_S + RETURN_GRACE_S)
        status = sim.status(job)
        assert (status.state, status.exit_code) == ("FAILED", None)
        assert [c.state for c in status.containers] == ["LOST"]
        sim.advance(1000)
        assert list(sim.cluster.workers) == ["b"]


class TestReconciling:
    def test_a_launch_that_never_arrived_is_placed_again(self, sim):
        sim.join("a", gpus=1)
        sim.disconnect("a")
        job = sim.run(gpu=1)
        sim.restart_master()
        sim.reconnect("a")
        assert [c.state for c in sim.status(job).containers] == ["RUNNING"]

    def test_but_not_after_a_reboot_when_it_may_have_run(self, sim):
        sim.join("a", gpus=1)
        sim.disconnect("a")
        job = sim.run(gpu=1)
        sim.workers["a"].offer = replace(sim.workers["a"].offer, boot_id="another")
        sim.reconnect("a")
        assert (sim.status(job).state, sim.status(job).reason) == (
            "FAILED",
            "worker a was rebooted",
        )

    def test_a_kill_that_the_worker_missed_is_sent_again(self, sim):
        sim.join("a")
        job = sim.run()
        sim.restart_master()
        sim.do(apps.kill, job, "ana")
        sim.reconnect("a")
        assert sim.status(job).state == "KILLED"

    def test_a_dead_workers_name_is_not_taken_while_its_job_may_still_run(self, sim):
        sim.join("a")
        sim.run(retries=1)
        sim.disconnect("a")
        sim.advance(TIMEOUT_S)
        with pytest.raises(GpuyardError, match="another --name"):
            workers.register(sim.cluster, replace(sim.workers["a"].offer, instance="new"), [], {})

    def test_two_workers_never_share_a_name(self, sim):
        sim.join("a")
        twin = replace(sim.workers["a"].offer, instance="other")
        with pytest.raises(GpuyardError, match="another --name"):
            workers.register(sim.cluster, twin, [], {})
        for _ in range(2):
            node = workers.register(sim.cluster, replace(twin, name_is_default=True), [], {})
            assert node.name == "a-2"


def test_an_ended_applications_environment_is_erased_from_disk(sim):
    def on_disk():
        sim.store.scrub()
        return any(
            b"aHVudGVyMg" in path.read_bytes()
            for path in Path(sim.store.db.name).parent.glob("state.db*")
        )

    sim.join("a")
    job = sim.run()
    assert on_disk()  # hunter2, in base64
    sim.exit(f"{job}-1")
    assert not on_disk()
