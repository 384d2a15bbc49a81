"""`gpuyard run`."""

import signal
from typing import Any

import click

from gpuyard.cli import options
from gpuyard.cli.options import Checked
from gpuyard.cli.stream import attend
from gpuyard.driver.client import is_private, open_client
from gpuyard.driver.notices import notify
from gpuyard.model import keys
from gpuyard.model.arrays import parse_array
from gpuyard.model.errors import BadInput
from gpuyard.model.settings import Settings, parse_pairs
from gpuyard.model.units import parse_amount, parse_cores, parse_duration, parse_size

_SIZE = Checked("SIZE", parse_size)
_GPU_SIZE = Checked("SIZE", keys.positive(parse_size))


def _many(name: str, form: str, text: str) -> options.Decorator:
    return click.option(name, multiple=True, metavar=form, help=text)


def _switch(name: str, text: str) -> options.Decorator:
    return click.option(*name.split("/"), is_flag=True, help=text)


def _typed(name: str, kind: Any, text: str, default: object = None) -> options.Decorator:
    form = "N" if isinstance(kind, click.IntRange) else None
    return click.option(name, type=kind, metavar=form, default=default, help=text)


@click.command(context_settings={"allow_interspersed_args": False})
@_typed("--gpus", Checked("N", parse_amount), "On each node: 2, or a share such as 0.25 or 1/9.")
@_typed("--gpu-memory", _GPU_SIZE, "That share of a card, such as 10g.")
@_typed("--min-gpu-memory", _GPU_SIZE, "Only cards of at least this size.")
@_typed("--gpu-model", str, "Only these: a100, or 'a100|h100'.")
@_typed("--cores", Checked("N", parse_cores), "Default: one per GPU, at least one.")
@_typed("--memory", _SIZE, "To reserve, such as 32g.")
@_many("--resource", "NAME=N", "Any other resource; repeatable.")
@_many("--on", "LABEL=VALUE", "Only workers with this label; repeatable.")
@_typed("--nodes", click.IntRange(1), "Run on this many workers, all or none.")
@_typed("--array", Checked("0-99[%8]", parse_array), "Run once for each index, so many at a time.")
@_many("--after", "ID", "Start once these have finished; fail if one does not.")
@_typed("--time", Checked("TIME", keys.TIME_LIMIT.parse), "Stop it after this long, such as 2h.")
@_typed("--retries", click.IntRange(0, 10**9), "Run it again after a failure, this often.", 0)
@_typed("--queue", options.PLAIN_NAME, "See `gpuyard queues`.", "default")
@_typed("--priority", options.PRIORITY, "Higher starts first within the queue.", 0)
@_switch("--preemptible", "May borrow idle GPUs, and be stopped and run again.")
@_many("--files", "A,B", "Files and folders to ship and run among.")
@_many("--archives", "A#NAME", "Archives to ship and unpack.")
@_switch("--upload", "Ship this folder, less what .gitignore lists, and run in the copy.")
@_typed("--name", str, "Default: the script's or program's.")
@_many("--env", "K=V", "Set a variable; repeatable.")
@_switch("--clean-env", "Leave your own environment behind.")
@click.option("--cwd", metavar="DIR", help="Default: this folder, or the one with shipped files.")
@_switch("--raw", "Leave {{gpus}} and the like as they are.")
@_typed("--signal", Checked("NAME", keys.signal_name), "That stops it. Default: TERM.", "TERM")
@_typed("--signal-target", click.Choice(["all", "leader"]), "Which processes get it.", "all")
@_typed("--grace", Checked("TIME", parse_duration), "From then to SIGKILL. Default: 10s.", "10s")
@_switch("--wait-for-workers", "Wait, even if no known worker could hold it.")
@_typed("--key", str, "Submitting the same key again makes no second job.")
@_switch("-d/--detach", "Print the id and return.")
@options.cluster
@options.simulate_gpus
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(
    command: tuple[str, ...],
    detach: bool,
    master: str | None,
    token_file: str | None,
    simulate_gpus: int | None,
    **job: Any,
) -> int:
    """Run a command on the cluster, and stream its output.

    The command gets its arguments as they are, with no shell, but for {{gpus}}, {{local_gpus}},
    {{resources_file}}, {{rank}}, {{index}} and {{port}}, which are filled in. Ctrl-C kills it.
    """
    if detach and is_private(master):
        raise BadInput("a local-cluster ends with this command, so --detach would end the job too")
    for name in ("on", "resource"):
        if len(parse_pairs(job[name], f"--{name}")) < len(set(job[name])):
            raise BadInput(f"--{name} gives one name two values")
    if (job["array"] or "").isdecimal():
        notify(f"warning: --array {job['array']} is one element; write a range, such as 0-99")
    job["resources"] = parse_pairs(job.pop("resource"), "--resource")
    job |= {name: parse_pairs(job[name], f"--{name}") for name in ("env", "on")}
    job |= {name: keys.paths(",".join(job[name])) for name in ("files", "archives", "after")}
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # which retracts the submission
    settings = Settings({keys.SIMULATE_GPUS.name: simulate_gpus})
    with open_client(master, token_file, settings) as client:
        app = client.run(command, **job)
        if not detach:
            return attend(app)
        print(app.id)
        if app.view.reason:
            notify(f"application {app.id}: {app.view.reason}")
        return 0
