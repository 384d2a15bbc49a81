"""Reads a trace's CSV file."""

import csv
import math
from collections.abc import Iterator

from gpuyard.model.errors import BadInput
from gpuyard.model.settings import read_text

MAX_BYTES = 256 << 20


class Row:
    def __init__(self, where: str, cells: dict[str, str]) -> None:
        self.where, self._cells = where, cells

    def text(self, column: str) -> str:
        return self._cells.get(column, "").strip()

    def number(self, column: str, most: float = 1e12) -> float:
        try:
            value = float(self.text(column))
        except ValueError:
            value = math.nan
        if not 0 <= value <= most:
            found = self.text(column)[:50]
            raise BadInput(f"{self.where}: {column} is {found!r}, not a number from 0 to {most:g}")
        return value

    def count(self, column: str, most: float = 1e12) -> int:
        if (value := self.number(column, most)) % 1:
            raise BadInput(f"{self.where}: {column} is {value}, not a whole number")
        return int(value)


def read_rows(path: str, *columns: str) -> Iterator[Row]:
    text = read_text(path, "the trace", MAX_BYTES, errors="backslashreplace")
    reader = csv.reader(text.split("\n"), skipinitialspace=True)
    filled = (cells for cells in reader if any(cell.strip() for cell in cells))
    try:
        header = [name.strip().lower() for name in next(filled, [])]
        if missing := [name for name in columns if header.count(name) != 1]:
            raise BadInput(
                f"{path} needs one column each named {', '.join(missing)}, separated by commas, "
                f"in its first line, which is {','.join(header)[:200]!r}"
            )
        for cells in filled:
            where = f"{path}, line {reader.line_num}"
            if any(cell.strip() for cell in cells[len(header) :]):
                raise BadInput(f"{where} has more cells than the header; is a comma unquoted?")
            yield Row(where, dict(zip(header, cells, strict=False)))
    except csv.Error as error:
        raise BadInput(f"{path}, line {reader.line_num}: {error}") from None
