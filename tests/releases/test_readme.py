"""The README's examples, on a cluster that is upgraded under a continuous load of jobs."""

import ast
import os
import pty
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.releases.upgrading import install_over, restart_master, restart_worker
from tests.support.harness import ROOT, until

WORKERS = {"w1": 4, "w2": 4}
"""The example of the primes needs six GPUs."""
AT_ONCE = 3


class Load:
    """Keeps a few jobs going. Each one adds its own number to a file when it runs."""

    def __init__(self, yard):
        self._yard, self.jobs, self._stopping = yard, [], False

    def _submit_until_stopped(self):
        while not self._stopping:
            script = f"echo {len(self.jobs)} >> runs; sleep 0.2"  # so that restarts meet jobs
            self.jobs.append(self._yard.client.run(["sh", "-c", script], gpus=0.25))
            if len(self.jobs) >= AT_ONCE:
                self.jobs[-AT_ONCE].wait(60)

    @contextmanager
    def running(self):
        with ThreadPoolExecutor(1) as pool:
            self._submitter = pool.submit(self._submit_until_stopped)
            try:
                yield
            finally:
                self._stopping = True
        self._submitter.result()

    def goes_on(self):
        """Waits until jobs that are submitted from now on have run to their end."""
        goal = len(self.jobs) + 2 * AT_ONCE
        until(lambda: len(self.jobs) >= goal or self._submitter.done(), "more jobs to run")

    def assert_each_ran_once(self):
        views = [job.wait(60) for job in self.jobs]
        assert [(view.id, view.reason) for view in views if view.state != "FINISHED"] == []
        runs = (self._yard.folder / "runs").read_text().split()
        assert sorted(map(int, runs)) == list(range(len(self.jobs)))


def test_the_examples_work_after_an_upgrade_that_loses_no_job(bare, earlier, todays_files):
    yard, load = bare, Load(bare)
    daemons = [yard.start_master(python=earlier.python)]
    for name, gpus in WORKERS.items():
        daemons.append(yard.start_worker(name, gpus=gpus, python=earlier.python))
    assert {earlier.release_of(daemon.pid) for daemon in daemons} == {earlier.label}

    with load.running():
        load.goes_on()
        install_over(yard, earlier, todays_files)
        load.goes_on()
        restart_worker(yard, earlier, "w1", WORKERS["w1"])
        load.goes_on()
        restart_master(yard, earlier)
        load.goes_on()
        restart_worker(yard, earlier, "w2", WORKERS["w2"])
        load.goes_on()
        for example in (a_command, a_shell, piped_input, the_context):
            example(yard, earlier.python)
    load.assert_each_ran_once()
    # This comes after the load, since its driver needs every GPU of one worker.
    the_primes(yard, earlier.python)
    until(lambda: not yard.client.apps(), "every application to end")
    yard.assert_all_free()


def a_command(yard, python):
    run = yard.cli("run", "--gpus", 2, "--", "printenv", "CUDA_VISIBLE_DEVICES", python=python)
    assert re.fullmatch(r"\d,\d\n", run.out)


def a_shell(yard, python):
    ours, theirs = pty.openpty()
    with open(ours, "wb", buffering=0) as keyboard, open(theirs, "rb") as terminal:
        words = ["run", "--pty", "--gpus", 1, "--env", "PS1=prompt:", "--", "bash", "--norc"]
        shell = yard.start(*words, stdin=terminal, python=python, env={"HISTFILE": os.devnull})
        shell.says("prompt:")
        keyboard.write(b"test -t 0 && echo holds $CUDA_VISIBLE_DEVICES; exit 7\n")
        shell.says(r"holds \d\s")
        assert shell.ends() == 7


def piped_input(yard, python):
    run = yard.start("run", "--", "sort", stdin=subprocess.PIPE, python=python)
    run.stdin.write(b"b\na\n")
    run.stdin.close()
    assert (run.ends(), run.out) == (0, "a\nb\n")


def the_context(yard, python):
    blocks = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text())
    example = next(block for block in blocks if "gpuyard.Context" in block)
    program = yard.spawn([python, yard.write("example.py", example)])
    assert program.ends() == 0, program.err
    results = ast.literal_eval(program.out)
    assert [(n, len(gpus)) for n, gpus in results] == [(n, 1) for n in range(8)]


def the_primes(yard, python):
    files = [ROOT / "examples/gpus.properties", ROOT / "examples/primes.py"]
    submit = yard.cli("submit", "--properties-file", *files, python=python)
    assert "5,761,455 primes below 100,000,000: correct" in submit.out
