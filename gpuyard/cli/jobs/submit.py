"""`gpuyard submit`, with spark-submit's flags and precedence."""

import os
from typing import Any

import click

from gpuyard.driver.client.client import Client, open_client
from gpuyard.driver.host.notices import notify
from gpuyard.driver.monitoring import spark_formats
from gpuyard.driver.submission import spark_spec
from gpuyard.driver.submission.engine_choice import needs_spark

from ... import __version__
from ...model import keys
from ...model.errors import NotFound
from ...model.keys import Key
from ...model.settings import Settings, read_properties
from ...model.spec import DRIVER
from .. import options
from ..monitoring import apps
from ..stream import attend, conclusion
from .client_mode import run_client_mode

FLAGS: dict[str, tuple[Key[Any], str, str]] = {
    "master": (keys.MASTER, "URL", "gpuyard://HOST:PORT, or local-cluster[WORKERS,CORES,MiB]."),
    "deploy-mode": (
        keys.DEPLOY_MODE,
        "MODE",
        "Run the driver here (client) or on a worker (cluster).",
    ),
    "engine": (keys.ENGINE, "NAME", "Give it a spark, ray or dask cluster of its own."),
    "name": (keys.APP_NAME, "NAME", "Default: the file's."),
    "py-files": (keys.PY_FILES, "A,B", ".py, .zip and .egg files, or folders, to ship and import."),
    "files": (keys.FILES, "A,B", "Files and folders to ship."),
    "archives": (keys.ARCHIVES, "A#NAME", "Archives to ship and unpack."),
    "num-executors": (keys.EXECUTOR_INSTANCES, "N", "Default: as many as the tasks need."),
    "executor-cores": (keys.EXECUTOR_CORES, "N", "Default: what its task slots need."),
    "executor-memory": (keys.EXECUTOR_MEMORY, "SIZE", "Default: 1g."),
    "total-executor-cores": (keys.CORES_MAX, "N", "Over all executors."),
    "driver-cores": (keys.DRIVER_CORES, "N", "In cluster mode. Default: 1."),
    "driver-memory": (keys.DRIVER_MEMORY, "SIZE", "In cluster mode. Default: 1g."),
    "queue": (keys.QUEUE, "NAME", "See `gpuyard queues`."),
}
JVM_FLAGS = {
    "class": keys.MAIN_CLASS.name,
    "jars": keys.JARS.name,
    "packages": "spark.jars.packages",
    "exclude-packages": "spark.jars.excludes",
    "repositories": "spark.jars.repositories",
    "driver-class-path": "spark.driver.extraClassPath",
    "driver-java-options": "spark.driver.extraJavaOptions",
    "driver-library-path": "spark.driver.extraLibraryPath",
    "principal": "spark.kerberos.principal",
    "keytab": "spark.kerberos.keytab",
    "proxy-user": None,
    "remote": None,
}
"""These mean something with `--engine spark` only."""
FROM_ENVIRONMENT: tuple[tuple[str, Key[Any]], ...] = (
    ("MASTER", keys.MASTER),
    ("GPUYARD_MASTER", keys.MASTER),
    ("DEPLOY_MODE", keys.DEPLOY_MODE),
    ("SPARK_DRIVER_MEMORY", keys.DRIVER_MEMORY),
    ("SPARK_EXECUTOR_MEMORY", keys.EXECUTOR_MEMORY),
    ("SPARK_EXECUTOR_CORES", keys.EXECUTOR_CORES),
)


def _defaults_file() -> dict[str, str]:
    folder = os.environ.get("SPARK_CONF_DIR")
    if not folder and "SPARK_HOME" in os.environ:
        folder = os.path.join(os.environ["SPARK_HOME"], "conf")
    path = os.path.join(folder or "", "spark-defaults.conf")
    return read_properties(path) if folder and os.path.isfile(path) else {}


def settings_from(given: dict[str, Any]) -> Settings:
    """Lowest first: the environment, the defaults file, the properties file, --conf, the flags."""
    environment = {
        key.name: os.environ[name] for name, key in FROM_ENVIRONMENT if os.environ.get(name)
    }
    use_defaults = given["load_spark_defaults"] or not given["properties_file"]
    flags = {key.name: given[flag.replace("-", "_")] for flag, (key, _, _) in FLAGS.items()}
    flags |= {key: given[flag.replace("-", "_")] for flag, key in JVM_FLAGS.items() if key}
    flags[keys.SUPERVISE.name] = given["supervise"] or None
    flags[keys.WAIT_FOR_WORKERS.name] = given["wait_for_workers"] or None
    flags[keys.SIMULATE_GPUS.name] = given["simulate_gpus"]
    stated = options.layers(given["conf"], given["properties_file"])
    return Settings(environment, _defaults_file() if use_defaults else {}, *stated, flags)


