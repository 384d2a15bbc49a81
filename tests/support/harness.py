"""A real cluster for one test: real daemons, on loopback, under a home of their own."""

import json
import os
import re
import signal
import subprocess
import sys
import textwrap
import time
import uuid
from contextlib import closing, suppress
from functools import partial
from http.client import HTTPConnection, HTTPSConnection
from pathlib import Path
from typing import NamedTuple

import psutil

from gpuyard.driver.client.client import Client
from gpuyard.wire import home
from gpuyard.wire.tokens import Token

ROOT = Path(__file__).parents[2]
GPUYARD = [sys.executable, "-P", "-m", "gpuyard"]
PATIENCE_S = 60
NO_ACCOUNTS = ["--conf", "gpuyard.worker.fallbackAccount=root"]
"""Where tests run as root: their users have no Unix accounts."""


def until(condition, what="a condition", timeout_s=PATIENCE_S):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def conf(settings):
    return [part for name, value in settings.items() for part in ("--conf", f"{name}={value}")]


class Reply(NamedTuple):
    status: int
    headers: object
    text: str


def http(url, client=None, body=None, tls=None, method=None, **headers):
    """With a body it is a POST. Redirects are not followed."""
    scheme, place, path = re.fullmatch(r"(\w+)://([^/]+)(.*)", url).groups()
    kind = HTTPConnection if scheme == "http" else partial(HTTPSConnection, context=tls)
    if client:
        headers["Authorization"] = f"Bearer {client.contact.token.reveal()}"
    if isinstance(body, dict):
        body, headers["Content-Type"] = json.dumps(body), "application/json"
    with closing(kind(place, timeout=PATIENCE_S)) as connection:
        connection.request(method or ("GET" if body is None else "POST"), path, body, headers)
        reply = connection.getresponse()
        return Reply(reply.status, reply.headers, reply.read().decode())


class Process(subprocess.Popen):
    """Its output goes to files, so that it never blocks and can be read while it runs."""

    def __init__(self, argv, stem, **options):
        self.out_path, self.err_path = Path(f"{stem}.out"), Path(f"{stem}.err")
        with open(self.out_path, "wb") as out, open(self.err_path, "wb") as err:
            options.setdefault("stdin", subprocess.DEVNULL)
            super().__init__(argv, stdout=out, stderr=err, start_new_session=True, **options)

    @property
    def out(self):
        return self.out_path.read_text(errors="replace")

    @property
    def err(self):
        return self.err_path.read_text(errors="replace")

    def says(self, text, timeout_s=PATIENCE_S):
        def said():
            ended = self.poll() is not None
            found = re.search(text, self.out + self.err)
            assert found or not ended, f"ended without {text!r}:\n{self.out}{self.err}"
            return found

        return until(said, repr(text), timeout_s)

    def ends(self, timeout_s=PATIENCE_S):
        code = self.wait(timeout_s)
        assert "gpuyard/cli" not in self.err, self.err  # no traceback of ours
        return code

    def crash(self):
        self.kill()
        self.wait()


