"""Strong augmentation, tiles and balanced sampling, checked against the pixels that they give."""

from collections import Counter
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from coco_files import annotation, coco, image, split, write
from PIL import Image, ImageDraw

from steadydet.core.geometry.resize import Resize
from steadydet.core.reporter import SILENT
from steadydet.data.loading import sample as sample_module
from steadydet.data.loading import tiling
from steadydet.data.loading.augment import Augmentation
from steadydet.data.loading.batches import TrainingBatches
from steadydet.data.loading.epochs import Epochs
from steadydet.data.loading.loader import Loader
from steadydet.data.loading.sample import load_sample
from steadydet.data.size_advice import size_advice
from steadydet.runtime.forecast import measure_workload

PLAIN = Augmentation(flip=0.5, vertical_flip=0.5, rotate90=0.3, scale=(0.8, 1.2))
STRONG = replace(PLAIN, mosaic=0.5, mixup=0.5, copy_paste=0.5, rotate=0.5, blur=0.5, zoom_out=0.3)
RESIZE = Resize((160, 224))


def painted(folder, scenes):
    """A scene is a size, and (class, x, y, side) for each L. Class n is drawn in channel n."""
    images, objects = [], []
    for number, (size, shapes) in enumerate(scenes):
        picture = Image.new("RGB", size)
        for label, x, y, side in shapes:
            ring = np.array([(0, 0), (2, 0), (2, 1), (1, 1), (1, 2), (0, 2)]) * side // 2 + (x, y)
            colour, half = tuple(255 * (np.arange(3) == label)), side // 2
            ImageDraw.Draw(picture).rectangle((x, y, x + side - 1, y + half - 1), colour)
            ImageDraw.Draw(picture).rectangle((x, y, x + half - 1, y + side - 1), colour)
            fields = {"bbox": [x, y, side, side], "segmentation": [ring.ravel().tolist()]}
            objects.append(annotation(image_id=number, category_id=label, **fields))
        picture.save(folder / f"{number}.png")
        images.append(image(number, f"{number}.png", *size))
    return split(write(folder / "a.json", coco(objects, images, [{"id": n} for n in range(3)])))[0]


@pytest.fixture(scope="module")
def letters(tmp_path_factory):
    scenes = [
        ((200, 150), [(0, 10, 20, 70), (1, 110, 60, 80)]),
        ((150, 200), [(2, 30, 10, 90), (0, 60, 120, 70)]),
        ((160, 160), [(1, 40, 40, 90)]),
    ]
    return painted(tmp_path_factory.mktemp("letters"), scenes)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    scenes = [
        ((1500, 1000), [(0, 0, 0, 16), (1, 700, 500, 20), (2, 740, 520, 16), (0, 1484, 984, 16)]),
        ((90, 1200), [(1, 20, 900, 20)]),
    ]
    return painted(tmp_path_factory.mktemp("large"), scenes)


def plans(data, augmentation, count=12, *, masks=True, tile=None, steps=1000):
    resize, epochs = Resize((tile, tile)) if tile else RESIZE, Epochs(data, 2, tile=tile)
    options = {"resize": resize, "augmentation": augmentation, "masks": masks, "steps": steps}
    batches = TrainingBatches(data, batch=2, seed=3, epochs=epochs, **options)
    return [plan for step in range(count) for plan in batches.plan(step).members]


def agreement(sample, brightest=127):
    """The pixels on which the masks and the picture agree, and those where either shows a shape."""
    height, width, _ = sample.pixels.shape
    drawn, ys, xs = np.zeros((height, width, 3), bool), *np.ogrid[0.5:height, 0.5:width]
    for (x0, y0, x1, y1), label, grid in zip(*sample.targets[:3], strict=True):
        rows, columns = np.floor((ys - y0) / (y1 - y0) * 56), np.floor((xs - x0) / (x1 - x0) * 56)
        cells = (axis.clip(-1, 56).astype(int) + 1 for axis in (rows, columns))
        drawn[..., label] |= np.pad(grid, 1)[tuple(cells)]
    shown = sample.pixels > brightest
    for x0, y0, x1, y1 in sample.targets.ignored_xyxy.round().astype(int):
        drawn[y0:y1, x0:x1] = shown[y0:y1, x0:x1] = False
    return (drawn & shown).sum(), (drawn | shown).sum()


@pytest.mark.parametrize("kind", ["mosaic", "mixup", "copy_paste", "rotate", "blur"])
def test_masks_and_boxes_follow_the_pixels(kind, letters):
    changed = plans(letters, replace(PLAIN, rotate_degrees=60, **{kind: 1.0}))
    assert sum(a != b for a, b in zip(changed, plans(letters, PLAIN), strict=True)) > 18
    for sample in map(load_sample, changed):
        shared, either = agreement(sample, 60 if kind == "mixup" else 127)
        assert shared >= 0.88 * either
        for grid in sample.targets.masks:  # Each box is tight around its mask.
            assert all(edge.any() for edge in (grid[:5], grid[-5:], grid[:, :5], grid[:, -5:]))


def test_a_box_with_no_mask_turns_as_an_ellipse(letters):
    (plan, *_) = plans(letters, Augmentation(), masks=False)
    before, after = (load_sample(plan._replace(degrees=d)).targets.xyxy for d in (0, 10))
    sides = [boxes[:, 2:] - boxes[:, :2] for boxes in (before, after)]
    assert sides[1] == pytest.approx(sides[0], rel=0.06)  # A turned square would be 16% wider.


