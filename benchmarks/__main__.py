"""`python -m benchmarks [MEASURE...]` prints medians, and the ratio of gpuyard to the best peer.

It runs in network and process namespaces of its own, so that no peer can reach anything but
loopback, and nothing outlives it.
"""

import compileall
import statistics
import sys
import tempfile
from pathlib import Path

import gpuyard
from benchmarks.system import isolate
from benchmarks.systems import SYSTEMS, Floor, Gpuyard

MEASURES = {
    "cold": "Cold start to first job done, s",
    "cli": "Command line to the job's first line, ms",
    "api": "API to the job's first line, ms",
    "handover": "GPU hand-over between jobs, ms",
    "jobs": "Separate 1-GPU jobs a second",
    "tasks": "Function tasks a second, by `submit`",
    "map": "Function tasks a second, by `map`",
    "round_trip": "Task round trip, ms",
    "memory": "Idle memory (PSS), MiB",
    "idle_cpu": "Idle CPU, % of a core",
}
MORE_IS_BETTER = {"jobs", "tasks", "map"}


def row(measure: str) -> str:
    medians = {}
    for kind in SYSTEMS:
        if measure in kind.measures:
            with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:  # a disk, not memory
                system = kind(Path(folder))
                try:
                    medians[kind] = statistics.median(getattr(system, measure)())
                finally:
                    system.stop()
    peers = [value for kind, value in medians.items() if kind not in (Gpuyard, Floor)]
    best = max(peers) if measure in MORE_IS_BETTER else min(peers)
    cells = [f"{float(f'{medians[kind]:.3g}'):,g}" if kind in medians else "" for kind in SYSTEMS]
    return f"| {MEASURES[measure]} | {' | '.join(cells)} | {medians[Gpuyard] / best:.2f} |"


def main() -> None:
    if unknown := set(sys.argv[1:]) - MEASURES.keys():
        sys.exit(f"no such measure: {', '.join(unknown)}; choose from {', '.join(MEASURES)}")
    isolate("benchmarks")
    # pip compiled the peers when it installed them. An editable install gets the same start.
    for part in Path(gpuyard.__file__).parent.glob("*/"):
        compileall.compile_dir(part, quiet=1)
    compileall.compile_file(gpuyard.__file__, quiet=1)
    print("| |", " | ".join(kind.name for kind in SYSTEMS), "| gpuyard ÷ best peer |")
    print("|---" * (len(SYSTEMS) + 2) + "|")
    for measure in sys.argv[1:] or MEASURES:
        print(row(measure), flush=True)


main()
