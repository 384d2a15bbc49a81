"""The command `gpuyard backup`, which copies the master's state."""

import click

from gpuyard.driver.host.notices import notify

from ...model.errors import BadInput
from ...model.units import plural
from ...wire import home
from ..options import switch, text


@click.command()
@click.argument("target", metavar="DIR|postgresql://…")
@text("--state", "DIR|URL", "Copy this state, as given to the master.", envvar="GPUYARD_STATE")
@switch("--move", "Also retire the original, so that it cannot be started. Stop its master first.")
@switch("--salvage", "Copy what is left of a damaged state that has lost its last changes.")
def backup(target: str, state: str | None, move: bool, salvage: bool) -> None:
    """Copy the master's state to a folder or a database.

    The master may be running. To restore the copy, start a master with it as --state.
    The copy holds the cluster's keys, so guard it as you would an admin's token.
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
