"""`gpuyard top`."""

import gc
import os
import sys

import click

from ...model.errors import BadInput
from .. import options

GC_THRESHOLD = 50_000
"""By default a large cluster's records are all walked every few frames, which a key waits for."""


@click.command()
@click.option("--read-only", is_flag=True, help="Without the keys that kill and drain.")
@click.option("--light/--dark", default=None, help="Default: as COLORFGBG says, else dark.")
@options.cluster
def top(read_only: bool, light: bool | None, master: str | None, token_file: str | None) -> int:
    """Watch the cluster live. Press ? there for the keys."""
    if not (sys.stdin.isatty() and sys.stderr.isatty()):
        raise BadInput("`gpuyard top` needs a terminal; in a script, use `gpuyard gpus --json`")
    client = options.client(master, token_file)
    client.queues()  # so that a wrong address or token is said plainly, on the ordinary screen
    from gpuyard.tui.top.app import Top

    if light is None:
        light = os.environ.get("COLORFGBG", "").rpartition(";")[2] in ("7", "15")
    gc.set_threshold(GC_THRESHOLD)
    screen = Top(client, read_only, light)
    screen.run()
    return screen.return_code or 0
