"""Byte counts as people write them. Every unit is binary: 2G is 2 GiB."""

import re

MIB = 1 << 20
GIB = 1 << 30
_SIZE = re.compile(r"(\d{1,20}(?:\.\d*)?|\.\d+)\s*(?:([KMGT])(?:I?B)?|B)?")


def parse_bytes(text: str) -> int:
    match = _SIZE.fullmatch(text.strip().upper())
    if not match:
        raise ValueError(f"{text!r} is not a size; write it like 800M or 2.5G")
    power = " KMGT".index(match[2] or " ")
    return int(float(match[1]) * 1024**power)


def format_bytes(count: float) -> str:
    if 0 < count < MIB:
        return f"{count / 1024:.0f} KiB"
    return f"{count / GIB:.2f} GiB" if count >= GIB else f"{count / MIB:.0f} MiB"


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
