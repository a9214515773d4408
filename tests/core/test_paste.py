import numpy as np
import pytest
import torch
from coco_files import bitmap_of, encode
from torchvision.models.detection.roi_heads import paste_masks_in_image

from steadydet.core.geometry.paste import paste

HEIGHT, WIDTH = 61, 83


def random_box(rng, kind):
    size = np.array([WIDTH, HEIGHT])
    if kind == "tiny":
        corner = rng.uniform(0, size)
        return np.concatenate([corner, corner + rng.choice([0, 0.01, 0.7, 2.5], 2)])
    margin = 0 if kind == "inside" else 40
    corners = np.sort(rng.uniform(-margin, size + margin, (2, 2)), axis=0)
    if kind == "over the edge":  # torchvision fails on a box that is wholly outside.
        return np.concatenate([np.minimum(corners[0], size - 1), np.maximum(corners[1], 1)])
    return corners.clip(0, size).ravel()


@pytest.mark.parametrize("kind", ["inside", "at the edge", "over the edge", "tiny"])
def test_paste_equals_torchvision(kind):
    rng = np.random.default_rng(0)
    for case in range(150):
        side = (28, 14, 3)[case % 3]
        soft = (rng.random((side, side)) ** rng.choice([0.05, 1, 3])).astype(np.float32)
        box = random_box(rng, kind).astype(np.float32)
        stock = paste_masks_in_image(
            torch.from_numpy(soft)[None, None], torch.from_numpy(box)[None], (HEIGHT, WIDTH)
        )[0, 0].numpy()
        rle = paste(soft, box, HEIGHT, WIDTH)
        decided = np.abs(stock - 0.5) > 1e-5  # Nearer than this, float32 rounding decides.
        assert (bitmap_of(rle) == (stock > 0.5))[decided].all()
        assert rle.counts.decode() == encode(bitmap_of(rle))["counts"]


@pytest.mark.parametrize(
    ("value", "box", "area"),
    [
        (1, [-50, -50, 200, 200], HEIGHT * WIDTH),
        (0, [0, 0, 50, 50], 0),
        (0.5, [0, 0, 50, 50], 0),
        (1, [100, 10, 120, 30], 0),
        (1, [10, -50, 30, -20], 0),
        (1, [10, 100, 30, 120], 0),
    ],
)
def test_full_and_empty_masks(value, box, area):
    rle = paste(np.full((28, 28), value, np.float32), np.float32(box), HEIGHT, WIDTH)
    assert (rle.area(), rle.runs().sum()) == (area, HEIGHT * WIDTH)


@pytest.mark.parametrize("seed", range(10))
def test_without_whole_pixels_each_pixel_centre_is_sampled_where_it_lies(seed):
    rng = np.random.default_rng(seed)
    soft = rng.random((28, 28), np.float32)
    corner, extent = rng.uniform(-10, 30, 2), rng.uniform(3, 70, 2)
    centres = np.stack(np.meshgrid(np.arange(WIDTH), np.arange(HEIGHT)), axis=2) + 0.5
    points = torch.tensor(2 * (centres - corner) / extent - 1, dtype=torch.float32)
    expected = torch.grid_sampler(torch.tensor(soft)[None, None], points[None], 0, 0, False)[0, 0]
    box = np.float32([*corner, *(corner + extent)])
    found = bitmap_of(paste(soft, box, HEIGHT, WIDTH, whole_pixels=False))
    assert (found == (expected > 0.5).numpy())[(expected - 0.5).abs().numpy() > 1e-4].all()
