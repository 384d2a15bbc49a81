import sys
from pathlib import Path

import pytest

from tests.master.web.test_spark_and_yarn_rest import STOCK, create, start
from tests.support.harness import until

pytestmark = pytest.mark.engines


def test_sparks_own_status_and_kill(bare):
    rest = start(bare, STOCK)
    submission = create(rest, bare.write("wait.py", "import time; print('up'); time.sleep(999)"))
    until(bare.client.app(1).logs)
    spark_submit = [
        Path(sys.executable).with_name("spark-submit"),
        "--master",
        rest.replace("http", "spark"),
    ]
    env = {
        "PYSPARK_PYTHON": sys.executable,
        "PYSPARK_DRIVER_PYTHON": sys.executable,
        "SPARK_LOCAL_IP": "127.0.0.1",
    }

    logging = [
        "rootLogger.level=info",
        "rootLogger.appenderRef.a.ref=a",
        "appender.a.type=Console",
        "appender.a.name=a",
    ]
    logging += ["logger.s.name=org.apache.spark", "logger.s.level=info"]
    env["SPARK_CONF_DIR"] = bare.write("conf/log4j2.properties", "\n".join(logging)).parent

    def ask(flag):
        done = bare.spawn(
            [*spark_submit, "--conf", "spark.master.rest.enabled=true", flag, submission], env
        )
        assert done.ends() == 0, done.err
        return done.out + done.err

    assert '"driverState" : "RUNNING"' in ask("--status")
    ask("--kill")
    assert bare.client.app(1).wait(60).state == "KILLED"


def test_yarn_api_client(bare):
    from yarn_api_client import ResourceManager

    start(bare, STOCK)
    yarn = ResourceManager([bare.web])
    new = yarn.cluster_new_application().data
    assert new["maximum-resource-capability"] == {"memory": 32768, "vCores": 16}
    app_id, gpus = new["application-id"], [{"name": "yarn.io/gpu", "value": 2}]
    command = "echo {{WORD}} $CUDA_VISIBLE_DEVICES $(cat f) 2><LOG_DIR>/err; sleep 999"
    submitted = yarn.cluster_submit_application(
        {
            "application-id": app_id,
            "application-name": "shell",
            "application-type": "TEST",
            "application-tags": {"tag": ["nightly"]},
            "resource": {
                "memory": 512,
                "vCores": 2,
                "resourceInformations": {"resourceInformation": gpus},
            },
            "am-container-spec": {
                "commands": {"command": command},
                "environment": {"entry": [{"key": "WORD", "value": "hi"}]},
                "local-resources": {
                    "entry": [{"key": "f", "value": {"resource": f"file://{bare.write('f', 'x')}"}}]
                },
            },
        }
    )
    assert submitted.data == {}
    until(lambda: bare.client.app(app_id).logs() == "hi 0,1 x\n")
    report = yarn.cluster_application(app_id).data["app"]
    assert (report["user"], report["finalStatus"], report["allocatedMB"]) == (
        "airflow",
        "UNDEFINED",
        512,
    )
    (listed,) = yarn.cluster_applications(states=["RUNNING"], application_tags=["nightly"]).data[
        "apps"
    ]["app"]
    assert listed["id"] == app_id
    assert yarn.cluster_applications(application_types=["SPARK"]).data["apps"]["app"] == []
    assert yarn.cluster_nodes(states=["RUNNING"]).data["nodes"]["node"][0]["usedVirtualCores"] == 2
    assert yarn.cluster_application_attempts(app_id).data["appAttempts"]["appAttempt"][0]["id"] == 1
    yarn.cluster_application_kill(app_id)
    until(lambda: yarn.cluster_application_state(app_id).data == {"state": "KILLED"})
    metrics = yarn.cluster_metrics().data["clusterMetrics"]
    assert (metrics["appsKilled"], metrics["activeNodes"], metrics["availableVirtualCores"]) == (
        1,
        1,
        16,
    )
