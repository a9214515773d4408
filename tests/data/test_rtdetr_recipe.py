"""Zoom-out, the IoU crop, the batch's scale, and when they stop."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from coco_files import annotation, coco, image, split, write
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

from steadydet.core.geometry.resize import Resize
from steadydet.data.loading.augment import Augmentation
from steadydet.data.loading.batches import TrainingBatches
from steadydet.data.loading.sample import load_sample
from steadydet.data.pixels.colour import Colour

RECIPE = Augmentation(flip=0.5, zoom_out=0.5, iou_crop=0.8, fill=(0, 0, 200))
SQUARE = Resize((128, 128), "stretch", pads=False)
BOXES = [(30, 20, 90, 70), (170, 110, 100, 80)]


@pytest.fixture(scope="module")
def painted(tmp_path_factory):
    folder, canvas = tmp_path_factory.mktemp("painted"), np.zeros((200, 300, 3), np.uint8)
    for label, (x, y, w, h) in enumerate(BOXES):
        canvas[y : y + h, x : x + w, label] = 255
    Image.fromarray(canvas).save(folder / "1.png")
    objects = [annotation(id=n, category_id=n + 1, bbox=list(box)) for n, box in enumerate(BOXES)]
    classes = [{"id": 1, "name": "red"}, {"id": 2, "name": "green"}]
    labels = coco(objects, [image(1, "1.png", 300, 200)], classes)
    return split(write(folder / "labels.json", labels))[0]


def batches(data, augmentation, resize=SQUARE):
    return TrainingBatches(
        data, batch=2, resize=resize, augmentation=augmentation, seed=0, masks=False
    )


def members(planner, steps):
    return [plan for step in range(steps) for plan in planner.plan(step).members]


@pytest.mark.parametrize("resize", [SQUARE, Resize((96, 160))])
def test_boxes_stay_on_their_pixels_and_the_rest_is_the_fill(painted, resize):
    seen, filled = 0, 0
    settings = replace(RECIPE, rotate90=0.3, vertical_flip=0.3)
    for plan in members(batches(painted, settings, resize), 60):
        sample = load_sample(plan)
        assert sample.pixels.shape == (*plan.size[::-1], 3)
        assert len(sample.targets.labels) and not len(sample.targets.ignored_xyxy)
        for box, label in zip(sample.targets.xyxy, sample.targets.labels, strict=True):
            rows, columns = np.nonzero(sample.pixels[..., label] > 127)
            drawn = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
            assert drawn == pytest.approx(box.tolist(), abs=1.01)
            seen += 1
        x0, y0, x1, y1 = plan.first.warp.window
        inside = np.prod(np.clip([x1, y1], 0, [300, 200]) - np.clip([x0, y0], 0, [300, 200]))
        share = (sample.pixels[..., 2] == 200).mean()
        assert share == pytest.approx(1 - inside / ((x1 - x0) * (y1 - y0)), abs=0.06)
        filled += share > 0
    assert seen > 150 and 40 < filled < 80


def test_zoom_out_makes_no_picture_larger_than_the_image(painted, monkeypatch):
    sizes, real = [], Image.Image._new
    monkeypatch.setattr(Image.Image, "_new", lambda s, im: sizes.append(im.size) or real(s, im))
    for plan in members(batches(painted, Augmentation(zoom_out=1, zoom_out_sides=(60, 64))), 5):
        load_sample(plan)
    assert max(width * height for width, height in sizes) <= 300 * 200


def test_object_sizes_are_distributed_as_in_torchvision(painted):
    def sizes(xyxy):
        return np.sqrt((xyxy[:, 2:] - xyxy[:, :2]).prod(axis=1)).tolist()

    planned = [
        s
        for plan in members(batches(painted, RECIPE), 300)
        for s in sizes(load_sample(plan).targets.xyxy)
    ]
    torch.manual_seed(0)
    steps = [v2.RandomZoomOut(), v2.RandomApply([v2.RandomIoUCrop()], 0.8)]
    stock = v2.Compose(
        [*steps, v2.SanitizeBoundingBoxes(labels_getter=None), v2.Resize((128, 128))]
    )
    boxes = tv_tensors.BoundingBoxes(
        BOXES, format="XYWH", canvas_size=(200, 300), dtype=torch.float
    )
    inputs = torch.zeros(1, 200, 300, dtype=torch.uint8), v2.ConvertBoundingBoxFormat("XYXY")(boxes)
    expected = [s for _ in range(600) for s in sizes(stock(*inputs)[1].numpy())]
    assert len(planned) == pytest.approx(len(expected), rel=0.05)
    quartiles = [np.percentile(side, [25, 50, 75]) for side in (planned, expected)]
    assert quartiles[0] == pytest.approx(quartiles[1], rel=0.12)


def test_a_batch_has_one_scale_and_everything_stops_at_its_epoch(painted):
    stops = {"stop_epoch": 30, "stopped": ("zoom_out", "iou_crop", "colour"), "hue": 0.1}
    settings = replace(RECIPE, batch_scales=(0.5, 1.25), batch_scales_stop_epoch=40, **stops)
    plans = [batches(painted, settings).plan(step) for step in range(50)]
    assert all(member.size == p.canvas for p in plans for member in p.members)
    assert {p.canvas for p in plans[30:40]} == {(64, 64), (160, 160)}
    assert {p.canvas for p in plans[40:]} == {(128, 128)}
    late = [member.first for plan in plans[30:] for member in plan.members]
    assert {(one.warp.window, one.colour) for one in late} == {((0, 0, 300, 200), Colour())}
    assert len({placement.warp.flip_x for placement in late}) == 2
    assert len({member.first.colour for member in plans[29].members}) == 2


def test_channels_are_shuffled_after_the_other_changes():
    picture = Image.new("RGB", (1, 1), (10, 100, 200))
    assert Colour(brightness=0.1, channels=(2, 0, 1)).apply(picture).getpixel((0, 0)) == (
        220,
        11,
        110,
    )
