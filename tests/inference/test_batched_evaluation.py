"""A GPU evaluates several images at once, with the results of one at a time."""

import json
from concurrent.futures import Future

import numpy as np
import pytest
import tiny
import torch
from coco_files import annotation, coco, image, write
from PIL import Image
from simulated_gpu import CONTEXT, simulated_gpu

import steadydet
from steadydet.core.geometry.resize import Resize
from steadydet.core.sizes import GIB
from steadydet.data.loading.loader import Loader
from steadydet.data.loading.sample import Placement, SamplePlan, load_sample
from steadydet.data.pixels.warp import Warp
from steadydet.data.shapes import write_shapes
from steadydet.inference import batching
from steadydet.inference.evaluation import Evaluator
from steadydet.models.rcnn.network import Rcnn
from steadydet.runtime.devices import Device


@pytest.fixture
def mixed(shapes, tmp_path):
    """Eleven images of three shapes. The fifth is cut short."""
    sizes = [(80, 80), (160, 40), (80, 80), (40, 160)] * 2 + [(80, 80)] * 3
    for number, (size, source) in enumerate(zip(sizes, shapes.glob("train/*g"), strict=False), 1):
        Image.open(source).resize(size).save(tmp_path / f"{number}.jpg")
    (tmp_path / "5.jpg").write_bytes((tmp_path / "5.jpg").read_bytes()[:700])
    images = [image(number, f"{number}.jpg", *size) for number, size in enumerate(sizes, 1)]
    names = [{"id": category.id, "name": category.name} for category in tiny.CLASSES]
    return write(tmp_path / "labels.json", coco([annotation()], images) | {"categories": names})


@pytest.fixture
def calls(monkeypatch):
    """How many real images each `detect` got."""
    sizes, detect = [], Rcnn.detect

    def counted(model, images, max_dets, *, worst_case=False):
        sizes.extend([len(images.sizes)] * (not worst_case))
        return detect(model, images, max_dets, worst_case=worst_case)

    monkeypatch.setattr(Rcnn, "detect", counted)
    return sizes


def detections(trained, data, **options):
    file = data.with_name("found.json")
    options |= {"save_detections": file, "precision": "fp32", "size": "64,192", "max_dets": 5}
    assert steadydet.evaluate(trained, data, **options)["unreadable_images"] == 1
    found = json.loads(file.read_bytes())
    return np.array([[d["image_id"], d["category_id"], d["score"], *d["bbox"]] for d in found])


def test_batches_of_mixed_shapes_find_what_single_images_do(trained, mixed, calls):
    alone = detections(trained, mixed, device="cpu")
    assert calls == [1] * 10
    with simulated_gpu(GIB):
        together = detections(trained, mixed)
    assert calls[10:] == [6, 2, 2]
    assert len(alone) > 10
    np.testing.assert_allclose(together, alone, atol=0.01)


def test_a_batch_that_no_longer_fits_is_halved(trained, mixed, calls, monkeypatch, capsys):
    alone, run = detections(trained, mixed, device="cpu"), Evaluator.run
    with simulated_gpu(GIB) as cuda:

        def crowded_run(*arguments):
            cuda.others = cuda.total - CONTEXT - cuda.live - (cuda.highest - cuda.live) // 4
            return run(*arguments)

        monkeypatch.setattr(Evaluator, "run", crowded_run)
        crowded = detections(trained, mixed)
    assert "evaluation batch 8 -> 4" in capsys.readouterr().err
    np.testing.assert_allclose(crowded, alone, atol=0.01)


def plan_of(image, path, warp):
    return SamplePlan(warp.size, (Placement(image, path, 1, warp),))


def test_a_batch_is_gathered_from_within_its_reach():
    sizes = {"w": (192, 64), "t": (64, 192)}
    plans = [
        plan_of(n, None, Warp((0, 0, 9, 9), *sizes[key])) for n, key in enumerate("twwtwwwwtw")
    ]
    batches = batching.by_canvas(plans, Resize((64, 192)), size=3, reach=6)
    assert [[plan.first.image for plan in batch] for batch in batches] == [
        [1, 2, 4],
        [0, 3],  # The next tall image is too far off.
        [5, 6, 7],
        [8],
        [9],
    ]


def test_a_batch_comes_to_the_host_in_one_copy(shapes, monkeypatch):
    model, copies, to_host = tiny.model(score_threshold=0.0, max_dets=5), [], torch.Tensor.cpu
    sample = load_sample(plan_of(0, shapes / "train/0001.jpg", Warp((0, 0, 80, 80), 64, 64)))
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: copies.append(1) or to_host(tensor))
    results = batching.predict_batch(model, Device("cpu", "fp32"), [sample] * 3)
    assert len(copies) == 1
    assert [(found.labels.dtype, found.grids.shape) for found in results] == [
        (np.int64, (5, 28, 28))
    ] * 3


def test_the_model_waits_for_neither_decoding_nor_scoring(trained, tmp_path, calls, monkeypatch):
    """With one worker, a whole batch is asked for ahead, and the last one's scores are let be."""
    write_shapes(tmp_path, images=17, side=64, seed=2)
    asked, awaited, stream = [], [], Loader.stream

    def counted_stream(loader, plans):
        submit = loader._pool.threads.submit
        loader._pool.threads.submit = lambda *work: asked.append(len(calls)) or submit(*work)
        return stream(loader, plans)

    class Unscored(Future):
        def result(self):
            awaited.append(len(calls))

    monkeypatch.setattr(Loader, "stream", counted_stream)
    monkeypatch.setattr(Loader, "offload", lambda *_: Unscored())
    with simulated_gpu(GIB):
        steadydet.evaluate(trained, tmp_path, max_dets=2, set={"workers": 1}, quiet=True)
    assert calls == [8, 8, 1]
    assert asked == [0] * 16 + [1]  # For each image, the batches that had run by then.
    assert awaited == [3] * 17


def test_tiles_in_batches_find_what_single_tiles_do(trained, mixed, calls):
    alone = detections(trained, mixed, device="cpu", tile=100)
    singles = len(calls)
    with simulated_gpu(GIB):
        together = detections(trained, mixed, tile=100)
    assert sum(calls[singles:]) == singles > len(calls[singles:])
    np.testing.assert_allclose(together, alone, atol=0.01)
