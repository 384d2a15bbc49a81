"""Runs one of an engine's daemons with a scratch folder that goes when it does.

`node.py MODULE ARG...` runs that module under this interpreter. `{scratch}` in an argument or a
variable is the folder, and a variable `GPUYARD_FILE_name` becomes a file in it, which keeps secrets
off command lines. The module `spark-class` is Spark's own launcher.
"""

import os
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from ..host import processes
from ..host.scratch import scratch_folder

FILE_PREFIX = "GPUYARD_FILE_"
LAST_WORDS_S = 2


def spark_home() -> Path:
    found = find_spec("pyspark")
    if not (found and found.origin):
        sys.exit(f"gpuyard: {sys.executable} has no pyspark")
    return Path(found.origin).parent


def _kill_the_rest(*_: object) -> None:
    if tag := processes.tag_of(os.getpid()):
        processes.signal_all(processes.tagged(tag), signal.SIGKILL)


def main(module: str, *arguments: str) -> int:
    signal.signal(signal.SIGTERM, lambda *_: signal.alarm(LAST_WORDS_S))  # the daemon has it too
    signal.signal(signal.SIGALRM, _kill_the_rest)
    with scratch_folder() as folder:
        env = {name: value.replace("{scratch}", str(folder)) for name, value in os.environ.items()}
        for name in [name for name in env if name.startswith(FILE_PREFIX)]:
            (folder / name.removeprefix(FILE_PREFIX)).write_bytes(os.fsencode(env.pop(name)))
        command = [sys.executable, "-m", module]
        if module == "spark-class":
            command, env["SPARK_HOME"] = [str(spark_home() / "bin/spark-class")], str(spark_home())
            env["PATH"] = f"{os.path.dirname(sys.executable)}:{env.get('PATH', os.defpath)}"
        words = [word.replace("{scratch}", str(folder)) for word in arguments]
        code = subprocess.call([*command, *words], env=env)
        _kill_the_rest()  # or they would write to the folder again
    return processes.exit_code(code)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
