"""`submit` starts an executable application as a shell would."""

from gpuyard.driver.engines import container_set


def test_a_script_with_no_interpreter_line_runs_under_sh(yard):
    script = yard.write("plain", 'echo "ran with $1"; exit 3', 0o755)
    assert yard.cli("submit", script, "a b", code=3).out == "ran with a b\n"
    app = yard.client.submit(script, ["a b"])
    assert (app.wait().exit_code, app.logs()) == (3, "ran with a b\n")
    assert container_set.run_beside(container_set.as_command([str(script)]), {}, app.status) == 3


def test_a_missing_interpreter_is_reported_without_a_traceback(master):
    done = master.cli("submit", master.write("broken", "#!/bin/sh\r\n", 0o755), code=127)
    assert "CRLF" in done.err and "Traceback" not in done.err
