import gzip
import math
import random
import re
import struct

import numpy as np
import pytest
from coco_files import bitmap_of, labels, picture, split
from PIL import Image
from tf_records import (
    checksum,
    encoded,
    example,
    features,
    field,
    record,
    write_label_map,
    write_records,
)

from steadydet import InputError
from steadydet.data.finding.choice import find_layout
from steadydet.formats.tensorflow.tfrecord import framed, is_compressed

BOX = (0.25, 0.5, 0.75, 1.0)
BITMAP = np.random.default_rng(0).random((30, 40)) < 0.5
PNG = encoded(BITMAP.astype(np.uint8))


@pytest.fixture
def read(tmp_path):
    def opened(*examples, **options):
        names = str(write_label_map(tmp_path / "map.pbtxt", ["cat", "dog"]))
        return labels(write_records(tmp_path / "a.record", examples), labels=names, **options)

    return opened


def test_the_known_record():
    assert (
        framed(b"abc") == record(b"abc") == bytes.fromhex("0300000000000000b099490e6162636e57f121")
    )


@pytest.mark.parametrize("length", [0x8B1F, 0x9C78])
def test_a_length_may_look_like_a_compression_header(length):
    assert not is_compressed(record(bytes(length)))


@pytest.mark.parametrize("compression", [None, "gzip", "zlib"])
@pytest.mark.parametrize("name", ["a.record", "data", "labels.json"])
def test_any_name_and_compression(tmp_path, name, compression):
    path = write_records(tmp_path / name, [features(), features([])], compression)
    found, _ = split(find_layout(path).training_file())
    assert found.object_counts().tolist() == [1, 0]
    assert found.store.objects(0, masks=False).xywh.tolist() == [[10, 15, 20, 15]]


def test_gzip_members_are_joined(tmp_path):
    (tmp_path / "a").write_bytes(gzip.compress(record(example(features()))) * 3)
    assert len(labels(tmp_path / "a")[0]) == 3


def test_flags_and_areas(read):
    flags = {"is_crowd": [1, 0, 0], "group_of": [0, 1, 0], "difficult": [0, 0, 1]}
    given = features([BOX] * 3, area=[7.0, 0.0, -1.0], weight=[1.0] * 3, **flags)
    store, said = read(given)
    objects = store.objects(0, masks=False)
    assert objects.areas.tolist() == [7, 300, 300]
    assert ["duplicate objects" in line for line in said] == [True]
    assert (objects.crowd.tolist(), objects.difficult.tolist()) == ([1, 1, 0], [0, 0, 1])
    assert read(given, crowds_are_objects=True)[0].crowd_count == 0


def test_no_box_is_cut(read):
    assert read(features([BOX] * 3000))[0].object_count == 3000


@pytest.mark.parametrize(
    "masks",
    [
        [PNG],
        [encoded(BITMAP)],
        [encoded(BITMAP.astype(np.uint16))],
        [encoded(Image.fromarray(BITMAP).convert("RGBA"))],
        [encoded(Image.fromarray(BITMAP).convert("P"))],
        BITMAP * 0.5,
    ],
    ids=["grey", "one bit", "16 bits", "RGBA", "palette", "numerical"],
)
def test_mask_forms(read, masks):
    store, said = read(features(mask=masks))
    assert (bitmap_of(store.objects(0, masks=True).masks[0]) == BITMAP).all() and said == []


def test_objects_may_lack_masks(read):
    store, _ = read(features([BOX] * 2, mask=[b"", PNG]), features())
    assert (store.object_count, store.mask_count) == (3, 1)


def turned():
    exif = Image.Exif()
    exif[274] = 6
    return encoded(Image.new("RGB", (40, 30)), "JPEG", exif=exif)


@pytest.mark.parametrize(
    ("given", "line", "objects"),
    [
        (features([BOX, (math.nan, 0, 1, 1)]), "no usable box.*1: record 1 object 1", 2),
        (features([(0.5, 0.5, 1.2, 1)]), "past the image's edge.*record 1 object 0", 2),
        (features([(0.5, 0.5, 0.2, 1)]), "inverted", 2),
        (features(image={"width": 400}), "keep their real size.*1: record 1", 2),
        (features(image={"encoded": turned()}), "EXIF orientations are ignored", 2),
        (features(weight=[0.5]), "weight other than 1", 2),
        (features(**{"keypoint/x": [0.5]}), "keypoints are ignored", 2),
        (features(mask=[encoded(np.ones((15, 20), np.uint8))]), "are scaled", 2),
        (features(mask=[encoded(np.zeros((30, 40), np.uint8))]), "no pixel above 0", 2),
        (features(image={"source_id": "a"}), "source_id is missing or repeated", 2),
    ],
)
def test_oddities_get_a_line(read, given, line, objects):
    for _ in range(2):  # Also from the cache.
        store, (said,) = read(features(**{"keypoint/x": []}), given)
        assert re.search(line, said) and store.object_count == objects
        assert store.declared_size(1) == (40, 30)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (features(label=[1, 1]), "class/label has 2 values, but .*xmin has 1"),
        (features(**{"bbox/ymax": None}), "ymax has 0 values"),
        (features(mask=[PNG, PNG]), "mask has 2 values"),
        (features([(10, 15, 30, 30)]), "look like pixels"),
        (features(text=None, label=None), "has no class"),
        (features(label=[1.5]), "holds 1.5"),
        (features(area=["big"]), "holds bytes"),
        (features(mask=[encoded(np.ones((9, 40), np.uint8))]), "mask 0 is 40 x 9 pixels"),
        (features(mask=[PNG[:60]]), "cannot read mask 0"),
        (features(mask=np.ones(7)), "has 7 numbers"),
        (features(mask=[1, 0]), "neither PNG"),
        (features(image={"format": "raw"}), "format is raw"),
        (features(image={"encoded": None, "width": None}), "no scale"),
        (example(features()) + field(2, b""), "SequenceExample"),
        ({"tokens": [1, 2]}, r"its features are \['tokens'\]"),
        (b"\x09abcdefgh", "not a tf.Example"),
    ],
)
def test_faults_name_their_record(read, given, message):
    offset = len(record(example(features())))
    with pytest.raises(InputError, match=f"a.record, record 1 at byte {offset:,}: .*{message}"):
        read(features(), given)


