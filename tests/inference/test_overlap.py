"""On a GPU, `predict` and `Model.stream` work ahead, with the results of one image at a time."""

import json
import shutil
import signal
import threading
import warnings

import numpy as np
import pytest
import torch
from PIL import Image
from simulated_gpu import simulated_gpu

import steadydet
from steadydet.core.geometry.paste import SoftDetections
from steadydet.core.sizes import GIB
from steadydet.data.pixels.photo import Photo
from steadydet.inference import batching, predictor
from steadydet.inference.detecting import Finder, Need
from steadydet.report.prediction_files import PredictionFiles

OPTIONS = {"precision": "fp32", "threshold": 0.1, "max_dets": 3, "size": "64,128"}
FRAMES = [np.full((40, 40, 3), shade, np.uint8) for shade in range(0, 200, 5)]


@pytest.fixture
def gpu():
    with simulated_gpu(GIB):
        yield


@pytest.fixture(scope="module")
def gpu_model(trained):
    with simulated_gpu(GIB):
        return steadydet.load(trained, quiet=True, **OPTIONS)


@pytest.fixture
def model(gpu_model, gpu, monkeypatch):
    """It finds nothing, at once. The tests that use it are about the order of the work."""

    def find_nothing(model, device, samples):
        return [SoftDetections.nothing(sample.plan.first.warp.window[2:]) for sample in samples]

    monkeypatch.setattr(batching, "predict_batch", find_nothing)
    return gpu_model


def before_each(patch, owner, name, action):
    """Call `action` with the arguments of each call, before that call."""
    real = getattr(owner, name)
    patch.setattr(owner, name, lambda *given: (action(*given), real(*given))[1])


def batch_sizes(patch):
    sizes = []
    before_each(patch, batching, "predict_batch", lambda *given: sizes.append(len(given[2])))
    return sizes


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


@pytest.mark.parametrize("tile", [None, 80])
def test_the_files_and_messages_are_those_of_a_cpu(
    tile, trained, shapes, tmp_path, monkeypatch, capsys
):
    folder = tmp_path / "images"
    folder.mkdir()
    for number, size in enumerate([(80, 80), (190, 80), (80, 80), (80, 80), (190, 80), (80, 80)]):
        with Image.open(shapes / f"train/{number + 1:04}.jpg") as image:
            image.resize(size).save(folder / f"{number}.jpg")
    (folder / "3.jpg").write_bytes((folder / "3.jpg").read_bytes()[:900])
    (folder / "4a.png").touch()
    frames = [Image.new("RGB", (80, 80), colour) for colour in ("red", "blue")]
    frames[0].save(folder / "2a.gif", save_all=True, append_images=frames[1:])
    shutil.copy(folder / "0.jpg", folder / "0.jpeg")

    def run(name, **device):
        out, sizes = tmp_path / name, batch_sizes(monkeypatch)
        steadydet.predict(trained, folder, out=out, tile=tile, **OPTIONS, **device)
        lines = [line for line in capsys.readouterr().err.splitlines() if str(folder) in line]
        found = read(out / "detections.json")
        rows = [[one["image_id"], one["category_id"], one["score"], *one["bbox"]] for one in found]
        return read(out / "images.json"), lines, rows, list(sizes)

    listing, lines, rows, singles = run("cpu", device="cpu")
    with simulated_gpu(GIB):
        gpu_listing, gpu_lines, gpu_rows, batches = run("gpu")
    assert (gpu_listing, gpu_lines) == (listing, lines) and len(lines) == 3
    assert len(rows) > 5
    np.testing.assert_allclose(gpu_rows, rows, atol=0.01)
    assert set(singles) == {1} and sum(batches) == len(singles) and max(batches) >= 3


def test_decoding_and_finishing_run_beside_the_model(model, monkeypatch):
    """In the third round all three wait for each other, which work in series could not."""
    meeting, met = threading.Barrier(3, timeout=20), []

    def meet_at(number):
        counted = iter(range(100))
        return lambda *_: next(counted) == number and met.append(meeting.wait())

    before_each(monkeypatch, Finder, "decode", meet_at(32))
    before_each(monkeypatch, batching, "predict_batch", meet_at(2))
    before_each(monkeypatch, Finder, "objects", meet_at(0))
    limit, filters = Image.MAX_IMAGE_PIXELS, list(warnings.filters)
    for number, found in enumerate(model.stream(FRAMES), 1):
        assert found.image == f"image-{number}"
        assert (limit, filters) == (Image.MAX_IMAGE_PIXELS, warnings.filters)
    assert (number, len(met)) == (40, 3)


