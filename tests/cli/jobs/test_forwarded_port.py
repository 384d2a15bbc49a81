"""`forward` never takes a port that its job is about to need."""

import socket
import sys

from tests.support.harness import http, until

ELSEWHERE = "192.0.2.1"
"""Reserved for documentation. A worker states it as its address, and nothing connects to it."""


def unused_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def local_port(yard, *words):
    return int(yard.start("forward", *words).says(r"127.0.0.1:(\d+)")[1])


def test_a_job_on_this_machine_keeps_its_port(yard):
    yard.write("page", "served")
    serve = f"exec {sys.executable} -m http.server -b 127.0.0.1 "
    fixed = unused_port()
    own = yard.running(yard.gated(then=serve + "{{port}}"))
    retried = yard.running(
        yard.gated(then=f"[ $GPUYARD_ATTEMPT = 2 ] && {serve}{fixed}"), retries=1
    )
    ports = local_port(yard, own.id), local_port(yard, retried.id, fixed)
    for words in ((retried.id, f"{fixed}:{fixed}"), (own.id, f"{own.view.containers[0].port}:80")):
        assert "runs on this machine" in yard.cli("forward", *words, code=125).err
    yard.open_gate()
    for job, port in zip((own, retried), ports, strict=True):
        until(lambda job=job: "Serving" in job.logs())
        assert http(f"http://127.0.0.1:{port}/page").text == "served"


def test_the_number_stays_the_same_unless_the_job_may_come_here(master):
    master.start_worker("far", "--host", ELSEWHERE)
    once, retried = master.running(master.gated()), master.running(master.gated(), retries=1)
    assert local_port(master, retried.id, port := unused_port()) == port
    master.start_worker("near")
    assert local_port(master, once.id, port := unused_port()) == port
    assert local_port(master, retried.id, port := unused_port()) != port
