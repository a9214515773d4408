import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from coco_files import annotation, coco, encode, image, picture, split, write
from notes import Notes
from PIL import Image

from steadydet.core.geometry.instances import Objects
from steadydet.core.geometry.resize import Resize
from steadydet.core.reporter import SILENT
from steadydet.data import worker as worker_module
from steadydet.data.loading.augment import Augmentation
from steadydet.data.loading.batches import TrainingBatches, plain_plan
from steadydet.data.loading.loader import Loader
from steadydet.data.loading.sample import load_sample
from steadydet.data.loading.targets import MASK_GRID, warp_objects
from steadydet.data.pixels.warp import Warp
from steadydet.data.shapes import write_shapes

WILD = Augmentation(flip=0.5, vertical_flip=0.5, scale=(0.6, 2.0), crop=0.6)
WILDER = replace(WILD, rotate90=0.5, cut=0.5, cut_area=(0.5, 1))
every_way = pytest.mark.parametrize(
    ("augmentation", "mode"), [(WILD, "fit"), (WILDER, "fit"), (WILDER, "stretch-tall")]
)
SIZES = [(200, 150), (150, 200), (90, 90), (310, 120), (1203, 905)]


@pytest.fixture(scope="module")
def painted(tmp_path_factory):
    """Each picture has an L in red, given as a polygon, and one in green, given as an RLE."""
    folder, images, objects = tmp_path_factory.mktemp("painted"), [], []
    for number, (width, height) in enumerate(SIZES):
        canvas = np.zeros((height, width, 3), np.uint8)
        w, h = width // 6, height // 4
        for label, (x, y) in enumerate([(w // 2, h // 2), (3 * w, h + h // 2)]):
            canvas[y : y + 2 * h, x : x + w, label] = 255
            canvas[y : y + h, x : x + 2 * w, label] = 255
            ring = np.array([(0, 0), (2, 0), (2, 1), (1, 1), (1, 2), (0, 2)]) * (w, h) + (x, y)
            mask = encode(canvas[..., label] > 0) if label else [ring.ravel().tolist()]
            box = [x, y, 2 * w, 2 * h]
            objects.append(
                annotation(image_id=number, category_id=label, bbox=box, segmentation=mask)
            )
        name = f"{number}.jpg" if width > 1000 else f"{number}.png"
        Image.fromarray(canvas).save(folder / name, quality=95, subsampling=0)
        images.append(image(number, name, width, height))
    return split(write(folder / "a.json", coco(objects, images, [{"id": 0}, {"id": 1}])))[0]


def batches(data, batch=2, seed=0, augmentation=WILD, mode="fit"):
    return TrainingBatches(
        data,
        batch=batch,
        resize=Resize((96, 160), mode),
        augmentation=augmentation,
        seed=seed,
        masks=True,
    )


def members(planner, first_step, end_step):
    return [plan for step in range(first_step, end_step) for plan in planner.plan(step).members]


def test_a_plan_depends_on_seed_and_step_alone(painted):
    in_order = batches(painted)
    plans = [in_order.plan(step) for step in range(12)]
    for step in (11, 0, 7, 7, 3):
        assert in_order.plan(step) == batches(painted).plan(step) == plans[step]
        assert batches(painted, seed=1).plan(step) != plans[step]
    assert members(in_order, 4, 6) == plans[4].members + plans[5].members
    assert len({member.seed for plan in plans for member in plan.members}) == 24


@pytest.mark.parametrize("batch", [1, 2, 5, 12])
def test_each_epoch_shows_every_image(painted, batch):
    planner = batches(painted, batch)
    steps = planner.steps_per_epoch
    for epoch in range(4):
        shown = [plan.first.image for plan in members(planner, epoch * steps, (epoch + 1) * steps)]
        assert set(shown) == set(range(5)) and len(shown) == steps * batch < 5 + batch


@every_way
def test_samples_fit_a_few_canvases(painted, augmentation, mode):
    planner, canvases = batches(painted, augmentation=augmentation, mode=mode), set()
    for step in range(200):
        plan = planner.plan(step)
        canvases.add(plan.canvas)
        for member in plan.members:
            assert member.size[0] <= plan.canvas[0] and member.size[1] <= plan.canvas[1]
            window = member.first.warp.window
            assert min(window) >= 0
            assert (np.subtract(window[2:], SIZES[member.first.image]) < 1e-9).all()
    assert len(canvases) <= 8


@pytest.mark.parametrize("size", [(800, 1333), (300, 400), (32, 32)])
def test_canvas_sides_are_few_and_tight(size):
    sides = {length: Resize(size).canvas([(length, 1)])[0] for length in range(1, size[1] + 1)}
    assert all(side % 32 == 0 and 0 <= side - length < 64 for length, side in sides.items())
    assert len(set(sides.values())) <= size[1] // 64 + 3


def test_no_augmentation_changes_nothing(painted):
    planner = batches(painted, augmentation=Augmentation())
    for plan in members(planner, 0, 3):
        plain = plain_plan(painted, plan.first.image, planner.resize)
        assert (plan.size, plan.placements) == (plain.size, (plain.first._replace(objects=2),))
        assert (plan.store, plan.masks) == (painted.store.folder, True)


def test_each_placement_adds_its_pixels_objects_and_bytes(painted):
    left, right = batches(painted, augmentation=Augmentation()).plan(0).members
    x, y = corner = (left.size[0], 5)
    both = left._replace(
        size=(x + right.size[0], 200),
        placements=(left.first, right.first._replace(corner=corner)),
        fill=(1, 2, 3),
    )
    first, second, joined = map(load_sample, (left, right, both))
    assert np.array_equal(joined.pixels[: left.size[1], :x], first.pixels)
    assert np.array_equal(joined.pixels[y : y + right.size[1], x:], second.pixels)
    assert (joined.pixels[-1] == both.fill).all()
    boxes = np.vstack([first.targets.xyxy, second.targets.xyxy + corner * 2])
    np.testing.assert_allclose(joined.targets.xyxy, boxes, atol=1e-4)
    label_bytes = sum(s.plan.nbytes - s.pixels.nbytes for s in (first, second))
    assert both.nbytes == joined.pixels.nbytes + label_bytes


def test_a_turn_is_a_quarter_anticlockwise(painted):
    plain, turned = (
        load_sample(
            batches(painted, augmentation=Augmentation(rotate90=n)).plan(0).members[0]
        ).pixels
        for n in (0, 1)
    )
    assert (np.rot90(plain) == turned).all()


def test_a_cut_has_the_asked_shape_and_covers_an_object():
    settings = Augmentation(cut=1, cut_area=(0.1, 0.4), cut_aspect=(1, 2), cut_cover=(1.0,))
    rng, box, windows = np.random.default_rng(0), np.array([[50.0, 40, 80, 60]]), set()
    for _ in range(50):
        warp = settings.warp((200, 100), box, Resize((64, 64), "stretch"), False, rng)
        width, height = np.subtract(warp.window[2:], warp.window[:2])
        assert 1 <= width / height <= 2 and 2000 <= width * height <= 8000
        assert (warp.clip(box) == box).all() and (warp.width, warp.height) == (64, 64)
        windows.add(warp.window)
    assert len(windows) == 50


@every_way
def test_pixels_boxes_and_masks_stay_aligned(painted, augmentation, mode):
    checked = set()
    for plan in members(batches(painted, augmentation=augmentation, mode=mode), 0, 60):
        sample = load_sample(plan)
        targets = sample.targets
        assert sample.pixels.shape == (*plan.size[::-1], 3)
        assert sample.pixels.nbytes + sum(part.nbytes for part in targets) <= plan.nbytes
        for box, label, mask in zip(targets.xyxy, targets.labels, targets.masks, strict=True):
            paint = sample.pixels[..., label]
            ys, xs = np.nonzero(paint > 127)
            # A crop can leave a strip of the L too thin to see, so the box may be larger.
            assert (box[:2] - 1 <= (xs.min(), ys.min())).all()
            assert (box[2:] + 1 >= (xs.max() + 1, ys.max() + 1)).all()
            centres = (np.arange(MASK_GRID) + 0.5) / MASK_GRID
            columns, rows = (box[:2, None] + centres * (box[2:] - box[:2])[:, None]).astype(int)
            under = paint[np.ix_(rows, columns)]
            assert mask[under > 240].all() and not mask[under < 15].any()
            assert mask[:2].any() and mask[-2:].any() and mask[:, :2].any() and mask[:, -2:].any()
            checked.add((plan.first.image, label, plan.first.warp.flip_x, plan.first.warp.flip_y))
    assert len(checked) == len(SIZES) * 2 * 4


def test_crowds_and_remnants_are_ignored_and_the_unseen_is_dropped():
    xywh = [[10, 10, 20, 20], [40, 0, 20, 10], [0, 0, 9, 9], [48, 0, 40, 10], [70, 0, 5, 5]]
    crowd = np.arange(6) == 2
    objects = Objects(
        np.array([*xywh, [5, 5, 0, 5]], float), np.arange(6), None, crowd, None, [None] * 6
    )
    targets = warp_objects(objects, Warp((0, 0, 50, 50), 100, 100, flip_x=True), 4, (0, 0))
    assert targets.xyxy.tolist() == [[40, 20, 80, 60], [0, 0, 20, 20]]
    assert (targets.labels.tolist(), targets.has_mask.tolist()) == ([0, 1], [False, False])
    assert targets.ignored_xyxy.tolist() == [[82, 0, 100, 18], [0, 0, 4, 20]]


def test_an_image_with_no_objects_has_empty_targets(tmp_path):
    picture(tmp_path / "1.png")
    data, _ = split(write(tmp_path / "a.json", coco([])))
    targets = load_sample(batches(data).plan(0).members[0]).targets
    assert (targets.xyxy.shape, targets.masks.shape) == ((0, 4), (0, MASK_GRID, MASK_GRID))


def test_the_generated_set_is_repeatable_and_clean(tmp_path):
    for name in "ab":
        write_shapes(tmp_path / name, 3, 64, seed=1)
    for file in (tmp_path / "a").iterdir():
        assert file.read_bytes() == (tmp_path / "b" / file.name).read_bytes()
    data, said = split(tmp_path / "a" / "_annotations.coco.json")
    assert (len(data), said) == (3, []) and data.object_counts().all()


def assert_loaded(samples, plans):
    for sample, plan in zip(samples, plans, strict=True):
        expected = load_sample(plan)
        assert (sample.plan, sample.fault) == (plan, None)
        assert np.array_equal(sample.pixels, expected.pixels)
        assert all(map(np.array_equal, sample.targets, expected.targets))


@pytest.mark.parametrize("workers", [0, 2])
def test_the_loader_gives_the_same_samples_in_order(painted, workers):
    plans, said = members(batches(painted), 0, 8), Notes()
    with closing(Loader(workers, 1 << 20, said)) as loader:
        with closing(loader.stream(plans[::-1])) as abandoned:
            next(abandoned)
        assert_loaded(loader.stream(plans), plans)
    assert said == []


@pytest.mark.parametrize("bound", [1, 150_000, 400_000])
def test_the_queue_obeys_its_bound(painted, monkeypatch, bound):
    queued, peaks = [], []

    class Counting(ThreadPoolExecutor):
        def submit(self, _, job):
            queued.extend(job)
            peaks.append((len(queued), sum(plan.nbytes for plan in queued)))
            return super().submit(lambda: list(map(load_sample, job)))

    monkeypatch.setattr(worker_module, "ThreadPoolExecutor", Counting)
    with closing(Loader(2, bound, SILENT)) as loader:
        for sample in loader.stream(members(batches(painted), 0, 12)):
            assert queued.pop(0) == sample.plan
    assert all(count == 1 or nbytes <= bound for count, nbytes in peaks)
    assert len(peaks) == 24 and max(nbytes for _, nbytes in peaks) > bound / 2


def test_killed_workers_are_replaced_and_no_image_takes_the_blame(painted):
    plans, said = members(batches(painted), 0, 1)[:1], Notes()
    said.emit = lambda kind, message: said.append(f"{kind}: {message}")
    with closing(Loader(3, 1 << 20, said)) as loader:
        loader._pool._idle.extend(worker_module.Worker() for _ in range(3))
        for worker in loader._pool._idle:
            worker._process.kill()
        assert_loaded(loader.stream(plans), plans)
        processes = [worker._process for worker in loader._pool._idle]
    assert len(said) == 1 and said[0].startswith("worker: ") and "replaced it" in said[0]
    assert all(process.poll() is not None for process in processes)


def test_closing_a_pool_does_not_wait_for_a_busy_worker():
    pool = worker_module.WorkerPool(1, "test")
    future = pool.threads.submit(pool.call, time.sleep, 600)
    while not pool._busy:
        assert not future.done()
        time.sleep(0.01)
    pool.close()
    assert isinstance(future.exception(), worker_module.WorkerDiedError)


SCRIPT = """
import sys
from pathlib import Path

sys.path.insert(0, sys.argv[2])
from steadydet.core.geometry.resize import Resize
from steadydet.data.loading.batches import plain_plan
from steadydet.data.dataset import open_split
from steadydet.data.options import DataOptions
from steadydet.data.loading.loader import Loader

print("started")
data = open_split(Path(sys.argv[1]), DataOptions())
plan = plain_plan(data, 0, Resize((96, 160)))._replace(store=data.store.folder, masks=True)
print([sample.pixels.shape for sample in Loader(1, 1, DataOptions().reporter).stream([plan])])
"""


def test_a_script_needs_no_guard_and_workers_need_no_torch(painted, tmp_path):
    (tmp_path / "traps").mkdir()
    for name in ("torch", "torchvision", "pydantic", "yaml"):
        (tmp_path / "traps" / f"{name}.py").write_text(f"raise SystemExit('{name} was imported')")
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "script.py", painted.source, tmp_path / "traps"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.stdout.splitlines(), done.stderr) == (["started", "[(96, 128, 3)]"], "")
