import csv
import json
import shutil
import signal
import socket
import weakref

import numpy as np
import pytest
import tiny
from PIL import Image
from pycocotools import mask as mask_api
from pycocotools.coco import COCO

import steadydet
from steadydet import DoesNotFitError, InputError
from steadydet.cli.main import run as command
from steadydet.core.classes import Category
from steadydet.memory.usage import held_bytes
from steadydet.models.weights.files import read_weights, write_weights
from steadydet.run_folder.folder import local_weights

CPU = {"device": "cpu", "precision": "fp32", "quiet": True}
LABELS = "_annotations.coco.json"
THRESHOLD = 0.1  # So briefly trained a model is seldom sure of anything.
ODD_CLASSES = [Category(70, "=1+1"), Category("@id", "[bold]\x1b[2J"), Category(-3, "<script>,\n")]


@pytest.fixture(scope="module")
def model(trained):
    return steadydet.load(trained, threshold=THRESHOLD, **CPU)


@pytest.fixture(scope="module")
def first(shapes):
    return shapes / "train" / "0001.jpg"


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


def table(folder):
    with (folder / "detections.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_the_files_hold_what_eval_scores(trained, shapes, tmp_path):
    out, saved = tmp_path / "out", tmp_path / "eval.json"
    steadydet.evaluate(trained, shapes / "train", save_detections=saved, **CPU)
    result = steadydet.predict(trained, shapes / "train", out=out, threshold=THRESHOLD, **CPU)
    expected = [entry for entry in read(saved) if entry["score"] >= THRESHOLD]
    assert read(out / "detections.json") == expected
    assert (result["images"], result["detections"]) == (14, len(expected))
    listing = COCO(out / "images.json")
    assert len(listing.loadRes(str(out / "detections.json")).anns) == len(expected) > 14
    for row, entry in zip(table(out), expected, strict=True):
        image, (x, y, width, height) = listing.imgs[entry["image_id"]], entry["bbox"]
        assert row["image"] == image["file_name"] == str(shapes / f"train/{image['id']:04}.jpg")
        assert row["class_name"] == listing.cats[entry["category_id"]]["name"]
        corners = [float(row[key]) for key in ("x0", "y0", "x1", "y1")]
        assert corners == pytest.approx([x, y, x + width, y + height], abs=0.006)
        assert int(row["mask_area"]) == mask_api.area(entry["segmentation"])
        with Image.open(out / image["picture"]) as drawn, Image.open(row["image"]) as plain:
            assert np.abs(np.asarray(drawn, int) - np.asarray(plain)).max() > 60


def test_a_file_a_turned_file_an_array_and_a_pil_image_agree(model, first, tmp_path):
    with Image.open(first) as opened:
        upright = opened.resize((120, 90))
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.save(tmp_path / "plain.png")
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    expected = model.predict(tmp_path / "plain.png")
    assert len(expected) and expected.size == (120, 90)
    with Image.open(tmp_path / "turned.png") as turned:
        others = [tmp_path / "turned.png", turned, upright, np.asarray(upright)]
        results = [*model.stream(others), *model.stream(np.stack([upright] * 2))]
    assert len(results) == 6
    for found in results:
        assert found.size == expected.size and found.class_ids == expected.class_ids
        assert found.xyxy == pytest.approx(expected.xyxy, abs=0.3)


def test_a_stream_holds_one_image_at_a_time(model):
    made = []

    def frames():
        for _ in range(5):
            frame = np.zeros((40, 50, 3), np.uint8)
            made.append(weakref.ref(frame))
            yield frame

    for number, found in enumerate(model.stream(frames()), 1):
        assert (found.image, len(made)) == (f"image-{number}", number)
        assert [frame() is not None for frame in made].count(True) == 1


def test_results_convert_to_supervision(model, first):
    supervision = pytest.importorskip("supervision")
    found = model.predict(first)
    theirs = found.to_supervision()
    assert len(theirs) == len(found) > 0 and theirs.class_id.tolist() == found.class_ids
    assert theirs["class_name"].tolist() == [model.classes[key] for key in found.class_ids]
    assert theirs.xyxy == pytest.approx(found.xyxy)
    for row, rle in enumerate(found.masks):
        assert np.array_equal(theirs.mask[row], mask_api.decode(rle))
        assert np.array_equal(found.mask(row), mask_api.decode(rle))
    assert supervision.MaskAnnotator().annotate(np.zeros((80, 80, 3), np.uint8), theirs).any()
    assert model.predict(first, threshold=1).to_supervision().is_empty()


def test_one_file_is_the_whole_model(trained, model, first, tmp_path, monkeypatch):
    def refuse(*_):
        raise AssertionError("it reached for the network")

    shutil.copy(local_weights(trained), tmp_path / "renamed.bin")
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setenv("STEADYDET_CACHE", str(tmp_path / "none"))
    moved = steadydet.load(tmp_path / "renamed.bin", threshold=THRESHOLD, **CPU)
    assert moved.classes == {1: "disc", 2: "square", 3: "triangle"}
    assert moved.preprocessing["size"] == (64, 64)
    assert np.array_equal(moved.predict(first).xyxy, model.predict(first).xyxy)


def test_a_checkpoint_has_its_settings_and_no_paths(trained, model, shapes, tmp_path):
    assert (model.config["optimizer.lr"], model.config["weights"]) == (4e-3, "none")
    options = tiny.options(shapes / "train", tmp_path / "run", steps=1, val_split=0)
    steadydet.train(**options | {"weights": trained}, quiet=True)
    content = local_weights(tmp_path / "run").read_bytes()
    assert b"a local file" in content and tmp_path.parent.name.encode() not in content


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_predicts_in_tiles(family, tmp_path):
    network = tiny.model(family, max_dets=5)
    write_weights(tmp_path / "m.safetensors", network.state_dict(), network.spec)
    pixels = np.random.default_rng(0).integers(0, 256, (70, 150, 3), np.uint8)
    found = steadydet.load(tmp_path / "m.safetensors", threshold=0, **CPU).predict(pixels, tile=90)
    assert len(found) > 0 and (np.diff(found.scores) <= 0).all()
    assert found.xyxy.min() >= 0 and (found.xyxy[:, 2:] <= (150.01, 70.01)).all()
    assert (found.masks is not None) == network.spec.masks


def test_odd_class_names_stay_text(trained, shapes, tmp_path, capsys):
    weights, path, out = read_weights(local_weights(trained)), tmp_path / "m.bin", tmp_path / "out"
    write_weights(path, weights.tensors, weights.spec.changed(classes=ODD_CLASSES))
    options = ["--out", out, "--threshold", 0, "--device", "cpu"]
    assert command(list(map(str, ["predict", path, shapes / "valid", *options]))) == 0
    shown = capsys.readouterr().out
    assert all(name in shown for name in ("=1+1", r"[bold]\x1b[2J", r"<script>,\n"))
    assert {(row["class_id"], row["class_name"]) for row in table(out)} == {
        ("70", "'=1+1"),
        ("'@id", r"[bold]\x1b[2J"),
        ("-3", r"<script>,\n"),
    }
    assert [Category(**own) for own in read(out / "images.json")["categories"]] == ODD_CLASSES
    assert {entry["category_id"] for entry in read(out / "detections.json")} == {70, "@id", -3}


def test_namesakes_and_damaged_files_lose_nothing(trained, model, first, tmp_path, capsys):
    for name in ("a/x.jpg", "a/x.png", "b/x-4.jpg", "b/x.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(first, tmp_path / name)
    (tmp_path / "b/y.jpg").write_bytes(first.read_bytes()[:900])
    (tmp_path / "b/z.png").touch()
    out, options = tmp_path / "out", CPU | {"quiet": False}
    result = steadydet.predict(trained, tmp_path, out=out, **options)
    assert (result["images"], result["unreadable_images"]) == (4, 2)
    listed, notes = read(out / "images.json")["images"], capsys.readouterr().err
    assert len({entry["picture"] for entry in listed[:4]}) == len([*out.glob("pictures/*")]) == 4
    assert all(entry["error"] and entry["file_name"] in notes for entry in listed[4:])
    # Its own pictures are no input.
    assert [bool(found.error) for found in model.stream(tmp_path)] == [False] * 4 + [True] * 2
    with pytest.raises(InputError, match=r"Cannot read .*y\.jpg"):
        model.predict(tmp_path / "b/y.jpg")
    with pytest.raises(InputError, match="No image could be read"):
        steadydet.predict(trained, tmp_path / "b/z.png", out=tmp_path / "none", **CPU)


def test_nothing_is_overwritten_unasked(trained, first, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outs = [steadydet.predict(trained, first, **CPU)["out"] for _ in range(2)]
    assert outs == ["predictions", "predictions-2"]
    (tmp_path / "mine/pictures").mkdir(parents=True)
    for images, options, cause in (
        (first, {"out": "predictions"}, "holds earlier predictions"),
        (first, {"out": "mine", "overwrite": True}, "did not write it"),
        ("predictions/pictures", {"overwrite": True}, "would remove the input"),
        (first, {"out": first}, "is a file"),
    ):
        with pytest.raises(InputError, match=cause):
            steadydet.predict(trained, images, **options, **CPU)
    steadydet.predict(trained, np.zeros((9, 9), np.uint8), overwrite=True, **CPU)
    assert [path.name for path in tmp_path.glob("predictions/pictures/*")] == ["image-1.jpg"]


def test_an_interruption_keeps_the_results_so_far(trained, first, tmp_path):
    def images():
        yield first
        signal.raise_signal(signal.SIGINT)
        yield first

    with pytest.raises(KeyboardInterrupt):
        steadydet.predict(trained, images(), out=tmp_path, threshold=THRESHOLD, **CPU)
    assert read(tmp_path / "predictions.json")["status"] == "interrupted"
    assert {entry["image_id"] for entry in read(tmp_path / "detections.json")} == {1}


def test_an_image_too_large_for_the_budget_is_not_decoded(trained, model, first, tmp_path):
    Image.new("1", (20_000, 10_000)).save(tmp_path / "huge.png", compress_level=1)
    images, ram = [tmp_path / "huge.png", first], int(1.1 * held_bytes()) + (200 << 20)
    with pytest.raises(DoesNotFitError, match="20,000 x 10,000") as refusal:
        steadydet.predict(trained, images, out=tmp_path / "out", tile=512, ram=ram, **CPU)
    assert refusal.value.facts["suggested_ram_bytes"] > ram
    summary = read(tmp_path / "out/predictions.json")
    assert summary["images"] == 1 and summary["peak_ram_bytes"] < ram


def test_tiles_find_what_is_too_small_in_the_whole(trained, model, shapes, tmp_path):
    coco, scene = read(shapes / "train" / LABELS), Image.new("RGB", (320, 240))
    corners = {n + 1: (n % 4 * 80, n // 4 * 80) for n in range(12)}
    for image, corner in corners.items():
        with Image.open(shapes / f"train/{image:04}.jpg") as cell:
            scene.paste(cell, corner)
    scene.save(tmp_path / "scene.png")
    coco["images"] = [{"id": 1, "file_name": "scene.png", "width": 320, "height": 240}]
    coco["annotations"] = [own for own in coco["annotations"] if own["image_id"] in corners]
    for own in coco["annotations"]:
        corner, own["image_id"] = corners[own["image_id"]], 1
        own["bbox"] = np.add(own["bbox"], [*corner, 0, 0]).tolist()
        own["segmentation"] = [(np.reshape(own["segmentation"], (-1, 2)) + corner).ravel().tolist()]
    (tmp_path / LABELS).write_text(json.dumps(coco))
    whole = steadydet.evaluate(trained, tmp_path / LABELS, **CPU)
    saved = tmp_path / "found.json"
    tiled = steadydet.evaluate(trained, tmp_path / LABELS, tile=80, save_detections=saved, **CPU)
    for kind in ("bbox", "segm"):
        assert tiled["metrics"][kind]["AP50"] > whole["metrics"][kind]["AP50"] + 0.3
    best = model.predict(tmp_path / "scene.png", tile=80)
    assert best.masks[0] == read(saved)[0]["segmentation"]
    with pytest.raises(InputError, match="Leave out --tile"):
        steadydet.evaluate(trained, watch=True, tile=80, **CPU)


def test_settings_reach_the_model_or_are_refused(trained, model, first):
    stretched = steadydet.load(trained, size="64,96", set={"resize": "stretch"}, **CPU)
    assert [stretched.preprocessing[key] for key in ("size", "resize")] == [(64, 96), "stretch"]
    with pytest.raises(InputError, match="has no setting detr"):
        steadydet.load(trained, set=["detr.class_ids=raw"], **CPU)
    with pytest.raises(InputError, match="drops scores under"):
        model.predict(first, threshold=0.001)


def test_overwriting_spares_what_the_user_put_among_the_pictures(trained, first, tmp_path):
    steadydet.predict(trained, first, out=tmp_path, **CPU)
    (tmp_path / "pictures/chosen").mkdir()
    shutil.copy(tmp_path / "pictures" / first.name, tmp_path / "pictures/chosen")
    mine = shutil.copy(first, tmp_path / "pictures/mine.jpg")
    steadydet.predict(trained, mine, out=tmp_path, overwrite=True, **CPU)
    left = {path.relative_to(tmp_path / "pictures").as_posix() for path in tmp_path.rglob("*.jpg")}
    assert left == {"chosen/0001.jpg", "mine.jpg", "mine-1.jpg"}
    assert mine.read_bytes() == first.read_bytes()


@pytest.mark.parametrize(
    ("fault", "raised"),
    [(OSError(28, "No space"), steadydet.SteadydetError), (RuntimeError("lost"), RuntimeError)],
)
def test_a_late_fault_keeps_the_results_so_far(
    fault, raised, trained, first, tmp_path, monkeypatch
):
    def fail(*_, **__):
        raise fault

    def images():
        yield first
        monkeypatch.setattr(Image.Image, "save", fail)
        yield first

    with pytest.raises(raised, match=fault.args[-1]):
        steadydet.predict(trained, images(), out=tmp_path, threshold=THRESHOLD, **CPU)
    summary, found = read(tmp_path / "predictions.json"), read(tmp_path / "detections.json")
    assert (summary["status"], summary["images"]) == ("failed", 1)
    assert summary["detections"] == len(found) == len(table(tmp_path)) > 0


def test_a_published_models_name_is_a_model(trained, first, monkeypatch):
    asked = []

    def hub_file(repository, reporter, other_way):
        asked.append((repository, other_way))
        return local_weights(trained)

    monkeypatch.setattr("steadydet.models.weights.files.hub_file", hub_file)
    assert len(steadydet.load("detr-r50", threshold=THRESHOLD, **CPU).predict(first))
    assert asked == [("facebook/detr-resnet-50", "")]  # No advice that only helps training.


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mask-rcnn-r18", "no published weights, so train it first.*detr-r50"),
        ("detr-50", r"does not exist\. Did you mean detr-r50"),
        ("best.pth", r"does not exist\. Name a run folder"),
    ],
)
def test_a_name_with_no_weights_gets_advice_that_works(name, message):
    with pytest.raises(InputError, match=message):
        steadydet.load(name, **CPU)
