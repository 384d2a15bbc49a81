"""`gpuyard master`, `worker` and `local`. Each prints one line on stdout when it is ready."""

import logging
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

import click

from gpuyard.driver.host.notices import notify, printable

from ...model import keys
from ...model.devices import any_simulated
from ...model.errors import GpuyardError, Unavailable
from ...model.settings import Settings, parse_pairs
from ...model.spec import Ask
from ...model.states import Offer
from ...model.text import escaped
from ...model.units import WHOLE, parse_cores, parse_size
from ...wire import home, machine
from ...wire.address import DEFAULT_PORT, EVERYWHERE, LOOPBACK, Address
from ...wire.loop import Loop
from .. import options, stdio
from ..options import Checked

log = logging.getLogger("gpuyard")

WEB_PORT = 8080
_PORT = click.IntRange(0, 65535)
_daemon_options = options.together(
    options.conf(),
    click.option("--log-level", type=click.Choice(["info", "warning", "error"]), default="info"),
    click.option("--lifeline", is_flag=True, hidden=True),  # see driver/client/local_cluster.py
    click.help_option("--help"),
)
_AS_IN_SPARK = {"help_option_names": list[str]()}  # where -h is the host


class _OneLine(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


def _begin(who: str, level: str, conf: tuple[str, ...], file: str | None) -> tuple[Loop, Settings]:
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLine(f"%(asctime)s {who} %(levelname)s %(message)s", "%F %T"))
    logging.basicConfig(level=level.upper(), handlers=[handler])
    settings = options.load_settings(conf, file)
    for warning in settings.warnings:
        log.warning("%s", warning)
    loop = Loop()
    loop.on_signal(loop.stop, signal.SIGINT, signal.SIGTERM)
    return loop, settings


def _say_ready(line: str) -> None:
    """A daemon goes on working even if nobody can be told that it does."""
    try:
        print(printable(line), flush=True)
    except OSError as error:
        log.warning("cannot write to stdout (%s): %s", error.strerror, line)
        stdio.finish()


def _hold_lifeline(loop: Loop, on_cut: Callable[[], None]) -> None:
    def cut() -> None:
        loop.unwatch(sys.stdin.fileno())
        on_cut()

    loop.watch(sys.stdin.fileno(), cut)


@click.command(context_settings=_AS_IN_SPARK)
@click.option("-h", "--host", envvar="SPARK_MASTER_HOST", help="Listen here. Default: everywhere.")
@click.option(
    "-p", "--port", envvar="SPARK_MASTER_PORT", type=_PORT, default=DEFAULT_PORT, show_default=True
)
@click.option(
    "--webui-port",
    envvar="SPARK_MASTER_WEBUI_PORT",
    type=_PORT,
    default=WEB_PORT,
    help=f"Of the status page. Default: {WEB_PORT}, or the next that is free.",
)
@click.option("--rest-port", type=_PORT, help="For Spark's REST clients, which expect 6066.")
@click.option("--webui-host", default=LOOPBACK, metavar="HOST", help="Default: loopback only.")
@click.option(
    "--state",
    metavar="DIR|URL",
    envvar="GPUYARD_STATE",
    help="A folder, or postgresql://… to share with standbys. Default: in GPUYARD_HOME.",
)
@_daemon_options
def master(
    host: str | None,
    port: int,
    webui_port: int,
    webui_host: str,
    rest_port: int | None,
    state: str | None,
    conf: tuple[str, ...],
    properties_file: str | None,
    log_level: str,
    lifeline: bool,
) -> None:
    """Run the master. Stopping it disturbs no job."""
    from gpuyard.master.server import Master

    loop, _ = _begin("master", log_level, conf, properties_file)
    read_settings = partial(options.load_settings, conf, properties_file)
    address, web = Address(host or EVERYWHERE, port), Address(webui_host, webui_port)
    where = state or _default_state()
    with closing(Master(loop, address, where, read_settings, web, rest_port)) as server:
        loop.on_signal(server.reload_queues, signal.SIGHUP)
        line = f"master listening at {server.url}, with its state in {server.state_name}"
        line += f"; status page at {server.web_url}" if server.web_url else ""
        _say_ready(line + (f" and REST at {server.rest_url}" if server.rest_url else ""))
        if lifeline:
            _hold_lifeline(loop, loop.stop)
        server.serve()


def _default_state() -> Path:
    folder = home.private_folder(home.master_folder())
    if not (folder / "state.db").exists():
        for other in folder.parent.glob("master@*/state.db"):
            log.warning(
                "starting an empty cluster, since %s seems to belong to another machine. "
                "If it is this cluster's state, give it as --state",
                other.parent,
            )
    machine.mark_as_own(folder)
    return folder


def _await_contact(loop: Loop, url: str | None, token_file: str | None) -> home.Contact | None:
    """A worker that is started a moment before its machine's own master waits for it."""
    said = False
    while loop.running:
        try:
            return home.find_contact(url, token_file, as_worker=True)
        except Unavailable as error:
            if not said:
                log.warning("%s. Waiting for that", error)
            said = True
            loop.later(0.1, lambda: None)
            loop.step()
    return None


