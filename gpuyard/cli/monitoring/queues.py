"""The commands about whose turn it is."""

import time
from datetime import datetime, timedelta
from typing import Any

import click

from gpuyard.driver.host.notices import notify

from ...model.errors import BadInput
from ...model.states import label
from ...model.units import parse_duration
from .. import options
from ..options import print_json


@click.command()
@click.argument("app_id", metavar="ID", type=options.APP_ID)
@options.as_json
@options.cluster
def why(app_id: str, as_json: bool, master: str | None, token_file: str | None) -> None:
    """Explain why an application waits."""
    (print_json if as_json else options.tables().why)(
        options.client(master, token_file).why(app_id)
    )


@click.command()
@click.option("--reload", is_flag=True, help="Have the master read its properties file again.")
@options.as_json
@options.cluster
def queues(reload: bool, as_json: bool, master: str | None, token_file: str | None) -> None:
    """List the queues: their limits, and what each holds."""
    rows = options.client(master, token_file).queues(reload)
    (print_json if as_json else options.tables().queues)(rows)


def _moment(ctx: click.Context, option: click.Parameter, text: str | None) -> Any:
    if text is None:
        return None
    try:
        whole_day = option.name == "until" and len(text.strip()) <= len("2026-03-01")
        return (datetime.fromisoformat(text.strip()) + timedelta(days=whole_day)).timestamp()
    except (ValueError, OverflowError):
        try:
            return max(0, time.time() - parse_duration(text))
        except BadInput:
            raise click.BadParameter(
                f"{text!r} is neither a date (2026-03-01) nor an age (7d)"
            ) from None


@click.command()
@click.option("--since", callback=_moment, default="30d", metavar="WHEN", help="Default: 30d.")
@click.option("--until", callback=_moment, metavar="WHEN", help="Default: now.")
@options.as_json
@options.cluster
def usage(
    since: float, until: float | None, as_json: bool, master: str | None, token_file: str | None
) -> None:
    """Show GPU-hours by user and queue.

    WHEN is an age such as 7d, or a local date and time such as 2026-03-01 or '2026-03-01 09:00'.
    """
    if until is not None and until <= since:
        raise BadInput("--until is not after --since, which is 30 days ago unless given")
    rows = options.client(master, token_file).usage(since, until)
    print_json(rows) if as_json else options.tables().usage(rows, since, until or time.time())


@click.command(context_settings={"ignore_unknown_options": True})  # so that N may be negative
@click.argument("app_id", metavar="ID", type=options.APP_ID)
@click.argument("value", metavar="N", type=options.PRIORITY)
@options.cluster
def priority(app_id: str, value: int, master: str | None, token_file: str | None) -> None:
    """Change an application's priority within its queue."""
    view = options.client(master, token_file).app(app_id).set_priority(value)
    notify(f"application {view.id} is {label(view.state)}, with priority {view.priority}")
