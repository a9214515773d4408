import tracemalloc

import numpy as np
import pytest
from coco_files import bitmap_of, encode, runs_of

from steadydet.core.geometry.masks import Polygons, Rle, checked_areas, rectangle
from steadydet.data.columns import pack_mask, unpack_mask


def random_bitmap(rng):
    return rng.random(rng.integers(1, 40, 2)) < rng.choice([0, 0.01, 0.5, 0.99, 1])


def test_the_reference_string():
    runs = [1000, 50, 50, 20, 8880]
    assert Rle.from_runs(runs, 100, 100).counts == b"Xo0b1b1ROnc8"
    assert Rle(100, 100, b"Xo0b1b1ROnc8").runs().tolist() == runs


def test_decoding_gives_the_bitmaps_runs():
    rng = np.random.default_rng(0)
    for _ in range(200):
        bitmap = random_bitmap(rng)
        rle = Rle(*bitmap.shape, encode(bitmap)["counts"].encode())
        assert rle.runs().tolist() == runs_of(bitmap)
        assert rle.area() == bitmap.sum()
        assert unpack_mask(pack_mask(rle)) == rle


def test_long_runs_survive():
    runs = [3, 90_000_000, 1, 2, 9_999_994]
    assert Rle.from_runs(runs, 10_000, 10_000).runs().tolist() == runs


@pytest.mark.parametrize(
    "counts",
    [b"", b"623000", b"62300099", b"623000Y", b"6 30009", b"\xff", b"O", b"n" + b"P" * 20 + b"0"],
)
def test_counts_that_do_not_cover_the_image_are_refused(counts):
    with pytest.raises(ValueError, match="its counts"):
        Rle(5, 6, counts).runs()


def test_rle_sample_reads_the_pixel_under_each_cell_centre():
    rng = np.random.default_rng(1)
    for _ in range(100):
        bitmap = random_bitmap(rng)
        height, width = bitmap.shape
        (x0, x1), (y0, y1) = np.sort(rng.uniform(0, width, 2)), np.sort(rng.uniform(0, height, 2))
        expected = [
            [
                bitmap[int(y0 + (row + 0.5) / 5 * (y1 - y0)), int(x0 + (col + 0.5) / 7 * (x1 - x0))]
                for col in range(7)
            ]
            for row in range(5)
        ]
        rle = Rle.from_runs(runs_of(bitmap), height, width)
        assert rle.sample((x0, y0, x1, y1), 5, 7).tolist() == expected


@pytest.mark.parametrize(
    ("ring", "counts"),
    [
        ([1, 1, 4, 1, 4, 3, 1, 3], b"6230009"),
        ([0, 0, 5, 0, 0, 5], b"041O1O1O;"),
        ([0.5, 0.5, 3.5, 0.5, 3.5, 3.5, 0.5, 3.5], b"6320009"),
    ],
)
def test_polygons_fill_as_in_coco(ring, counts):
    assert unpack_mask(pack_mask(Polygons([ring]))).to_rle(5, 6) == Rle(5, 6, counts)


def test_rings_are_united():
    rings = [*rectangle((0, 0, 4, 4)).rings, *rectangle((2, 2, 4, 3)).rings]
    expected = np.zeros((8, 8), bool)
    expected[:4, :4] = expected[2:5, 2:6] = True
    mask = unpack_mask(pack_mask(Polygons(rings)))
    assert (bitmap_of(mask.to_rle(8, 8)) == expected).all()
    assert mask.xywh() == (0, 0, 6, 5)


def test_polygon_sample_agrees_with_geometry_away_from_the_outline():
    rng = np.random.default_rng(2)
    ys, xs = np.mgrid[:20, :30] + 0.5
    for _ in range(100):
        corner, extent = rng.uniform(0, 300, 2), rng.uniform(50, 400, 2)
        triangle = rng.uniform(-10, 40, (3, 2))  # In cells, so some of it is outside the box.
        distances = np.array(
            [
                ((b[0] - a[0]) * (ys - a[1]) - (b[1] - a[1]) * (xs - a[0])) / np.hypot(*(b - a))
                for a, b in zip(triangle, np.roll(triangle, 1, axis=0), strict=True)
            ]
        )
        inside = (distances > 0).all(axis=0) | (distances < 0).all(axis=0)
        clear = np.abs(distances).min(axis=0) > 0.3
        mask = Polygons([(corner + triangle / (30, 20) * extent).ravel()])
        cells = mask.sample((*corner, *(corner + extent)), 20, 30)
        assert (cells == inside)[clear].all()


def test_a_sliver_of_a_large_polygon_is_filled():
    assert rectangle((0, 0, 9e5, 9e5)).sample((5, 5, 5.001, 5.001), 8, 8).all()


@pytest.mark.parametrize("seed", range(30))
def test_many_masks_at_once_agree_with_one_at_a_time(seed, monkeypatch):
    monkeypatch.setattr("steadydet.core.geometry.masks._BYTES_AT_ONCE", (50, 1 << 16)[seed % 2])
    rng, (height, width) = np.random.default_rng(seed), (5000, 4000)
    masks, areas = [], []
    for _ in range(rng.integers(1, 12)):
        cuts = np.sort(rng.integers(0, 10 ** rng.integers(1, 8), rng.choice([0, 1, 2, 3, 40])))
        runs = np.diff(cuts, prepend=0, append=height * width)
        masks.append(Rle.from_runs(runs, height, width))
        areas.append(runs[1::2].sum())
        assert masks[-1].runs().tolist() == runs.tolist()
    assert checked_areas(masks).tolist() == areas
    row = rng.integers(len(masks))
    for counts in (masks[row].counts + b"1" * 9, masks[row].counts + b"P", b"", b"~"):
        with pytest.raises(ValueError, match="its counts"):
            checked_areas(
                [*masks[:row], Rle(masks[row].height, masks[row].width, counts), *masks[row + 1 :]]
            )


@pytest.mark.filterwarnings("error")
def test_sampling_many_rings_gives_no_warning_and_holds_one_grid():
    rings = [[x, 0, x + 2, 0, x + 2, 500, x, 500] for x in range(0, 500, 5)]
    tracemalloc.start()
    cells = Polygons(rings).sample((0, 0, 500, 500), 500, 500)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert cells.sum() == 100 * 2 * 500 and peak < 4 * cells.size