@pytest.mark.parametrize(("room", "most_ahead", "batch"), [(10**6, 48, 8), (550, 5, 5), (0, 1, 1)])
def test_reading_ahead_is_bounded(model, room, most_ahead, batch, monkeypatch):
    decoded, sizes = [], batch_sizes(monkeypatch)
    before_each(monkeypatch, Finder, "decode", lambda *_: decoded.append(1))
    monkeypatch.setattr(Finder, "need", lambda *_: Need(1, 100, 0))
    monkeypatch.setattr(predictor, "_spare_ram", lambda _: room)
    ahead = [len(decoded) - done for done, _ in enumerate(model.stream(FRAMES * 2))]
    assert (len(ahead), max(ahead), max(sizes)) == (80, most_ahead, batch)


def test_tiles_run_singly_where_a_batch_has_no_room(model, monkeypatch):
    sizes, image = batch_sizes(monkeypatch), np.zeros((64, 208, 3), np.uint8)
    model.predict(image, tile=64)
    monkeypatch.setattr(predictor, "_spare_ram", lambda _: 0)
    model.predict(image, tile=64)
    assert sizes == [4, 1] + [1] * 5


def test_a_generator_is_not_read_ahead(model):
    seen = []

    def camera():
        for number in range(3):
            assert len(seen) == number
            yield FRAMES[0]
        raise OSError("unplugged")

    with pytest.raises(OSError, match="unplugged"):
        for found in model.stream(camera()):
            seen.append(found.image)
    assert seen == ["image-1", "image-2", "image-3"]


def test_a_stream_that_is_dropped_leaves_no_thread(model):
    before, stream = set(threading.enumerate()), model.stream(FRAMES)
    next(stream)
    assert any(thread.name.startswith("steadydet-decode") for thread in threading.enumerate())
    stream.close()
    assert set(threading.enumerate()) <= before


def fail_at(patch, owner, name, number, fail):
    counted = iter(range(1, 1000))
    before_each(patch, owner, name, lambda *_: next(counted) == number and fail())


def raising(error):
    def fail():
        raise error

    return fail


@pytest.mark.parametrize(
    ("owner", "name", "error", "batches"),
    [
        (batching, "predict_batch", torch.OutOfMemoryError("CUDA out of memory."), [8, 4, 4, 4]),
        (Photo, "decoded", MemoryError(), None),
    ],
)
def test_running_out_of_memory_loses_no_image(model, owner, name, error, batches, monkeypatch):
    sizes = batch_sizes(monkeypatch)
    fail_at(monkeypatch, owner, name, 2, raising(error))
    results = [(found.image, found.error) for found in model.stream(FRAMES[:20])]
    assert results == [(f"image-{number}", None) for number in range(1, 21)]
    assert sum(sizes) == 20 and batches in (sizes, None)


@pytest.mark.parametrize(
    ("owner", "name", "fail", "raised", "done"),
    [
        (batching, "predict_batch", raising(RuntimeError("lost")), RuntimeError, 24),
        (PredictionFiles, "save_picture", raising(OSError(28, "")), steadydet.SteadydetError, 3),
        (
            batching,
            "predict_batch",
            lambda: signal.raise_signal(signal.SIGINT),
            KeyboardInterrupt,
            None,
        ),
    ],
)
def test_an_early_end_keeps_the_first_results_and_only_their_pictures(
    model, owner, name, fail, raised, done, trained, tmp_path, monkeypatch
):
    monkeypatch.setattr("steadydet.inference.predictor.Predictor", lambda *_: model._predictor)
    fail_at(monkeypatch, owner, name, 4, fail)
    with pytest.raises(raised):
        steadydet.predict(trained, FRAMES, out=tmp_path, quiet=True)
    listed = read(tmp_path / "images.json")["images"]
    assert len(listed) == done if done else len(listed) <= 16
    assert [entry["id"] for entry in listed] == list(range(1, len(listed) + 1))
    assert read(tmp_path / "predictions.json")["images"] == len(listed)
    assert {tmp_path / entry["picture"] for entry in listed} == set(tmp_path.glob("pictures/*"))
