import random

import pytest

from steadydet import InputError
from steadydet.core.text_proto import MAX_BYTES, Scalar, parse_text_proto

SAMPLE = """# A comment
model { ssd: { num_classes: 3; scales: [.5, 8e-2] } }
path: "C:\\data\\train" 'x'
blocks: [{a: -1}, <b: True>], empty {}
"""


def plain(entries):
    return [
        (e.name, e.value.raw if isinstance(e.value, Scalar) else plain(e.value)) for e in entries
    ]


def parse(text):
    return parse_text_proto(text.encode(), "a.config")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_every_field_is_kept_with_its_line(encoding, newline):
    entries = parse_text_proto(SAMPLE.replace("\n", newline).encode(encoding), "a")
    assert plain(entries) == [
        ("model", [("ssd", [("num_classes", "3"), ("scales", ".5"), ("scales", "8e-2")])]),
        ("path", "C:\\data\\trainx"),
        ("blocks", [("a", "-1")]),
        ("blocks", [("b", "True")]),
        ("empty", []),
    ]
    assert [entry.line for entry in entries] == [2, 3, 4, 4, 4]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (r"'caf\303\251'", "café"),
        (r'"\xc3\xa9 \u00e9 \U0001F600"', "é é \U0001f600"),
        (r"'it\'s \"#1\"\t\\'", 'it\'s "#1"\t\\'),
        (r"'C:\Users\Public_files'", r"C:\Users\Public_files"),
        ("'猫'", "猫"),
        ("''", ""),
    ],
)
def test_escapes(written, meant):
    assert parse(f"a: {written}")[0].value.text == meant


@pytest.mark.parametrize("written", [r"\351", r"\777", r"\ud800", r"\UFFFFFFFF"])
def test_escapes_that_spell_nothing(written):
    with pytest.raises(ValueError):
        _ = parse(f"a: '{written}'")[0].value.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a {\n b: 1\n", "line 3: the { of line 1 is never closed"),
        ("a: 1\n}", "line 2: expected a field's name, found '}'"),
        ("a: 'b\nc: 1", "line 1: this quote is not closed"),
        ("a: \u201cb\u201d", "word processor"),
        ("a = 1", 'expected ":" or "{" after a'),
        ("a: [1 2]", 'expected "," or "]"'),
        ("a: [1,", "expected a value, found the end"),
        ("a {" * 1000, "nested over 64"),
    ],
)
def test_a_fault_names_its_line(text, message):
    with pytest.raises(InputError) as caught:
        parse(text)
    assert message in str(caught.value)


def test_files_that_are_not_such_text():
    with pytest.raises(InputError, match="line 2: this is not UTF-8"):
        parse_text_proto(b"a: 1\nb: 'caf\xe9'", "a")
    with pytest.raises(InputError, match="over 16 MiB"):
        parse_text_proto(bytes(MAX_BYTES + 1), "a")


def test_damage_gives_a_result_or_a_message():
    rng = random.Random(0)
    for _ in range(3000):
        content = bytearray(SAMPLE.encode())
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(content))
            content[at : at + rng.randint(0, 3)] = rng.choices(b"{}<>[]:;,'\"\\#\n\0\xff a1", k=2)
        try:
            parse_text_proto(bytes(content), "a")
        except InputError as error:
            assert str(error).startswith("a, line ")


def test_real_configs_parse(real_data):
    for path in real_data("tfod_configs").rglob("*.config"):
        assert "model" in [entry.name for entry in parse_text_proto(path.read_bytes(), path)]
