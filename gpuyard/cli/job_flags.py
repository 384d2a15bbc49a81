"""The flags that `run` and `service` share. Each is passed on only if it was given."""

from typing import Any

import click

from ..model import keys
from ..model.errors import BadInput
from ..model.settings import parse_pairs
from ..model.units import parse_amount, parse_cores, parse_duration, parse_size
from . import options
from .options import Checked

_GPU_SIZE = Checked("SIZE", keys.positive(parse_size))
TIME = Checked("TIME", keys.TIME_LIMIT.parse)


def many(name: str, form: str, text: str) -> options.Decorator:
    return click.option(name, multiple=True, metavar=form, help=text)


def switch(name: str, text: str) -> options.Decorator:
    return click.option(*name.split("/"), is_flag=True, help=text)


def typed(name: str, kind: Any, text: str, default: object = None) -> options.Decorator:
    form = "N" if isinstance(kind, click.IntRange) else None
    return click.option(name, type=kind, metavar=form, default=default, help=text)


size = options.together(
    typed("--gpus", Checked("N", parse_amount), "For each: 2, or a share such as 0.25 or 1/9."),
    typed("--gpu-memory", _GPU_SIZE, "That share of a card, such as 10g."),
    typed("--min-gpu-memory", _GPU_SIZE, "Only cards of at least this size."),
    typed("--gpu-model", str, "Only these: a100, or 'a100|h100'."),
    typed("--cores", Checked("N", parse_cores), "Default: one per GPU, at least one."),
    typed("--memory", Checked("SIZE", parse_size), "Reserved, and a limit, such as 32g."),
    many("--resource", "NAME=N", "Any other resource; repeatable."),
    many("--on", "LABEL=VALUE", "Only workers with this label; repeatable."),
)
program = options.together(
    many("--files", "A,B", "Files and folders to ship and run among."),
    many("--archives", "A#NAME", "Archives to ship and unpack."),
    switch("--upload", "Ship this folder, less what .gitignore lists, and run in the copy."),
    many("--env", "K=V", "Set a variable; repeatable."),
    switch("--clean-env", "Leave your own environment behind."),
    click.option(
        "--cwd", metavar="DIR", help="Default: this folder, or the one with shipped files."
    ),
    switch("--raw", "Leave {{gpus}} and the like as they are."),
)
application = options.together(
    many("--after", "ID", "Start once these have finished; fail if one does not."),
    typed("--time", TIME, "Stop it after this long, such as 2h."),
    typed("--queue", options.QUEUE, "See `gpuyard queues`."),
    typed("--priority", options.PRIORITY, "Higher starts first within the queue."),
    switch("--preemptible", "May borrow idle GPUs, and be stopped and run again."),
    typed("--signal", Checked("NAME", keys.signal_name), "That stops it. Default: TERM."),
    typed("--signal-target", click.Choice(["all", "leader"]), "Which processes get it."),
    typed("--grace", Checked("TIME", parse_duration), "From then to SIGKILL. Default: 10s."),
    switch("--wait-for-workers", "Wait, even if no known worker could hold it."),
    typed("--key", str, "Submitting the same key again makes no second application."),
)


def given(flags: dict[str, Any]) -> dict[str, Any]:
    """As the keyword arguments of the Python API."""
    found = {k: v for k, v in flags.items() if v is not None and v is not False and v != ()}
    for name in found.keys() & {"on", "resource", "env"}:
        pairs = parse_pairs(found[name], f"--{name}")
        if name != "env" and len(pairs) < len(set(found[name])):
            raise BadInput(f"--{name} gives one name two values")
        found[name] = pairs
    for name in found.keys() & {"files", "archives", "after"}:
        found[name] = keys.paths(",".join(found[name]))
    return {"resources" if name == "resource" else name: value for name, value in found.items()}
