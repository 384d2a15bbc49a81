"""Measures what a cached environment adds to a launch: `python -m benchmarks.environments`.

Each figure is the time from `Client.run` until the client knows that the job has ended.
"""

import shutil
import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path

from tests.support.harness import Yard
from tests.worker.environments import packages


def medians_ms(yard, cases, runs):
    """The cases take turns, so that a change in the machine's load affects all of them alike."""
    times = {name: [] for name in cases}
    for _ in range(runs + 1):
        for name, options in cases.items():
            began = time.perf_counter()
            view = yard.client.run(["true"], cwd=yard.folder, env=yard.mark, **options).wait()
            assert view.state == "FINISHED", view.reason
            times[name].append(1000 * (time.perf_counter() - began))
    return {name: statistics.median(taken[1:]) for name, taken in times.items()}


def measure(runtime, runs):
    with tempfile.TemporaryDirectory() as name, closing(Yard(Path(name), None)) as yard:
        yard.start_master()
        yard.start_worker(gpus=0, settings={"gpuyard.worker.imageRuntime": runtime})
        if runtime == "none":
            wheel = packages.wheel(yard.folder, "alpha")
            label = "--requirements"
            options = {"requirements": yard.write("requirements.txt", f"--no-index\n{wheel}")}
        else:
            label = f"--image, {runtime}"
            options = {"image": f"docker-archive:{packages.image(yard.folder / 'image.tar')}"}
        plain, cached = medians_ms(yard, {"plain": {}, "cached": options}, runs).values()
        print(
            f"{label}: {cached:.1f} ms against {plain:.1f} ms, so it adds {cached - plain:.1f} ms"
        )


if __name__ == "__main__":
    measure("none", runs=200)
    for installed in filter(shutil.which, ("apptainer", "podman")):
        measure(installed, runs=10)
