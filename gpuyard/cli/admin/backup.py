"""`gpuyard backup`."""

import click

from gpuyard.driver.host.notices import notify

from ...model.errors import BadInput
from ...model.units import plural
from ...wire import home


@click.command()
@click.argument("target", metavar="DIR|postgresql://…")
@click.option(
    "--state", metavar="DIR|URL", envvar="GPUYARD_STATE", help="As given to `gpuyard master`."
)
@click.option("--move", is_flag=True, help="And retire the original. Stop its master first.")
@click.option(
    "--salvage", is_flag=True, help="Copy what is left of a state that has lost its last changes."
)
def backup(target: str, state: str | None, move: bool, salvage: bool) -> None:
    """Copy the master's state to a folder or a database.

    The master may be running. To restore the copy, start a master with it as --state.
    It holds the cluster's keys, so guard it as you would an admin's token.
    """
    from gpuyard.master.storage.backup import copy

    if move and salvage:
        raise BadInput("--salvage leaves the damaged state as it is, so drop --move")
    count, running = copy(state or str(home.master_folder()), target, move, salvage)
    notify(f"copied {plural(count, 'application')}, with the tokens and shipped files")
    if running:
        notify("its master has gone on since; to move a cluster, stop the master and use --move")
    elif move:
        notify("if the masters' addresses change, log in with them all and restart each worker")
