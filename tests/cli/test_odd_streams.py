"""Commands work whatever state their caller left stdin, stdout and stderr in."""

import fcntl
import os
import socket
import struct
import subprocess
import termios
import threading

import pytest

from gpuyard.driver.client.channel import STDIN, Channel
from gpuyard.driver.submission.job_spec import job_spec
from tests.support.harness import GPUYARD, NO_ACCOUNTS, until


def redirected(redirections):
    return ["sh", "-c", f'exec "$@" {redirections}', "sh"]


def test_a_stdin_that_cannot_be_read_is_no_input(yard):
    job = yard.running(yard.gated())
    count = ["--", "sh", "-c", "wc -c"]
    for redirection in ("0>file", "<&-"):
        for command in (["run"], ["run", "--pty"], ["exec", job.id]):
            done = yard.cli(*command, *count, via=redirected(redirection))
            assert (done.out.split(), done.err) == (["0"], "")
    assert yard.cli("run", "--", "head", "-c", 3, via=redirected("</dev/zero")).out == "\0\0\0"


def test_output_that_is_closed_or_full(yard):
    both = ["run", "--", "sh", "-c", "echo out; echo err >&2; exit 3"]
    assert yard.cli(*both, via=redirected(">&-"), code=3).err.startswith("err\n")
    assert yard.cli(*both, via=redirected("2>&-"), code=3).out == "out\n"
    yard.cli(*both, via=redirected("<&- >&- 2</dev/null"), code=3)
    assert yard.cli("workers", via=redirected(">&-")).err == ""
    for command in (both, ["workers", "--json"]):
        done = yard.cli(*command, via=redirected(">/dev/full"), code=125)
        assert "No space left" in done.err and "Exception" not in done.err
    yard.cli("status", "x", via=redirected("2>/dev/full"), code=2)


def test_daemons_keep_their_sockets_off_the_standard_descriptors(bare):
    bare.start_master().crash()
    flags = ["--host", "127.0.0.1", "--port", bare.port, "--webui-port", 0]
    worker = ["worker", "--simulate-gpus", 0, *NO_ACCOUNTS]
    daemons = [
        bare.start("master", *flags, via=redirected("<&- >&- 2>&-")),
        bare.start(*worker, via=redirected("<&- >/dev/full 2>&-")),
    ]
    job = bare.client.run(["echo", "hi"], wait_for_workers=True)
    assert job.wait(60).state == "FINISHED" and job.logs() == "hi\n"
    for daemon in daemons:
        assert {os.readlink(f"/proc/{daemon.pid}/fd/{n}") for n in range(3)} <= {
            "/dev/null",
            "/dev/full",
        }
        daemon.terminate()
        assert daemon.ends() == 0


def test_non_blocking_streams_lose_nothing(yard):
    (source, feeding), (reading, sink) = os.pipe(), os.pipe()
    os.set_blocking(source, False)
    os.set_blocking(sink, False)
    line = [*GPUYARD, "run", "--", "sh", "-c", "head -c 1000000 /dev/zero; cat"]
    with subprocess.Popen(line, stdin=source, stdout=sink) as run, open(reading, "rb") as output:
        os.close(source)
        os.close(sink)

        def waiting_bytes():
            return struct.unpack("i", fcntl.ioctl(reading, termios.FIONREAD, bytes(4)))[0]

        until(lambda: waiting_bytes() > 30_000, "the pipe to fill")
        assert output.read(1_000_000) == bytes(1_000_000)
        os.write(feeding, b"late")
        os.close(feeding)
        assert output.read() == b"late"
    assert run.returncode == 0


def test_a_read_error_ends_the_input_with_a_warning(yard):
    with socket.create_server(("127.0.0.1", 0)) as server:
        with socket.create_connection(server.getsockname()) as stdin:
            sender = server.accept()[0]
            run = yard.start("run", "--", "cat", stdin=stdin)
        sender.sendall(b"first part")
        run.says("first part")
        sender.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        sender.close()  # with no lingering, this resets the connection
    assert run.ends() == 0 and "warning: cannot read stdin" in run.err


@pytest.mark.parametrize(("script", "source"), [("cat", __file__), ("exec <&-", "/dev/zero")])
def test_the_caller_hears_when_the_input_is_over(yard, script, source):
    command = ["sh", "-c", f"{script}; {yard.gated()[-1]}"]
    job = yard.client.submit_spec(job_spec(command, {}, yard.client.ship, stdin=True))
    until(lambda: [c for c in job.status().containers if c.state == "RUNNING"])
    ended = threading.Event()
    with open(source) as file:
        Channel(yard.client, f"{job.id}-1", STDIN).copy_from(file.fileno(), ended.set)
    assert ended.is_set() and job.status().state == "RUNNING"
