"""`gpuyard backup`."""

import click

from gpuyard.driver.notices import notify
from gpuyard.model.units import plural
from gpuyard.wire import home


@click.command()
@click.argument("target", metavar="DIR|postgresql://…")
@click.option("--state", metavar="DIR|URL", help="What to copy, as given to `gpuyard master`.")
def backup(target: str, state: str | None) -> None:
    """Copy the master's state to a folder or a database.

    The master may be running. To restore the copy, or to move to it, start a master with it as
    --state. It holds the cluster's keys, so guard it as you would an admin's token.
    """
    from gpuyard.master.storage.backup import copy

    count, running = copy(state or str(home.master_folder()), target)
    notify(f"copied {plural(count, 'application')}, with the tokens and shipped files")
    if running:
        notify("its master has gone on since; to move a cluster, stop the master and then copy")
