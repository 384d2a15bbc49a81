"""The commands `systemd` and `completion`, which print text to install on a machine."""

import getpass
import os
import re
import sys

import click
from click.shell_completion import get_completion_class

from gpuyard.driver.host.notices import notify

from ...model.errors import BadInput
from ...model.text import escaped, replaced
from ...wire import home
from .. import load_command, options

_UNIT = """\
[Unit]
Description=gpuyard {daemon}
Wants=network-online.target
After=network-online.target
StartLimitIntervalSec=0

[Service]
Type=exec
ExecStart={command}
WorkingDirectory={folder}
{lines}
Restart=always
RestartSec=2
LimitNOFILE=1048576

[Install]
WantedBy={target}
"""
_WORKER = """\
# Jobs belong to their keepers: a restart, or one job's running out of memory, must not end them.
KillMode=process
OOMPolicy=continue
TasksMax=infinity
LimitMEMLOCK=infinity"""


def _quoted(word: str) -> str:
    if not replaced(word).isprintable():
        raise BadInput(f"{word!r} cannot be written in a unit")
    plain = word and not set(word) & set(" \"'\\;")
    text = escaped(word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%"))
    return text if plain else f'"{text}"'


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--user",
    "own",
    is_flag=True,
    help="Print a unit for `systemctl --user`, which does not need root.",
)
@click.argument("daemon", type=click.Choice(["master", "worker"]))
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
def systemd(own: bool, daemon: str, flags: tuple[str, ...]) -> None:
    """Print a systemd unit that runs a daemon as you, with these FLAGS.

    \b
    gpuyard systemd worker --label rack=a | sudo tee /etc/systemd/system/gpuyard-worker.service
    sudo systemctl enable --now gpuyard-worker
    """
    given = load_command(daemon).make_context(daemon, list(flags)).params
    for warning in options.load_settings(given["conf"], given["properties_file"]).warnings:
        notify(f"warning: {warning}")
    if re.search(r"://[^/]*:[^/]*@|[?&]password=", given.get("state") or ""):
        raise BadInput("anyone can read a unit, so put the database's password in ~/.pgpass")
    words = [sys.executable, "-P", "-m", "gpuyard", daemon, *flags]
    lines = [] if own else [f"User={getpass.getuser()}"]
    folder, variable = os.getcwd(), f"GPUYARD_HOME={home.home()}"
    if (folder + variable).isprintable():
        lines.append(f"Environment={_quoted(variable)}")
    else:  # systemd accepts bytes that are not UTF-8 only in a command's arguments.
        words, folder = ["/usr/bin/env", f"--chdir={folder}", variable, *words], "/"
    lines.append(_WORKER if daemon == "worker" else "ExecReload=/bin/kill -HUP $MAINPID")
    unit = _UNIT.format(
        daemon=daemon,
        command=" ".join(_quoted(word).replace("$", "$$") for word in words),
        folder=folder.replace("%", "%%"),
        lines="\n".join(lines),
        target="default.target" if own else "multi-user.target",
    )
    print(unit, end="")


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(ctx: click.Context, shell: str) -> None:
    """Print the shell script that completes commands, ids and names.

    For bash, add this line to ~/.bashrc: eval "$(gpuyard completion bash)"
    """
    kind = get_completion_class(shell)
    assert kind
    print(kind(ctx.find_root().command, {}, "gpuyard", "_GPUYARD_COMPLETE").source())
