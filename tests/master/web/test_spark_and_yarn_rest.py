"""Spark's and YARN's interfaces. Their real clients are in tests/driver/engines."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.busy_cluster import user
from tests.support.harness import http, until

STOCK = {"gpuyard.web.stockClientsActAs": "airflow"}


def start(yard, settings=None):
    yard.start_master(settings, flags=["--rest-port", 0])
    yard.start_worker(gpus=4)
    return yard.master.says(r"REST at (\S+)")[1]


def request(script, **fields):
    return {
        "action": "CreateSubmissionRequest",
        "clientSparkVersion": "4.0.0",
        "appResource": f"file:{script}",
        "mainClass": "org.apache.spark.deploy.SparkSubmit",
        "sparkProperties": {"spark.driver.resource.gpu.amount": "1", "spark.a.secret": "hunter2"},
    } | fields


def create(rest, script, **fields):
    reply = json.loads(http(f"{rest}/v1/submissions/create", None, request(script, **fields)).text)
    assert reply["success"], reply
    return reply["submissionId"]


def test_sparks_rest_api_in_sparks_layout(bare):
    rest = start(bare, STOCK)
    script = bare.write(
        "job.py", "import os, sys, time; print(sys.argv[1:], os.environ['A']); time.sleep(999)"
    )
    made = create(rest, script, appArgs=[str(script), "x y"], environmentVariables={"A": "1"})
    assert re.fullmatch(r"driver-\d{14}-0001", made)
    until(lambda: bare.client.app(made).logs() == "['x y'] 1\n")
    assert http(f"{rest}/v1/submissions/status/{made}").text.splitlines() == [
        "{",
        '  "action" : "SubmissionStatusResponse",',
        '  "driverState" : "RUNNING",',
        '  "serverSparkVersion" : "4.0.0",',
        f'  "submissionId" : "{made}",',
        '  "success" : true,',
        '  "workerHostPort" : "w1:0",',
        '  "workerId" : "w1"',
        "}",
    ]
    whole = json.loads(text := http(f"{bare.web}/json/").text)
    assert "hunter2" not in text and (whole["aliveworkers"], whole["coresused"]) == (1, 1)
    assert whole["resourcesused"] == [{"gpu": {"name": "gpu", "addresses": ["0"]}}]
    assert (whole["activedrivers"][0]["id"], whole["activeapps"][0]["user"]) == (made, "airflow")
    assert json.loads(http(f"{bare.web}/json/cores").text) == {"cores": 16}
    assert json.loads(http(f"{bare.web}/json/clusterutilization").text)["coresutilization"] == 6

    def call(path, body=None):
        reply = http(f"{rest}/{path}", None, body)
        return reply.status, json.loads(reply.text).get("success")

    assert [call(f"v1/submissions/kill/{made}", {}), call("v1/submissions/readyz")] == [
        (200, True)
    ] * 2
    assert bare.client.app(made).wait().state == "KILLED"
    too_big = request(script, sparkProperties={"spark.driver.cores": "99"})
    for path, body, answer in (
        (f"v1/submissions/kill/{made}", {}, (200, False)),
        ("v1/submissions/status/driver-1-9", None, (200, False)),
        ("v1/submissions/status/nonsense", None, (200, False)),
        ("v1/submissions/create", too_big, (200, False)),
        ("v1/submissions/create", b"{", (400, None)),
        (
            "v1/submissions/create",
            request(script, sparkProperties={"spark.driver.cores": "x"}),
            (400, None),
        ),
        ("v1/submissions/create", {"action": "CreateSubmissionRequest"}, (400, None)),
        ("v1/submissions/status/", None, (400, None)),
        ("v2/submissions/create", {}, (468, None)),
    ):
        assert call(path, body) == answer, path
    others, mine = bare.running(bare.gated()), create(rest, script, environmentVariables={"A": "1"})
    assert call("v1/submissions/killall", {}) == (200, True)
    assert (bare.client.app(mine).wait().state, others.status().state) == ("KILLED", "RUNNING")


@pytest.mark.parametrize("settings", [None, STOCK])
def test_who_is_let_in_without_a_token(bare, settings):
    rest, body = start(bare, settings), request("/job.py")
    for url in (f"{rest}/v1/submissions/create", f"{rest}/ws/v1/cluster/apps/new-application"):
        assert http(url, None, body).status == (200 if settings else 401)
        assert http(url, user(bare, "ana"), body).status == 200
        assert http(url, None, body, Origin="http://other.test").status == 403
        assert http(url, None, body, Origin="http://other.test", Host="other.test").status == 401
    assert http(f"{rest}/json/", **{"User-Agent": "Mozilla/5.0"}).status == 401
    assert http(f"{rest}/metrics").status == 401
    job = bare.running(bare.gated())
    refused = http(
        f"{rest}/ws/v1/cluster/apps/{job.id}/state", None, {"state": "KILLED"}, method="PUT"
    )
    assert refused.status == (403 if settings else 401) and "RemoteException" in refused.text


def test_a_link_named_spark_submit_prints_what_airflow_parses(yard):
    (link := yard.folder / "spark-submit").symlink_to(Path(sys.executable).with_name("gpuyard"))

    def spark_submit(*words):
        done = yard.spawn([link, "--master", yard.url.replace("gpuyard", "spark"), *words])
        assert done.ends() == 0, done.err
        return done.out + done.err

    script = yard.write("job.py", "import time; print('up'); time.sleep(999)")
    said = spark_submit("--name", "nightly", "--verbose", "--deploy-mode", "cluster", script)
    made = re.search(r"driver-[0-9\-]+", said)[0]
    until(yard.client.app(made).logs)
    (line,) = (
        line for line in spark_submit("--status", made).splitlines() if "driverState" in line
    )
    assert line.split(" : ")[1] == '"RUNNING",'
    spark_submit("--kill", made)
    assert yard.client.app(made).wait().state == "KILLED"


@pytest.mark.parametrize(
    "daemon", [["master", "--port", 7078], ["worker", "--label", 'a=5% "$x"; \\']]
)
def test_the_units_pass_systemds_own_check(bare, daemon):
    unit = bare.write("gpuyard.service", bare.cli("systemd", *daemon).out)
    checked = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert (
        checked.returncode,
        [line for line in checked.stderr.splitlines() if "gpuyard" in line],
    ) == (0, [])
    assert ("KillMode=process" in unit.read_text()) == (daemon[0] == "worker")
    assert "--nonsense" in bare.cli("systemd", "worker", "--nonsense", code=2).err
    misspelt = "--conf=gpuyard.worker.isolaton=on"
    assert "isolation" in bare.cli("systemd", "worker", misspelt, code=2).err
    assert "pgpass" in bare.cli("systemd", "master", "--state=postgresql://u:p@db/x", code=2).err


def test_bash_completes_commands_ids_and_names(yard):
    yard.running(yard.gated())

    def complete(*words):
        script = 'eval "$(gpuyard completion bash)"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))\n'
        script += '_gpuyard_completion gpuyard; echo "${COMPREPLY[@]}"'
        path = f"{Path(sys.executable).parent}:{yard.env['PATH']}"
        done = yard.spawn(["bash", "-c", script, "-", "gpuyard", *words], {"PATH": path})
        assert done.ends() == 0
        return done.out.split()

    assert (complete("dr"), complete("drain", ""), complete("logs", "")) == (
        ["drain"],
        ["w1"],
        ["1"],
    )
    assert complete("run", "--gpu-mo") == ["--gpu-model"]
