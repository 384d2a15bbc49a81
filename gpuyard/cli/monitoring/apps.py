"""The commands that list, show, wait for and kill applications, and that list workers and GPUs."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import click

from gpuyard.driver.host.notices import notify

from ...model.errors import BadInput, GpuyardError
from ...model.states import AppState
from .. import options
from ..options import DURATION, print_json, switch, text, typed
from ..stream import Printer, report_end

KILL_WAIT_S = 60
_STATE = click.Choice(["waiting", *map(str, AppState)], case_sensitive=False)


@click.command()
@click.argument("array", required=False, type=options.APP_ID)
@switch("-a/--all/ended_too", "Also list the applications that have ended.")
@typed("--state", _STATE, "List only the applications or elements that are in this state.")
@typed("--limit", click.IntRange(1), "List at most N array elements. Default: 1000.", default=1000)
@options.json_and_cluster
def apps(
    array: str | None, ended_too: bool, state: str | None, limit: int, as_json: bool, **cluster: Any
) -> None:
    """List the applications that are waiting or running.

    Give an ARRAY's id to list its elements. An id such as 42.500 starts the list at that element.
    """
    client = options.client(**cluster)
    wanted = AppState(state) if state else None
    ended_too |= bool(wanted and wanted.ended)
    found = client.elements(array, wanted) if array else client.apps(ended_too)
    chosen = (row for row in found if wanted in (None, row.state))
    rows = list(itertools.islice(chosen, limit if array else None))
    if as_json:
        print_json(rows)
    else:
        nothing = "nothing is waiting or running; --all shows the ended"
        options.tables().apps(rows, "there are none" if ended_too or state or array else nothing)
    if following := next(chosen, None):
        notify(f"there are more: `gpuyard apps {following.id}` goes on from here")


@click.command()
@click.argument("app_id", metavar="ID", type=options.APP_ID)
@options.json_and_cluster
def status(app_id: str, as_json: bool, **cluster: Any) -> int:
    """Show an application's state, the reason for it, and its containers."""
    view = options.client(**cluster).status(app_id)
    (print_json if as_json else options.tables().status)(view)
    return 0


@click.command()
@click.argument("app_id", metavar="ID", type=options.APP_ID)
@switch("-f/--follow", "Keep printing until the application ends. Ctrl-C leaves it running.")
@text("--container", "ID", "Print the output of only this container, or group (such as driver).")
@typed("--tail", click.IntRange(0), "Start at the last N lines of each container.")
@switch("--timestamps", "Begin each line with the time at which it was written.")
@switch("--stdout", "Print only stdout.")
@switch("--stderr", "Print only stderr.")
@options.json_and_cluster
def logs(
    app_id: str,
    follow: bool,
    container: str | None,
    tail: int | None,
    timestamps: bool,
    stdout: bool,
    stderr: bool,
    as_json: bool,
    **cluster: Any,
) -> int:
    """Print an application's stdout and stderr, in the order in which they were written.

    The job's stdout goes to stdout, and its stderr to stderr. If a worker is gone, only the end of
    each of its logs is printed.
    """
    app = options.client(**cluster).app(app_id)
    known = [name for c in app.view.containers for name in (c.group, c.id)]
    if container and container not in known and not follow:
        hint = f"see `gpuyard status {app.id}`"
        raise BadInput(f"application {app.id} has no container {container}; {hint}")
    stream = None if stdout == stderr else "stdout" if stdout else "stderr"
    printer = Printer(app.view, container in (None, "executor", "job"), as_json, timestamps)
    events = app.events(follow, container, tail_lines=tail, stream=stream)
    printer.show(itertools.chain([app.view], events))
    return GpuyardError.exit_code if printer.missed else 0


@click.command()
@click.argument("app_ids", metavar="ID...", type=options.APP_ID, nargs=-1, required=True)
@options.json_and_cluster
def wait(app_ids: Sequence[str], as_json: bool, **cluster: Any) -> int:
    """Wait for applications to end, and exit with the first failure's code."""
    client = options.client(**cluster)
    views = [app.wait() for app in [client.app(app_id) for app_id in app_ids]]
    if as_json:
        print_json(views)
    return next(filter(None, [report_end(view, unseen=True) for view in views]), 0)


@click.command()
@click.argument("app_ids", metavar="ID...", type=options.APP_ID, nargs=-1, required=True)
@typed("--grace", DURATION, "Wait this long before SIGKILL. Default: the application's own grace.")
@switch("--no-wait", "Return without waiting for the processes to be gone.")
@options.json_and_cluster
def kill(
    app_ids: Sequence[str], grace: str | None, no_wait: bool, as_json: bool, **cluster: Any
) -> int:
    """Kill applications, and wait until their GPUs are free."""
    client = options.client(**cluster)
    client.info()  # If the master is down, this reports it once and not for each application.
    killed, code = [], 0
    for app_id in app_ids:
        try:
            app = client.app(app_id)
            already = app.view.state.ended
            app.kill(grace)
            killed.append((app, already))
        except GpuyardError as error:
            notify(str(error))
            code = error.exit_code
    for app, already in killed:
        for timeout_s in (0,) if no_wait else (2, KILL_WAIT_S):
            with suppress(TimeoutError):
                state = app.wait(timeout_s).state
                notify(f"application {app.id} {'was already' if already else 'is'} {state}")
                break
            notify(f"application {app.id}: {app.status().reason}")
    if as_json:
        print_json([app.view for app, _ in killed])
    return code


@click.command()
@options.json_and_cluster
def workers(as_json: bool, **cluster: Any) -> None:
    """List the workers and their free resources."""
    rows = options.client(**cluster).workers()
    (print_json if as_json else options.tables().workers)(rows)


@click.command()
@options.json_and_cluster
def gpus(as_json: bool, **cluster: Any) -> None:
    """List every GPU, with its health, its load and who holds it."""
    rows = options.client(**cluster).gpus()
    (print_json if as_json else options.tables().gpus)(rows)
