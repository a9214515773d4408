"""`transform=`, and `data=` an object that yields samples."""

import json

import numpy as np
import pytest
import tiny
from PIL import Image
from pycocotools.coco import COCO

import steadydet
from steadydet import InputError
from steadydet.core.reporter import SILENT
from steadydet.data.loading.sample import Placement, Sample, SamplePlan
from steadydet.data.loading.targets import MASK_GRID, Targets
from steadydet.data.loading.user_transform import transformed
from steadydet.data.user_samples import holds_samples, stored_samples

TRIANGLE = np.tri(MASK_GRID, dtype=bool)


@pytest.fixture
def sample():
    """Two objects that overlap, one apart, one with no mask, and a crowd."""
    xyxy = np.array([[4, 4, 60, 60], [20, 10, 76, 66], [90, 4, 146, 60], [0, 70, 9, 79]], "f4")
    masks = np.array([TRIANGLE, TRIANGLE.T, TRIANGLE[::-1], TRIANGLE & False])
    crowd = np.array([[100, 70, 140, 78]], "f4")
    targets = Targets(xyxy, np.array([2, 0, 1, 1]), masks, masks.any(axis=(1, 2)), crowd)
    targets.masks[1] |= TRIANGLE
    pixels = np.random.default_rng(0).integers(0, 256, (80, 150, 3), np.uint8)
    return Sample(SamplePlan((150, 80), (Placement(0, "a.jpg", 1, None),)), pixels, targets)


def test_a_function_that_changes_nothing_changes_nothing(sample):
    result = transformed(lambda image, boxes, masks, seed: (image, boxes, masks), sample)
    np.testing.assert_equal([result.pixels, *result.targets], [sample.pixels, *sample.targets])


def test_masks_labels_and_crowds_follow_a_flip_that_drops_and_reorders(sample):
    def flip(image, boxes, masks, seed):
        assert masks.shape == (2, 80, 150)
        boxes[:, [0, 2]] = 150 - boxes[:, [2, 0]]
        return image[:, ::-1], boxes[[4, 3, 1, 0]], masks[..., ::-1]

    result = transformed(flip, sample).targets
    assert result.labels.tolist() == [1, 0, 2] and result.has_mask.tolist() == [False, True, True]
    assert result.ignored_xyxy.tolist() == [[10, 70, 50, 78]]
    assert result.xyxy[2].tolist() == [90, 4, 146, 60]
    np.testing.assert_array_equal(result.masks, sample.targets.masks[[3, 1, 0], :, ::-1])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda image, boxes, masks: (image[1:], boxes, masks), "must return image as it got it"),
        (lambda image, boxes, masks: (image / 255, boxes, masks), "not float64"),
        (lambda image, boxes, masks: (image, boxes, None), "must return masks"),
        (lambda image, boxes, masks: (image, boxes[:, :4], masks), "five finite values"),
        (lambda image, boxes, masks: (image, boxes[[0, 0]], masks), "not add any"),
        (lambda image, boxes, masks: (image, boxes[:, [2, 1, 0, 3, 4]], masks), "ends before"),
        (lambda image, boxes, masks: image, "too many values"),
    ],
)
def test_a_wrong_result_names_the_image_and_the_cause(sample, change, cause):
    with pytest.raises(InputError, match=rf"failed on a\.jpg .*{cause}"):
        transformed(lambda image, boxes, masks, seed: change(image, boxes, masks), sample)


def samples(count=3):
    for seed in range(count):
        image = np.random.default_rng(seed).integers(0, 256, (40, 50, 3), np.uint8)
        mask = np.zeros((40, 50), bool)
        mask[5:30, 10 + seed : 40] = np.tri(25, 30 - seed, dtype=bool)
        yield {"image": image, "boxes": [[10, 5, 40, 30]], "labels": ["é"], "masks": [mask]}


