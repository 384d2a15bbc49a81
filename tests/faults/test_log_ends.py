"""How the end of a log reaches the master's store, with real daemons on a simulated network."""

from contextlib import closing

import pytest

from gpuyard.driver.submission.job_spec import job_spec
from gpuyard.master.api.log_ends import LogEnds
from gpuyard.master.core.state import Effects
from gpuyard.master.storage import backup, log_ends
from gpuyard.master.storage.store import Store
from gpuyard.wire.messages import control, requests
from tests.faults.host import Host
from tests.faults.scenario import Scenario

END = control.LogEnd((b"\0\xff", b""), (2, 0), ((0, 2, 1.0),), True)


class Quiet(Scenario):
    """One job that runs for five seconds. Nothing breaks unless the test breaks it."""

    def started(self, keeper):
        pass

    def ended(self, keeper):
        pass

    def start_job(self):
        self.start_master()
        self.hosts = [Host(self, "a")]
        self.run(1)
        spec = job_spec(["5", "0"], {"cwd": self.folder}, lambda _: ())
        self.ask(requests.Submit("key", spec), lambda _: None)
        self.run(2)

    @property
    def saved(self):
        end = log_ends.find(self.store.db, 1, 1)
        return end and end.streams[0]


@pytest.fixture
def world(tmp_path):
    with Quiet(0, tmp_path).patched() as world:
        world.start_job()
        yield world
        world.hosts[0].crash()


def test_one_commit_saves_the_outcome_and_the_end(world, monkeypatch):
    seen, write = [], world.store.db.write

    def spy(batch):
        write(batch)
        seen.append((world.store.container(1, 1).outcome is not None, world.saved))

    monkeypatch.setattr(world.store.db, "write", spy)
    world.hosts[0].disk_hung_until = world.now + 3.3  # The outcome follows in a later batch.
    world.run(10)
    assert set(seen) == {(True, b"1-1")}


@pytest.mark.parametrize("away", ["master", "daemon", "store"])
def test_an_end_arrives_though_something_was_down_when_the_job_ended(world, away):
    world.downtime = lambda: 4.5
    if away == "store":
        world.writes_refused_until = world.now + 4.5
    else:
        world.crash_master() if away == "master" else world.hosts[0].crash()
    world.run(4.4)
    assert world.saved is None
    world.run(30)
    assert world.saved == b"1-1"


def test_only_the_containers_own_worker_is_believed(world):
    ends, cluster = LogEnds(world.store), world.leader.cluster
    ends.receive(cluster, "another", control.SaveLogEnd("1-1", END))
    ends.receive(cluster, next(iter(cluster.workers)), control.SaveLogEnd("1-2", END))
    assert ends.take() == []
    ends.receive(cluster, next(iter(cluster.workers)), control.SaveLogEnd("1-1", END))
    assert len(ends.take()) == 1


def test_postgresql_keeps_copies_and_expires_ends(postgres, tmp_path):
    with closing(Store(tmp_path / "a")) as store:
        store.save(Effects(), ends=[log_ends.Saved(app, 1, app, END) for app in range(1, 451)])
        assert store.db.version() == 1
    backup.copy(str(tmp_path / "a"), url := postgres.database())
    with closing(Store(url)) as store:
        store.save(Effects(), ends=[log_ends.Saved(1, 1, 1000, END)])
        list(log_ends.expire(store.db, before=449))
        list(log_ends.delete_for_apps(store.db, [449]))
        assert [app for app in range(500) if log_ends.find(store.db, app, 1) == END] == [1, 450]
