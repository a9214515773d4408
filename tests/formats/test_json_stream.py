import io
import json
import random
import re
from pathlib import Path

import pytest

from steadydet import InputError
from steadydet.formats.parsing import json_stream
from steadydet.formats.parsing.json_stream import JsonStream

TEXT = (
    '{"a": [1, -2.5e-3, true, null, NaN, -Infinity, 123456789012345678901234567890123456789],\r\n'
    ' "é😀": [{"b": "x\\"\\\\\\u00e9\\ud83d\\ude00 and a tail of plain text", "c": [[], {}]}],\n'
    '\n\t"d": {"e": false}, "f": [], "g": 10.25}'
)


@pytest.fixture(params=[1, 7, 1 << 20])
def chunk(request, monkeypatch):
    monkeypatch.setattr(json_stream, "CHUNK_BYTES", request.param)


def parse(data, kind=io.BytesIO):
    stream = JsonStream(kind(data), Path("f.json"))
    found = {
        key: list(stream.items()) if stream.peek() == "[" else stream.value()
        for key in stream.keys()  # noqa: SIM118 (not a dict)
    }
    stream.finish()
    return json.dumps(found)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_equals_json_loads(chunk, encoding):
    for padding in range(12):
        assert parse((" " * padding + TEXT).encode(encoding)) == json.dumps(json.loads(TEXT))


def test_a_pipe_can_be_read():
    class Pipe(io.BytesIO):
        seek = tell = None

    assert parse(b'{"a": [1]}', Pipe) == '{"a": [1]}'


def test_every_truncation_is_called_one(chunk):
    data = TEXT.encode()
    for end in range(len(data)):
        with pytest.raises(InputError, match=r"f\.json, line \d+, column \d+: .*ends too early"):
            parse(data[:end])


def test_damage_is_placed_where_json_loads_places_it(chunk):
    rng = random.Random(0)
    for _ in range(400):
        at = rng.randrange(1, len(TEXT))
        text = TEXT[:at] + rng.choice(["", *'@,:"[]{}\n0']) + TEXT[at + 1 :]
        try:
            expected = json.dumps(json.loads(text))
        except json.JSONDecodeError as error:
            # Python 3.13 moved the place of a trailing comma.
            place = "" if "trailing" in error.msg else f"line {error.lineno}, column {error.colno}:"
            with pytest.raises(InputError, match=f"f.json, {place}"):
                parse(text.encode())
        else:
            assert parse(text.encode()) == expected


@pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"])
def test_another_encoding_is_named_with_its_byte(chunk, mark):
    with pytest.raises(InputError, match=rf"byte {10 + len(mark)}: this is not UTF-8.*Save"):
        parse(mark + '{"a": "café au lait"}'.encode("cp1252"))


def test_text_after_the_end_is_refused():
    with pytest.raises(InputError, match=r"column 4: .*More text.*Correct"):
        parse(b"{} x")


def test_one_element_is_limited_but_a_list_is_not(monkeypatch):
    monkeypatch.setattr(json_stream, "CHUNK_BYTES", 16)
    monkeypatch.setattr(json_stream, "MAX_ELEMENT_CHARACTERS", 200)
    long_list = json.dumps({"a": list(range(1000))})
    assert parse(long_list.encode()) == long_list
    with pytest.raises(InputError, match=r"column 7: .*over the limit"):
        parse(json.dumps({"a": "x" * 1000}).encode())


def test_deep_nesting_is_refused():
    with pytest.raises(InputError, match=re.escape("Nested too deeply")):
        parse(b'{"a": ' + b"[" * 1_000_000)
