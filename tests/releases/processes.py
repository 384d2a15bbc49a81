"""Finds the processes that the daemons start, so that a test can ask which release each runs."""

import psutil

from tests.support.harness import http, until


def keeper_of(app):
    """The pid of the keeper of an application's latest running container."""

    def running():
        return [c.pid for c in app.status().containers if c.state == "RUNNING" and c.pid]

    return psutil.Process(until(running, f"a container of {app} to run")[-1]).ppid()


def web_process(yard):
    """Visits the status page, which starts the process if need be, and returns its pid."""
    assert http(f"{yard.web}/healthz").status == 200
    children = psutil.Process(yard.master.pid).children()
    (child,) = (each for each in children if "gpuyard.master.web" in each.cmdline())
    return child.pid
