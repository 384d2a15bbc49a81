"""`--requirements`, with real uv on a folder of wheels."""

import os
import shutil
import sys
from pathlib import Path

import pytest

import gpuyard
from gpuyard.model.errors import GpuyardError
from gpuyard.wire.messages import replies, requests
from tests.support.harness import alive, until

from . import packages
from .conftest import entries, other_accounts

SHOW = ["python", "-c", "import alpha, beta, sys; print(beta.VERSION, sys.prefix)"]


def output(app):
    assert app.wait().state == "FINISHED", app.view.reason
    return app.logs().split()


def test_a_job_gets_its_packages_and_the_next_one_reuses_them(yard, requirements):
    requirements("-r more/base.txt")
    yard.write("more/base.txt", "alpha  # it needs beta\n-c pins.txt\n-r ../requirements.txt\n")
    yard.write("more/pins.txt", "beta<2\n")
    first = yard.cli("run", "--requirements", "requirements.txt", "--", *SHOW)
    assert first.out.split()[0] == "1.0" and "is installing its requirements" in first.err
    again = yard.cli("run", "--requirements", "requirements.txt", "--", *SHOW)
    assert again.out == first.out and "installing" not in again.err
    assert output(yard.client.run(["alpha"], requirements="requirements.txt")) == ["alpha", "1.0"]
    missing = yard.client.run(["python", "-c", "import click"], requirements="requirements.txt")
    assert missing.wait().exit_code == 1  # The worker's own packages are not visible.

    yard.write("more/pins.txt", "beta>=2\n")
    assert output(yard.client.run(SHOW, requirements="requirements.txt"))[0] == "2.0"
    assert output(yard.client.rerun(1)) == first.out.split()
    assert output(yard.client.rerun(1, requirements="requirements.txt"))[0] == "2.0"
    assert len(entries(yard)) == 2


def test_a_pyproject_gets_its_packages_from_the_index_that_env_names(yard, wheels):
    project = '[project]\nname = "p"\ndynamic = ["version"]\nrequires-python = ">=3.9"\n'
    yard.write("pyproject.toml", project + 'dependencies = ["alpha", "beta==1.0"]\n')
    app = yard.client.run(SHOW, requirements="pyproject.toml", env={"UV_FIND_LINKS": wheels})
    assert output(app)[0] == "1.0"
    assert "No solution" in yard.client.run(SHOW, requirements="pyproject.toml").wait().reason


def test_relative_paths_are_shipped(master):
    packages.wheel(master.folder / "here/wheels", "beta")
    packages.wheel(master.folder / "here", "alpha", requires=["beta"])
    (slow := packages.SlowProject(master.folder)).finish()
    lines = "--no-index", "-f wheels", "alpha-1.0-py3-none-any.whl", "-e ./slow"
    master.write("here/requirements.txt", "\n".join(lines))
    app = master.client.run(["sh", "-c", "beta; slow"], requirements="here/requirements.txt")
    shutil.rmtree("here")
    shutil.rmtree(slow.path)
    master.start_worker()
    assert output(app) == ["beta", "1.0", "slow", "1.0"]


def test_a_failed_build_ends_the_job_in_the_resolvers_words_despite_retries(yard, requirements):
    file = requirements("alpha", "beta==3")
    app = yard.client.run(["true"], requirements=file, retries=5)
    view = app.wait()
    assert (view.state, view.exit_code, len(view.containers)) == ("FAILED", 125, 1)
    assert "No solution found" in view.reason and "beta==3" in view.reason
    assert "No solution found" in app.logs(stream="stderr")
    yard.assert_all_free()


def test_an_array_shares_one_build_and_ends_when_it_fails(yard, requirements):
    slow = packages.SlowProject(yard.folder, fails=True)
    app = yard.client.run(["true"], requirements=requirements(str(slow.path)), array="0-99%3")
    until(lambda: slow.builds() and len(app.status().containers) == 3)
    slow.finish()
    view = app.wait()
    assert view.state == "FAILED" and "nvcc is missing" in view.reason
    assert len(slow.builds()) == 1 and len(view.containers) == 3
    assert yard.client.run(["true"], requirements="requirements.txt").wait().state == "FAILED"
    assert len(slow.builds()) == 2  # Another job tries again.


def test_a_build_is_the_reason_for_the_wait_and_a_kill_leaves_nothing(yard, requirements):
    slow = packages.SlowProject(yard.folder)
    file = requirements(str(slow.path))
    first = yard.client.run(["slow"], requirements=file, gpus=1)
    (pid,) = until(slow.builds)
    second = yard.client.run(["slow"], requirements=file, time="30s")
    for app in (first, second):
        until(lambda: app.status().reason == "worker w1 is installing its requirements")  # noqa: B023
        assert app.view.state == "ACCEPTED"
    first.kill()
    view = first.wait()
    assert view.state == "KILLED" and view.started_at is None and not alive(pid)

    until(lambda: len(slow.builds()) == 2)  # The waiting job takes over the build.
    yard.workers["w1"].crash()
    yard.start_worker(gpus=4)
    assert second.status().started_at is None
    slow.finish()
    assert output(second) == ["slow", "1.0"] and len(slow.builds()) == 2
    yard.assert_all_free()


def test_ranks_and_exec_are_in_the_environment(yard, requirements):
    yard.start_worker("w2")
    command = yard.gated(then="beta")
    app = yard.client.run(command, nodes=2, requirements=requirements("beta"))
    until(lambda: all(each.state == "RUNNING" for each in app.status().containers) and app.logs())
    assert yard.cli("exec", app.id, "--", "beta").out == "beta 2.0\n"
    yard.open_gate()
    assert app.wait().state == "FINISHED"
    assert yard.cli("logs", app.id).out.count("beta 2.0") == 2


