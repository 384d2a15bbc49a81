"""Bytes that are not UTF-8 arrive exact in paths and variables, and crash nothing as text."""

import json
import os
import shutil
import ssl
import subprocess
import sys
import zipfile

import pytest

from gpuyard.model.states import Offer
from gpuyard.wire.codec import Decoder, encode
from gpuyard.wire.messages import control, requests
from gpuyard.wire.messages.limits import MAX_REASON
from tests.support.harness import http

CAFE, OTHER = os.fsdecode(b"caf\xe9"), os.fsdecode(b"caf\xe8")


@pytest.fixture
def here(bare, monkeypatch):
    """The current folder and TMPDIR have such names, and stdout is as strict as in en_US.UTF-8."""
    (folder := bare.folder / CAFE).mkdir()
    bare.env |= {"PYTHONIOENCODING": "utf-8:strict", "LANG": "C.UTF-8", "TMPDIR": str(folder)}
    monkeypatch.chdir(folder)
    return folder


def write(path, text, mode=0o644):
    path.write_bytes(os.fsencode(text))
    path.chmod(mode)
    return path


def test_any_message_can_be_sent_and_is_no_longer_for_it():
    offer = Offer("w", "i", "b", "h", "h", 1, 1, labels={CAFE: CAFE}, problem=CAFE)
    sent = encode(control.Register(offer, [], {}, 0))
    assert Decoder(control.FromWorker)(sent)[1].offer.problem == "caf\ufffd"
    longest = requests.Finish(1, 1, CAFE[-1] * MAX_REASON)
    assert Decoder(requests.Finish)(encode(longest))[1].reason == "\ufffd" * MAX_REASON


def test_daemons_and_their_files(bare, here):
    bare.home = here / "home"
    bare.env["GPUYARD_HOME"] = str(bare.home)
    certificate = ["-keyout", "key", "-out", "certificate", "-subj", "/CN=localhost", "-nodes"]
    line = ["openssl", "req", "-x509", "-newkey", "ed25519", *certificate]
    subprocess.run(line, check=True, capture_output=True)
    tls = {"gpuyard.web.certificate": here / "certificate", "gpuyard.web.key": here / "key"}
    bare.start_master(tls, flags=["--state", here / "state"])
    trusting = ssl.create_default_context(cadata=(here / "certificate").read_text())
    trusting.check_hostname = False
    assert http(f"{bare.web}/", bare.client, tls=trusting).status == 200

    listing = {"name": "gpu", "addresses": ["0"], "devices": [{"address": "0", "model": CAFE}]}
    find = write(here / "find", f"#!/bin/sh\ncat <<'.'\n{json.dumps(listing)} {CAFE}\n.\n", 0o755)
    check = write(here / "check", f"#!/bin/sh\necho ERROR gpu=0: {CAFE}\n", 0o755)
    settings = f"# {CAFE}\nspark.worker.resource.gpu.discoveryScript={find}\n"
    flags = [
        "--properties-file",
        write(here / "conf", f"{settings}gpuyard.worker.healthScript={check}"),
    ]
    flags += ["--token-file", write(here / "token", bare.contact.token.reveal())]
    bare.start_worker("w1", *flags, "--label", f"{CAFE}={CAFE}", env={"A": 1})
    assert "caf" in bare.client.gpus()[0].reason
    assert "caf" in bare.cli("doctor", *flags, code=1).out
    assert "caf" in bare.cli("doctor", *flags, "--json", code=1).out

    bare.cli("run", "--on", f"{CAFE}={CAFE}", "true")
    bare.cli("run", "--on", f"{CAFE}={OTHER}", "true", code=125)
    bare.cli("drain", "w1", "--reason", CAFE)
    assert "caf" in bare.cli("workers").out
    bare.cli("backup", here / "copy", "--state", here / "state")
    assert "caf\\xe9" in bare.cli("status", 1, "--token-file", here / "none", code=2).err


def test_a_private_cluster(bare, here):
    done = bare.cli("run", "--master", "local[1]", "--", "pwd", cwd=here)
    assert done.out_path.read_bytes() == bytes(here) + b"\n"


def test_jobs_and_services(here, yard):
    write(here / CAFE, "content")
    show = ["--", "sh", "-c", 'echo "$X" *; pwd']
    done = yard.cli("run", "--env", f"X={CAFE}", "--name", CAFE, *show, cwd=here)
    assert done.out_path.read_bytes() == os.fsencode(f"{CAFE} {CAFE}\n{here}\n")
    assert "caf\\xe9" in yard.cli("apps", "--all").out
    first, second, again = (yard.client.run(["true"], key=key).id for key in (CAFE, OTHER, CAFE))
    assert first == again != second
    serve = ["--", "sh", "-c", f"cat {CAFE} && exec sleep 300"]
    yard.cli("service", "start", "web", "--files", CAFE, "--key", CAFE * 2, *serve, cwd=here)
    assert "web" in yard.cli("service", "status", "web").out


@pytest.mark.parametrize("mode", ["client", "cluster"])
def test_submit(here, yard, mode):
    program = """if True:
        import os, gpuyard
        def look():
            import helper
            names = sorted(name for name in os.listdir(b".") if name.startswith(b"caf"))
            return os.environb[b"X"], os.environb[b"Y"], names
        with gpuyard.Context() as ctx:
            print(ctx.submit(look).result())
    """
    write(here / f"{CAFE}.txt", "")
    write(here / "helper.py", "")
    with zipfile.ZipFile(here / f"{CAFE}.zip", "w") as zipped:
        zipped.writestr("a", "")
    find = write(here / "find", """#!/bin/sh\necho '{"name":"gpu","addresses":["0"]}'""", 0o755)
    lines = [f"spark.executorEnv.Y={OTHER}", "spark.standalone.submit.waitAppCompletion=true"]
    lines += ["spark.driver.resource.gpu.amount=1"]
    lines += [f"spark.driver.resource.gpu.discoveryScript={find}"]
    flags = ["--properties-file", write(here / "conf", "\n".join(lines)), "--deploy-mode", mode]
    flags += [
        "--files",
        f"{CAFE}.txt",
        "--archives",
        f"{CAFE}.zip",
        "--py-files",
        here / "helper.py",
    ]
    flags += ["--conf", f"spark.executorEnv.X={CAFE}", "--name", CAFE]
    done = yard.cli("submit", *flags, write(here / f"{CAFE}.py", program), cwd=here)
    names = [b"caf\xe9.py", b"caf\xe9.txt", b"caf\xe9.zip"]
    assert str((b"caf\xe9", b"caf\xe8", names)) in done.out + yard.client.app(1).logs()


def test_a_unit_gives_the_exact_bytes_to_its_daemon(bare, here):
    env = {"GPUYARD_HOME": here}
    unit = bare.cli("systemd", "master", "--state", CAFE, cwd=here, env=env).out
    spelled = f"{bare.folder}/caf\\xe9"
    assert (
        f"ExecStart=/usr/bin/env --chdir={spelled} GPUYARD_HOME={spelled} {sys.executable}" in unit
    )
    assert "--state caf\\xe9\n" in unit
    if shutil.which("systemd-analyze"):
        line = ["systemd-analyze", "verify", bare.write("gpuyard-master.service", unit)]
        assert "gpuyard-master" not in subprocess.run(line, capture_output=True, text=True).stderr
