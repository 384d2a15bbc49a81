"""The public surface of gpuyard, as lines of text that each make one promise.

A later release keeps a promise if it has the same line, or one that goes on with more words. A
line with the word `requires` is kept by one that requires the same things or fewer.
"""

import subprocess
import sys

from tests.releases.surface import commands, declarations, live
from tests.support.harness import ROOT

REQUIRES = " requires:"


def describe(yard):
    """The surface of the gpuyard that is imported. The `yard` must have no daemon yet."""
    program = [sys.executable, "-m", "tests.releases.surface.python_api"]
    python = subprocess.run(program, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True)
    return {
        *python.stdout.splitlines(),
        *commands.describe(),
        *declarations.describe(),
        *live.describe(yard),
    }


def _implied(lines):
    """The shorter lines that these lines go on from."""
    split = [line.split(" ") for line in lines]
    return {" ".join(words[:count]) for words in split for count in range(1, len(words))}


def as_text(lines):
    return "".join(f"{line}\n" for line in sorted(lines - _implied(lines)))


def broken(promises, lines):
    """Those of an earlier release's lines that today's lines do not keep."""
    offered = lines | _implied(lines)
    parts = (line.partition(REQUIRES) for line in lines)
    required = {subject: set(names.split()) for subject, found, names in parts if found}

    def kept(promise):
        subject, found, names = promise.partition(REQUIRES)
        if found:
            return subject in required and required[subject] <= set(names.split())
        return promise in offered

    return [promise for promise in promises if not kept(promise)]
