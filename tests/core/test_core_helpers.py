import pytest
from notes import Notes

from steadydet import InputError
from steadydet.core.classes import Category, match_classes
from steadydet.core.files import read_versioned_json, whole_file, write_json
from steadydet.core.problems import Problems
from steadydet.core.sizes import parse_bytes


@pytest.mark.parametrize(
    ("text", "count"),
    [("2G", 2 << 30), (" 1.5 gib ", 3 << 29), ("800MB", 800 << 20), (".5k", 512), ("12", 12)],
)
def test_sizes_are_binary(text, count):
    assert parse_bytes(text) == count


@pytest.mark.parametrize("text", ["", "G", "-1G", "1,5G", "2X", "nan", "9" * 400])
def test_other_sizes_are_refused(text):
    with pytest.raises(ValueError, match="800M"):
        parse_bytes(text)


def test_names_match_classes_and_ids_only_break_ties():
    theirs = [Category(1, "dog"), Category(2, "cat"), Category(3, "cat")]
    ours = [Category(1, "cat"), Category(3, "cat"), Category(2, "owl"), Category(1, None)]
    assert match_classes(ours, theirs) == [1, 2, -1, 0]


def test_both_spellings_of_an_accent_are_one_name():
    assert match_classes([Category(1, "caf\u00e9")], [Category(2, "cafe\u0301")]) == [0]


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "a.json"
    write_json(path, {"version": 1})
    with pytest.raises(RuntimeError), whole_file(path) as file:
        file.write("half")
        raise RuntimeError
    assert read_versioned_json(path, 1) == {"version": 1}
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("text", "fix"), [('{"version": 2}', "Upgrade"), ("{", "Restore"), ("[]", "Restore")]
)
def test_newer_and_damaged_files_are_refused(tmp_path, text, fix):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(InputError, match=rf"a\.json.*{fix}"):
        read_versioned_json(tmp_path / "a.json", 1)


def test_problems_are_counted_with_their_first_places():
    problems, said = Problems(), Notes()
    for place in "abcd":
        problems.add("odd", place)
    problems.report("file", said)
    assert said == ["file: odd (4: a, b, c, ...)."]
