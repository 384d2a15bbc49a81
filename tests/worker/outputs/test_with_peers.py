"""The output folder with a real PyTorch run, and with a real S3 server."""

import re
import sys
from pathlib import Path

import pytest

from tests.support.harness import ROOT, until
from tests.worker.outputs.test_outputs import QUICK_SYNC, burn_down, got, in_output, parts

pytestmark = [pytest.mark.engines, pytest.mark.timeout(400)]
BIN = Path(sys.executable).parent


def test_pytorch_resumes_from_its_checkpoint_when_its_machine_is_gone_for_good(bare):
    bare.start_master(QUICK_SYNC | {"spark.worker.timeout": "8s", "gpuyard.master.lease": "8s"})
    bare.start_worker("w1", gpus=1)
    command = [BIN / "torchrun", ROOT / "examples/ddp.py", "{{output}}/saved.pt", 500]
    job = bare.client.run(
        command, nodes=1, gpus=1, retries=1, grace=0, env={"GLOO_SOCKET_IFNAME": "lo"}
    )
    until(lambda: any(part.file_bytes for part in parts(bare, job.id)), "a checkpoint", 200)
    burn_down(bare, "w1")
    bare.start_worker("w2", gpus=1)
    last = job.wait(300).containers[-1]
    assert (job.view.state, last.worker) == ("FINISHED", "w2")
    assert 0 < int(re.search(r"from step (\d+)", job.logs(container=last.id))[1]) < 500
    assert list(got(bare, job.id)) == ["saved.pt"]


def test_a_bucket_keeps_outputs_and_even_an_older_backup_finds_the_latest(bare):
    import s3fs

    server = bare.spawn([BIN / "moto_server", "-H", "127.0.0.1", "-p", 0])
    url = server.says(r"http://127.0.0.1:\d+")[0]
    bucket = s3fs.S3FileSystem(key="k", secret="s", endpoint_url=url, use_listings_cache=False)
    credentials = {"AWS_ACCESS_KEY_ID": "k", "AWS_SECRET_ACCESS_KEY": "s", "AWS_ENDPOINT_URL": url}
    credentials |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULT_REGION": "us-east-1"}
    settings = {"gpuyard.master.outputRoot": "s3://lab/outputs"}
    bucket.mkdir("lab")
    bare.start_master(settings, env=credentials)
    bare.start_worker()
    script = """[ $GPUYARD_ATTEMPT = 2 ] && wc -c < big > size && rm old && exit
        head -c 9000000 /dev/urandom > big; head -c 2000000 /dev/urandom > old; echo up
        until [ -e $here/gate ]; do sleep 0.02; done; exit 1"""
    job = bare.running(in_output(script), retries=1)
    assert got(bare, job.id, to="early").keys() == {"big", "old"}
    bare.cli("backup", "copy")
    bare.open_gate()
    assert job.wait().state == "FINISHED"
    files = got(bare, job.id)
    assert files.keys() == {"big", "size"} and files["size"] == b"9000000\n"
    assert 9_000_000 < bucket.du("lab/outputs") < 9_010_000
    assert not list(bare.home.glob("master*/outputs/*"))
    bare.master.crash()
    bare.start_master(settings, flags=["--state", "copy"], env=credentials)
    assert got(bare, job.id, to="restored") == files
