"""The releases that are pinned, each in a folder of its own beside this file."""

import json
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent


class Release(NamedTuple):
    folder: Path

    @property
    def name(self):
        return self.folder.name

    @property
    def commit(self):
        return (self.folder / "commit").read_text().strip()

    def json(self, name):
        return json.loads((self.folder / name).read_text())

    def reading(self, name):
        """What this release's own code read from its files; see `reading.py`."""
        return self.json(f"readings/{name}.json")


FIRST = Release(HERE / "v0_1_0")
RELEASES = [Release(path.parent) for path in sorted(HERE.glob("v*/commit"))]
