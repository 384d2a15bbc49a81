"""The command `gpuyard doctor`, which checks whether this machine can be a worker."""

import sys
from functools import partial
from pathlib import Path

import click

from ...model.errors import GpuyardError
from ...wire import home
from .. import options


@click.command()
@options.text("--work-dir", "DIR", "Check this work folder.", envvar="SPARK_WORKER_DIR")
@options.conf()
@options.json_and_cluster
def doctor(
    work_dir: str | None,
    conf: tuple[str, ...],
    properties_file: str | None,
    as_json: bool,
    master: str | None,
    token_file: str | None,
) -> int:
    """Check whether this machine can be a worker, and say what to fix.

    Give this command the same settings as the worker. It exits with 1 if it finds a problem.
    """
    if sys.platform != "linux":
        raise GpuyardError("a worker needs Linux; other systems can submit and watch")
    from gpuyard.worker.doctor import examine

    contact = partial(home.find_contact, master, token_file, as_worker=True)
    folder = Path(work_dir) if work_dir else home.local_disk() / "workers"
    found = list(examine(options.load_settings(conf, properties_file), folder, contact))
    if as_json:
        options.print_json(found)
    else:
        options.tables().findings([(f.topic, f.result, f.detail, f.fix) for f in found])
    return int(any(each.result == "problem" for each in found))