def test_samples_are_stored_without_loss(tmp_path):
    Image.new("RGB", (9, 7)).save(photo := tmp_path / "photo.jpg")
    given = [*samples(), {"image": photo, "boxes": [], "labels": []}]

    class Endless:
        def __len__(self):
            return len(given)

        def __getitem__(self, index):
            return given[index % len(given)]

    assert holds_samples(Endless()) and holds_samples(given) and not holds_samples([photo])
    folder = stored_samples(given, "data", tmp_path, SILENT)
    (folder / "2.png").write_bytes(b"")  # As after a power cut.
    locks = {path.name for path in tmp_path.glob("*.lock")}
    assert stored_samples(Endless(), "data", tmp_path, SILENT) == folder
    assert {path.name for path in tmp_path.iterdir()} == {folder.name, photo.name} | locks
    coco = COCO(folder / "_annotations.coco.json")
    np.testing.assert_array_equal(coco.annToMask(coco.anns[3]), given[2]["masks"][0])
    np.testing.assert_array_equal(Image.open(folder / coco.imgs[2]["file_name"]), given[2]["image"])
    result = steadydet.check(folder, quiet=True)
    assert (result["images"], result["classes"], result["masks"]) == (4, {"é": 3}, 3)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"labels": []}, "one label for each of its 1 boxes"),
        ({"labels": [3]}, "all be names, or all be whole numbers"),
        ({"boxes": [[1, 2, 3]]}, "four finite values"),
        ({"masks": [np.zeros((2, 2))]}, "a mask has the shape"),
        ({"image": "absent.jpg"}, ""),
    ],
)
def test_a_faulty_sample_is_named_and_nothing_stays(change, cause, tmp_path):
    first, second = samples(2)
    with pytest.raises(InputError, match=f"val=, sample 1: .*{cause}"):
        stored_samples([first, second | change], "val", tmp_path, SILENT)
    assert not list(tmp_path.iterdir())


def test_numbers_stay_ids_and_an_exif_tag_turns_nothing(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    Image.new("RGB", (9, 7)).save(tmp_path / "phone.jpg", exif=exif)

    def opened(*names):
        for name in names:
            yield {"image": Image.open(tmp_path / name), "boxes": [[0, 0, 9, 2]], "labels": [7]}

    folder = stored_samples(opened("phone.jpg"), "data", tmp_path, SILENT)
    coco = COCO(folder / "_annotations.coco.json")
    assert (coco.cats, coco.imgs[0]["width"]) == ({7: {"id": 7, "name": "7"}}, 9)
    assert not Image.open(folder / "0.png").getexif()
    with pytest.raises(InputError, match=r"sample 1: your object failed.*absent\.jpg"):
        stored_samples(opened("phone.jpg", "absent.jpg"), "data", tmp_path, SILENT)


def test_a_run_on_both_resumes_exactly_and_only_with_its_function(tmp_path):
    seeds, failing = [], [True]

    def darker(image, boxes, masks, seed):
        seeds.append(seed)
        if len(seeds) == 2 and failing:
            raise KeyError("typo")
        return image // (2 + seed % 3), boxes, masks

    def train(name, **more):
        options = tiny.options(samples(), tmp_path / name, steps=2, batch=1, val_split=0)
        return steadydet.train(**options | more)

    with pytest.raises(InputError, match="KeyError: 'typo'"):
        train("cut", transform=darker)
    assert json.loads((tmp_path / "cut/summary.json").read_bytes())["saved_step"] == 1
    with pytest.raises(InputError, match="transform: darker -> its default"):
        train("cut")
    with pytest.raises(InputError, match="a name imports nothing"):
        steadydet.train(tmp_path / "cut/config.yaml")
    failing.clear()
    resumed, whole = train("cut", transform=darker), train("whole", transform=darker)
    assert resumed["weights_sha256"] == whole["weights_sha256"] != train("plain")["weights_sha256"]
    assert seeds[1] == seeds[2] != seeds[0]
