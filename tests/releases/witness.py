"""Notes which release of gpuyard each process imports.

`installation.py` copies this file into each virtual environment that it makes, and has Python call
`watch` at every start. A process's command line cannot tell its release, because an upgrade in
place changes the files behind the same path.
"""

import os
import sys
from importlib.machinery import PathFinder

LABEL_FILE = "RELEASE"


class _Witness:
    """An import hook that only looks, and leaves the importing to Python."""

    def __init__(self, notes):
        self._notes = notes

    def find_spec(self, name, path=None, target=None):
        if name == "gpuyard" and (spec := PathFinder.find_spec(name)) and spec.origin:
            label_path = os.path.join(os.path.dirname(spec.origin), LABEL_FILE)
            label = spec.origin
            if os.path.exists(label_path):
                with open(label_path) as file:
                    label = file.read()
            with open(os.path.join(self._notes, str(os.getpid())), "w") as file:
                file.write(label)


def watch(notes):
    sys.meta_path.insert(0, _Witness(notes))
