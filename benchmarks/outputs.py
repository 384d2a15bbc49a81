"""`python -m benchmarks.outputs`: moving an output folder, beside rsync over ssh on loopback.

It needs root, rsync and sshd. Each figure is the median of three runs, with the worst in brackets.
"""

import os
import shutil
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

import gpuyard
from benchmarks.scale import say
from benchmarks.system import BIN, isolate, timed, wait_for
from benchmarks.systems import Gpuyard
from gpuyard.wire.messages import outputs

RUNS = 3


def one_large(folder: Path) -> None:
    with open(folder / "model", "wb") as file:
        for _ in range(2048):
            file.write(os.urandom(1 << 20))


def many_small(folder: Path) -> None:
    for number in range(20_000):
        (path := folder / f"{number // 200}/{number}.json").parent.mkdir(exist_ok=True)
        path.write_bytes(os.urandom(4096))


def start_sshd(system: Gpuyard) -> str:
    """Returns the ssh command that reaches it."""
    key = system.folder / "key"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    os.makedirs("/run/sshd", exist_ok=True)
    options = [f"AuthorizedKeysFile={key}.pub", "StrictModes=no", "ListenAddress=127.0.0.1:2222"]
    flags = [f"-o{option}" for option in [*options, "PidFile=none"]]
    log = system.spawn("/usr/sbin/sshd", "-De", "-f", os.devnull, "-h", key, *flags)
    wait_for(lambda: "listening" in log.read_text())
    return f"ssh -q -p 2222 -i {key} -oStrictHostKeyChecking=no -oUserKnownHostsFile=/dev/null"


@contextmanager
def peaks(daemons: dict[str, psutil.Process], found: dict[str, int]) -> Iterator[None]:
    """Notes the highest resident memory of each daemon, and of the worker's copying process."""
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.1):
            with suppress(psutil.Error):
                children = daemons["worker"].children()
                copying = [
                    child for child in children if "gpuyard.worker.outputs" in child.cmdline()
                ]
                for name, process in [*daemons.items(), *(("copier", each) for each in copying)]:
                    found[name] = max(found.get(name, 0), process.memory_info().rss >> 20)

    (thread := threading.Thread(target=watch)).start()
    yield
    done.set()
    thread.join()


def measure(system: Gpuyard, ssh: str, what: str, make: Callable[[Path], None]) -> None:
    source, target, client = system.folder / "source", system.folder / "target", gpuyard.connect()
    daemons = {"master": system.children[0], "worker": system.children[1]}
    processes = {name: psutil.Process(daemon.pid) for name, daemon in daemons.items()}
    before = {name: process.memory_info().rss >> 20 for name, process in processes.items()}
    times: dict[str, list[float]] = {"rsync": [], "send": [], "get": []}
    memory: dict[str, int] = {}

    def run(name: str, *argv: object) -> None:
        os.sync()
        words = list(map(str, argv))
        times[name].append(timed(lambda: subprocess.run(words, check=True, capture_output=True)))
        shutil.rmtree(target)

    def is_sent(app_id: int) -> bool:
        time.sleep(0.02)
        return any(p.final for p in client.call(outputs.ListOutputs(app_id), outputs.Outputs).parts)

    for _ in range(RUNS):
        source.mkdir()
        make(source)
        run("rsync", "rsync", "-a", "-e", ssh, f"127.0.0.1:{source}/", target)
        with peaks(processes, memory):
            job = client.run(["mv", "-T", source, "{{output}}"]).wait()
            times["send"].append(timed(lambda: wait_for(lambda: is_sent(job.id))))  # noqa: B023
            wait_for(lambda: not list(system.folder.glob("*-home/workers/*/*/unsent/*")))
            run("get", BIN / "gpuyard", "get", job.id, "--to", target)
        client.discard(job.id)
    peer = statistics.median(times["rsync"])
    for name, taken in times.items():
        median = statistics.median(taken)
        say(f"{what}: {name}, s", f"{median:.2f} ({max(taken):.2f}); {median / peer:.2f} of rsync")
    say(f"{what}: memory, MiB", f"before {before}; at most {memory}")


if __name__ == "__main__":
    isolate("benchmarks.outputs")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        system = Gpuyard(Path(folder))
        try:
            system.warm_up()
            ssh = start_sshd(system)
            measure(system, ssh, "One file of 2 GiB", one_large)
            measure(system, ssh, "20,000 files of 4 KiB", many_small)
        finally:
            system.stop()
