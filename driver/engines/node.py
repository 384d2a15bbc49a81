"""Runs one of an engine's daemons with a scratch folder, which is removed afterwards.

`node.py MODULE ARG...` runs MODULE under this interpreter; `spark-class` means Spark's launcher.
`{scratch}` in an argument or a variable is replaced by the folder's path. A variable named
`GPUYARD_FILE_name` becomes a file in the folder, which keeps secrets off command lines.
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
STOP_GRACE_S = 2


def spark_home() -> Path:
    found = find_spec("pyspark")
    if not (found and found.origin):
        sys.exit(f"gpuyard: {sys.executable} has no pyspark")
    return Path(found.origin).parent


def _kill_the_rest(*_: object) -> None:
    if tag := processes.tag_of(os.getpid()):
        processes.signal_all(processes.tagged(tag), signal.SIGKILL)


def main(module: str, *arguments: str) -> int:
    signal.signal(signal.SIGTERM, lambda *_: signal.alarm(STOP_GRACE_S))  # The daemon gets it too.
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
        _kill_the_rest()  # Leftover processes could write to the folder after its removal.
    return processes.exit_code(code)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
