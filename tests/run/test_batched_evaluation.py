"""A GPU evaluates several images at once, with the results of one at a time."""

import json

import numpy as np
import pytest
import tiny
from coco_files import annotation, coco, image, write
from PIL import Image
from simulated_gpu import CONTEXT, simulated_gpu

import steadydet
from steadydet.core.sizes import GIB
from steadydet.models.rcnn import Rcnn
from steadydet.run.evaluation import Evaluator


@pytest.fixture
def mixed(shapes, tmp_path):
    """Eleven images of three shapes. The fifth is cut short."""
    sizes = [(80, 80), (160, 40), (80, 80), (40, 160)] * 2 + [(80, 80)] * 3
    for number, (size, source) in enumerate(zip(sizes, shapes.glob("train/*g"), strict=False), 1):
        Image.open(source).resize(size).save(tmp_path / f"{number}.jpg")
    (tmp_path / "5.jpg").write_bytes((tmp_path / "5.jpg").read_bytes()[:700])
    images = [image(number, f"{number}.jpg", *size) for number, size in enumerate(sizes, 1)]
    names = [{"id": own.id, "name": own.name} for own in tiny.CLASSES]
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
    assert calls[10:] == [3, 2, 2, 3]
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
