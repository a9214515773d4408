"""Rows of a CSV file, under a header that may follow a title and use any common separator."""

from __future__ import annotations

import csv
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from steadydet.core.errors import InputError
from steadydet.formats.parsing.text import head, lines

if TYPE_CHECKING:
    from _csv import Reader

_SEPARATORS = ",;\t|"
_TITLE_LINES = 50


class Header(NamedTuple):
    names: list[str]  # In lower case, with only their letters and digits.
    separator: str
    cells: list[str]


def find_header(path: Path, accept: Callable[[Header], object]) -> Header | None:
    for line in re.split(r"[\r\n]+", head(path, 1 << 16))[:_TITLE_LINES]:
        for separator in _SEPARATORS:
            cells = _cells(next(_reader(iter([line.replace("\0", "")]), separator), []))
            if accept(header := Header(list(map(plain, cells)), separator, cells)):
                return header
    return None


def rows(
    path: Path, header: Header, *, is_data: bool = False, width: int = 0
) -> Iterator[tuple[int, list[str]]]:
    """The filled rows under the header, each as long as it, or as `width`.

    With `is_data` the header is the first row.
    """
    reader = _reader((line for _, line in lines(path)), header.separator)
    width, started = width or len(header.cells), False
    try:
        for row in map(_cells, reader):
            if row[: len(header.cells)] == header.cells:  # Joined files repeat it.
                started = True
                if not is_data:
                    continue
            if not started or not any(row):
                continue
            for cell in row:
                if "\n" in cell and any(
                    line.count(header.separator) >= width - 2 for line in cell.split("\n")[1:]
                ):
                    raise InputError(
                        f"{path}, line {reader.line_num - cell.count(chr(10)):,}: a quote opens "
                        "here, "
                        "and takes the rows after it into one cell. Close or remove that quote."
                    )
            if any(row[width:]):
                raise InputError(
                    f"{path}, line {reader.line_num:,}: the row has {len(row)} cells, and the "
                    f"header {width}. Put quotes round any value with a {header.separator!r} in "
                    "it, such as a number with a decimal comma."
                )
            yield reader.line_num, row + [""] * (width - len(row))
    except csv.Error as error:
        raise InputError(
            f"{path}, line {reader.line_num:,}: broken CSV ({error}). Check the quotes up to there."
        ) from None


def plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).lower()


def _reader(text: Iterator[str], separator: str) -> Reader:
    return csv.reader(text, delimiter=separator, skipinitialspace=separator != "\t")


def _cells(row: list[str]) -> list[str]:
    return [cell.strip() for cell in row]
