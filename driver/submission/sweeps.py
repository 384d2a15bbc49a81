"""Turns `--grid` and `--array` into the indices and values of an array."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence

from gpuyard.model.arrays import MAX_ELEMENTS, PLACEHOLDERS, Grid, Indices, grid_size, parse_array
from gpuyard.model.errors import BadInput
from gpuyard.model.spec import Program

from ..host.notices import notify
from .empty_values import ADVICE

GridOption = Mapping[str, Iterable[object] | str]


def parse_grid(given: GridOption) -> Grid:
    grid = []
    for name, values in given.items():
        if not re.fullmatch(r"[A-Za-z_]\w{0,63}", name, re.ASCII):
            raise BadInput(f"--grid {name}: a name has only letters, digits and _")
        if name in PLACEHOLDERS or name in ("id", "name"):
            raise BadInput(
                f"--grid {name}: gpuyard fills in {{{{{name}}}}} itself; use another name"
            )
        if not isinstance(values, Iterable):
            raise BadInput(f"grid: {name} needs a list of values, as in [{values!r}]")
        listed = [v.strip() for v in values.split(",")] if isinstance(values, str) else list(values)
        if not listed or "" in listed:
            raise BadInput(f"--grid {name}: a value is empty. {ADVICE}")
        grid.append((name, tuple(os.fsencode(str(value)) for value in listed)))
    if len({name.upper() for name, _ in grid}) < len(grid):
        raise BadInput("--grid has two names that differ only in letter case")
    if (size := grid_size(tuple(grid))) > MAX_ELEMENTS:
        raise BadInput(f"--grid has {size:,} combinations, and the limit is {MAX_ELEMENTS:,}")
    return tuple(grid)


def indices_of(array: str | None, grid: Grid) -> tuple[Indices | None, int | None]:
    """Returns the indices, and how many elements may run at once. `--array %4` sets only that."""
    last = grid_size(grid) - 1
    text = "" if array is None else str(array).strip()
    if grid and text[:1] in ("", "%"):
        text = f"0-{last}{text}"
    if not text:
        return None, None
    indices, at_once = parse_array(text)
    if grid and indices.ranges[-1][1] > last:
        raise BadInput(f"--array {array} goes beyond the grid, whose indices are 0-{last}")
    return indices, at_once


def indices_from(numbers: Sequence[int]) -> Indices:
    """Packs ascending indices into ranges."""
    ranges: list[tuple[int, int, int]] = []
    for number in numbers:
        first, last, step = ranges[-1] if ranges else (0, 0, 0)
        if ranges and (first == last or number - last == step):
            ranges[-1] = first, number, number - last
        else:
            ranges.append((number, number, 1))
    try:
        return Indices(tuple(ranges))
    except ValueError as error:
        raise BadInput(f"those elements do not fit in one array: {error}. Use --array") from None


def warn_of_unused_names(program: Program) -> None:
    words = b"\0".join(program.argv)
    for name, _ in program.grid:
        variable = f"GPUYARD_GRID_{name.upper()}"
        if (
            program.raw or b"{{%s}}" % name.encode() not in words
        ) and variable.encode() not in words:
            notify(f"warning: the command does not use {{{{{name}}}}}, so it gets only ${variable}")