def _announce(offer: Offer, name: str) -> None:
    amounts = tuple((kind, len(found) * WHOLE) for kind, found in offer.devices.items() if found)
    simulated = any_simulated(offer.devices)
    has = Ask(offer.millicores, offer.memory_mib, amounts)
    _say_ready(f"worker {name} registered: {has}{' (GPUs simulated)' * simulated}")


@click.command(context_settings=_AS_IN_SPARK)
@click.argument("url", required=False)
@click.option("--master", metavar="URL", hidden=True)
@click.option("--name", type=options.PLAIN_NAME, help="Default: the host's.")
@click.option(
    "-c",
    "--cores",
    envvar="SPARK_WORKER_CORES",
    type=Checked("N", parse_cores),
    help="Default: all.",
)
@click.option(
    "-m",
    "--memory",
    envvar="SPARK_WORKER_MEMORY",
    type=Checked("SIZE", keys.positive(parse_size)),
    help="Default: all but 1 GiB.",
)
@click.option(
    "-d", "--work-dir", envvar="SPARK_WORKER_DIR", metavar="DIR", help="Default: in GPUYARD_HOME."
)
@click.option("-h", "--host", help="Where other machines reach this one.")
@click.option("--label", multiple=True, metavar="K=V", help="For `run --on`; repeatable.")
@options.simulate_gpus
@options.token_file
@_daemon_options
def worker(
    url: str | None,
    master: str | None,
    name: str | None,
    cores: str | None,
    memory: str | None,
    work_dir: str | None,
    host: str | None,
    label: tuple[str, ...],
    simulate_gpus: int | None,
    token_file: str | None,
    conf: tuple[str, ...],
    properties_file: str | None,
    log_level: str,
    lifeline: bool,
) -> None:
    """Offer this machine's cores, memory and GPUs to a master.

    Stopping it leaves its jobs running, and starting it again adopts them.
    """
    if sys.platform != "linux":
        raise GpuyardError("a worker needs Linux; other systems can submit and watch")
    from gpuyard.worker.daemon import Options, WorkerDaemon

    loop, settings = _begin(name or "worker", log_level, conf, properties_file)
    if lifeline:
        # Jobs of root's own local cluster can read its token anyway, so they may submit more jobs.
        settings = Settings({keys.ALLOW_ROOT.name: True}, settings.text)
    labels = {escaped(k): escaped(v.strip()) for k, v in parse_pairs(label, "--label").items()}
    if (contact := _await_contact(loop, url or master, token_file)) is None:
        return
    installed_mib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20
    chosen = Options(
        name,
        parse_cores(cores or len(os.sched_getaffinity(0))),
        parse_size(memory or max(1024, installed_mib - 1024)),
        Path(work_dir) if work_dir else home.local_disk() / "workers",
        host,
        labels,
        simulate_gpus,
    )
    with closing(WorkerDaemon(loop, contact, chosen, settings)) as daemon:
        daemon.on_registered = _announce
        if lifeline:
            _hold_lifeline(loop, daemon.end_containers_and_stop)
        loop.run()


@click.command()
@click.option(
    "--workers", type=int, default=1, metavar="N", help="Real GPUs are divided among them."
)
@options.simulate_gpus
@click.option("--cores", type=Checked("N", parse_cores), help="For each worker.")
@click.option("--memory", type=Checked("SIZE", parse_size), help="For each worker.")
@click.option("--port", type=_PORT, help=f"Default: {DEFAULT_PORT}, or any if that is taken.")
@options.conf()
def local(
    workers: int,
    simulate_gpus: int | None,
    cores: str | None,
    memory: str | None,
    port: int | None,
    conf: tuple[str, ...],
    properties_file: str | None,
) -> None:
    """Run a master and workers on this machine alone. Ctrl-C ends them and their jobs."""
    from gpuyard.driver.client.local_cluster import LocalCluster

    options.load_settings(conf, properties_file)  # so that a mistake is reported once, and here
    flags = [f"--conf={pair}" for pair in conf]
    flags += [f"--properties-file={properties_file}"] * bool(properties_file)
    loop = Loop()
    loop.on_signal(loop.stop, signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    port = _usual_port_if_free() if port is None else port
    cluster = LocalCluster(flags, workers, cores, memory, simulate_gpus, port, private=False)
    with closing(cluster):
        for line in (*cluster.announcements, f"ready at {cluster.contact.url}"):
            _say_ready(line)
        if login := home.load(home.home() / home.LOGIN):
            notify(
                f"you are logged in to {login.url}, so give commands --master {cluster.contact.url}"
            )
        else:
            notify("in another terminal, try: gpuyard run -- hostname")
        master_output = cluster.daemons[0].stdout
        assert master_output
        loop.watch(master_output.fileno(), loop.stop)  # it prints no more, so this is its end
        loop.run()


def _usual_port_if_free() -> int:
    try:
        socket.create_server((LOOPBACK, DEFAULT_PORT)).close()
    except OSError:
        return 0
    return DEFAULT_PORT
