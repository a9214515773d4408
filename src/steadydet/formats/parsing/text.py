"""Lines and numbers, as people and spreadsheets save them."""

import io
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from steadydet.core.errors import InputError, brief, reading
from steadydet.core.geometry.masks import MAX_PIXELS
from steadydet.core.limits import MAX_RECORD_CHARACTERS, too_long
from steadydet.core.text import encoding_of, file_head

_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
LARGEST_LIKELY_SIDE = 20_000
_SPREADSHEET_ERRORS = (
    *("#N/A", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!", "#SPILL!", "#CALC!"),
    "#ERROR!",
)


def head(path: Path, count: int = 4096) -> str:
    """The start of a file, for recognising its format. It is empty if the file cannot be read."""
    return (file_head(path, count) or "").replace("\r", "\n").lstrip("\ufeff \t\n")


def json_head(path: Path) -> str:
    """A longer start, since a JSON file's telling keys may follow an embedded image or settings."""
    return head(path, 1 << 18)


def head_lines(path: Path) -> list[str]:
    return [line.strip() for line in head(path).splitlines() if line.strip()]


def lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line with its number, from 1, and with its line end."""
    with reading(path), path.open("rb") as file:
        encoding = encoding_of(file.peek(4)[:4])
        text = io.TextIOWrapper(file, encoding, errors="replace")
        for count, line in enumerate(iter(lambda: text.readline(MAX_RECORD_CHARACTERS), ""), 1):
            if len(line) == MAX_RECORD_CHARACTERS:
                raise too_long(f"{path}, line {count:,}")
            if "\ufffd" in line or "\0" in line:
                raise not_utf8(f"{path}, line {count:,}")
            yield count, line.lstrip("\ufeff")  # Joined files keep each one's BOM.


def filled_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The stripped lines that are not blank, each with its number."""
    return ((count, text) for count, line in lines(path) if (text := line.strip()))


def is_comment(line: str) -> bool:
    """A spreadsheet's error value also starts with #, but it begins a faulty row."""
    return line.startswith("#") and not line.startswith(_SPREADSHEET_ERRORS)


def not_utf8(place: object) -> InputError:
    return InputError(f"{place}: this is not UTF-8 text. Save the file with the UTF-8 encoding.")


def number(text: str | None, noun: str, largest: float = LARGEST_LIKELY_SIDE) -> float:
    """Empty text gives NaN. A decimal comma is accepted, unless it could also mark thousands."""
    if not text or text.isspace():
        return math.nan
    try:
        value = float(text.replace(",", ".").replace("_", "?"))
    except ValueError:
        raise ValueError(f"{noun} must be a number, not {brief(text)}") from None
    if "," in text:
        refuse_grouped(text, noun, largest)
    return value


def refuse_grouped(text: str, noun: str, largest: float) -> None:
    if _GROUPED.fullmatch(text := text.strip()) and abs(int(re.sub("[.,]", "", text))) <= largest:
        raise ValueError(
            f"{noun} is {text}, which could be a decimal or have a thousands separator; "
            "write it with no separator, or with a decimal point and another count of decimals"
        )


def image_size(width: float, height: float) -> tuple[int, int]:
    """0 x 0 where the file does not say."""
    if math.isnan(width) or math.isnan(height) or width * height == 0:
        return 0, 0
    if min(width, height) < 1 or width % 1 or height % 1:
        raise ValueError(f"an image cannot be {width:g} x {height:g} pixels")
    if width * height > MAX_PIXELS:
        raise ValueError(
            f"an image cannot be {width:g} x {height:g} pixels; the limit is {MAX_PIXELS:,} in all"
        )
    return round(width), round(height)


@contextmanager
def placed(path: Path, place: str) -> Iterator[None]:
    """Gives the ValueError of one entry its file and place."""
    try:
        yield
    except (ValueError, OverflowError) as error:
        raise InputError(f"{path}, {place}: {error}. Correct or remove that entry.") from None
