"""What `--upload` takes from a folder: what git would, whether or not it is a repository."""

import os
from collections.abc import Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from gpuyard.model.errors import BadInput
from gpuyard.model.settings import read_text

Rules = list[tuple[Path, GitIgnoreSpec]]


def not_ignored(top: Path) -> Iterator[Path]:
    """In a fixed order, each folder before what is in it."""
    rules: Rules = []
    root = next((folder for folder in (top, *top.parents) if (folder / ".git").exists()), top)
    rules += _rules(root, root / ".git/info/exclude")
    for folder in reversed([parent for parent in top.parents if parent.is_relative_to(root)]):
        rules += _rules(folder, folder / ".gitignore")
    return _walk(top, rules)


def _rules(folder: Path, file: Path) -> Rules:
    if not os.path.isfile(file):
        return []
    try:
        return [(folder, GitIgnoreSpec.from_lines(read_text(file, "the ignore file").split("\n")))]
    except BadInput:
        raise
    except ValueError as error:
        raise BadInput(f"{file}: {error}") from None


def _walk(folder: Path, above: Rules) -> Iterator[Path]:
    rules = above + _rules(folder, folder / ".gitignore")
    for path in sorted(folder.iterdir()):
        is_folder = path.is_dir() and not path.is_symlink()
        verdicts = (
            spec.check_file(path.relative_to(base).as_posix() + "/" * is_folder).include
            for base, spec in reversed(rules)  # the nearest file that has an opinion decides
        )
        if path.name != ".git" and not next((each for each in verdicts if each is not None), False):
            yield path
            if is_folder:
                yield from _walk(path, rules)
