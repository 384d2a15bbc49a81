"""`--upload` follows git's own rules, and all else that a working tree holds arrives as it is."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from gpuyard.driver.host import tree
from gpuyard.driver.submission.ignore_rules import not_ignored

LATIN = os.fsdecode(b"caf\xe9")
ODD_NAMES = [LATIN, "new\nline", "back\\slash", " blank ", ":(top)*", "-n", "n" * 255]


@pytest.fixture(autouse=True)
def own_configuration(tmp_path, monkeypatch):
    write(tmp_path, {"config/git/ignore": "*.swp\n", "config/git/config": ""})
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "config/git/config"))


def git(folder, *words):
    settings = ["user.name=test", "user.email=test@example.invalid", "protocol.file.allow=always"]
    line = ["git", *(part for each in settings for part in ("-c", each)), *words]
    return subprocess.run(line, cwd=folder, check=True, capture_output=True).stdout


def write(folder, files):
    for name, text in (files if isinstance(files, dict) else dict.fromkeys(files, "x")).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(os.fsencode(text))


def repository(folder, files):
    write(folder, files)
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
        git(folder, *step)
    return folder


def as_git_sees(folder):
    found = set()
    for name in git(folder, "ls-files", "-z", "-co", "--exclude-standard").split(b"\0")[:-1]:
        path = folder / os.fsdecode(name)
        found |= as_git_sees(path) if path.is_dir() and not path.is_symlink() else {path}
    return found


def taken(folder, folders=False):
    return {Path(e) for e in not_ignored(folder) if e.is_dir(follow_symlinks=False) == folders}


@pytest.fixture
def project(tmp_path):
    library = repository(tmp_path / "library", {"lib.log": "x", ".gitignore": "*.o\n"})
    rules = f"\ufeff*.log\r\n!keep.log\r\nbuild/\r\n# {LATIN}\r\n{LATIN}.tmp\r\n!\r\nbad\\\n[z-a]\n"
    top = repository(tmp_path / "project", {".gitignore": rules, "src/.gitignore": "/local\n"})
    git(top, "submodule", "add", "-q", library, "sub")
    repository(top / "src/nested", ["nested.log"])
    write(top, {".git/modules/sub/info/exclude": "private\n", ".git/info/exclude": "mine\n"})
    write(top, ["a.log", "keep.log", "mine", "a.swp", f"{LATIN}.tmp", "logs/b.log", *ODD_NAMES])
    write(top, ["sub/new.log", "sub/a.o", "sub/private", "sub/mine", "src/nested/build/a"])
    write(top, ["src/a.py", "src/a.log", "src/local", "src/__pycache__", "build/out/a.log"])
    write(top, {"build/out/.gitignore": "junk\n", "build/out/junk": "x"})
    for folder in ("empty/inner", "src/build"):
        (top / folder).mkdir(parents=True)
    for name, target in (("dangling", LATIN * 2), ("logs/build", "../src"), ("up", "/tmp/")):
        (top / name).symlink_to(target)
    return top


@pytest.mark.parametrize("with_git", [True, False])
def test_it_takes_the_files_that_git_does(project, tmp_path, monkeypatch, with_git):
    linked = tmp_path / "linked"
    git(project, "worktree", "add", "-q", linked)
    (linked / "sub").mkdir(exist_ok=True)
    write(linked, ["mine", "a.log", "a.py"])
    expected = {top: as_git_sees(top) for top in (project, project / "src", project / "sub")}
    assert project / "sub/new.log" in expected[project]
    monkeypatch.setenv("GIT_DIR", str(tmp_path / "library/.git"))  # as in a hook
    if not with_git:
        monkeypatch.setenv("PATH", str(tmp_path / "nothing"))
    assert {top: taken(top) for top in expected} == expected
    assert {path.name for path in taken(linked)} == {".gitignore", "a.py"}
    folders = taken(project, folders=True)
    assert {project / "empty/inner", project / "logs"} <= folders
    assert not {project / "build", project / "src/build"} & folders
    assert {path.name for path in taken(project / "build/out")} == {".gitignore", "a.log"}


def test_tracked_files_and_the_configuration_count(project, tmp_path):
    write(tmp_path, {"excludes": "[[:digit:]]*\n"})
    git(project, "config", "core.excludesFile", tmp_path / "excludes")
    git(project, "add", "-f", "a.log", "build/out/a.log")
    write(project, ["1.txt", "only/2.txt"])
    found = taken(project)
    assert found == as_git_sees(project)
    assert project / "build/out/a.log" in found and project / "1.txt" not in found


def test_a_folder_that_is_no_repository_has_the_same_rules(project):
    git(project, "rm", "-qf", "sub")
    (project / ".git/info/exclude").unlink()
    expected = as_git_sees(project)
    shutil.rmtree(project / ".git")
    assert taken(project) == expected


def test_a_repository_that_git_cannot_read_is_uploaded_with_a_warning(project, caplog):
    expected = as_git_sees(project)
    (project / ".git/index").write_text("damaged")
    assert taken(project) == expected and "git cannot read" in caplog.text


def test_all_of_it_arrives_as_it_is(yard, project):
    def described(top, entries):
        def facts(entry):
            if entry.is_symlink():
                return os.readlink(entry)
            return entry.is_file() and (Path(entry).read_bytes(), entry.stat().st_mode & 0o100)

        return {entry.path.removeprefix(str(top)): facts(entry) for entry in entries}

    (project / "src/a.py").chmod(0o755)
    os.link(project / "src/a.py", project / "same.py")
    deep = project / "deep" / ("d/" * 1100)
    subprocess.run(["mkdir", "-p", deep], check=True)
    try:
        (deep / "bottom").write_text("found")
        yard.cli("run", "--upload", "--files", "deep#again", "--", "rm", "-r", "again", cwd=project)
        work = yard.client.status(1).containers[0].folder
        assert described(work, tree.walk(work)) == described(project, not_ignored(project))
        assert (Path(work) / deep.relative_to(project) / "bottom").read_text() == "found"
    finally:  # pytest's own clean-up cannot go so deep
        line = ["find", yard.folder, "-name", "d", "-prune", "-exec", "rm", "-rf", "{}", "+"]
        subprocess.run(line, check=True)
    assert yard.cli("run", "--upload", "--", "ls", "-A", cwd=project / "empty/inner").out == ""
