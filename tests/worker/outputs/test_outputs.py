"""The output folder, in each of its homes, with real daemons."""

import os
import random
from pathlib import Path

QUICK_SYNC = {"gpuyard.app.outputSync": "0.2s"}


def tree(top):
    def describe(path):
        if path.is_symlink():
            return f"-> {os.readlink(path)}"
        return None if path.is_dir() else path.read_bytes()

    return {str(path.relative_to(top)): describe(path) for path in Path(top).rglob("*")}


def in_output(script):
    return ["sh", "-ec", f'here=$PWD; cd "$GPUYARD_OUTPUT"; {script}']


def await_gate(name="gate"):
    return f'until [ -e "$here/{name}" ]; do sleep 0.02; done'


def got(yard, app_id, *paths, to="got", **options):
    fetched = yard.client.get(app_id, paths, to=yard.folder / to, **options)
    assert fetched.problems == []
    return tree(yard.folder / to)


def test_get_brings_back_every_kind_of_file_and_skips_them_the_second_time(yard):
    large = random.Random(1).randbytes(9 << 20)
    (yard.folder / "large").write_bytes(large)
    script = """cp $here/large .; mkdir -p a/b empty; echo hi > a/b/c; : > nothing; mkfifo pipe
        ln -s a/b relative; ln -s $PWD/large absolute; printf x > "$(printf 'caf\\351\\nx')"
        echo true > run; chmod 755 run"""
    yard.cli("run", "--", *in_output(script))
    assert "copied 5 files" in yard.cli("get", 1).err
    assert tree(yard.folder / "gpuyard-1") == {
        **dict.fromkeys(["a", "a/b", "empty"]),
        "large": large,
        "a/b/c": b"hi\n",
        "nothing": b"",
        "caf\udce9\nx": b"x",
        "run": b"true\n",
        "relative": "-> a/b",
        "absolute": "-> large",
    }
    assert os.access(yard.folder / "gpuyard-1/run", os.X_OK)
    again = yard.json("get", 1)
    assert (again["files"], again["bytes"], again["skipped"]) == (0, 0, 5)
    assert got(yard, 1, "a/b") == {"a": None, "a/b": None, "a/b/c": b"hi\n"}
    assert "has no file missing" in yard.cli("get", 1, "missing", code=125).err
    assert "not a path within" in yard.cli("get", 1, "../x", code=2).err


def test_a_retry_finds_what_the_last_attempt_wrote_at_its_very_end(yard):
    script = "n=$GPUYARD_ATTEMPT; echo $n >> runs; rm -f old-*; : > old-$n; [ $n = 3 ]"
    yard.cli("run", "--retries", 2, "--", *in_output(script))
    assert got(yard, 1) == {"runs": b"1\n2\n3\n", "old-3": b""}
