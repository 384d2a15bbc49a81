"""Logs can be read when the keeper, worker, master or client is of release 0.1.0."""

import shutil
from contextlib import suppress

import pytest

from gpuyard.model.errors import Unavailable
from gpuyard.wire.messages.relayed import LogData, ReadLog
from tests.support.harness import until

SCRIPT = ["sh", "-c", "seq 300000; echo err >&2"]


@pytest.mark.parametrize("older", ["master", "worker"])
def test_tail_works_through_an_older_daemon_and_times_are_unknown(bare, old, older):
    python = {older: {"python": old.python}}
    bare.start_master(**python.get("master", {}))
    worker = bare.start_worker(**python.get("worker", {}))
    job = bare.client.run(SCRIPT)
    job.wait()
    assert job.logs(tail=2, timestamps=True) == "- 299999\n- 300000\n"
    assert job.logs("stderr") == "err\n" and "could not read" not in worker.err


def test_an_older_client_reads_a_whole_log_and_is_never_given_only_its_end(yard, old):
    yard.client.run(SCRIPT).wait()
    read = yard.cli("logs", 1, python=old.python)
    assert (len(read.out.split()), read.err) == (300_000, "err\n")
    shutil.rmtree(next(yard.home.glob("workers/*/*/apps/1/1")))
    assert yard.cli("logs", 1, python=old.python, code=125).out == ""


def test_the_end_of_an_older_keepers_log_is_saved_by_the_new_daemon(master, old):
    worker = master.start_worker(python=old.python)
    job = master.running(master.gated(then="echo last >&2"))
    worker.crash()
    master.start_worker()
    master.open_gate()
    job.wait()
    assert job.logs(None, tail=2) == "up\nlast\n"

    def saved():
        with suppress(Unavailable):
            return master.client.call(ReadLog("1-1", saved_end="only"), LogData)

    assert until(saved).streams == (b"up\n", b"last\n")
