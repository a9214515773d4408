"""Walk an XML file, holding one element at a time."""

from __future__ import annotations

import io
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError, XMLPullParser

from steadydet.core.errors import InputError, reading
from steadydet.core.limits import MAX_DEPTH, MAX_RECORD_CHARACTERS, MAX_RECORD_PARTS, too_long
from steadydet.core.text import encoding_of
from steadydet.formats.parsing.text import head

_CHUNK_CHARACTERS = 1 << 16
_DECLARED_ENCODING = re.compile(rb"""\s*<\?xml[^>]*encoding=["'](?!utf|ucs)([-\w]+)""", re.I)
_DECLARATION = re.compile(r"^([\s\ufeff]*)<\?xml[^>]*\?>")
_FIRST_TAG = re.compile(r"<(?:\w+:)?([A-Za-z]\w*)[\s/>]")
_ENTITY = "<!ENTITY"


def root_tag(path: Path) -> str:
    text = re.sub(r"<!--.*?-->", "", head(path), flags=re.S)
    if doctype := re.search(r"<!DOCTYPE\s+(\w+)", text):
        return doctype[1].lower()
    return tag[1].lower() if (tag := _FIRST_TAG.search(text)) else ""


def elements(path: Path, opened: Collection[str] = ()) -> Iterator[tuple[Element, Element]]:
    """Each child of the root, whole, with its parent. Tags come in lower case, with no namespace.

    A child whose tag is in `opened` may be of any length: its own children come in its place.
    """
    parents: list[Element] = []
    level = count = since_record = since_event = 0
    parser: XMLPullParser[Any] = XMLPullParser(("start", "end"))
    events: Any = parser.read_events
    try:
        with reading(path), path.open("rb") as file:
            text = _as_text(file)
            # The parser refuses a declaration after a blank line, and the text is decoded already.
            chunk = _DECLARATION.sub(r"\1", text.read(_CHUNK_CHARACTERS)).lstrip("\ufeff") or " "
            tail = ""
            while True:
                if not parents and _ENTITY in tail + chunk:
                    raise _refused(path, "it defines XML entities, and the limit on those is 0")
                if chunk:
                    parser.feed(chunk)
                else:
                    parser.close()
                since_record, since_event = since_record + len(chunk), since_event + len(chunk)
                for event, element in events():
                    since_event = 0
                    if event == "start":
                        element.tag = element.tag.rpartition("}")[2].lower()
                        if not parents or (len(parents) == 1 and element.tag in opened):
                            level += 1
                        parents.append(element)
                        if len(parents) > MAX_DEPTH:
                            raise _refused(path, f"it is nested over {MAX_DEPTH} deep, the limit")
                        if (count := count + 1) > MAX_RECORD_PARTS:
                            cause = f"one element holds over {MAX_RECORD_PARTS:,} others, the limit"
                            raise _refused(path, cause)
                        continue
                    parents.pop()
                    if len(parents) == level:
                        yield parents[-1], element
                    if parents and len(parents) <= level:
                        del parents[-1][0]
                        count = since_record = 0
                    level = min(level, len(parents))
                if not chunk:
                    return
                if since_record > MAX_RECORD_CHARACTERS:
                    raise too_long(path)
                # Doubling keeps the parser's repeated scans of one long tag linear in its length.
                wanted = min(since_event, MAX_RECORD_CHARACTERS - since_record)
                tail, chunk = chunk[-len(_ENTITY) :], text.read(max(_CHUNK_CHARACTERS, wanted))
    except ParseError as error:
        cause, (line, column) = str(error).partition(": line")[0], error.position
        raise InputError(
            f"{path}, line {line:,}, column {column + 1:,}: broken XML ({cause}). "
            "Correct that place, or export the file again."
        ) from None
    except UnicodeError:
        raise _refused(path, "its text is not in the encoding that it declares") from None


def _as_text(file: io.BufferedReader) -> io.TextIOWrapper:
    start = file.peek(256)[:256]
    declared = _DECLARED_ENCODING.match(start)
    # labelImg on Windows writes folder names in the local code page. Class names are checked later.
    try:
        encoding = declared[1].decode() if declared else encoding_of(start)
        return io.TextIOWrapper(file, encoding, errors="replace")
    except LookupError:
        raise UnicodeError from None


def _refused(path: Path, cause: str) -> InputError:
    return InputError(f"{path}: {cause}. Export the labels again, as plain UTF-8 XML.")