class Yard:
    def __init__(self, folder, nvml_library):
        self.folder, self.home = folder, folder / "home"
        self._library, self._mark = nvml_library, uuid.uuid4().hex
        foreign = ("GPUYARD_", "SPARK_", "PYSPARK_", "CUDA_", "MASTER", "DEPLOY_MODE")
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(foreign)}
        self.env |= {"GPUYARD_HOME": str(self.home), "YARD_UNDER_TEST": self._mark}
        self.started, self.workers = [], {}
        self.master = self.client = None
        self.port = 0

    def spawn(self, argv, env=None, **options):
        argv = [arg if isinstance(arg, bytes) else str(arg) for arg in argv]
        options.setdefault("cwd", self.folder)
        env = {k: str(v) for k, v in (self.env | (env or {})).items() if v is not None}
        process = Process(argv, self.folder / f"process-{len(self.started)}", env=env, **options)
        self.started.append(process)
        return process

    def start(self, *args, via=(), python=sys.executable, **options):
        """`python` chooses the installation of gpuyard that runs the command."""
        return self.spawn([*via, python, *GPUYARD[1:], *args], **options)

    def cli(self, *args, code=0, **options):
        process = self.start(*args, **options)
        assert process.ends() == code, process.out + process.err
        return process

    def json(self, *args, **options):
        return json.loads(self.cli(*args, "--json", **options).out)

    def start_master(self, settings=None, host="127.0.0.1", flags=(), **options):
        """On the port of the one before, if any."""
        flags = [
            "--host",
            host,
            "--port",
            self.port,
            "--webui-port",
            0,
            *flags,
            *conf(settings or {}),
        ]
        self.master = self.start("master", *flags, **options)
        self.url, port = self.master.says(r"(gpuyard://\S+:(\d+)),").groups()
        self.port, self.web = int(port), self.master.says(r"status page at (\S+)")[1]
        if self.client is None:
            saved = home.load(self.home / home.LOCAL)
            self.contact = home.Contact(saved.addresses(), Token.parse(saved.token, "test"))
            self.client = Client(self.contact)
        return self.master

    def start_worker(self, name="w1", *flags, gpus=None, settings=None, ready=True, **options):
        """Unless told otherwise it has no GPU, even on a machine that does."""
        flags = ["--name", name, "--cores", 16, "--memory", "32g", *NO_ACCOUNTS, *flags]
        flags += conf(settings or {})
        if gpus is not None or not (settings or options.get("env")):
            flags += ["--simulate-gpus", gpus or 0]
        worker = self.workers[name] = self.start("worker", *flags, **options)
        if ready:
            worker.says(r"worker \S+ registered")
        return worker

    def machine(self, name, *extra_lines):
        """A simulated NVML machine. UUIDs are locked host-wide, so each copy gets its own."""
        text = (ROOT / "tests/support/fake_nvml/machines" / f"{name}.txt").read_text()
        salt = uuid.uuid4().hex[:12]
        path = self.folder / f"{name}-{salt}.txt"
        text = re.sub(r"(uuid=\S+-)[0-9a-f]{12}", rf"\g<1>{salt}", text)
        path.write_text("\n".join([text, *extra_lines, ""]))
        return Machine(path, {"LD_LIBRARY_PATH": self._library, "FAKE_NVML_MACHINE": path})

    def write(self, name, text, mode=0o644):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        path.chmod(mode)
        return path

    def gated(self, name="gate", then="exit 0"):
        """A command that says it is up, waits for `open_gate`, and goes on."""
        wait = f"while [ ! -e {self.folder}/{name} ]; do sleep 0.02; done"
        return ["sh", "-c", f"echo up; {wait}; {then}"]

    def open_gate(self, name="gate"):
        (self.folder / name).touch()

    def running(self, command, **options):
        app = self.client.run(command, cwd=self.folder, env=self.mark, **options)
        until(lambda: app.status().state == "RUNNING" and app.logs(), f"{app} to print")
        return app

    @property
    def mark(self):
        return {"YARD_UNDER_TEST": self._mark}

    def processes(self):
        """Everything alive that this cluster started, found by a variable that it inherited."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("YARD_UNDER_TEST") == self._mark and alive(process.pid):
                    found.append(process)
        return [process for process in found if process.pid != os.getpid()]

    def command_lines(self):
        lines = {}
        for process in self.processes():
            with suppress(psutil.Error):
                lines[process.pid] = " ".join(process.cmdline())
        return lines

    def job_processes(self):
        ours = re.compile(r"-m gpuyard(\.worker\.(keeper|nvml)|\.master\.web| master| worker)")
        return [line for line in self.command_lines().values() if line and not ours.search(line)]

    def assert_all_free(self):
        for worker in self.client.workers():
            assert worker.cores_free == worker.cores
            assert worker.memory_free_mib == worker.memory_mib
            assert worker.resources_free == worker.resources
        assert all(gpu.free == 1 and not gpu.apps for gpu in self.client.gpus())
        assert self.job_processes() == []

    def close(self):
        if self.client:
            self.client.close()

        def all_dead():
            left = self.processes()
            for process in left:
                with suppress(psutil.Error):
                    process.send_signal(signal.SIGKILL)
            return not left

        until(all_dead, "the test's processes to die")
        for process in self.started:
            process.crash()
            if process.stdin:
                process.stdin.close()
        for process in self.started:
            if {"master", "worker"} & set(process.args[:12]):
                assert "Traceback" not in process.err, process.err
        for log in self.folder.glob("**/keepers/errors.log"):
            assert log.read_text() == ""


class Machine:
    def __init__(self, path, env):
        self.path, self.env = path, env
        self.uuids = re.findall(r"uuid=(\S+)", path.read_text())

    def add(self, line):
        with open(self.path, "a") as file:
            file.write(line + "\n")
