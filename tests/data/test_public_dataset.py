import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
from coco_files import annotation, coco, encode, image, picture, write
from PIL import Image
from pycocotools import mask as mask_api
from pycocotools.coco import COCO

import steadydet
from steadydet import InputError


def test_items_equal_pycocotools_on_real_data(real_data):
    folder = real_data("coco_val2017")
    oracle = COCO(folder / "instances.json")
    dataset = steadydet.Dataset(folder, masks="full", crowds=True)
    assert len(dataset) == len(oracle.imgs)
    for index in range(0, len(dataset), 9):
        pixels, target = dataset[index]
        entry, expected = oracle.imgs[target["image_id"]], oracle.imgToAnns[target["image_id"]]
        stored = Image.open(folder / "images" / entry["file_name"]).convert("RGB")
        assert np.array_equal(pixels, stored)
        ids = [dataset.classes[label].id for label in target["labels"]]
        assert ids == [own["category_id"] for own in expected]
        assert target["iscrowd"].tolist() == [own["iscrowd"] for own in expected]
        for box, mask, own in zip(target["boxes"], target["masks"], expected, strict=True):
            assert [*box[:2], *(box[2:] - box[:2])] == pytest.approx(own["bbox"], abs=0.02)
            assert np.array_equal(mask, oracle.annToMask(own))


def test_records_give_their_embedded_images(real_data):
    dataset = pickle.loads(pickle.dumps(steadydet.Dataset(real_data("tfod_masks"), masks="rle")))
    items = list(dataset)
    assert (len(items), sum(len(target["masks"]) for _, target in items)) == (32, 49)
    assert all(target["masks"][0]["size"] == [own.height, own.width] for own, target in items)


def test_objects_that_training_leaves_out_are_left_out_and_named(tmp_path, capsys):
    boxes = [[2, 3, 10, 20], [35, 3, 10, 20], [5, 5, 0, 4], [9, 9, -4, -4], [39, 3, 10, 20]]
    objects = [*(annotation(bbox=box) for box in boxes), annotation(iscrowd=1)]
    picture(tmp_path / "1.png")
    _, target = steadydet.Dataset(write(tmp_path / "a.json", coco(objects)))[-1]
    assert target["boxes"].tolist() == [[2, 3, 12, 23], [35, 3, 40, 23]]
    assert "masks" not in target
    said = capsys.readouterr().err
    assert all(words in said for words in ("1 crowd", "no width or height", "mostly outside"))


@pytest.mark.parametrize("masks", ["rle", "full"])
def test_size_scales_pixels_boxes_and_masks_together(tmp_path, masks):
    bitmap = np.zeros((30, 40), bool)
    bitmap[4:24, 2:12] = True
    outlines = [encode(bitmap), [[2, 4, 12, 4, 12, 24, 2, 24]], []]
    objects = [annotation(bbox=[2, 4, 10, 20], segmentation=own) for own in outlines]
    picture(tmp_path / "1.png")
    file = write(tmp_path / "a.json", coco(objects))
    pixels, target = steadydet.Dataset(file, size=20, masks=masks)[0]
    assert (pixels.size, target["orig_size"].tolist()) == ((20, 15), [40, 30])
    assert target["boxes"].tolist() == [[1, 2, 6, 12]] * 3
    assert (target["area"].tolist(), target["has_mask"].tolist()) == ([50] * 3, [True, True, False])
    found = target["masks"] if masks == "full" else list(map(mask_api.decode, target["masks"]))
    assert np.array_equal(found, [bitmap[::2, ::2], bitmap[::2, ::2], np.zeros((15, 20))])


def test_splits_number_their_classes_alike(tmp_path):
    for split, names in (("train", ["cat", "dog"]), ("valid", ["dog", "emu"])):
        classes = [{"id": n, "name": name} for n, name in enumerate(names, 1)]
        objects = [annotation(category_id=n) for n in (1, 2)]
        write(tmp_path / split / "_annotations.coco.json", coco(objects, categories=classes))
        picture(tmp_path / split / "1.png")
    train = steadydet.Dataset(tmp_path)
    apart = steadydet.Dataset(tmp_path / "valid", classes=train.classes)
    for val in (steadydet.Dataset(tmp_path, "valid"), apart):
        assert [own.name for own in val.classes] == ["cat", "dog", "emu"]
        assert val.target(0)["labels"].tolist() == [1, 2]


def test_the_pickle_does_not_grow_with_the_data(tmp_path):
    sizes = []
    for name, count in (("a", 2), ("b", 2000)):
        picture(tmp_path / name / "1.png")
        images = [image(n, "1.png") for n in range(count)]
        labels = coco([annotation(image_id=n) for n in range(count)], images)
        dataset = steadydet.Dataset(write(tmp_path / name / "a.json", labels))
        assert dataset[count - 1][1]["image_id"] == count - 1
        sizes.append(len(pickle.dumps(dataset)))
    assert sizes[1] - sizes[0] < 8


def test_it_imports_no_torch(shapes):
    code = "import sys, steadydet; steadydet.Dataset(sys.argv[1])[0]; exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, shapes], check=True)


def test_a_spawned_dataloader_worker_gives_the_same_items(shapes):
    from torch.utils.data import DataLoader

    dataset = steadydet.Dataset(shapes, "val", masks="full")
    loader = DataLoader(dataset, 2, num_workers=1, collate_fn=list, multiprocessing_context="spawn")
    items = [item for batch in loader for item in batch]
    for (pixels, target), (own_pixels, own) in zip(items, dataset, strict=True):
        assert np.array_equal(pixels, own_pixels)
        assert all(np.array_equal(target[key], own[key]) for key in own)


def test_transforms_make_the_item(shapes):
    assert steadydet.Dataset(shapes, transforms=lambda pixels, _: pixels.size)[0] == (80, 80)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "test"}, "no split called 'test'"),
        ({"split": "tarin"}, "no split called 'tarin'"),
        ({"masks": True}, '"rle", "full"'),
        ({"size": (9, 3)}, "give pixels"),
        ({"classes": ["cat"]}, "another Dataset's"),
    ],
)
def test_a_wrong_argument_names_its_fix(shapes, options, message):
    with pytest.raises(InputError, match=message):
        steadydet.Dataset(shapes, **options)


def test_a_lost_image_or_index_is_named(tmp_path):
    file = picture(tmp_path / "1.png")
    dataset = steadydet.Dataset(write(tmp_path / "a.json", coco()), cache_dir=tmp_path / "cache")
    copy = pickle.loads(pickle.dumps(dataset))
    file.write_bytes(b"")
    with pytest.raises(InputError, match=r"1\.png"):
        dataset[0]
    del dataset
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(InputError, match="Make the Dataset again"):
        copy[0]
