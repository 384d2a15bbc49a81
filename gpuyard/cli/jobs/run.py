"""The command `gpuyard run`, which submits a job and streams its output."""

import signal
from typing import Any, cast

import click

from gpuyard.driver.client.client import is_private, open_client
from gpuyard.driver.host.notices import notify
from gpuyard.driver.submission.job_spec import JobOptions, job_spec

from ...model import keys
from ...model.arrays import parse_array
from ...model.errors import BadInput
from ...model.settings import Settings
from .. import job_flags, options, terminal
from ..options import Checked, switch, typed
from ..stream import follow_to_end


@click.command(context_settings={"allow_interspersed_args": False})
@job_flags.size
@typed("--nodes", click.IntRange(1), "Run on this many workers. All start together, or none does.")
@typed(
    "--array",
    Checked("0-99[%8]", parse_array),
    "Run the command once for each index. With %8, at most 8 run at a time.",
)
@typed("--retries", click.IntRange(0, 10**9), "Run the job again after a failure, up to N times.")
@typed("--name", str, "Give the job this name. Default: the name of the script or program.")
@job_flags.program
@job_flags.application
@switch("--pty", "Give the job a terminal that is connected to yours.")
@switch("-n/--no-stdin", "Do not send piped input to the job.")
@switch("-d/--detach", "Print the job's id and return without waiting.")
@options.cluster
@options.simulate_gpus
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(
    command: tuple[str, ...],
    detach: bool,
    pty: bool,
    no_stdin: bool,
    master: str | None,
    token_file: str | None,
    simulate_gpus: int | None,
    **job: Any,
) -> int:
    """Run a command on the cluster, and stream its output.

    No shell is used, so the arguments arrive unchanged. Only the placeholders {{gpus}},
    {{local_gpus}}, {{resources_file}}, {{rank}}, {{index}} and {{port}} are filled in. Ctrl-C kills
    the job.
    """
    if detach and is_private(master):
        raise BadInput("a local-cluster ends with this command, so --detach would end the job too")
    if (job["array"] or "").isdecimal():
        notify(f"warning: --array {job['array']} is one element; write a range, such as 0-99")
    job = job_flags.given(job)
    runs_once = not (detach or any(map(job.get, ("nodes", "array", "retries", "preemptible"))))
    if pty and not runs_once:
        raise BadInput("--pty is for one run on one node, so not -d, --nodes, --array or reruns")
    stdin = pty or (runs_once and not no_stdin and terminal.stdin_has_data())
    if not (runs_once or detach or no_stdin) and terminal.input_is_waiting():
        notify("warning: input is not forwarded to a job that may run more than once; see --files")
    if pty:
        job["env"] = {"TERM": terminal.term()} | job.get("env", {})
        job["cwd_optional"] = job.get("cwd") is None
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # This retracts the submission.
    settings = Settings({keys.SIMULATE_GPUS.name: simulate_gpus})
    with open_client(master, token_file, settings) as client:
        key, given = job.pop("key", None), cast(JobOptions, job)
        spec = job_spec(command, given, client.ship, stdin, terminal.window() if pty else None)
        app = client.submit_spec(spec, key)
        if not detach:
            return follow_to_end(app, stdin=stdin, pty=pty)
        print(app.id)
        if app.view.reason:
            notify(f"application {app.id}: {app.view.reason}")
        return 0
