"""Nobody gets in without a token, and a token goes only as far as its role."""

import os
import socket
import threading

import msgspec
import pytest
import zmq

import gpuyard
from gpuyard.driver.client.client import Client
from gpuyard.model.spec import AppSpec, GroupSpec, Program, Shipped
from gpuyard.model.states import Offer
from gpuyard.wire.address import Address
from gpuyard.wire.codec import encode
from gpuyard.wire.messages import control, relayed, replies, requests
from gpuyard.wire.session import Session
from gpuyard.wire.tokens import KeyPair, Token
from tests.support.harness import NO_ACCOUNTS, until
from tests.support.sim import ask, executors


def token_for(yard, *flags):
    return {"GPUYARD_TOKEN": yard.cli("token", "create", *flags).out}


def client_with(yard, **role):
    return Client(
        yard.contact._replace(token=Token.parse(yard.client.create_token(**role), "test"))
    )


def test_one_pasted_line_sets_up_another_machine(master):
    made = master.cli("token", "create", "--user", "ana")
    assert len(made.out.splitlines()) == 1
    assert f"gpuyard login {master.url}" in made.err and "Unix account" in made.err
    other = {"GPUYARD_HOME": master.folder / "laptop"}
    for token in (made, master.cli("token", "create", "--worker")):
        with open(token.out_path) as pasted:
            master.cli("login", master.url, stdin=pasted, env=other)
    master.start("worker", "--simulate-gpus", 1, *NO_ACCOUNTS, env=other).says("registered")
    assert master.cli("run", "--gpus", 1, "echo", "hi", env=other).out == "hi\n"
    assert master.client.status(1).user == "ana"
    for folder in (master.home, other["GPUYARD_HOME"]):
        assert folder.stat().st_mode & 0o777 == 0o700
        assert all(path.stat().st_mode & 0o077 == 0 for path in folder.glob("*.json"))


def test_a_wrong_token_gets_one_clear_message(master):
    stranger = Token(master.contact.token.server_key, KeyPair()).reveal()
    other_cluster = Token(KeyPair().public, KeyPair()).reveal()
    for token, words in [
        (stranger, "refused the token"),
        (other_cluster, "another cluster"),
        (stranger[:-3], "cut short"),
    ]:
        path = master.write("token", token)
        for command in ("apps", "worker"):
            done = master.cli(command, "--master", master.url, "--token-file", path, code=125)
            assert words in done.err.splitlines()[-1]


def test_no_user_can_touch_anothers_application(yard):
    ana, bob = client_with(yard, user="ana"), client_with(yard, user="bob")
    job = ana.run(yard.gated(), env={"PASSWORD": "hunter2"})
    waiting = ana.run(["true"], gpus=9, wait_for_workers=True)
    until(job.logs)
    as_bob = {"GPUYARD_TOKEN": bob.contact.token.reveal()}
    for args in (["kill", job.id], ["logs", job.id], ["logs", "-f", job.id], ["logs", waiting.id]):
        done = yard.cli(*args, env=as_bob, code=125)
        assert "belongs to ana" in done.err and done.out == ""
    assert "hunter2" not in yard.cli("status", job.id, "--json", env=as_bob).out
    for request in (
        requests.GetDriverSetup(job.id),
        requests.Finish(job.id, 0),
        requests.SetGroup(job.id, executors(1)),
        requests.Resize(job.id, "job", 0, "all"),
        requests.GetApp(job.id, attach=True),
    ):
        with pytest.raises(gpuyard.GpuyardError, match="belongs to ana"):
            bob.call(request, object)
    assert job.status().state == "RUNNING"

    yard.cli("kill", job.id)
    admin = yard.client.info().user
    entries = [(e["user"], e["action"]) for e in yard.json("audit") if e["app"] == job.id]
    assert entries == [("ana", "submit"), (admin, "kill")]


def test_knowing_a_files_hash_does_not_give_access_to_it(yard):
    ana, bob = client_with(yard, user="ana"), client_with(yard, user="bob")
    job = ana.run(yard.gated(), files=[yard.write("private.txt", "private")])
    (file,) = ana.call(requests.GetDriverSetup(job.id), replies.DriverSetup).spec.files()
    program = Program((b"cat", b"x"), files=(Shipped(b"x", file.digest, file.size),))
    with pytest.raises(gpuyard.GpuyardError, match="has not been uploaded"):
        bob.submit_spec(AppSpec("theft", (GroupSpec("job", ask(), program),)))
    with pytest.raises(gpuyard.GpuyardError, match="takes a worker's token"):
        bob.call(requests.GetFile(job.id, file.digest, 0), replies.FileData)


