"""Runs Ray's workers in containers, and its head beside the script, which needs a local node."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Hashable
from contextlib import closing, suppress

from gpuyard.model.errors import GpuyardError
from gpuyard.model.settings import Settings
from gpuyard.wire.address import Address, is_loopback

from ..client.application_master import ApplicationMaster, Container
from ..host.scratch import scratch_folder
from . import container_set

_START = ["ray.scripts.scripts", "start", "--block", "--disable-usage-stats"]
_ANY_PORTS = ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
_HEAD_STORE_BYTES = 256 << 20


def run(program: list[str]) -> int:
    with closing(ApplicationMaster()) as master, scratch_folder() as folder:
        settings, host = Settings(master.conf), _for_ray(master.host)
        count, size = container_set.executor_size(settings)
        with socket.create_server((host, 0)) as free:
            address = Address(host, free.getsockname()[1])
        env = {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": os.urandom(32).hex(),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "disabled://",  # turned off, it still posts one report
        }

        def start_worker(container: Container, _: Hashable) -> None:
            ip = _for_ray(container.host)
            words = [*_START, *_ANY_PORTS, f"--address={address}", f"--node-ip-address={ip}"]
            gpus = size["resources"].get("gpu", 0)
            words += [f"--num-cpus={size['cores']}", f"--num-gpus={gpus}"]
            if "memory" in size:
                words += [f"--memory={size['memory'] << 20}"]
                words += [f"--object-store-memory={max(80, size['memory'] * 3 // 10) << 20}"]
            container_set.start_node(container, settings, [*words, "--temp-dir={scratch}"], env)

        # Unless it finds this file in its home, the head asks the clouds' metadata addresses.
        (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
        port = address.port
        flags = ["--head", f"--node-ip-address={host}", f"--port={port}", f"--temp-dir={folder}"]
        flags += ["--num-cpus=0", "--num-gpus=0", "--include-dashboard=false"]
        head_env = os.environ | env | {"HOME": str(folder)}
        user_base = os.environ.get("PYTHONUSERBASE") or os.path.expanduser("~/.local")
        head_env["PYTHONUSERBASE"] = user_base
        command = [sys.executable, "-m", *_START, *_ANY_PORTS, *flags]
        with (
            open(folder / "head.log", "w+") as log,
            subprocess.Popen(command, env=head_env, stdout=log, stderr=log) as head,
        ):

            def check_head() -> None:
                if head.poll() is not None:
                    last_lines = (folder / "head.log").read_text(errors="replace").strip()[-600:]
                    raise GpuyardError(f"its head ended with code {head.returncode}: {last_lines}")

            def step() -> None:
                workers.step()
                check_head()

            try:
                while not _listens(address):
                    check_head()
                    time.sleep(0.1)
                workers = container_set.ContainerSet(master, size, start_worker, count)
                _await_workers(address, env, count, step)
                script = container_set.as_command(program)
                return container_set.run_beside(script, env | {"RAY_ADDRESS": str(address)}, step)
            finally:
                head.terminate()


def _for_ray(host: str) -> str:
    """Avoids 127.0.0.1, which Ray would replace with the machine's external address."""
    return "127.0.0.2" if is_loopback(host) else host


def _listens(address: Address) -> bool:
    with suppress(OSError), socket.create_connection(address, timeout=2):
        return True
    return False


_AWAIT = """
import sys, time, ray._raylet
nodes = ray._raylet.GcsClient(address=sys.argv[1]).get_all_node_info
while len(nodes()) <= int(sys.argv[2]):
    time.sleep(0.1)
"""


def _await_workers(
    address: Address, env: dict[str, str], count: int, step: Callable[[], None]
) -> None:
    """Waits for every worker, since Ray scripts size themselves by what they find at the start."""
    container_set.run_beside([sys.executable, "-c", _AWAIT, str(address), str(count)], env, step)
