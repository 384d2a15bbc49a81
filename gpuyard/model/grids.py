"""The values of a sweep. Each index of an array stands for one combination of them."""

import math

Grid = tuple[tuple[str, tuple[bytes, ...]], ...]
"""Each name with its values. The last name's values change fastest from index to index."""

PLACEHOLDERS = ("gpus", "local_gpus", "resources_file", "rank", "index", "port", "output")
"""The placeholders that every command may use. A grid adds its own names to them."""


def grid_size(grid: Grid) -> int:
    return math.prod(len(values) for _, values in grid)


def values_at(grid: Grid, index: int) -> dict[str, bytes]:
    chosen = {}
    for name, values in reversed(grid):
        index, position = divmod(index, len(values))
        chosen[name] = values[position]
    return dict(reversed(chosen.items()))