@click.command(context_settings={"allow_interspersed_args": False})
@options.together(
    *(
        click.option(f"--{flag}", metavar=form, help=text)
        for flag, (_, form, text) in FLAGS.items()
    ),
    *(click.option(f"--{flag}", hidden=True) for flag in JVM_FLAGS),
)
@click.option("--gpus", hidden=True)
@click.option("--supervise", is_flag=True, help="In cluster mode, run a failed driver again.")
@options.conf("-c")
@click.option("--load-spark-defaults", is_flag=True, help="Read spark-defaults.conf as well.")
@click.option(
    "--wait-for-workers", is_flag=True, help="Wait, even if no known worker could hold it."
)
@options.simulate_gpus
@options.token_file
@click.option("--status", "status_id", metavar="ID", help="Show that application instead.")
@click.option("--kill", "kill_id", metavar="ID", help="Kill that application instead.")
@click.option("-v", "--verbose", is_flag=True, help="Show the settings in force.")
@click.version_option(__version__, message="gpuyard %(version)s")
@click.argument("app", required=False, type=click.UNPROCESSED)
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
@click.pass_context
def submit(ctx: click.Context, /, app: str | None, args: tuple[str, ...], **given: Any) -> int:
    """Submit an application with a driver and executors, as spark-submit does.

    Everything after APP belongs to it. GPUs are asked for with Spark's settings, such as
    --conf spark.executor.resource.gpu.amount=2 --conf spark.task.resource.gpu.amount=1.
    """
    if given["gpus"]:
        raise click.UsageError(
            "--gpus is for `gpuyard run`. Here, write --conf spark.executor.resource.gpu.amount=N "
            "--conf spark.task.resource.gpu.amount=1"
        )
    settings = settings_from(given)
    where = {"master": settings[keys.MASTER], "token_file": given["token_file"]}
    if sum(each is not None for each in (app, given["status_id"], given["kill_id"])) != 1:
        raise click.UsageError("give one of APP, --status ID and --kill ID")
    if app is None and ctx.info_name != "submit":
        return _for_sparks_clients(options.client(**where), given["status_id"], given["kill_id"])
    if given["status_id"]:
        return int(ctx.invoke(apps.status, app_id=given["status_id"], **where))
    if app is None:
        return int(ctx.invoke(apps.kill, app_ids=[given["kill_id"]], **where))

    for_spark = settings[keys.ENGINE] == "spark" or (not settings[keys.ENGINE] and needs_spark(app))
    for flag, key in JVM_FLAGS.items():
        if given[flag.replace("-", "_")] is not None and not (key and for_spark):
            notify(f"warning: ignoring --{flag}, which is for Spark's JVM")
    if given["verbose"]:
        for name, value in sorted(settings.redacted().items()):
            notify(f"{name}={value}")
    todo = spark_spec.uploads_of(spark_spec.checked(settings), app)
    with open_client(settings[keys.MASTER], given["token_file"], settings) as client:
        if settings[keys.DEPLOY_MODE] == "client":
            if settings[keys.SUPERVISE]:
                notify("warning: ignoring --supervise, which needs --deploy-mode cluster")
            return run_client_mode(client, settings, todo, app, args)
        submitted = client.submit_spec(spark_spec.cluster_mode(client, settings, app, args))
        if ctx.info_name == "submit":
            print(submitted.id, flush=True)
        else:
            print(
                f"Driver successfully submitted as {spark_formats.spark_id(submitted.view)}",
                flush=True,
            )
        if client.local:  # its logs end with it, so they are shown now
            return attend(submitted, DRIVER)
        if submitted.view.reason:
            notify(f"application {submitted.id}: {submitted.view.reason}")
        return conclusion(submitted.wait(), unseen=True) if settings[keys.WAIT_COMPLETION] else 0


def _for_sparks_clients(client: Client, status_id: str | None, kill_id: str | None) -> int:
    """Started as `spark-submit`, it answers as Spark does."""
    try:
        before = (app := client.app(status_id or kill_id or "")).view
    except NotFound as error:
        action = "SubmissionStatusResponse" if status_id else "KillSubmissionResponse"
        fields = {"success": False, "submissionId": status_id or kill_id, "message": str(error)}
        print(spark_formats.spark_reply(action, **fields))
        return 1
    if kill_id:
        app.kill()
    print(
        spark_formats.kill_reply(kill_id, before)
        if kill_id
        else spark_formats.status_reply(str(status_id), before)
    )
    return 0
