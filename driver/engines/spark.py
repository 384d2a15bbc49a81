"""Runs Spark's own master and workers in containers, and its `spark-submit` in client mode."""

import base64
import os
import shutil
import socket
import sys
from collections.abc import Callable, Hashable
from contextlib import closing, suppress

import javaproperties

from gpuyard.model import keys
from gpuyard.model.devices import Device, resources_file
from gpuyard.model.errors import GpuyardError
from gpuyard.model.settings import Settings
from gpuyard.model.units import WHOLE
from gpuyard.wire.address import Address

from ..client.application_master import ApplicationMaster, Container
from ..host.scratch import scratch_folder
from . import container_set, node

DAEMON_MIB = 512
_NOT_FOR_SPARK = (
    "gpuyard.",
    "spark.master",
    "spark.submit.deployMode",
    "spark.driver.supervise",
    "spark.yarn.",
)
_SHIPPED = ("spark.files", "spark.submit.pyFiles", "spark.jars")


def run(program: list[str]) -> int:
    if not (os.environ.get("JAVA_HOME") or shutil.which("java")):
        raise GpuyardError("Spark needs Java, here and on the workers")
    with closing(ApplicationMaster()) as master, scratch_folder() as folder:
        settings, secure = Settings(master.conf), _security()
        heap_mib = settings[keys.EXECUTOR_MEMORY]
        overhead_mib = settings[keys.MEMORY_OVERHEAD] or max(384, heap_mib // 10)
        count, size = container_set.executor_size(settings, overhead_mib + DAEMON_MIB)

        def start(container: Container, daemon: str, flags: list[object]) -> None:
            held = {name: len(addresses) for name, addresses in container.resources.items()}
            own = secure | _resources("spark.worker", held, "{scratch}/resources")
            env = {
                f"{node.FILE_PREFIX}properties": javaproperties.dumps(own, timestamp=False),
                f"{node.FILE_PREFIX}resources": _resources_file("spark.worker", held),
                "SPARK_LOCAL_IP": container.host,
                "SPARK_LOCAL_DIRS": "{scratch}",
                "SPARK_DAEMON_MEMORY": f"{DAEMON_MIB}m",
            }
            words = ["spark-class", f"org.apache.spark.deploy.{daemon}", "--host", container.host]
            properties = "{scratch}/properties"
            words += ["--webui-port", "0", "--properties-file", properties, *map(str, flags)]
            container_set.start_node(container, settings, words, env)

        master.ask(name="master", cores=0.1)
        address = _await_master(master, lambda c: start(c, "master.Master", ["--port", "{{port}}"]))
        url = f"spark://{address}"

        def start_worker(container: Container, _: Hashable) -> None:
            cores, memory = size["cores"], f"{heap_mib}m"
            flags = ["--cores", cores, "--memory", memory, "--work-dir", "{scratch}", url]
            start(container, "worker.Worker", flags)

        held = {name: n // WHOLE for name, n in settings.amounts(keys.DRIVER_AMOUNT).items()}
        (folder / "resources").write_text(_resources_file("spark.driver", held))
        conf = {
            "spark.ui.enabled": "false",
            "spark.driver.host": master.host,
            "spark.local.dir": str(folder),
            **_for_spark(settings, master.on_cluster),
            **secure,
            **_resources("spark.driver", held, str(folder / "resources")),
            "spark.executor.cores": str(size["cores"]),
            "spark.executor.memory": f"{heap_mib}m",
            "spark.pyspark.driver.python": sys.executable,
            # Each worker has its own interpreter's folder first on its PATH.
            "spark.pyspark.python": os.path.basename(settings[keys.PYTHON] or sys.executable),
        }
        (folder / "properties").write_text(javaproperties.dumps(conf, timestamp=False))
        submit = [str(node.spark_home() / "bin/spark-submit"), "--master", url]
        submit += ["--properties-file", str(folder / "properties")]
        submit += ["--class", name] if (name := settings[keys.MAIN_CLASS]) else []
        env = {"SPARK_HOME": str(node.spark_home()), "SPARK_LOCAL_IP": master.host}
        workers = container_set.ContainerSet(master, size, start_worker, count)
        return container_set.run_beside([*submit, *program], env, workers.step)


def _await_master(master: ApplicationMaster, start: Callable[[Container], None]) -> Address:
    """Waits until Spark's master listens, since a worker that connects early backs off for long."""
    address = None
    while True:
        for kind, container in master.poll(container_set.POLL_S):
            if kind == "granted":
                start(container)
            elif kind == "started":
                address = Address(container.host, container.view.port or 0)
            elif kind == "completed":
                raise GpuyardError(f"its master {container_set.last_words(container)}")
        if address:
            with suppress(OSError), socket.create_connection(address, timeout=2):
                return address


def _security() -> dict[str, str]:
    """Secures Spark's daemons. Their web pages cannot be turned off, so a random key locks them."""
    conf = {
        "spark.authenticate": "true",
        "spark.authenticate.secret": os.urandom(32).hex(),
        "spark.network.crypto.enabled": "true",
        "spark.master.rest.enabled": "false",
        "spark.ui.killEnabled": "false",
    }
    if not any(node.spark_home().glob("jars/spark-core_*-3.*")):
        lock = "org.apache.spark.ui.JWSFilter"
        conf |= {"spark.ui.filters": lock, f"spark.{lock}.param.secretKey": _key()}
    return conf


def _key() -> str:
    return base64.urlsafe_b64encode(os.urandom(48)).decode()


def _resources(component: str, held: dict[str, int], path: str) -> dict[str, str]:
    amounts = {f"{component}.resource.{name}.amount": str(count) for name, count in held.items()}
    return amounts | {f"{component}.resourcesFile": path} if held else {}


def _resources_file(component: str, held: dict[str, int]) -> str:
    """Lists devices from 0, since a container sees only its own GPUs and CUDA renumbers them."""
    devices = {name: tuple(Device(str(i)) for i in range(count)) for name, count in held.items()}
    return resources_file(component, devices).decode()


def _for_spark(settings: Settings, on_cluster: bool) -> dict[str, str]:
    conf = {
        name: value
        for name, value in settings.text.items()
        if not (name.startswith(_NOT_FOR_SPARK) or name.endswith(".discoveryScript"))
    }
    if on_cluster:  # Shipped files are in this folder, and archives have been unpacked
        conf.pop("spark.archives", None)
        for name in conf.keys() & _SHIPPED:
            paths = keys.paths(conf[name])
            arrived = {path: os.path.basename(path.rpartition("#")[2]) for path in paths}
            usable = (new if os.path.exists(new) else old for old, new in arrived.items())
            conf[name] = ",".join(usable)
    return conf
