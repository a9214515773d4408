"""Protocol buffers' text format, with no schema: pipeline configs and label maps.

protobuf's own parser needs the schema and stops at a field that is not in it. Here every field is
kept, with its line, so that each can be accounted for.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from steadydet.core.errors import InputError, brief
from steadydet.core.limits import MAX_DEPTH
from steadydet.core.sizes import MIB
from steadydet.core.text import decoded

MAX_BYTES = 16 * MIB
_TOKEN = re.compile(
    r"[\s\ufeff]+|\#[^\r\n]*"
    r"""|(?P<quoted>"[^"\\\n]*(?:\\.[^"\\\n]*)*"|'[^'\\\n]*(?:\\.[^'\\\n]*)*')"""
    r"|(?P<word>[-+.\w]+)|(?P<sign>.)"
)
_ESCAPE = re.compile(
    rb"\\(?:([0-7]{1,3})|x([0-9a-fA-F]{1,2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|(.))", re.S
)
_LETTERS = dict(zip(b"abfnrtv\\'\"?", b"\a\b\f\n\r\t\v\\'\"?", strict=True))
_CLOSING = {"{": "}", "<": ">"}


class Scalar(NamedTuple):
    raw: str  # Without its quotes, and with backslashes as written, which a Windows path needs.
    quoted: bool

    @property
    def text(self) -> str:
        """The value with its escapes decoded. Raises ValueError if the result is not UTF-8."""
        return _ESCAPE.sub(_unescaped, self.raw.encode()).decode()


class Entry(NamedTuple):
    """One field. A list such as `a: [1, 2]` becomes one entry for each member."""

    name: str
    value: Scalar | list[Entry]
    line: int
    file: object = None  # Set only when a config is merged from several YAML files.


class _Token(NamedTuple):
    kind: str
    text: str
    line: int


def parse_text_proto(content: bytes, origin: object) -> list[Entry]:
    if len(content) > MAX_BYTES:
        raise InputError(f"{origin} is over {MAX_BYTES // MIB} MiB, the limit for such a file.")
    try:
        text = decoded(content)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{origin}, line {line:,}: this is not {error.encoding.upper()} text. "
            "Save the file as text, with the UTF-8 encoding."
        ) from None
    return _Parser(re.sub(r"\r\n?", "\n", text), origin).entries(None, 0)


class _Parser:
    def __init__(self, text: str, origin: object) -> None:
        self._origin, self._tokens = origin, _tokens(text)
        self._next = next(self._tokens)

    def entries(self, opening: _Token | None, depth: int) -> list[Entry]:
        if depth > MAX_DEPTH:
            raise self._broken(f"blocks are nested over {MAX_DEPTH} deep, which is the limit")
        entries: list[Entry] = []
        while not (opening and self._accept(_CLOSING[opening.text])):
            if self._next.kind == "end" and opening:
                raise self._broken(f"the {opening.text} of line {opening.line:,} is never closed")
            if self._next.kind == "end":
                break
            if self._next.kind != "word" or not self._next.text.isidentifier():
                raise self._unexpected("a field's name")
            name, has_colon = self._take(), self._accept(":")
            if self._accept("["):
                while not self._accept("]"):
                    entries.append(Entry(name.text, self._value(depth), name.line))
                    if self._next.text != "]" and not self._accept(","):
                        raise self._unexpected('"," or "]"')
            elif has_colon or self._next.text in _CLOSING:
                entries.append(Entry(name.text, self._value(depth), name.line))
            else:
                raise self._unexpected(f'":" or "{{" after {name.text}')
            if not self._accept(","):
                self._accept(";")
        return entries

    def _value(self, depth: int) -> Scalar | list[Entry]:
        if self._next.text in _CLOSING:
            return self.entries(self._take(), depth + 1)
        if self._next.kind == "word":
            return Scalar(self._take().text, quoted=False)
        if self._next.kind != "quoted":
            raise self._unexpected("a value")
        parts = []
        while self._next.kind == "quoted":  # Adjacent strings are joined.
            parts.append(self._take().text[1:-1])
        return Scalar("".join(parts), quoted=True)

    def _take(self) -> _Token:
        token, self._next = self._next, next(self._tokens, self._next)
        return token

    def _accept(self, sign: str) -> bool:
        return self._next.text == sign and bool(self._take())

    def _unexpected(self, wanted: str) -> InputError:
        text = self._next.text
        if text in ("'", '"'):
            return self._broken("this quote is not closed on its line")
        if text and text in "\u2018\u2019\u201c\u201d":
            return self._broken(f"{text} is a word processor's quote, where a straight one belongs")
        return self._broken(f"expected {wanted}, found {brief(text) if text else 'the end'}")

    def _broken(self, cause: str) -> InputError:
        return InputError(f"{self._origin}, line {self._next.line:,}: {cause}. Correct that place.")


def _tokens(text: str) -> Iterator[_Token]:
    line = 1
    for match in _TOKEN.finditer(text):
        if match.lastgroup:
            yield _Token(match.lastgroup, match[0], line)
        else:
            line += match[0].count("\n")
    yield _Token("end", "", line)


def _unescaped(match: re.Match[bytes]) -> bytes:
    octal, hexadecimal, short, long, letter = match.groups()
    if letter:
        return bytes([_LETTERS[letter[0]]]) if letter[0] in _LETTERS else match[0]
    if short or long:
        return chr(min(int(short or long, 16), 0x110000)).encode()
    return bytes([int(octal, 8) if octal else int(hexadecimal, 16)])
