"""Walk a large JSON file, holding one element at a time.

The standard library's C scanner parses each element. Unlike the streaming libraries it accepts
NaN and integers of any size, which real files hold, and it tells where an error is.
"""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from steadydet.core.errors import InputError
from steadydet.core.sizes import MIB

CHUNK_BYTES = MIB
MAX_ELEMENT_CHARACTERS = 16 * MIB
_LOOKAHEAD = 32  # A number or a keyword this near the buffer's end may be cut short.
_TOKEN = re.compile(r"[^ \t\r\n]")
_CUT_TOKEN = re.compile(r"[-+.\w\\]{0,12}\s*")
_DECODER = json.JSONDecoder()


class JsonStream:
    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file, self._path = file, path
        self._head = file.read(4)  # Kept, since a pipe cannot be wound back.
        self._decoder = codecs.getincrementaldecoder(json.detect_encoding(self._head))()
        self._bytes_read = 0
        self._text, self._at, self._exhausted = "", 0, False
        self._line, self._column = 1, 0  # Where the buffer starts.

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end of the file."""
        while not (token := _TOKEN.search(self._text, self._at)):
            self._at = len(self._text)
            if self._exhausted:
                return ""
            self._read_more()
        self._at = token.start()
        return token[0]

    def keys(self) -> Iterator[str]:
        """The keys of an object. The caller takes or skips each key's value."""
        for _ in self._members("{", "}"):
            if self.peek() != '"':
                raise self._broken("Expecting a name in double quotes", self._at)
            key = self.value()
            self._take(":")
            yield key

    def items(self) -> Iterator[Any]:
        for _ in self._members("[", "]"):
            yield self.value()

    def skip(self) -> None:
        """Pass over a value, which may be a list or a table of any length."""
        if self.peek() == "[":
            for _ in self.items():
                pass
        elif self.peek() == "{":
            for _ in self.keys():
                self.value()
        else:
            self.value()

    def value(self) -> Any:
        self.peek()
        while True:
            safe_end = len(self._text) - _LOOKAHEAD
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                if self._exhausted or end < safe_end:
                    self._at = end
                    return value
            except json.JSONDecodeError as error:
                cut_short = error.pos >= safe_end or error.msg.startswith("Unterminated")
                if self._exhausted or not cut_short:
                    raise self._broken(error.msg, error.pos) from None
            except (RecursionError, ValueError):
                raise self._broken("Nested too deeply, or a number too long", self._at) from None
            if len(self._text) - self._at > MAX_ELEMENT_CHARACTERS:
                limit = MAX_ELEMENT_CHARACTERS // MIB
                raise self._broken(f"One element is over the limit of {limit} MiB", self._at)
            self._read_more()

    def finish(self) -> None:
        if self.peek():
            raise self._broken("More text after the end of the JSON value", self._at)

    def _members(self, opening: str, closing: str) -> Iterator[None]:
        self._take(opening)
        if self.peek() == closing:
            self._at += 1
            return
        yield
        while self._take("," + closing) == ",":
            yield

    def _take(self, allowed: str) -> str:
        token = self.peek()
        if not token or token not in allowed:
            raise self._broken("Expecting " + " or ".join(map(repr, allowed)), self._at)
        self._at += 1
        return token

    def _read_more(self) -> None:
        self._line, self._column = self._place(self._at)
        rest = self._text[self._at :]
        # Doubling keeps the repeated scans of one long element linear in its length.
        chunk, self._head = self._head + self._file.read(max(CHUNK_BYTES, len(rest))), b""
        self._bytes_read += len(chunk)
        self._exhausted = not chunk
        try:
            self._text, self._at = rest + self._decoder.decode(chunk, self._exhausted), 0
        except UnicodeDecodeError as error:
            if self._exhausted:
                self._text = rest
                raise self._broken("Half a character", len(rest)) from None
            offset = self._bytes_read - len(error.object) + error.start
            raise InputError(
                f"{self._path}, byte {offset:,}: this is not {error.encoding.upper()} text. "
                "Save the file with the UTF-8 encoding."
            ) from None

    def _place(self, position: int) -> tuple[int, int]:
        line_start = self._text.rfind("\n", 0, position) + 1
        column = position - line_start if line_start else self._column + position
        return self._line + self._text.count("\n", 0, position), column

    def _broken(self, cause: str, position: int) -> InputError:
        line, column = self._place(position)
        at_end = _CUT_TOKEN.fullmatch(self._text, position) or cause.startswith("Unterminated")
        fix = "Correct that place, or export the file again."
        if self._exhausted and at_end and not cause.startswith("More text"):
            fix = "The file ends too early; copy or export it again."
        return InputError(
            f"{self._path}, line {line:,}, column {column + 1:,}: broken JSON "
            f"({cause.removesuffix(' at')}). {fix}"
        )


@contextmanager
def open_json(path: Path) -> Iterator[JsonStream]:
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"{path}: cannot open it ({error.strerror}). Check the path.") from error
    with file:
        yield JsonStream(file, path)
