"""Walks a folder without recursion, because a tree can be deeper than Python's stack."""

import os
from collections.abc import Callable, Iterator

Entry = os.DirEntry[str]


def walk(
    top: str | os.PathLike[str], wanted: Callable[[Entry], bool] = lambda _: True
) -> Iterator[Entry]:
    """Yields all that is beneath `top`, sorted by name, with each folder before its contents.

    Symbolic links are not followed. An entry that is not `wanted` is skipped with its contents. A
    folder is read only after it has been yielded, so the caller can act on the folder first.
    """
    pending = _last_first(top)
    while pending:
        if wanted(entry := pending.pop()):
            yield entry
            if entry.is_dir(follow_symlinks=False):
                pending += _last_first(entry.path)


def _last_first(folder: str | os.PathLike[str]) -> list[Entry]:
    with os.scandir(folder) as entries:
        return sorted(entries, key=lambda entry: entry.name, reverse=True)
