"""What `--upload` takes from a folder: everything but `.git` and what git ignores.

Git itself is asked, once for each repository, so all of its rules hold: a tracked file is never
ignored, and a submodule has only its own rules. Without git, ignore_files.py reads the rules.
"""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..host import tree
from ..host.notices import notify

_NAMES_A_REPOSITORY = (
    *("GIT_DIR", "GIT_WORK_TREE", "GIT_COMMON_DIR", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY"),
    *("GIT_GLOB_PATHSPECS", "GIT_NOGLOB_PATHSPECS", "GIT_ICASE_PATHSPECS"),
)
"""Git sets such variables for a hook, and they would lead it away from the folder at hand."""


def not_ignored(top: Path) -> Iterator[tree.Entry]:
    """In a fixed order, each folder before what is in it. `top` is an absolute path."""
    root = next(filter(_is_repository, (top, *top.parents)), None)
    ignored = _ignored(root, top) if root else None
    # A folder that its repository ignores was asked for all the same, so it stands on its own.
    if ignored is None or not ignored.isdisjoint(map(str, (top, *top.parents))):
        ignored = _ignored(top, top)
    for entry in tree.walk(top, lambda entry: entry.name != ".git" and entry.path not in ignored):
        yield entry
        if entry.is_dir(follow_symlinks=False) and _is_repository(entry.path):
            ignored.update(_ignored(Path(entry.path), Path(entry.path)))


def _is_repository(folder: str | Path) -> bool:
    return os.path.exists(os.path.join(folder, ".git"))


def _ignored(root: Path, top: Path) -> set[str]:
    """The paths in `top` that the rules of `root` ignore. A folder stands for all that it holds."""
    if shutil.which("git"):
        try:
            if _is_repository(root):
                return _ask_git(root, top)
            with tempfile.TemporaryDirectory() as empty:  # git answers only for a repository
                _git(Path(empty), "init", "--quiet", "--template=")
                return _ask_git(root, top, f"--git-dir={empty}/.git")
        except subprocess.CalledProcessError as error:
            said = os.fsdecode(error.stderr).strip().partition("\n")[0]
            notify(
                f"warning: git cannot read {root} ({said}), so what its ignore files list is left "
                "out even if it is tracked"
            )
    from .gitignore import ignored_paths

    return ignored_paths(root, top)


def _ask_git(root: Path, top: Path, *flags: str) -> set[str]:
    # With --ignored=matching, a folder is listed only if a rule matches the folder itself. So one
    # that merely holds nothing but ignored files still arrives, empty.
    records = _git(
        root,
        *(*flags, "--work-tree=.", "--no-optional-locks", "--literal-pathspecs"),
        *("-c", "core.fsmonitor=", "status", "--porcelain", "-z", "--no-renames"),
        *("--ignored=matching", "--untracked-files=all", "--ignore-submodules=all"),
        *("--", str(top.relative_to(root))),
    ).split(b"\0")
    names = (record[3:].rstrip(b"/") for record in records if record.startswith(b"!! "))
    return {os.path.join(root, os.fsdecode(name)) for name in names}


def _git(folder: Path, *arguments: str) -> bytes:
    env = {name: value for name, value in os.environ.items() if name not in _NAMES_A_REPOSITORY}
    env["GIT_CEILING_DIRECTORIES"] = str(folder.parent)  # never a repository further up
    return subprocess.run(
        ["git", *arguments],
        cwd=folder,
        env=env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=True,
    ).stdout
