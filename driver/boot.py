"""Starts a driver or an executor: `PYTHON boot.py ROLE --addresses gpu=2,3 ... -- ARGS`.

This file is run by path, under an interpreter that the user chose, which may be old or lack
gpuyard. It therefore needs only the standard library, and checks the version before importing more.
"""

import argparse
import errno
import os
import runpy
import sys
import types
from typing import List, NoReturn  # noqa: UP035  (this file must load on Python 3.6)

PR_SET_PDEATHSIG, SIGKILL = 1, 9


def complain(path: str, problem: str) -> NoReturn:
    """Reports that this worker is unsuitable and exits. The master tries another, or gives up."""
    with open(path, "w") as file:
        file.write(problem)
    print("gpuyard: " + problem, file=sys.stderr)
    sys.exit(125)


def run_executable(app: str, argv: List[str]) -> NoReturn:  # noqa: UP006
    """Runs `app` as a shell would: under sh if it has no #! line. A failure exits 126 or 127."""
    try:
        os.execv(app, argv)
    except OSError as error:
        if error.errno == errno.ENOEXEC:
            os.execv("/bin/sh", ["sh", app, *argv[1:]])
        missing = error.errno == errno.ENOENT
        why = "its #! line names a missing interpreter, or ends in CRLF" if missing else None
        print(f"gpuyard: cannot run {argv[0]}: {why or error.strerror}", file=sys.stderr)
        sys.exit(127 if missing else 126)


def run_driver(argv: List[str]) -> None:  # noqa: UP006
    """Runs the application in this process, whose command line shows the devices that it holds."""
    if argv[0] == "-m":  # an engine; see engines/
        sys.argv = argv[1:]
        runpy.run_module(argv[1], run_name="__main__")
        return
    app = os.path.abspath(argv[0])
    if not app.endswith(".py") and os.access(app, os.X_OK):
        run_executable(app, argv)
    sys.argv = argv
    sys.path.insert(0, os.path.dirname(os.path.realpath(app)))
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__ = app
    try:
        with open(app, "rb") as file:
            code = compile(file.read(), app, "exec")
        exec(code, module.__dict__)
    except Exception as error:
        trace = error.__traceback__ and error.__traceback__.tb_next  # without this frame
        sys.last_value = error.with_traceback(trace)
        sys.excepthook(type(error), error, trace)
        sys.exit(1)


def run_executor(options: argparse.Namespace, argv: List[str]) -> None:  # noqa: UP006
    parser = argparse.ArgumentParser()
    for flag in ("--driver-url", "--python"):
        parser.add_argument(flag, required=True)
    driver, _ = parser.parse_known_args(argv)  # The driver may belong to another release.
    here = "{} on worker {}".format(sys.executable, os.environ.get("GPUYARD_WORKER"))
    python = "{}.{}".format(*sys.version_info)
    if python != driver.python:
        complain(
            options.complaintFile,
            f"the driver runs Python {driver.python}, but {here} is Python {python}, and functions "
            "cannot travel between versions. Set spark.pyspark.python to one that matches",
        )
    try:
        from gpuyard.driver import executor
    except ImportError as error:
        complain(
            options.complaintFile,
            f"executors need gpuyard, which {here} lacks ({error}). "
            "Install it there, or set spark.pyspark.python to an environment that has it",
        )
    complain(options.complaintFile, executor.main(driver.driver_url, options.cores))


def main() -> None:
    if sys.path and sys.path[0] == os.path.dirname(os.path.realpath(__file__)):
        del sys.path[0]  # gpuyard's own modules must not shadow the user's
    parser = argparse.ArgumentParser()
    parser.add_argument("role", choices=["driver", "executor"])
    parser.add_argument("--addresses", action="append")
    for flag in ("--resourcesFile", "--cores", "--complaintFile"):
        parser.add_argument(flag, required=True)
    split = sys.argv.index("--")
    options, argv = parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :]
    if options.role == "executor":
        run_executor(options, argv)
        return
    if sys.platform == "linux":  # Die with `submit`, because its exit frees the driver's devices.
        import ctypes

        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, SIGKILL, 0, 0, 0)
    run_driver(argv)


if __name__ == "__main__":
    _keep = sys.modules["__main__"]  # Keeps this module alive once the application replaces it.
    main()