def test_each_role_keeps_to_its_own_messages(yard):
    user, worker = client_with(yard, user="ana"), client_with(yard, worker=True)
    job = yard.running(["sh", "-c", "echo $GPUYARD_TOKEN; sleep 300"])  # an admin's
    container = Client(yard.contact._replace(token=Token.parse(job.logs(), "test")))
    admin_only = [
        requests.CreateToken(KeyPair().public_text, "admin", "eve"),
        requests.ListTokens(),
    ]
    admin_only += [requests.RevokeToken("ana"), requests.ListAudit(1)]
    register = control.Register(Offer("fake", "i", "b", "h", "h", 1000, 1), [], {}, 0)
    for client, forbidden in [
        (user, [*admin_only, register]),
        (container, [*admin_only, register]),
        (
            worker,
            [
                *admin_only,
                requests.ListApps(),
                requests.Kill(job.id),
                relayed.ReadLog(f"{job.id}-1"),
            ],
        ),
    ]:
        for request in forbidden:
            with pytest.raises(gpuyard.GpuyardError, match="that takes"):
                client.call(request, object)


def test_a_revoked_token_stops_working_at_once_even_on_an_open_connection(yard):
    ana = client_with(yard, user="ana")
    as_ana = {"GPUYARD_TOKEN": ana.contact.token.reveal()}
    job = ana.run(yard.gated(then="echo secret"))
    follower = yard.start("logs", "-f", job.id, env=as_ana)
    follower.says("up")
    assert "revoked" in yard.cli("token", "revoke", "ana").out
    with pytest.raises(gpuyard.GpuyardError, match="revoked"):
        ana.apps()
    assert follower.ends() == 125
    yard.master.crash()
    yard.start_master()
    assert "revoked" in yard.cli("apps", env=as_ana, code=125).err


def test_a_worker_whose_token_is_revoked_is_put_out(master):
    worker = master.start_worker(gpus=1, env=token_for(master, "--worker"))
    (made,) = [t["id"] for t in master.json("token", "list") if not t["local"]]
    master.cli("token", "revoke", made)
    assert worker.ends() == 125 and "revoked" in worker.err
    assert master.client.workers()[0].state != "ALIVE"


def test_without_a_key_or_with_nonsense_the_master_is_unmoved(yard):
    with zmq.Context() as context, context.socket(zmq.DEALER) as plain:
        plain.linger = 0
        with plain.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
            plain.connect(f"tcp://127.0.0.1:{yard.port}")
            plain.send(encode(requests.Hello(), 1), zmq.NOBLOCK)
            assert monitor.poll(30_000) and not plain.poll(0)
            plain.disable_monitor()
    with yard.client.session() as session:
        session.call(requests.Hello(), replies.ClusterInfo)
        bodies = [
            {"type": "Kill", "app": -1},
            {"type": "Nope"},
            {"type": "ReadLog", "container": ".."},
        ]
        for frame in (b"", os.urandom(99), *(msgspec.msgpack.encode([1, 0, b]) for b in bodies)):
            session._link._socket.send(frame)
        assert session.call(requests.ListWorkers(), replies.Workers).rows[0].state == "ALIVE"
    with pytest.raises(gpuyard.GpuyardError, match="limit is 8 MiB"):
        yard.client.run(["true"], env={"BIG": "x" * (9 << 20)})


def test_nothing_crosses_the_network_in_the_clear(yard):
    seen = []

    def relay(source, sink):
        while data := source.recv(1 << 16):
            seen.append(data)
            sink.sendall(data)

    def tap():
        near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", yard.port))
        threading.Thread(target=relay, args=(far, near), daemon=True).start()
        relay(near, far)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=tap, daemon=True).start()
        session = Session(yard.contact._replace(addresses=(Address(*listener.getsockname()),)))
        spec = AppSpec("plainly-named", (GroupSpec("job", ask(), Program((b"true",))),))
        assert (
            session.call(requests.Submit("k", spec), replies.AppStatus).app.name == "plainly-named"
        )
        session.close()
    assert b"CURVE" in b"".join(seen) and b"plainly-named" not in b"".join(seen)


def test_a_worker_never_writes_an_environment_or_a_token_to_disk(yard):
    yard.client.run(["true"], env={"PASSWORD": "hunter2"}).wait()
    for path in (yard.home / "workers").rglob("*"):
        assert not path.is_file() or not any(s in path.read_bytes() for s in (b"hunter2", b"gy1_"))
