"""Lists what `--upload` takes from a folder: everything but `.git` and what git ignores.

Git itself is asked, once for each repository, so all of its rules hold: a tracked file is never
ignored, and a submodule has only its own rules. Without git, gitignore.py reads the rules.
"""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..host import tree
from ..host.notices import notify

# Git sets these variables for a hook, and they would point it at another repository or other files.
_HOOK_VARIABLES = ["GIT_DIR", "GIT_WORK_TREE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY"]
_HOOK_VARIABLES += ["GIT_INDEX_FILE", "GIT_GLOB_PATHSPECS"]
_HOOK_VARIABLES += ["GIT_NOGLOB_PATHSPECS", "GIT_ICASE_PATHSPECS"]


def not_ignored(top: Path) -> Iterator[tree.Entry]:
    """Walks the absolute path `top` in a fixed order, with each folder before its contents."""
    root = next(filter(_is_repository, (top, *top.parents)), None)
    ignored = _ignored(root, top) if root else None
    # The user asked for `top`, so if its repository ignores it, only the rules inside it apply.
    if ignored is None or not ignored.isdisjoint(map(str, (top, *top.parents))):
        ignored = _ignored(top, top)
    for entry in tree.walk(top, lambda entry: entry.name != ".git" and entry.path not in ignored):
        yield entry
        if entry.is_dir(follow_symlinks=False) and _is_repository(entry.path):
            ignored.update(_ignored(Path(entry.path), Path(entry.path)))


def _is_repository(folder: str | Path) -> bool:
    return os.path.exists(os.path.join(folder, ".git"))


def _ignored(root: Path, top: Path) -> set[str]:
    """Returns the paths in `top` that `root`'s rules ignore. A folder stands for its contents."""
    if shutil.which("git"):
        try:
            if _is_repository(root):
                return _ask_git(root, top)
            with tempfile.TemporaryDirectory() as empty:  # git answers only for a repository
                _git(Path(empty), "init", "--quiet", "--template=")
                return _ask_git(root, top, f"--git-dir={empty}/.git")
        except subprocess.CalledProcessError as error:
            why = os.fsdecode(error.stderr).strip().partition("\n")[0]
            notify(
                f"warning: git cannot read {root} ({why}), so what its ignore files list is left "
                "out even if it is tracked"
            )
    from .gitignore import ignored_paths

    return ignored_paths(root, top)


def _ask_git(root: Path, top: Path, *flags: str) -> set[str]:
    # With --ignored=matching, git lists a folder only if a rule matches the folder itself. A folder
    # that merely holds nothing but ignored files is therefore uploaded, empty.
    command = [*flags, "--work-tree=.", "--no-optional-locks", "--literal-pathspecs"]
    command += ["-c", "core.fsmonitor=", "status", "--porcelain", "-z", "--no-renames"]
    command += ["--ignored=matching", "--untracked-files=all", "--ignore-submodules=all"]
    records = _git(root, *command, "--", str(top.relative_to(root))).split(b"\0")
    names = (record[3:].rstrip(b"/") for record in records if record.startswith(b"!! "))
    return {os.path.join(root, os.fsdecode(name)) for name in names}


def _git(folder: Path, *arguments: str) -> bytes:
    env = {name: value for name, value in os.environ.items() if name not in _HOOK_VARIABLES}
    env["GIT_CEILING_DIRECTORIES"] = str(folder.parent)  # Git must not search the parent folders.
    return subprocess.run(
        ["git", *arguments],
        cwd=folder,
        env=env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=True,
    ).stdout
