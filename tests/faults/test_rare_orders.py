"""Orders of events that the simulator meets only once in hundreds or thousands of seeds."""

import pytest

from gpuyard.driver.submission.job_spec import job_spec
from gpuyard.master.core.events import workers
from gpuyard.wire.messages import requests
from tests.faults.host import Host
from tests.faults.scenario import Scenario


@pytest.fixture
def world(tmp_path):
    with Scenario(0, tmp_path).patched() as world:
        world.start_master()
        world.harsh, world.hosts = True, [Host(world, "a")]
        world.run(1)
        yield world
        for host in world.hosts:
            host.crash()


def cut_off_a_job_with_a_lease(world):
    spec = job_spec([100, 0], {"retries": 1, "grace": 1, "clean_env": True, "cwd": "/"}, None)
    world.ask(requests.Submit("key", spec), lambda _: None)
    world.run(0.5)
    world.hosts[0].cut_off_until = world.now + 60
    world.hosts.append(Host(world, "b"))
    world.run(40)


def test_the_simulator_catches_a_rerun_before_the_lease_is_out(world, monkeypatch):
    monkeypatch.setattr(workers, "LEASE_MARGIN_S", -12)
    with pytest.raises(AssertionError, match="two copies"):
        cut_off_a_job_with_a_lease(world)


def test_a_launch_that_a_hung_disk_delays_beyond_its_lease_does_not_start(world):
    world.hosts[0].disk_hung_until = world.now + 25
    cut_off_a_job_with_a_lease(world)
    assert [host for _, _, host in world.trace] == ["b"]


def test_a_wiped_worker_keeps_its_name_although_its_old_connection_still_seems_open(world):
    (host,) = world.hosts
    lingering = host.life.connections.pop()
    world.longest_downtime_s = 0.5
    host.lose_folder()
    world.run(2)
    lingering.open = False
    world.run(2)
    assert list(world.leader.cluster.workers) == ["a"] and host.daemon._welcomed
