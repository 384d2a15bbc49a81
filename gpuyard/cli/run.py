"""`gpuyard run`."""

from typing import Any

import click

from gpuyard.cli import options
from gpuyard.cli.options import Checked
from gpuyard.cli.stream import attend
from gpuyard.driver.client import is_private, open_client
from gpuyard.driver.notices import notify
from gpuyard.model import keys
from gpuyard.model.errors import BadInput
from gpuyard.model.settings import Settings, parse_pairs
from gpuyard.model.units import parse_amount, parse_cores, parse_duration, parse_size


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--gpus", type=Checked("N", parse_amount), default="0", help="2, or a share: 0.25, 1/9."
)
@click.option("--cores", type=Checked("N", parse_cores), help="Default: one per GPU, at least one.")
@click.option("--memory", type=Checked("SIZE", parse_size), help="To reserve, such as 32g.")
@click.option("--resource", multiple=True, metavar="NAME=N", help="Any other resource; repeatable.")
@click.option(
    "--files", multiple=True, metavar="A,B", help="Files and folders to ship and run among."
)
@click.option("--archives", multiple=True, metavar="A#NAME", help="Archives to ship and unpack.")
@click.option("--name", help="Default: the script's or program's.")
@click.option("--queue", type=options.PLAIN_NAME, default="default", help="Recorded with the job.")
@click.option("--env", multiple=True, metavar="K=V", help="Set a variable; repeatable.")
@click.option("--clean-env", is_flag=True, help="Leave your own environment behind.")
@click.option(
    "--cwd", metavar="DIR", help="Default: this folder, or the one with the shipped files."
)
@click.option("--raw", is_flag=True, help="Leave {{gpus}} and the like as they are.")
@click.option(
    "--grace", type=Checked("TIME", parse_duration), default="10s", help="SIGTERM to SIGKILL."
)
@click.option(
    "--wait-for-workers", is_flag=True, help="Wait, even if no known worker could hold it."
)
@click.option("--key", help="Submitting the same key again makes no second job.")
@click.option("-d", "--detach", is_flag=True, help="Print the id and return.")
@options.cluster
@options.simulate_gpus
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(
    command: tuple[str, ...],
    resource: tuple[str, ...],
    env: tuple[str, ...],
    files: tuple[str, ...],
    archives: tuple[str, ...],
    detach: bool,
    master: str | None,
    token_file: str | None,
    simulate_gpus: int | None,
    **job: Any,
) -> int:
    """Run a command on the cluster, and stream its output.

    The command gets its arguments as they are, with no shell, but for {{gpus}}, {{local_gpus}},
    {{resources_file}} and {{port}}, which are filled in. Ctrl-C kills it.
    """
    if detach and is_private(master):
        raise BadInput("a local-cluster ends with this command, so --detach would end the job too")
    job |= {"resources": parse_pairs(resource, "--resource"), "env": parse_pairs(env, "--env")}
    job |= {"files": keys.paths(",".join(files)), "archives": keys.paths(",".join(archives))}
    with open_client(
        master, token_file, Settings({keys.SIMULATE_GPUS.name: simulate_gpus})
    ) as client:
        app = client.run(command, **job)
        if not detach:
            return attend(app)
        print(app.id)
        if app.view.reason:
            notify(f"application {app.id}: {app.view.reason}")
        return 0
