from collections import Counter

import numpy as np
import pytest
from label_files import contents, read
from PIL import Image

from steadydet.data.finding.choice import find_layout
from steadydet.formats.table import format_of

VOC100 = {"unnamed": (100, 273)}


@pytest.mark.parametrize(
    ("name", "kind", "splits", "classes"),
    [
        (
            "bccd",
            "voc",
            {"train": (205, 2805), "val": (87, 1138), "test": (72, 945)},
            {"RBC": 4155, "WBC": 372, "Platelets": 361},
        ),
        ("raccoon", "voc", {"unnamed": (200, 217)}, 1),
        ("raccoon/data", "csv", {"train": (160, 173), "test": (40, 44)}, 1),
        ("raccoon/data/test.record", "tfrecord", {"unnamed": (40, 44)}, 1),
        ("roboflow_yolo", "yolo", {"train": (63, 5998), "val": (20, 2127), "test": (4, 677)}, 1),
        ("yolo_seg", "yolo", {"train": (51, 1200), "val": (5, 120), "test": (2, 48)}, 1),
        ("coco_val2017", "coco", {"unnamed": (206, 1786)}, 80),
        ("eval_cases", "coco", {"val": (100, 839)}, 70),
        ("roboflow_seg", "coco", {"train": (48, 1488), "val": (108, 3849)}, 10),
        ("roboflow_tfrecord", "tfrecord", {"val": (200, 200), "test": (100, 100)}, 1),
        ("tfod_masks", "tfrecord", {"train": (32, 49)}, 2),
        ("tfod_records/wind_turbine", "tfrecord", {"test": (80, 82)}, 1),
        (
            "tfod_records/anki_cars",
            "tfrecord",
            {"test": (36, 52)},
            {"car-red": 19, "car-blue": 17, "phone": 16},
        ),
        ("tfod_records/hyphal_tips", "tfrecord", {"train": (226, 967), "test": (25, 108)}, 1),
        ("cvat_voc100/cvat_format", "cvat", VOC100, 20),
        ("cvat_voc100/pascalvoc_format", "voc", VOC100, 20),
        ("cvat_voc100/imagenet_format", "voc", VOC100, 20),
        ("cvat_voc100/yolo_format", "yolo", {"train": (100, 273)}, 20),
    ],
)
def test_counts_are_those_that_the_source_states(real_data, name, kind, splits, classes):
    data, listed = real_data(name), Counter()
    sources = find_layout(data).splits()
    stores = {split: read(data, split)[0] for split in sources}
    assert {format_of(source).name for source in sources.values()} == {kind}
    assert {split: (len(own), own.object_count) for split, own in stores.items()} == splits
    for store in stores.values():
        listed += store.listed_counts
    assert (listed if isinstance(classes, dict) else len(listed)) == classes


def test_masks_flags_and_faults_of_real_sets(real_data):
    bolts = real_data("yolo_seg")
    assert sum(read(bolts, split)[0].mask_count for split in ("train", "val", "test")) == 1338
    store, _ = read(real_data("cvat_voc100/pascalvoc_format"))
    assert sum(store.objects(n, masks=False).difficult.sum() for n in range(100)) == 38
    split, said = read(real_data("bccd"), images_too=True)
    assert "no width or height" in said and "BloodImage_00343.xml" in said
    assert split.describe().endswith("3 classes: 'RBC' 2,382, 'WBC' 214, 'Platelets' 209")


def test_every_form_of_one_set_gives_the_same_boxes(real_data, tmp_path):
    folder = real_data("cvat_voc100")
    store, _ = read(folder / "coco_format_v1")
    for image in range(len(store)):  # YOLO's shares need images, of which only the size matters.
        Image.new("1", store.declared_size(image)).save(tmp_path / store.image_name(image), "PNG")
    wanted = contents(store)
    for form in ("cvat", "pascalvoc", "imagenet", "yolo", "tfrecord"):
        found = contents(read(folder / f"{form}_format", images=tmp_path)[0])
        assert found.keys() == wanted.keys()
        for name, objects in wanted.items():
            theirs, ours = sorted(objects), sorted(found[name])
            assert [own[0] for own in ours] == [own[0] for own in theirs]
            assert np.allclose([own[1:] for own in ours], [own[1:] for own in theirs], atol=0.011)
