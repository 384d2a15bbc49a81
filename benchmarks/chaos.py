"""`python -m benchmarks.chaos`: real daemons in network namespaces, through kills and partitions.

The jobs are the witnesses: each appends its own GPU, start and end to a file. It needs root.
"""

import itertools
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from pathlib import Path

import psutil

import gpuyard
from benchmarks.system import BIN, isolate, wait_for

JOBS, FAULTS, WORKERS, GPUS = 2000, 120, 4, 4
JOB = """
job=$0 log=$3 where="$GPUYARD_CONTAINER_ID $GPUYARD_WORKER $CUDA_VISIBLE_DEVICES"
note() { echo "$1 $job $where $EPOCHREALTIME" >> "$log"; }
note start; (setsid sleep 1234 &); sleep $1; note end; exit $2
"""


def ip(line: str) -> None:
    subprocess.run(["ip", *line.split()], check=True)


class Yard:
    """The master is in this namespace, and each worker in one of its own."""

    def __init__(self, folder: Path) -> None:
        self._log = open(folder / "daemons.log", "w")  # noqa: SIM115
        self._commands = {
            "master": [BIN / "gpuyard", "master", "--conf", "spark.worker.timeout=4s"]
        }
        subprocess.run(["mount", "-t", "tmpfs", "none", "/run"], check=True)  # this namespace's own
        for n in range(WORKERS):
            ip(f"netns add w{n}")
            ip(f"link add w{n} type veth peer name eth0 netns w{n}")
            ip(f"address add 10.77.{n}.1/24 dev w{n}")
            ip(f"link set w{n} up")
            ip(f"-n w{n} address add 10.77.{n}.2/24 dev eth0")
            ip(f"-n w{n} link set eth0 up")
            worker = [BIN / "gpuyard", "worker", f"10.77.{n}.1", f"--name=w{n}", "--cores=8"]
            self._commands[f"w{n}"] = [
                "ip",
                "netns",
                "exec",
                f"w{n}",
                *worker,
                f"--simulate-gpus={GPUS}",
            ]
        self.daemons = {name: self._start(name) for name in self._commands}
        self._busy = {name: threading.Lock() for name in self._commands}

    def _start(self, name: str) -> subprocess.Popen[bytes]:
        return subprocess.Popen(self._commands[name], stdout=self._log, stderr=self._log)

    def harm(self, name: str, kill: bool, seconds: float) -> threading.Thread | None:
        def run() -> None:
            if kill:
                assert self.daemons[name].poll() is None, f"{name} had ended by itself"
                self.daemons[name].kill()
                self.daemons[name].wait()
                time.sleep(seconds)
                self.daemons[name] = self._start(name)
            else:
                ip(f"link set {name} down")
                time.sleep(seconds)
                ip(f"link set {name} up")
            self._busy[name].release()

        if not self._busy[name].acquire(blocking=False):
            return None
        (thread := threading.Thread(target=run)).start()
        return thread


def _witnessed(log: Path) -> tuple[Counter[int], Counter[int], int]:
    """Starts and ends by job, and how often two used one GPU at once."""
    counts: dict[str, Counter[int]] = {"start": Counter(), "end": Counter()}
    times: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for event, job, container, worker, gpus, at in map(str.split, log.read_text().splitlines()):
        counts[event][int(job)] += 1
        for gpu in gpus.split(","):
            times[worker, gpu][container].append(float(at))
    spans = (sorted((min(each), max(each)) for each in used.values()) for used in times.values())
    overlaps = sum(b[0] < a[1] for used in spans for a, b in itertools.pairwise(used))
    return counts["start"], counts["end"], overlaps


def main(folder: Path) -> bool:
    os.environ["GPUYARD_HOME"] = str(folder)
    yard, rng, log, began = Yard(folder), random.Random(0), folder / "jobs.log", time.monotonic()
    wait_for((folder / "local.json").exists)
    client, codes = gpuyard.connect(), [rng.choice([0, 0, 0, 3]) for _ in range(JOBS)]
    wait_for(lambda: len(client.workers()) == WORKERS)
    apps, faults, threads = [], Counter[str](), []

    def submit() -> None:
        """At the pace of the faults, so that some always wait and some are being submitted."""
        own = random.Random(1)
        for number, code in enumerate(codes):
            wait_for(lambda: faults.total() >= (number / JOBS - 0.05) * FAULTS)  # noqa: B023
            command = ["bash", "-c", JOB, number, own.choice([0, 0.1, 0.3, 1.5]), code, log]
            apps.append(
                client.run(
                    command, gpus=own.choice([1, 1, 1, 2]), retries=int(not code and number % 2)
                )
            )

    (submitter := threading.Thread(target=submit)).start()
    while submitter.is_alive() or faults.total() < FAULTS:
        name = rng.choice(list(yard.daemons))
        kill = name == "master" or rng.random() < 0.6
        if thread := yard.harm(name, kill, rng.choice([0, 0, 0.5, 1, 6 * (name != "master")])):
            threads.append(thread)
            faults[
                "master kills" if name == "master" else "worker kills" if kill else "partitions"
            ] += 1
        time.sleep(rng.uniform(0.5, 1.5))
    for thread in threads:
        thread.join()

    ended = [app.wait(600).exit_code for app in apps]
    starts, ends, overlaps = _witnessed(log)
    processes = psutil.Process(1).children(recursive=True)
    findings = {
        "lost": sum(not ends[number] for number in range(JOBS)),
        "run twice": sum(count > 1 for count in starts.values()),
        "with a wrong exit code": sum(a != b for a, b in zip(ended, codes, strict=True)),
        "GPU overlaps": overlaps,
        "processes left": sum(p.name() == "sleep" and p.status() != "zombie" for p in processes),
        "GPUs not free": sum(gpu.free != 1 for gpu in client.gpus()),
    }
    dead = (folder / "daemons.log").read_text().count(" is dead")
    print(f"{JOBS:,} jobs in {time.monotonic() - began:.0f} s, through {dict(faults)}")
    print(f"workers were declared dead {dead} times;", findings)
    return any(findings.values())


if __name__ == "__main__":
    isolate("benchmarks.chaos")
    with tempfile.TemporaryDirectory(dir="/var/tmp", ignore_cleanup_errors=True) as scratch:
        sys.exit(main(Path(scratch)))
