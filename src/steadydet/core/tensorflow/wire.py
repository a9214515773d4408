"""Walk a protocol buffer in place, so that its tensors are not copied. Faults raise ValueError."""

import mmap
from collections.abc import Iterator
from typing import NamedTuple

_VARINT, _WITH_LENGTH = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_MOST_AXES = 8


class Span(NamedTuple):
    buffer: bytes | mmap.mmap
    start: int
    end: int

    @classmethod
    def of(cls, buffer: bytes | mmap.mmap) -> "Span":
        return cls(buffer, 0, len(buffer))

    def content(self) -> bytes:
        return self.buffer[self.start : self.end]

    def text(self) -> str:
        return self.buffer[self.start : min(self.end, self.start + 1024)].decode(errors="replace")

    def fields(self) -> Iterator[tuple[int, "int | Span"]]:
        """Each field's number, with its value if that is a varint, and else its place."""
        at = self.start
        while at < self.end:
            tag, at = varint(self.buffer, at, self.end)
            if tag & 7 in (_VARINT, _WITH_LENGTH):
                value, at = varint(self.buffer, at, self.end)
            elif not (value := _FIXED_BYTES.get(tag & 7, 0)):
                raise ValueError("it is not a protocol buffer")
            if tag & 7 == _VARINT:
                yield tag >> 3, value
            elif (at := at + value) > self.end:
                raise ValueError("it ends too soon")
            else:
                yield tag >> 3, Span(self.buffer, at - value, at)

    def parts(self, number: int) -> Iterator["Span"]:
        return (v for field, v in self.fields() if field == number and isinstance(v, Span))

    def part(self, *numbers: int) -> "Span":
        """The first field with each number in turn, one inside the other. Empty if absent."""
        span = self
        for number in numbers:
            span = next(span.parts(number), Span.of(b""))
        return span

    def number(self, number: int) -> int:
        return next((v for field, v in self.fields() if field == number and isinstance(v, int)), 0)

    def shape(self) -> tuple[int, ...]:
        """This span as a TensorShapeProto."""
        sides = []
        for axis in self.parts(2):
            sides.append(axis.number(1))
            if len(sides) > _MOST_AXES:
                raise ValueError(f"a tensor has over {_MOST_AXES} axes")
        return tuple(sides)


def varint(buffer: bytes | mmap.mmap, at: int, end: int) -> tuple[int, int]:
    """The number that starts at `at`, and the place after it."""
    value = 0
    for count, byte in enumerate(buffer[at : min(at + 10, end)]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise ValueError("it ends too soon")
