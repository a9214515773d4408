import re

import pytest

from steadydet import InputError
from steadydet.formats.label_map import Item, parse_label_map
from steadydet.formats.tensorflow.tf_classes import mapped_classes, own_classes
from steadydet.formats.tensorflow.tf_detection import ClassTag

PETS = "item { id: 1 name: '/m/1' display_name: 'cat' } item { id: 5 name: 'dog' }"


def resolve(tags, text=PETS):
    places = {ClassTag(*tag): f"record {n}" for n, tag in enumerate(tags)}
    return mapped_classes(places, parse_label_map(text.encode(), "map"), "map")


def test_real_maps_have_their_stated_counts(real_data):
    root = real_data("tfod_label_maps")
    counts = {}
    for note in root.glob("*/SOURCE.txt"):
        pattern = r"(\S+\.pbtxt)(?:: (\d+) items|\n  Repo.*?Holds: +(\d+))"
        for name, items, classes in re.findall(pattern, note.read_text("utf-8"), re.S):
            counts[note.with_name(name)] = int(items or classes)
    found = {path: len(parse_label_map(path.read_bytes(), path)) for path in root.glob("*/*.pbtxt")}
    assert found == counts


@pytest.mark.parametrize(
    "text",
    [
        'item {\r\n\tname:"cat",\r\n\tid:1,\r\n},',
        "\ufeffitem: { id: '1'; name: 'cat' keypoints { id: 0 label: 'nose' } frequency: RARE }",
        "item: [{ id: 1 name: 'c' \"at\" ancestor_ids: [2, 3] }]  # The only one.",
    ],
)
def test_ways_to_write_an_item(text):
    assert parse_label_map(text.encode(), "map") == [Item(1, "cat", "")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lists no classes"),
        ("item { id: 0 name: 'background' }", "lists no classes"),
        ("\nitem { name: 'a' }", "line 2: this item has no id"),
        ("item { id: -1 name: 'a' }", "id is '-1'"),
        ("item { id: 1 nme: 'a' }", "Did you mean name"),
        ("item { id: 1 name: 'a' id: 2 name: 'b' }", "needs one plain id"),
        ("model { }", "found model, but a label map"),
        (r"item { id: 1 name: '\351' }", "do not spell UTF-8"),
    ],
)
def test_faults(text, message):
    with pytest.raises(InputError, match=message):
        parse_label_map(text.encode(), "map")


@pytest.mark.parametrize(
    ("tags", "ids", "note"),
    [
        ([("cat", 1), ("/m/1", None), (None, 5)], [1, 1, 5], None),
        ([("cat", 5), ("dog", 1)], [1, 5], "the text decides ('cat' is 1, not 5;"),
        ([("kitty", 1), ("dog", 5)], [1, 5], "the ids decide ('kitty' is 'cat')"),
        ([("Cat ", 1), ("cat", 1)], [1, 1], "the ids decide"),
    ],
)
def test_text_beats_label(tags, ids, note):
    classes = resolve(tags)
    assert (classes.names, list(classes.ids.values())) == ({1: "cat", 5: "dog"}, ids)
    assert [note in line for line in classes.notes] == [True] * bool(note)


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        (
            [("cat", 1), ("dogs", None)],
            "record 1: the class 'dogs' is not in map. Did you mean dog",
        ),
        ([("bird", 2)], "nor is its id, 2"),
        ([(None, 0)], "start at 1"),
        ([("cat", 1), ("bird", 1)], "is no guide: that is 'cat'"),
        ([("dog", 2), ("bird", 1)], "ids are not the map's"),
    ],
)
def test_a_class_that_does_not_resolve(tags, message):
    with pytest.raises(InputError, match=f"{message}.*--labels"):
        resolve(tags)


def test_background_and_repeats():
    text = "item {id: 0 name: 'background'} item {id: 2 name: 'car'} item {id: 2 name: 'van'} "
    text += "item {id: 3 name: 'bat'} item {id: 4 name: 'bat'}"
    classes = resolve([("background", 0), ("van", 2), ("bat", 3), ("bat", None)], text)
    assert classes.names == {2: "car", 3: "bat", 4: "bat"}
    assert list(classes.ids.values()) == [None, 2, 3, 4]
    assert "'van' is 'car'" in classes.notes[0]


@pytest.mark.parametrize(
    ("tags", "names", "ids"),
    [
        ([("dog", 7), ("cat", 3), (None, 7), ("cat", None)], {3: "cat", 7: "dog"}, [7, 3, 7, 3]),
        ([("dog", None), ("cat", None)], {1: "cat", 2: "dog"}, [2, 1]),
        ([("dog", 1), ("cat", 1)], {1: "cat", 2: "dog"}, [2, 1]),
        ([("dog", 4), ("dog", 5)], {1: "dog"}, [1, 1]),
        ([(None, 10), (None, 2)], {2: "2", 10: "10"}, [10, 2]),
    ],
)
def test_classes_without_a_map(tags, names, ids):
    classes = own_classes([ClassTag(*tag) for tag in tags])
    assert (classes.names, list(classes.ids.values())) == (names, ids)
