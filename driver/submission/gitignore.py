"""Applies git's ignore files where git itself is not installed, or cannot read the repository.

It does not know which files are tracked, and it does not read git's configuration.
"""

import os
import re
from contextlib import suppress
from pathlib import Path

from pathspec import GitIgnoreSpec

from ..host import tree

Rules = list[tuple[str, GitIgnoreSpec]]
"""Pairs of a folder and the patterns that are relative to it, with the nearest folder first."""


def ignored_paths(root: Path, top: Path) -> set[str]:
    """Finds what `root`'s rules ignore in `top` or its parents, outside nested repositories."""
    ignored: set[str] = set()
    above = {str(top), *map(str, top.parents)}
    config = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    files = root / ".gitignore", _git_folder(root) / "info/exclude", Path(config, "git/ignore")
    rules = {str(root): [rule for file in files for rule in _read(str(root), file)]}

    def to_enter(entry: tree.Entry) -> bool:
        if entry.name == ".git" or not (entry.path in above or entry.path.startswith(inside)):
            return False
        inherited = rules[os.path.dirname(entry.path)]
        is_folder = entry.is_dir(follow_symlinks=False)
        if _matches(inherited, entry.path + "/" * is_folder):
            ignored.add(entry.path)
            return False
        return is_folder and not os.path.exists(os.path.join(entry.path, ".git"))

    inside = os.path.join(top, "")
    for folder in tree.walk(root, to_enter):
        own = _read(folder.path, Path(folder.path, ".gitignore"))
        rules[folder.path] = own + rules[os.path.dirname(folder.path)]
    return ignored


def _matches(rules: Rules, path: str) -> bool:
    for folder, patterns in rules:
        verdict = patterns.check_file(path.removeprefix(folder).lstrip("/")).include
        if verdict is not None:
            return verdict
    return False


def _git_folder(root: Path) -> Path:
    """Finds git's folder. In a submodule or a linked worktree, `.git` is a file that names it."""
    folder = root / ".git"
    with suppress(OSError):
        folder = root / _text(folder).removeprefix("gitdir:").strip()
        folder = folder / _text(folder / "commondir").strip()
    return folder


def _read(folder: str, file: Path) -> Rules:
    if not os.path.isfile(file) or (file.name == ".gitignore" and file.is_symlink()):
        return []
    specs = []
    for line in _text(file).split("\n"):
        with suppress(ValueError, re.error):  # to git, a malformed pattern just matches nothing
            specs.append(GitIgnoreSpec.from_lines([line]))
    return [(folder, GitIgnoreSpec([pattern for spec in specs for pattern in spec.patterns]))]


def _text(file: Path) -> str:
    return file.read_text(encoding="utf-8-sig", errors="surrogateescape")
