import os
import signal
import sys

import pytest

import gpuyard
from gpuyard.wire.messages import relayed
from tests.support.harness import ROOT, conf, until


def next_event(am, kind):
    while True:
        events = am.poll(60)
        assert events, f"no {kind} came"
        if found := [event.container for event in events if event.kind == kind]:
            return found[0]


def test_ask_start_watch_and_finish_from_outside_the_cluster(yard):
    yard.start_worker("w2", gpus=2)
    yard.write("note.txt", "shipped\n")
    with gpuyard.ApplicationMaster(tracking_url="http://127.0.0.1:1/run") as am:
        assert am.capacity().largest.resources == {"gpu": 4}
        am.ask(1, name="big", gpus=2, prefer=["w1"])
        am.ask(2, name="small", gpus=0.5, avoid=["w1"])
        seen = []
        for kind, container in am.events():
            if kind == "granted":
                assert container.status().state == "ALLOCATED"
                script = "echo $WORD $CUDA_VISIBLE_DEVICES $(cat note.txt); exit 3"
                container.start(["sh", "-c", script], env={"WORD": "hi"}, files=["note.txt"])
            elif kind == "completed":
                seen.append((container.name, container.worker, container.logs()))
                assert (container.cause, container.exit_code) == ("exit", 3)
        am.report(0.5)
        status = yard.client.status(am.app_id)
        assert (status.progress, status.tracking_url) == (0.5, "http://127.0.0.1:1/run")
        am.finish("FAILED", "all exited with 3")
    assert sorted(seen) == [
        ("big", "w1", "hi 0,1 shipped\n"),
        *[("small", "w2", "hi 0 shipped\n")] * 2,
    ]
    assert "all exited with 3" in yard.cli("wait", am.app_id, code=1).err
    yard.assert_all_free()


def test_release_cancel_stop_and_a_command_that_cannot_run(yard):
    with gpuyard.ApplicationMaster() as am:
        am.ask(3, gpus=4)
        first = next_event(am, "granted")
        assert am.waiting == 2
        am.cancel()
        first.release()
        assert next_event(am, "completed").cause == "stopped"
        assert not am.waiting and am.poll(0) == []

        am.ask(gpus=4)
        next_event(am, "granted").start(["no-such-program"])
        assert next_event(am, "completed").cause == "cannot start"

        am.ask(gpus=4)
        next_event(am, "granted").start(yard.gated())
        running = next_event(am, "started")
        with pytest.raises(gpuyard.GpuyardError, match="has been started"):
            running.start(["true"])
        with pytest.raises(gpuyard.GpuyardError, match="fits on no worker"):
            am.ask(gpus=5)
        running.stop()
        assert (next_event(am, "completed").exit_code, running.cause) == (143, "stopped")
    assert yard.client.status(am.app_id).state == "FINISHED"


def test_a_grant_that_was_on_its_way_is_not_taken_for_a_later_ask(yard):
    with gpuyard.ApplicationMaster() as am:
        am.ask(1, gpus=1)
        am.cancel()
        am.ask(1, gpus=2)
        sizes = []
        for kind, container in am.events():
            if kind == "granted":
                sizes.append(len(container.resources["gpu"]))
                container.release()
    assert sizes == [1, 2]


def test_output_is_followed_from_before_a_worker_has_heard_of_its_container(yard):
    with gpuyard.ApplicationMaster() as am:
        am.ask()
        container = next_event(am, "granted")
        assert not yard.client.call(relayed.ReadLog(container.id), relayed.LogData).ended


def test_notice_of_preemption_expiry_and_a_restart_of_the_master(bare):
    settings = {"gpuyard.queue.prod.guarantee": 1, "gpuyard.master.grantTimeout": "3s"}
    bare.start_master(settings)
    bare.start_worker(gpus=1)
    with gpuyard.ApplicationMaster(
        {"gpuyard.app.preemptible": True, "gpuyard.app.killGrace": 600}
    ) as am:
        am.ask(2, gpus=1)
        stubborn = ["sh", "-c", f"trap '' TERM; {bare.gated()[2]}"]
        (container := next_event(am, "granted")).start(stubborn)
        until(container.logs)
        bare.master.crash()
        bare.start_master(settings)
        urgent = bare.client.run(["true"], gpus=1, queue="prod")
        assert next_event(am, "preempting") is container
        bare.open_gate()
        assert urgent.wait().state == "FINISHED"
        causes = [each.cause for kind, each in am.events() if kind == "completed"]
        assert causes == ["preempted", "expired"]


def test_a_killed_application_raises_in_its_master(yard):
    with pytest.raises(gpuyard.GpuyardError, match="KILLED"), gpuyard.ApplicationMaster() as am:
        yard.client.app(am.app_id).kill()
        am.poll(60)


def test_a_new_attempt_keeps_the_containers_of_the_last(yard):
    new = yard.client.new_application()
    assert new.capacity.free.resources == {"gpu": 4}
    settings = {"spark.yarn.maxAppAttempts": 2, "gpuyard.app.keepContainers": True}
    command = yard.gated(then=f"echo once >> {yard.folder}/runs")[2]
    shell = ROOT / "examples/distributed_shell.py"
    app = yard.client.submit(shell, ["-n", "3", "--gpus", "1", command], conf=settings, id=new.id)
    assert app.id == new.id
    until(lambda: [c.state for c in app.status().containers] == ["RUNNING"] * 4)
    os.kill(app.view.containers[0].pid, signal.SIGKILL)
    until(lambda: app.status().attempt == 2)
    yard.open_gate()
    assert (app.wait().state, app.view.launched) == ("FINISHED", 5)
    assert (yard.folder / "runs").read_text() == "once\n" * 3
    with pytest.raises(gpuyard.GpuyardError, match="is used, has expired, or is not yours"):
        yard.client.run(["true"], id=new.id + 7)


def test_the_distributed_shell(yard):
    shell = ROOT / "examples/distributed_shell.py"
    done = yard.spawn([sys.executable, shell, "-n", 6, "--gpus", 1, "echo $CUDA_VISIBLE_DEVICES"])
    assert done.ends() == 0 and done.out.count(" on w1: ") == 6
    flags = [
        "--deploy-mode",
        "cluster",
        *conf({"spark.standalone.submit.waitAppCompletion": "true"}),
    ]
    assert "2 of 2 commands failed" in yard.cli("submit", *flags, shell, "false", code=1).err
    assert "2 of 2 commands failed" in yard.cli("submit", shell, "false", code=1).err


def test_the_search_stops_poor_trials_and_finds_the_best(yard):
    search = yard.cli("submit", ROOT / "examples/early_stopping.py")
    assert "best rate: 0.45" in search.out and "stopping 1.05" in search.out
    trials = yard.client.status(1).containers
    assert len(trials) == 8 and "stopped" in [trial.cause for trial in trials]
    assert len({trial.resources["gpu"][0] for trial in trials}) == 3
