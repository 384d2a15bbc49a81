import signal

import pytest

import gpuyard
from gpuyard.driver.client.client import Client
from gpuyard.driver.submission.job_spec import job_spec
from gpuyard.wire.address import parse_url
from gpuyard.wire.codec import Decoder
from gpuyard.wire.link import Link, LinkDown
from gpuyard.wire.messages import replies, requests
from tests.support.harness import until
from tests.support.postgres import Postgres


def start_pair(yard, url):
    leader = yard.start_master(flags=["--state", url])
    leader.says("this master leads")
    first = yard.url
    yard.port = 0
    standby = yard.start_master(flags=["--state", url])
    yard.contact = yard.contact._replace(addresses=parse_url(f"{first},{yard.url.split('//')[1]}"))
    yard.client = Client(yard.contact)
    yard.start_worker("w1", yard.contact.url, gpus=2)
    return leader, standby


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM])
@pytest.mark.slow
def test_the_standby_takes_over_and_no_job_is_lost(bare, postgres, how):
    leader, standby = start_pair(bare, postgres.database())
    long, short = (
        bare.running(bare.gated("long"), gpus=1),
        bare.running(bare.gated(then="exit 3"), gpus=1),
    )
    bare.write("big", "x" * 3_000_000)
    queued = bare.client.run(["wc", "-c", "big"], gpus=1, files=["big"])
    token = bare.write("token", bare.client.create_token("ana"))
    with gpuyard.Context() as context:
        assert context.submit(abs, -1).result() == 1
        leader.send_signal(how)
        bare.open_gate()
        assert context.submit(abs, -2).result() == 2
        assert bare.cli("run", "--master", bare.contact.url, "--token-file", token, "--", "true")
    standby.says("this master leads")
    assert (short.wait().exit_code, queued.wait().state) == (3, "FINISHED")
    assert queued.logs() == "3000000 big\n"
    bare.open_gate("long")
    assert (long.wait().state, long.view.launched) == ("FINISHED", 1)


def test_a_leader_that_wakes_commits_and_launches_nothing(bare, postgres):
    leader, standby = start_pair(bare, postgres.database())
    spec = job_spec(["touch", "ran"], {}, None)
    link = Link(bare.contact.addresses[0], bare.contact.token, Decoder(replies.Reply))
    link.send(requests.Hello(), 1)
    until(lambda: link.receive(1))
    leader.send_signal(signal.SIGSTOP)
    link.send(requests.Submit("stale", spec), 2)
    standby.says("this master leads")
    leader.send_signal(signal.SIGCONT)
    try:
        assert until(lambda: link.receive(1)).message.kind == "standby"
    except LinkDown:
        pass
    finally:
        link.close()
    leader.says("has stopped leading")
    assert bare.client.run(["true"]).wait().id == 1 and not (bare.folder / "ran").exists()
    standby.crash()
    assert bare.client.run(["true"]).wait().id == 2


@pytest.mark.slow
def test_a_database_outage_pauses_scheduling_and_harms_nothing(bare):
    database = Postgres()
    try:
        leader, _ = start_pair(bare, database.database())
        job = bare.running(bare.gated(then="exit 3"), gpus=2)
        queued = bare.client.run(["true"], gpus=2)
        database.stop()
        leader.says("has stopped leading")
        assert "cannot use its database" in bare.cli("apps", code=125).err
        bare.open_gate()
        database.start()
        assert (job.wait().exit_code, queued.wait().state) == (3, "FINISHED")
    finally:
        database.close()


@pytest.mark.slow
def test_a_cluster_moves_to_postgresql_under_running_jobs_and_is_backed_up(yard, postgres):
    running = yard.running(yard.gated(), gpus=4)
    queued = yard.client.run(["cat", "note"], gpus=1, files=[yard.write("note", "hello")])
    yard.cli("backup", "--move", url := postgres.database(), code=125)  # while it is in use
    yard.master.terminate()
    yard.master.ends()
    yard.cli("backup", "--move", "--state", "mistyped", url, code=125)
    yard.cli("backup", "--move", url)
    for stale in (["backup", "stale"], ["master", "--port=0"]):
        assert "has moved from" in yard.cli(*stale, code=125).err
    yard.start_master(flags=["--state", url])
    yard.open_gate()
    assert (running.wait().state, queued.wait().state, queued.logs()) == ("FINISHED",) * 2 + (
        "hello",
    )

    assert "has gone on since" in yard.cli("backup", "--state", url, "copy").err
    assert "is not empty" in yard.cli("backup", "--state", url, "copy", code=125).err
    later = yard.client.run(["true"]).wait()
    yard.master.crash()
    yard.start_master(flags=["--state", "copy"])
    assert [app.id for app in yard.client.apps(all=True)] == [running.id, queued.id]
    assert yard.client.run(["true"]).id > later.id


def test_a_bad_url_is_explained_without_its_password(bare):
    for url in (
        "postgresql://u:hunter2@127.0.0.1:1/x",
        "postgresql://u:hunter2@[/",
        "mysql://u:hunter2@h",
    ):
        failed = bare.start("master", "-h", "127.0.0.1", "-p", 0, "--state", url)
        assert (
            failed.ends() in (2, 125)
            and "hunter2" not in failed.err
            and failed.err.count("\n") == 1
        )
