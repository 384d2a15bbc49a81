"""Reading --requirements, --image, --mount, --env and --env-file."""

import re
from pathlib import Path

import pytest

from gpuyard.driver.submission.job_spec import job_spec
from gpuyard.model.errors import BadInput
from gpuyard.model.spec import Mount


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINE", "my value")
    monkeypatch.delenv("UNSET", raising=False)


def program(**options):
    return job_spec(["true"], {"clean_env": True} | options, lambda _: ()).groups[0].program


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "\n\n" + text.replace("\n", " \t\n").rstrip(),
    ],
)
def test_files_work_however_they_were_saved(saved):
    files = {
        "r.txt": "-r base.txt\n# a comment\nb==1 \\\n--hash=sha256:0\n--constraint=pins.txt\n",
        "base.txt": "a  # why\n-e git+https://localhost/c#egg=c\n",
        "pins.txt": "a<2\n",
        ".env": "export A=1\n# a comment\nB='two words'\nMINE\nC=${MINE}!\nD=file\n",
    }
    for name, text in files.items():
        Path(name).write_bytes(saved(text).encode())
    found = program(requirements="r.txt", env_file=".env", env=["D=flag"])
    assert found.requirements.text == "a\ngit+https://localhost/c#egg=c\nb==1  --hash=sha256:0\n"
    assert found.requirements.constraints == "a<2\n"
    values = [b"1", b"two words", b"my value", b"my value!", b"flag"]
    assert found.stated_env == (b"A", b"B", b"MINE", b"C", b"D")
    assert [found.env[name] for name in found.stated_env] == values


def test_the_forms_of_a_mount(tmp_path):
    assert program(mount=["/a", "/a:ro", "/a/:/b", "data:/b:ro"]).mounts == (
        Mount(b"/a", b"/a"),
        Mount(b"/a", b"/a", True),
        Mount(b"/a", b"/b"),
        Mount(bytes(tmp_path / "data"), b"/b", True),
    )


@pytest.mark.parametrize(
    ("option", "value", "text", "error"),
    [
        ("requirements", "r.txt", None, "cannot read the requirements file r.txt"),
        ("requirements", "r.txt", "-r gone.txt", "cannot read r.txt's include gone.txt"),
        ("requirements", "r.txt", "./gone", "names ./gone, and there is no such file"),
        ("requirements", "environment.yml", "name: x", "is neither"),
        ("requirements", "pyproject.toml", "[project", "not a valid pyproject.toml"),
        ("requirements", "pyproject.toml", "project = 3", "not a valid pyproject.toml"),
        ("requirements", "pyproject.toml", "[tool.poetry]", "does not list its dependencies"),
        ("image", "ubuntu:24.04", None, "did you mean docker://ubuntu:24.04?"),
        ("image", "image.tar", "", "did you mean docker-archive:image.tar?"),
        ("image", "oci-archive:gone.tar", None, "there is no file gone.tar"),
        ("mount", "/a:b", None, "must be absolute"),
        ("mount", "/a::ro", None, "HOST[:INSIDE][:ro]"),
        ("env", ["UNSET"], None, "--env names UNSET, which is not set here"),
        ("env_file", ".env", "A=1\n\nB='hunter2\n", "line 3 of .env is not NAME=VALUE"),
    ],
)
def test_bad_input_is_explained(option, value, text, error):
    if text is not None:
        Path(value).write_text(text)
    with pytest.raises(BadInput, match=re.escape(error)) as raised:
        program(**{option: value})
    assert "hunter2" not in str(raised.value)