@pytest.mark.parametrize("masks", [True, False])
@pytest.mark.parametrize("tile", [None, 128])
def test_strong_samples_repeat_and_stay_inside_the_forecast(masks, tile, letters, large):
    data, resize = (large, Resize((tile, tile))) if tile else (letters, RESIZE)
    options = {"resize": resize, "batch": 2, "masks": masks, "max_dets": 1, "tile": tile}
    workload = measure_workload(data, None, augmentation=STRONG, **options)
    planned = plans(data, STRONG, 20, masks=masks, tile=tile)
    assert planned == plans(data, STRONG, 20, masks=masks, tile=tile)
    for plan, sample in zip(planned, map(load_sample, planned), strict=True):
        xyxy = sample.targets.xyxy
        assert sample.pixels.nbytes + sample.targets.masks.nbytes <= plan.nbytes
        assert plan.nbytes <= workload.sample_bytes and len(xyxy) <= workload.objects
        assert np.all(np.less_equal(plan.size, workload.canvas))
        assert (xyxy[:, 2:] > xyxy[:, :2]).all() and (xyxy >= -1e-3).all()
        assert (xyxy[:, 2:] <= np.add(plan.size, 1e-3)).all()


def test_the_end_of_a_run_has_the_batches_of_a_plain_one(letters):
    plain = replace(PLAIN, zoom_out=0.3)
    strong, expected = (plans(letters, each, 20, steps=20) for each in (STRONG, plain))
    assert strong[34:] == expected[34:] and strong[30:34] != expected[30:34]


def test_an_unreadable_partner_is_the_image_that_is_named(letters, tmp_path):
    plan = plans(letters, replace(PLAIN, mixup=1.0))[0]
    broken = plan.placements[1]._replace(path=tmp_path / "gone.png")
    sample = load_sample(plan._replace(placements=(plan.first, broken)))
    assert sample.fault and sample.plan.first == broken


def test_tiles_are_at_full_resolution_and_mostly_around_objects(large):
    samples = list(map(load_sample, plans(large, Augmentation(), 40, tile=128)))
    assert {sample.pixels.shape for sample in samples} == {(128, 128, 3), (128, 90, 3)}
    assert 0.05 < np.mean([not sample.object_count for sample in samples]) < 0.4
    for shared, either in map(agreement, samples):
        assert shared == either


@pytest.mark.parametrize("workers", [0, 1])
def test_four_tiles_share_a_decoding(workers, large, monkeypatch):
    planned, calls, decode = plans(large, STRONG, 8, tile=128), [], sample_module.LoadedImage.of
    expected = [load_sample(plan).pixels for plan in planned]
    monkeypatch.setattr(
        sample_module.LoadedImage, "of", lambda *a: (calls.append(a), decode(*a))[1]
    )
    with closing(Loader(workers, 1 << 20, SILENT)) as loader:
        loaded = [sample.pixels for sample in loader.stream(planned)]
    assert len(loaded) == 16 and all(map(np.array_equal, loaded, expected))
    assert len(calls) == (0 if workers else 4)


def test_an_object_larger_than_a_tile_is_also_seen_in_the_whole_image(letters):
    windows = {plan.first.warp.window for plan in plans(letters, Augmentation(), 60, tile=64)}
    assert (0, 0, 200, 150) in windows


def test_the_whole_image_is_shown_without_its_small_objects(tmp_path):
    shapes = [(0, 0, 0, 120), *((1, x, 300, 6) for x in range(0, 1000, 100))]
    data = painted(tmp_path, [((1000, 400), shapes)])
    wholes = [plan for plan in plans(data, Augmentation(), 30, tile=128) if plan.first.smallest]
    targets = load_sample(wholes[0]).targets
    assert (len(targets.xyxy), len(targets.ignored_xyxy)) == (1, 10)
    assert tiling.most_in_a_tile(data, 128) == 2


@pytest.mark.parametrize("seed", range(5))
def test_the_bound_on_a_tiles_objects_holds_and_is_close(seed):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(-5, 400, (300, 2))
    xyxy = np.hstack([corners, corners + rng.uniform(0, 40, (300, 2))])
    starts = np.mgrid[0:341:3, 0:341:3].reshape(2, -1).T[:, None]
    most = ((xyxy[:, 2:] > starts) & (xyxy[:, :2] < starts + 100)).all(axis=2).sum(axis=1).max()
    assert most <= tiling._densest(xyxy, (440, 440), 100) <= 1.4 * most


def test_balance_repeats_rare_classes_by_the_root_of_their_rarity(tmp_path):
    data = painted(tmp_path, [((8, 8), [(label, 0, 0, 4)]) for label in [0] * 49 + [1] + [2] * 16])
    epochs, rng = Epochs(data, 1, balance=True), np.random.default_rng(0)
    shown = [Counter(epochs.order(rng).ravel().tolist()) for _ in range(50)]
    assert epochs.steps == 49 + 7 + 28 and all(len(counts) == 66 for counts in shown)
    means = [np.mean([counts[row] for counts in shown]) for row in (0, 49, 50)]
    assert means == pytest.approx([1, 7, 1.75], abs=0.15)


@pytest.mark.parametrize(
    ("size", "side", "remedy"),
    [
        ((640, 480), 40, None),
        ((640, 480), 8, "Try --size 960,1280."),
        ((200, 200), 2, "Try images with more detail."),
        ((4000, 3000), 16, "Try --tile 512."),
        ((6000, 600), 40, "Try --tile 1280 --size 512."),
    ],
)
def test_small_objects_get_a_size_or_tiles(size, side, remedy, tmp_path):
    advice = size_advice(painted(tmp_path, [(size, [(0, 0, 0, side)])]), Resize((480, 640)))
    assert advice.endswith(remedy) if remedy else advice is None
