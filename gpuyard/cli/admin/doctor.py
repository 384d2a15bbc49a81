"""`gpuyard doctor`."""

import sys
from functools import partial
from pathlib import Path

import click

from ...model.errors import GpuyardError
from ...wire import home
from .. import options


@click.command()
@click.option("--work-dir", envvar="SPARK_WORKER_DIR", metavar="DIR", help="As for the worker.")
@options.conf()
@options.as_json
@options.cluster
def doctor(
    work_dir: str | None,
    conf: tuple[str, ...],
    properties_file: str | None,
    as_json: bool,
    master: str | None,
    token_file: str | None,
) -> int:
    """Check this machine as a worker, and say what to fix.

    Give it the worker's own settings. It exits with 1 if it finds a problem.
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
        options.tables().findings(
            [(each.topic, each.result, each.detail, each.fix) for each in found]
        )
    return int(any(each.result == "problem" for each in found))
