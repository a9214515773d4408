"""Walk a large JSON file, holding a short stretch of it at a time.

The standard library's C scanner can parse each element. Unlike the faster libraries it accepts
NaN, which real files hold, and it tells where an error is.
"""

import codecs
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

from steadydet.core.errors import InputError, reading
from steadydet.core.limits import MAX_RECORD_CHARACTERS, MAX_RECORD_PARTS
from steadydet.core.sizes import MIB
from steadydet.core.text import encoding_of

CHUNK_BYTES = MIB // 4  # Small enough that a parsed chunk stays in the CPU's cache.
MAX_ELEMENT_CHARACTERS = MAX_RECORD_CHARACTERS
_LOOKAHEAD = 32  # A number or a keyword this near the buffer's end may be cut short.
_TOKEN = re.compile(r"[^ \t\r\n]")
_CUT_TOKEN = re.compile(r"[-+.\w\\]{0,12}\s*")
_BETWEEN_OBJECTS = re.compile(r"\}\s*,\s*\{")
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|.)")
_DECODER = json.JSONDecoder()
Batch = TypeVar("Batch")


class Single(NamedTuple):
    value: Any


class JsonStream:
    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file, self._path = file, path
        self._head = file.read(4)  # Kept, since a pipe cannot be wound back.
        self._decoder = codecs.getincrementaldecoder(encoding_of(self._head))()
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

    def batches(self, quick: Callable[[str], Batch]) -> Iterator[Batch | Single]:
        """A list of objects, many at a time where `quick` takes them, and else one by one.

        `quick` gets a stretch of the list as a JSON list, and raises ValueError at anything
        unusual. That the stretch parses shows that it ends between two elements.
        """
        refused = None
        for _ in self._members("[", "]"):
            self.peek()
            if not self._exhausted and len(self._text) - self._at < CHUNK_BYTES // 16:
                self._read_more()  # The buffer's end has probably cut this element in two.
            if self._text is not refused:
                try:
                    if not (end := self._last_boundary()):
                        raise ValueError("no whole element is left in the buffer")
                    batch = quick(f"[{self._text[self._at : end]}]")
                except (ValueError, RecursionError):
                    refused = self._text
                else:
                    self._at = end
                    yield batch
                    continue
            yield Single(self.value())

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
                cause = "Nested too deeply, or a number too long, for Python's limits"
                raise self._broken(cause, self._at) from None
            if len(self._text) - self._at > MAX_ELEMENT_CHARACTERS:
                limit = MAX_ELEMENT_CHARACTERS // MIB
                raise self._broken(f"One element is over the limit of {limit} MiB", self._at)
            if sum(self._text.count(opening, self._at) for opening in "[{") > MAX_RECORD_PARTS:
                cause = f"One element holds over {MAX_RECORD_PARTS:,} others, the limit"
                raise self._broken(cause, self._at)
            self._read_more()

    def base64_text(self) -> Iterator[str]:
        """Yields a base64 string of any length in pieces, without its line ends."""
        self._take('"')
        while True:
            end = self._text.find('"', self._at)
            if end < 0 and self._exhausted:
                raise self._broken("Unterminated string", len(self._text))
            # An escape may be cut in two at the buffer's end.
            stop = end if end >= 0 else len(self._text)
            if end < 0 and (cut := self._text.find("\\", max(stop - 6, self._at))) >= 0:
                stop = cut
            piece, self._at = self._text[self._at : stop], stop + (end >= 0)
            yield _ESCAPE.sub(_base64_letter, piece) if "\\" in piece else piece
            if end >= 0:
                return
            self._read_more()

    def finish(self) -> None:
        if self.peek():
            raise self._broken("More text after the end of the JSON value", self._at)

    def _last_boundary(self) -> int:
        end = len(self._text)
        while (end := self._text.rfind("}", self._at, end)) >= 0:
            if _BETWEEN_OBJECTS.match(self._text, end):
                return end + 1
        return 0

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
        wanted = CHUNK_BYTES + min(len(rest), max(MAX_ELEMENT_CHARACTERS - len(rest), 0))
        chunk, self._head = self._head + self._file.read(wanted), b""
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
        if not (line_start := self._text.rfind("\n", 0, position) + 1):
            return self._line, self._column + position
        return self._line + self._text.count("\n", 0, position), position - line_start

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


def _base64_letter(escape: re.Match[str]) -> str:
    code = escape[1]
    return chr(int(code[1:], 16)).strip() if len(code) > 1 else "/" * (code == "/")


@contextmanager
def open_json(path: Path) -> Iterator[JsonStream]:
    with reading(path):
        file = path.open("rb")
    with file:
        yield JsonStream(file, path)
