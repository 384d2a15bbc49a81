"""The commands about queues and fair sharing: `why`, `queues`, `usage` and `priority`."""

import time
from datetime import datetime, timedelta
from typing import Any

import click

from gpuyard.driver.host.notices import notify

from ...model.errors import BadInput
from ...model.states import label
from ...model.units import parse_duration
from .. import options
from ..options import print_json, switch, text


@click.command()
@click.argument("app_id", metavar="ID", type=options.APP_ID)
@options.json_and_cluster
def why(app_id: str, as_json: bool, **cluster: Any) -> None:
    """Explain why an application is waiting."""
    view = options.client(**cluster).why(app_id)
    (print_json if as_json else options.tables().why)(view)


@click.command()
@switch("--reload", "First make the master read its properties file again.")
@options.json_and_cluster
def queues(reload: bool, as_json: bool, **cluster: Any) -> None:
    """List the queues, with their limits and the GPUs that each holds."""
    rows = options.client(**cluster).queues(reload)
    (print_json if as_json else options.tables().queues)(rows)


def _parse_time(ctx: click.Context, option: click.Parameter, when: str | None) -> Any:
    if when is None:
        return None
    try:
        whole_day = option.name == "until" and len(when.strip()) <= len("2026-03-01")
        return (datetime.fromisoformat(when.strip()) + timedelta(days=whole_day)).timestamp()
    except (ValueError, OverflowError):
        try:
            return max(0, time.time() - parse_duration(when))
        except BadInput:
            problem = f"{when!r} is neither a date (2026-03-01) nor an age (7d)"
            raise click.BadParameter(problem) from None


@click.command()
@text("--since", "WHEN", "Count from this time. Default: 30d.", callback=_parse_time, default="30d")
@text("--until", "WHEN", "Count up to this time. Default: now.", callback=_parse_time)
@options.json_and_cluster
def usage(since: float, until: float | None, as_json: bool, **cluster: Any) -> None:
    """Show GPU-hours by user and queue.

    WHEN is an age such as 7d, or a local date and time such as 2026-03-01 or '2026-03-01 09:00'.
    """
    if until is not None and until <= since:
        raise BadInput("--until is not after --since, which is 30 days ago unless given")
    rows = options.client(**cluster).usage(since, until)
    print_json(rows) if as_json else options.tables().usage(rows, since, until or time.time())


@click.command(context_settings={"ignore_unknown_options": True})  # N may be negative.
@click.argument("app_id", metavar="ID", type=options.APP_ID)
@click.argument("value", metavar="N", type=options.PRIORITY)
@options.cluster
def priority(app_id: str, value: int, **cluster: Any) -> None:
    """Change an application's priority within its queue."""
    view = options.client(**cluster).app(app_id).set_priority(value)
    notify(f"application {view.id} is {label(view.state)}, with priority {view.priority}")
