"""Videos go through `predict` frame by frame. They are written here without loss."""

import csv
import errno
import json
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image

import steadydet
from steadydet import InputError
from steadydet.cli.main import run
from steadydet.core.geometry.instances import Detections
from steadydet.core.reporter import SILENT
from steadydet.data.pixels import video
from steadydet.data.pixels.image_inputs import Inputs
from steadydet.inference.tracking import Tracker

av = pytest.importorskip("av")
CPU = {"device": "cpu", "precision": "fp32", "threshold": 0.3, "quiet": True}
TICKS = [0, 1, 2, 5]  # In tenths of a second. Phones vary their frame rate.


def write_video(path, pixels, turn=0):
    """`turn` is in degrees anticlockwise, and is what a player must do to the stored frames."""
    stored = np.ascontiguousarray(np.rot90(pixels, -turn // 90))
    with av.open(path, "w") as container:
        stream = container.add_stream("png", 10)
        stream.height, stream.width, stream.pix_fmt = *stored.shape[:2], "rgb24"
        stream.set_display_rotation(turn)
        for tick in TICKS:
            frame = av.VideoFrame.from_ndarray(stored, "rgb24")
            frame.pts = tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


@pytest.fixture
def pixels(shapes):
    with Image.open(shapes / "train/0002.jpg") as image:
        return np.asarray(image.resize((91, 70)))


@pytest.mark.parametrize("turn", [0, 90, 180, -90])
def test_frames_come_upright_with_their_own_times(turn, pixels, tmp_path):
    frames = list(video.frames(write_video(tmp_path / "é.mov", pixels, turn)))
    assert [(frame.number, round(10 * frame.seconds)) for frame, _ in frames] == [*enumerate(TICKS)]
    np.testing.assert_array_equal(frames[0][1], pixels)


def test_opencv_turns_a_phones_video_the_same_way(pixels, tmp_path):
    cv2 = pytest.importorskip("cv2", exc_type=ImportError)
    path = write_video(tmp_path / "clip.mov", pixels, -90)
    capture = cv2.VideoCapture(str(path))
    capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
    theirs = capture.read()[1][..., ::-1]
    capture.release()
    np.testing.assert_array_equal(theirs, next(video.frames(path))[1])


def test_a_video_gives_its_frames_detections_and_is_drawn(trained, pixels, tmp_path, capsys):
    clip, out = write_video(tmp_path / "clip.mov", pixels, -90), tmp_path / "out"
    (damaged := tmp_path / "damaged.mp4").write_bytes(b"not a video")
    model = steadydet.load(trained, **CPU)
    expected = model.predict(pixels)
    assert [(found.frame, len(found)) for found in model.stream(clip)][-1] == (3, len(expected))
    command = ["predict", trained, clip, damaged, clip, "--out", out, "--threshold=0.3"]
    assert run([*map(str, command), "--device=cpu", "--precision=fp32"]) == 0
    printed = capsys.readouterr()
    assert "in 8 frames" in printed.out and "damaged.mp4: it cannot be read" in printed.err
    with (out / "detections.csv").open(encoding="utf-8") as table:
        rows = [row for row in csv.DictReader(table) if row["image_id"] == "4"]
    assert {(row["frame"], row["time"]) for row in rows} == {("3", "0.5")}
    boxes = [[float(row[key]) for key in ("x0", "y0", "x1", "y1")] for row in rows]
    np.testing.assert_allclose(boxes, expected.xyxy, atol=0.02)
    drawn = json.loads((out / "predictions.json").read_text())["videos"]
    assert drawn == ["pictures/clip.mp4", "pictures/clip-6.mp4"]
    for name in drawn:
        frames = list(video.frames(out / name))
        assert [round(10 * frame.seconds) for frame, _ in frames] == TICKS
        assert frames[0][1].shape == (70, 92, 3)

    with pytest.raises(InputError, match="is a frame of the video"):
        steadydet.convert(out, tmp_path / "set", "coco")
    with pytest.raises(InputError, match="would remove the input"):
        steadydet.predict(trained, out / drawn[0], out=out, overwrite=True, **CPU)
    shutil.copy(out / drawn[0], out / "pictures/mine.mp4")
    pytest.importorskip("trackers", exc_type=ImportError)
    steadydet.predict(trained, clip, out=out, overwrite=True, track=True, **CPU)
    assert {path.name for path in (out / "pictures").iterdir()} == {"clip.mp4", "mine.mp4"}
    with (out / "detections.csv").open(encoding="utf-8") as table:
        ids = [int(row["track_id"]) for row in csv.DictReader(table) if row["frame"] == "3"]
    assert sorted(ids) == list(range(1, len(expected) + 1))


def test_a_video_that_is_cut_off_says_so(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "cut.mkv"
    with av.open(path, "w") as container:
        stream = container.add_stream("mpeg4", 10)
        stream.width = stream.height = 32
        for _ in range(100):
            noise = rng.integers(0, 256, (32, 32, 3), np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(noise, "rgb24")))
        container.mux(stream.encode())
    assert len(list(video.frames(path))) == 100
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    *frames, last = Inputs(path, SILENT, lambda folder: False)
    assert 20 < len(frames) < 60 and "of its 10.0 seconds" in str(last.content)


def test_a_full_disk_at_the_videos_end_keeps_the_tables(trained, pixels, tmp_path, monkeypatch):
    @contextmanager
    def failing(path, size, rate):
        yield lambda picture, seconds: None
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("steadydet.report.prediction_files.video_file", failing)
    with pytest.raises(steadydet.SteadydetError, match=r"Cannot finish .*clip\.mp4"):
        steadydet.predict(trained, write_video(tmp_path / "clip.mov", pixels), out=tmp_path, **CPU)
    summary = json.loads((tmp_path / "predictions.json").read_text())
    assert (summary["status"], summary["frames"], summary["videos"]) == ("failed", 4, [])
    assert len(json.loads((tmp_path / "detections.json").read_text())) == summary["detections"] > 0


def test_tracks_follow_objects_whatever_their_order():
    pytest.importorskip("trackers", exc_type=ImportError)
    tracker, seen = Tracker(), []
    for number in [*range(6), 0, 1]:  # A second video starts.
        xywh = np.array([[10 + 2 * number, 10, 20, 20], [100, 90 - 2 * number, 20, 30]], float)
        order = np.array([[0, 1], [1, 0]][number % 2])[: 0 if number == 3 else 2]
        found = Detections(xywh, np.zeros(2, int), np.array([0.9, 0.2])).select(order)
        ids = tracker.track_ids(video.Frame(number, number / 30, 30, 0), found)
        seen.append([ids[row] for row in np.argsort(order)])
    assert seen == [[None, None], [1, 2], [1, 2], [], [1, 2], [1, 2], [None, None], [1, 2]]


def test_a_folder_gives_its_videos_only_if_it_has_no_images(tmp_path):
    (tmp_path / "a.MP4").touch()
    assert Inputs(tmp_path, SILENT, lambda folder: False).videos == [str(tmp_path / "a.MP4")]
    (tmp_path / "b.jpg").touch()
    assert Inputs(tmp_path, SILENT, lambda folder: False).paths == [str(tmp_path / "b.jpg")]


def test_refusals(tmp_path, monkeypatch):
    for name in ("a.mp4", "b.jpg"):
        (tmp_path / name).touch()
    with pytest.raises(InputError, match="--track follows objects through a video"):
        steadydet.predict("model", tmp_path / "b.jpg", track=True)
    with pytest.raises(InputError, match="--to takes only images"):
        steadydet.predict("model", tmp_path / "a.mp4", to="coco")
    (given,) = Inputs(iter([tmp_path / "a.mp4"]), SILENT, lambda folder: False)
    assert "a generator can give only images" in str(given.content)
    monkeypatch.setattr(video, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"needs PyAV.*steadydet\[video\]"):
        steadydet.predict("model", tmp_path / "a.mp4")
    mixed = Inputs([tmp_path / "a.mp4", tmp_path / "b.jpg"], SILENT, lambda folder: False)
    assert mixed.total == 2 and "needs PyAV" in str(next(iter(mixed)).content)