def test_faults_of_a_whole_set(read):
    with pytest.raises(InputError, match="holds no records"):
        read()
    with pytest.raises(InputError, match="not detection data"):
        read({"image/encoded": PNG, "image/class/label": 3})
    with pytest.raises(InputError, match=r"a\.record, record 1: the class 'bird'"):
        read(features(), features(text=["bird"], label=[3]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (struct.pack("<Q", 2**40) + checksum(struct.pack("<Q", 2**40)), "the limit is 2.00 GiB"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"<html>Sign in</html>", "no TFRecord"),
    ],
)
def test_files_that_are_refused_at_once(tmp_path, content, message):
    (tmp_path / "a.record").write_bytes(content)
    with pytest.raises(InputError, match=message):
        labels(tmp_path / "a.record")


@pytest.mark.parametrize(
    ("given", "ids"),
    [
        (["007", "12"], [7, 12]),
        ([5, 0], [5, 0]),
        (["007", "7"], ["007", 7]),
        (["b.jpg", "a.jpg"], ["b.jpg", "a.jpg"]),
        (["9", "9"], [0, 1]),
        (["9", ""], [0, 1]),
        ([None, None], [0, 1]),
    ],
)
def test_image_ids(read, given, ids):
    store, _ = read(*(features(image={"source_id": value}) for value in given))
    assert [store.image_id(0), store.image_id(1)] == ids


def test_records_without_images(tmp_path):
    bare = features(image={"encoded": b"", "filename": "a.png"})
    path = write_records(tmp_path / "a.record", [bare])
    assert labels(path)[0].object_count == 1
    with pytest.raises(
        InputError, match=r"record 0 \(a.png\): the record holds no image.*--images"
    ):
        split(path)
    file = picture(tmp_path / "elsewhere" / "a.png")
    assert split(path, images=file.parent)[0].path(0) == file
    with pytest.raises(InputError, match=r"record 1 .*1 of 2 hold none"):
        split(write_records(path, [features(), bare]), images=file.parent)


@pytest.mark.parametrize("compression", [None, "gzip", "zlib"])
def test_damage_is_never_misread(tmp_path, compression):
    path, rng = tmp_path / "a.record", random.Random(0)
    whole = write_records(path, [features(mask=[PNG])] * 3, compression).read_bytes()
    digest, each = labels(path)[0].digest, len(record(example(features(mask=[PNG]))))
    for at in [*range(1, 14), *rng.sample(range(14, len(whole)), 50), len(whole) - 1]:
        flipped = whole[:at] + bytes([whole[at] ^ 1 << rng.randrange(8)]) + whole[at + 1 :]
        for content in (flipped, whole[:at]):
            path.write_bytes(content)
            try:
                store = labels(path)[0]
            except InputError as error:
                place = f", record {at // each} at byte {at // each * each:,}: "
                assert (" at byte " if compression else place) in str(error)
            else:  # GZIP's header has a time that nothing checks.
                assert store.digest == digest if compression else len(content) == len(store) * each


def test_damage_under_a_good_checksum_gives_no_traceback(read):
    rng = random.Random(0)
    whole = example(features(mask=[PNG], area=[3.0], image={"source_id": "1", "encoded": PNG}))
    for _ in range(200):
        content = bytearray(whole)
        content[rng.randrange(len(whole))] = rng.choice([0, 255, rng.randrange(256)])
        try:
            read(bytes(content))
        except InputError as error:
            assert "a.record" in str(error)


@pytest.mark.parametrize(
    ("name", "images", "counts", "masks"),
    [
        ("roboflow_tfrecord/valid", 200, {"cube": 200}, 0),
        ("roboflow_tfrecord/test", 100, {"cube": 100}, 0),
        ("tfod_masks", 32, {"speaker076": 24, "cup026": 25}, 49),
        ("tfod_records/wind_turbine", 80, {"wind turbine": 82}, 0),
        ("tfod_records/anki_cars", 36, {"car-red": 19, "car-blue": 17, "phone": 16}, 0),
        ("tfod_records/hyphal_tips/train.record", 226, [967], 0),
        ("tfod_records/hyphal_tips", 25, [108], 0),
        ("raccoon/data/test.record", 40, {"raccoon": 44}, 0),
    ],
)
def test_real_records(real_data, name, images, counts, masks):
    store = split(find_layout(real_data(name)).scoring_file())[0].store
    found = dict(
        zip([category.name for category in store.classes], store.class_counts, strict=True)
    )
    assert (found if isinstance(counts, dict) else store.class_counts) == counts
    assert (len(store), store.mask_count) == (images, masks)


def test_cvat_s_records_equal_its_coco_export(real_data):
    def boxes(form):
        store = labels(find_layout(real_data("cvat_voc100") / form).scoring_file())[0]
        assert (len(store), store.object_count, len(store.classes)) == (100, 273, 20)
        return sorted(
            (store.image_name(image), store.classes[label].name, box.round(2).tolist())
            for image in range(len(store))
            for objects in [store.objects(image, masks=False)]
            for label, box in zip(objects.labels, objects.xywh, strict=True)
        )

    assert boxes("tfrecord_format") == boxes("coco_format_v1")
