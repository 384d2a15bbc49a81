"""The steps of an upgrade, as docs/operating.md gives them."""

import signal

import psutil

from tests.releases.installation import TODAY
from tests.support.harness import until


def install_over(yard, installation, package):
    """Replaces the files under running daemons.

    A Python that starts at the very moment of an installation may import half of each release, or
    neither. To keep that chance out of the tests, the workers are held still meanwhile.
    """

    def settled(worker):
        process = psutil.Process(worker.pid)
        keepers = [child.status() for child in process.children()]
        idle = {psutil.STATUS_SLEEPING, psutil.STATUS_ZOMBIE}
        return process.status() == psutil.STATUS_STOPPED and idle.issuperset(keepers)

    for worker in yard.workers.values():
        worker.send_signal(signal.SIGSTOP)
        until(lambda worker=worker: settled(worker), "keepers to finish starting")
    installation.install(package)
    for worker in yard.workers.values():
        worker.send_signal(signal.SIGCONT)


def restart_master(yard, installation):
    yard.master.terminate()
    assert yard.master.ends() == 0
    yard.start_master(python=installation.python)
    assert installation.release_of(yard.master.pid) == TODAY


def restart_worker(yard, installation, name, gpus):
    yard.workers[name].terminate()
    assert yard.workers[name].ends() == 0
    worker = yard.start_worker(name, gpus=gpus, python=installation.python)
    assert installation.release_of(worker.pid) == TODAY