def test_an_update_keeps_or_replaces_a_services_environment(yard, requirements):
    def program():
        setup = yard.client.call(requests.GetDriverSetup(service.id), replies.DriverSetup)
        return setup.spec.groups[0].program

    def says(text):
        log = yard.folder / "out.log"
        until(lambda: text in yard.cli("logs", service.id).out)
        assert program().stdout_file == bytes(log) and program().stderr_file == b"err.log"

    command = ["sh", "-c", "echo $(beta) $A $B; exec sleep 600"]
    files = {"stdout": yard.folder / "out.log", "stderr": "err.log"}
    service = yard.client.start_service(
        "s", command, requirements=requirements("beta==1"), env={"A": 1}, min_ready=0, **files
    )
    service.wait(60)
    yard.cli("service", "update", "s", "--env", "B=2")
    says("beta 1.0 1 2")
    assert program().stated_env == (b"A", b"B")
    yard.cli("service", "update", "s", "--requirements", requirements("beta==2"))
    says("beta 2.0 1 2")
    service.update(requirements=requirements("beta==3"))
    with pytest.raises(GpuyardError, match=r"halted.*No solution found"):
        service.wait(60)
    assert service.status().ready == 1


def test_a_context_gives_each_task_its_gpus_and_packages(yard, requirements):
    def task():
        import beta

        return beta.VERSION, gpuyard.__file__, os.environ["CUDA_VISIBLE_DEVICES"], os.environ["A"]

    with gpuyard.Context(gpus=2, requirements=requirements("beta"), env={"A": 1}) as context:
        version, library, gpus, variable = context.submit(task).result(60)
    assert (version, len(gpus.split(",")), variable) == ("2.0", 2, "1")
    assert Path(library).is_relative_to(entries(yard)[0])

    with gpuyard.Context(gpus=0.5, requirements=requirements("beta==3")) as context:
        assert "No solution found" in str(context.submit(task).exception(60))


DRIVER = """
    import importlib.util, os, gpuyard
    def look():
        return bool(importlib.util.find_spec("beta")), os.environ["SECRET"]
    with gpuyard.Context({"gpuyard.app.cleanEnv": True}, gpus=1) as context:
        print(*look(), *context.submit(look).result())
"""


@pytest.mark.parametrize(("mode", "driver_has_it"), [("client", False), ("cluster", True)])
def test_submit_takes_the_new_flags(yard, requirements, mode, driver_has_it):
    flags = ["--requirements", requirements("beta"), "--env-file", yard.write(".env", "SECRET=s3")]
    flags += ["--deploy-mode", mode, "--tag", "team=vision"]
    submitted = yard.cli("submit", *flags, yard.write("driver.py", DRIVER))
    app = yard.client.app(1)
    assert app.wait().state == "FINISHED", app.logs(stream="stderr")
    printed = app.logs() if driver_has_it else submitted.out
    assert printed.split() == [str(driver_has_it), "s3", "True", "s3"]
    status = yard.cli("status", 1, "--json").out
    assert "vision" in status and "s3" not in status
    assert len(entries(yard)) == 1


def test_an_application_masters_containers_get_its_environment(yard, requirements):
    with gpuyard.ApplicationMaster({"gpuyard.app.requirements": requirements("beta")}) as master:
        master.ask()
        ((_, container),) = until(lambda: master.poll(1))
        container.start(["python", "-c", "import beta, gpuyard.driver.engines.node; beta.main()"])
        until(lambda: "completed" in dict(master.poll(1)))
        assert container.logs() == "beta 2.0\n"


def test_the_cache_is_trimmed_but_never_under_a_running_job(master, requirements):
    limits = {"gpuyard.worker.environmentCacheSize": 0, "spark.worker.cleanup.interval": "100ms"}
    master.start_worker(gpus=0, settings=limits)
    running = master.running(master.gated(then="beta"), requirements=requirements("beta==1"))
    (in_use,) = entries(master)
    assert output(master.client.run(["beta"], requirements=requirements("beta"))) == ["beta", "2.0"]
    until(lambda: entries(master, "*") == [in_use])
    master.open_gate()
    assert output(running) == ["up", "beta", "1.0"]
    until(lambda: not entries(master, "*"))


def test_accounts_do_not_share_an_environment(master, requirements, open_folder):
    accounts, prefixes = other_accounts(2), []
    if not shutil.which("python{}.{}".format(*sys.version_info), path=os.defpath):
        pytest.skip("other accounts need a Python of the worker's version")
    master.start_worker("w1", "--work-dir", open_folder)
    for account in accounts:
        token = master.cli("token", "create", "--user", account.pw_name).out.strip()
        flags = ["--requirements", requirements("alpha"), "--cwd", "/"]
        done = master.cli("run", *flags, "--", *SHOW, env={"GPUYARD_TOKEN": token})
        prefixes.append(prefix := Path(done.out.split()[1]))
        assert (prefix / "pyvenv.cfg").stat().st_uid == account.pw_uid
        for private in (entry := prefix.parents[1], entry.with_name("downloads")):
            assert (private.stat().st_uid, private.stat().st_mode & 0o777) == (
                account.pw_uid,
                0o700,
            )
    assert prefixes[0].parents[2] != prefixes[1].parents[2]
