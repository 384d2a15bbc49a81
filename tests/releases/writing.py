"""Fills a release's folder. `pin.py` runs this under that release's own code."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

from tests.releases import reading, samples, scenario, surface
from tests.support.harness import Yard
from tests.support.postgres import Postgres


@contextmanager
def new_yard(name):
    (folder := Path.home() / name).mkdir()
    with closing(Yard(folder, None)) as yard:
        os.environ.update(yard.env)
        os.chdir(folder)
        yield yard


def write_json(path, lists):
    """Each item takes one line, which keeps the file both small and readable."""
    parts = (
        f"{json.dumps(name)}: [\n" + ",\n".join(map(compact, items)) + "\n]"
        for name, items in lists.items()
    )
    path.parent.mkdir(exist_ok=True)
    path.write_text("{\n" + ",\n".join(parts) + "\n}\n")


def compact(value):
    return json.dumps(value, separators=(",", ":"))


def write_files(target, yard):
    tokens = scenario.play(yard)
    (target / "tokens.json").write_text(json.dumps(tokens, indent=2) + "\n")
    shutil.copy(yard.home / "local.json", target)
    shutil.copy(yard.folder / "ana/login.json", target)
    shutil.copytree(yard.home / f"master@{reading.HOST}", target / "state")
    # The keepers' folder holds sockets. `origin.json` describes this machine's hardware, and would
    # make each copy of the folder a new worker.
    left_out = shutil.ignore_patterns("keepers", "origin.json", "__pycache__")
    shutil.copytree(yard.home / "workers", target / "workers", ignore=left_out)


def write_dump(target, yard, postgres):
    """The cluster moves to PostgreSQL, where a master leads for a moment and is stopped."""
    url = postgres.database()
    yard.cli("backup", "--move", "--state", reading.copy_state(target, yard.folder), url)
    yard.start_master(scenario.QUEUES, flags=["--state", url])
    yard.client.create_token("cy")
    yard.master.terminate()
    assert yard.master.ends() == 0
    command = ["pg_dump", "--inserts", "--no-owner", url]
    dump = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    # Comments name this machine's PostgreSQL, and only psql understands backslash commands.
    lines = [line for line in dump.splitlines() if line and not line.startswith(("--", "\\"))]
    (target / "postgres.sql").write_text("\n".join(lines) + "\n")


def write_readings(target, postgres):
    with tempfile.TemporaryDirectory() as scratch:
        for name, found in {
            "sqlite": reading.read_store(reading.copy_state(target, Path(scratch))),
            "postgres": reading.read_store(reading.restore_dump(target, postgres)),
            "workers": reading.read_workers(reading.copy_workers(target, Path(scratch))),
            "credentials": reading.read_credentials(target),
        }.items():
            write_json(target / f"readings/{name}.json", found)


def main(target):
    (target / "samples.jsonl").write_text("".join(f"{compact(s)}\n" for s in samples.samples()))
    with new_yard("cluster") as yard:
        write_files(target, yard)
    with closing(Postgres()) as postgres:
        with new_yard("moved") as yard:
            write_dump(target, yard, postgres)
        write_readings(target, postgres)
    with new_yard("surface") as yard:
        (target / "surface.txt").write_text(surface.as_text(surface.describe(yard)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
