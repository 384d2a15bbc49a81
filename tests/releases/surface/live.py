"""What only a running cluster shows: JSON fields, metrics, and what a job is given."""

import json
import re

from click.testing import CliRunner

from tests.releases import internals
from tests.support.harness import http, until

FROM_THE_WORKER = re.compile(
    r"PATH|HOME|USER|LOGNAME|SHELL|LANG|LC_\w+|TZ|TMPDIR|XDG_RUNTIME_DIR|LD_LIBRARY_PATH"
)
"""A job sees these only if its worker has them, which depends on the machine."""
KEYED_BY_DATA = ("obstacles", "labels", "nvlinks", "skipped")
PLACEHOLDERS = ("gpus", "local_gpus", "resources_file", "port", "rank", "index")
KINDS = {dict: "an object", list: "a list", str: "text", bool: "true or false"}


def describe(yard):
    yard.start_master()
    yard.start_worker(gpus=4)
    service = yard.client.start_service("model", yard.gated(), gpus=1)
    yield from _given_to_jobs(yard)
    service.wait(60)
    yield from _json_fields(yard)
    yield from _http(yard)


def _given_to_jobs(yard):
    client, files = yard.client, [yard.write("shipped.txt", "text")]
    driver = yard.write("driver", "#!/bin/sh\nexec env\n", mode=0o755)
    replica = ["sh", "-c", "env; echo DONE; exec sleep 600"]
    service = client.start_service("env", replica, clean_env=True)
    placeholders = client.run(["echo", *("{{" + name + "}}" for name in PLACEHOLDERS)], gpus=1)
    apps = {
        "job": client.run(["env", "PORT={{port}}"], gpus=1, files=files, clean_env=True),
        "element": client.run(["env"], array="0", clean_env=True),
        "rank": client.run(["env"], nodes=1, clean_env=True),
        "driver": client.submit(driver, conf={"gpuyard.app.cleanEnv": True}),
    }
    for app in (placeholders, *apps.values()):
        assert app.wait(60).state == "FINISHED", app.view.reason
    apps["replica"] = client.app(service.id)
    until(lambda: "DONE" in apps["replica"].logs())
    for kind, app in apps.items():
        for name in re.findall(r"(?m)^(\w+)=", app.logs()):
            if not FROM_THE_WORKER.fullmatch(name) and name not in ("PORT", "SHLVL", "_"):
                yield f"container {kind} sees ${name}"
    for name, word in zip(PLACEHOLDERS, placeholders.logs().split(), strict=True):
        if "{{" not in word:
            yield "container job has {{" + name + "}} filled in"
    service.stop()
    apps["replica"].wait(60)


def _json_fields(yard):
    client = yard.client
    ended = client.run(["echo", "hello"], gpus=1, array="0")
    ended.wait(60)
    running = yard.running(yard.gated(), gpus=3)
    waiting = client.run(["true"], gpus=4)
    nodes = yard.write("nodes.csv", "cpu_milli,memory_mib,gpu,model\n8000,8000,2,A100\n")
    pods = yard.write("pods.csv", "cpu_milli,memory_mib,num_gpu,gpu_milli\n1000,100,1,1000\n")
    jobs = yard.write("jobs.csv", "submit_s,gpus,duration_s\n0,1,10\n")
    for command, *arguments in [
        ("status", ended.id),
        ("status", running.id),
        ("apps", "--all"),
        ("logs", ended.id),
        ("wait", ended.id),
        ("why", waiting.id),
        ("kill", waiting.id),
        *[(name,) for name in ("workers", "gpus", "queues", "usage", "audit", "doctor")],
        ("service list",),
        ("service status", "model"),
        ("service resize", "model", 1),
        ("service start", "other", "--replicas", 0, "--", "true"),
        ("service update", "other", "--detach"),
        ("service stop", "other"),
        ("token create", "--user", "ana"),
        ("token list",),
        ("token revoke", "ana"),
        ("drain", "w1"),
        ("resume", "w1"),
        ("simulate packing", "--nodes", nodes, "--pods", pods),
        ("simulate queueing", jobs, "--nodes", 1),
    ]:
        # In this process, which saves starting Python for each.
        words = [*command.split(), "--json", *map(str, arguments)]
        result = CliRunner().invoke(internals.command_line(), words, catch_exceptions=False)
        assert result.stdout, result.stderr
        typed = command != "doctor"  # which of its fields are null depends on the machine
        yield from _fields(f"json {command}: ", json.loads(result.stdout), typed)


def _fields(path, value, typed):
    if not path.endswith(" "):
        known = typed and value is not None
        yield path + f" is {KINDS.get(type(value), 'a number')}" * known
    if isinstance(value, list):
        for item in value:
            yield from _fields(f"{path}[]", item, typed)
    elif isinstance(value, dict) and not path.endswith(KEYED_BY_DATA):
        for name, item in value.items():
            yield from _fields(f"{path}.{name}", item, typed)


def _http(yard):
    if http(f"{yard.web}/healthz").status == 200:
        yield "http GET /healthz"
    text = http(f"{yard.web}/metrics", yard.client).text
    for name, kind in re.findall(r"(?m)^# TYPE (\w+) (\w+)", text):
        yield f"metric {name} is a {kind}"
    for name, labels in re.findall(r"(?m)^(\w+)\{(.*)\}", text):
        yield from (
            f"metric {name} has the label {each}" for each in re.findall(r'(\w+)="', labels)
        )
