"""Today's daemons start on copies of an earlier release's files, and carry on with its work.

The files come from another boot, so to the workers it looks as if their machines had restarted.
See `scenario.py` for the applications, which are known here by their names.
"""

import shutil
import sqlite3
import time
from contextlib import closing

import psycopg
import pytest

import gpuyard
from tests.releases import reading
from tests.releases.scenario import LONG, QUEUES
from tests.support.harness import until

KEEP_EVERYTHING = {
    f"gpuyard.master.keep{what}": LONG for what in ("History", "Accounting", "Files")
}
"""Without these, the master would delete the data once it had grown old."""


@pytest.fixture(params=["sqlite", "postgres"])
def kind(request):
    return request.param


@pytest.fixture
def state(kind, release, postgres, bare):
    """A copy of the store. A reserved id lasts only a day, so its time is set to now."""
    if kind == "sqlite":
        where = reading.copy_state(release.folder, bare.folder)
        db = sqlite3.connect(where / "state.db")
    else:
        where = reading.restore_dump(release.folder, postgres)
        db = psycopg.connect(where)
    with closing(db):
        db.execute(f"UPDATE reserved SET at = {time.time()}")
        db.commit()
    return where


def home_with(yard, release, saved):
    """The environment of a machine that has just this saved file, and is told the new port."""
    (home := yard.folder / f"home-with-{saved}").mkdir(exist_ok=True)
    shutil.copy(release.folder / saved, home)
    return {"GPUYARD_HOME": home, "GPUYARD_MASTER": yard.url}


def test_a_cluster_carries_on(release, kind, state, bare):
    yard, stored = bare, release.reading(kind)
    yard.start_master(QUEUES | KEEP_EVERYTHING, flags=["--state", state])
    apps = {app.name: yard.client.app(app.id) for app in yard.client.apps(all=True)}
    assert {name: app.view.state for name, app in apps.items()} == {
        record["name"]: record["history"][-1]["state"] for record in stored["applications"]
    }
    # Its driver is gone for good, and new executors would go on dialling that driver's port.
    apps["running client"].kill()

    login = home_with(yard, release, "login.json")
    work_dir = reading.copy_workers(release.folder, yard.folder)
    for name, rack, gpus in [("w1", "old", 8), ("w2", "new", 12), ("w3", "new", 1)]:
        flags = ["--work-dir", work_dir, "--label", f"rack={rack}"]
        yard.start_worker(name, *flags, gpus=gpus, env=login, ready=False)
    for worker in yard.workers.values():
        worker.says("registered")

    check_access(yard, release, stored)
    check_ended_work(apps)
    check_work_that_was_running(apps)
    check_work_that_was_waiting(apps)
    check_the_service(yard)
    assert {worker.name: worker.drained for worker in yard.client.workers()} == {
        "w1": False,
        "w2": False,
        "w3": True,
    }
    assert not any(c.worker == "w3" for app in apps.values() for c in app.status().containers)
    yard.assert_all_free()


def check_access(yard, release, stored):
    def connect(name):
        return gpuyard.connect(yard.url, token_file=yard.write("token", tokens[name]))

    tokens = release.json("tokens.json")
    with pytest.raises(gpuyard.GpuyardError, match="revoked"):
        connect("revoked")
    with connect("admin") as admin:
        assert [entry.at for entry in admin.audit(1000)][: len(stored["audit"])] == [
            entry["at"] for entry in stored["audit"]
        ]
    assert yard.json("token", "list", env=home_with(yard, release, "local.json"))
    usage = yard.json("usage", "--since", LONG, env=home_with(yard, release, "login.json"))
    assert any(row["user"] == "ana" and row["gpu_hours"] > 0 for row in usage)

    reserved = next(number for number, owner, _ in stored["reserved"] if owner == "ana")
    first = stored["applications"][0]
    with connect("ana") as ana:
        assert ana.run(["false"], key=first["key"]).id == first["id"]
        assert ana.run(["true"], id=reserved).wait(60).state == "FINISHED"
        fresh = ana.run(["true"]).wait(60)
        assert (fresh.id, fresh.user) == (stored["last id"][0] + 1, "ana")


def check_ended_work(apps):
    assert apps["ended job"].logs() == "ended job from attempt 1\nshipped words\n"
    assert apps["ended failure"].logs("stderr").splitlines() == [
        "ended failure from attempt 1",
        "ended failure from attempt 2",
    ]
    assert apps["ended failure"].view.exit_code == 3
    assert apps["ended driver"].logs() == "sum 6\n"


def finished(app):
    """The lines that it printed, sorted."""
    assert app.wait(60).state == "FINISHED", (app.view.reason, app.logs("stderr"))
    return sorted(app.logs().splitlines())


def check_work_that_was_running(apps):
    def attempts(name, *numbers):
        return [f"{name} from attempt {number}" for number in numbers]

    assert apps["running client"].wait(60).state == "KILLED"
    assert apps["running unheard end"].wait(60).exit_code == 7
    lost = apps["running job"].wait(60)
    assert (lost.state, [c.state for c in lost.containers]) == ("FAILED", ["LOST"])
    assert finished(apps["running retries"]) == attempts("running retries", 1, 2)
    assert finished(apps["running nodes"]) == attempts("running nodes", 1, 1, 2, 2)
    assert finished(apps["running array"]) == attempts("running array", 1, 1, 1, 1, 1, 2, 2)
    assert finished(apps["running driver"]) == ["sum 6", "sum 6"]
    assert finished(apps["running application master"]) == ["trained", "trained"]


def check_work_that_was_waiting(apps):
    assert finished(apps["waiting job"]) == [
        "shipped folder",
        "shipped words",
        "waiting job from attempt 1",
    ]
    assert finished(apps["waiting dependency"]) == ["waiting dependency from attempt 1"]
    assert apps["waiting dependency"].view.started_at >= apps["waiting job"].view.ended_at
    assert finished(apps["waiting array"]) == ["1", "5", "7", "9"]
    assert finished(apps["waiting nodes"]) == ["waiting nodes from attempt 1"] * 2
    assert finished(apps["waiting driver"]) == ["sum 6"]


def check_the_service(yard):
    service = yard.client.service("running-service")
    until(lambda: service.status().ready == 2, "new replicas")
    app, view = yard.client.app(service.id), service.view
    assert (view.version, view.halted) == (2, None)
    for replica in view.replicas:
        assert until(lambda r=replica: app.logs(container=r.container)) == "second version\n"
    service.stop()
    assert app.wait(60).state == "FINISHED"
