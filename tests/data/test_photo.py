import numpy as np
import pytest
from notes import Notes
from PIL import Image, ImageOps

from steadydet import InputError
from steadydet.core.reporter import SILENT
from steadydet.data.pixels import photo
from steadydet.data.pixels.image_inputs import Inputs
from steadydet.data.pixels.photo import Photo


def noise(seed=0, size=(90, 60)):
    small = np.random.default_rng(seed).integers(0, 256, (6, 9, 3), np.uint8)
    return Image.fromarray(small).resize(size, Image.BICUBIC)


def names(images, notes=None):
    return [
        image.name
        for image in Inputs(images, SILENT if notes is None else notes, lambda folder: False)
    ]


@pytest.mark.parametrize("ending", ["jpg", "png", "tiff", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_view_is_that_window_as_a_viewer_shows_it(tmp_path, monkeypatch, orientation, ending):
    monkeypatch.setattr(photo, "_BAND_PIXELS", 500)
    exif, path = Image.Exif(), tmp_path / f"a.{ending}"
    exif[0x0112] = orientation
    noise().save(path, exif=exif)
    with Image.open(path) as stored:
        upright = ImageOps.exif_transpose(stored)
    with Image.open(path) as opened:
        for source in (Photo.of(path), Photo.of(opened), Photo.of(np.asarray(upright))):
            assert source.size == upright.size
            for window, size in (((7, 11, 50, 58), (20, 31)), ((0, 0, *upright.size), (100, 70))):
                expected = np.asarray(upright.resize(size, Image.BILINEAR, window), int)
                assert np.abs(source.decoded(1).view(window, size) - expected).max() <= 1


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "LA", "1", "I;16"])
def test_any_kind_of_png_is_seen_as_rgb(tmp_path, mode):
    picture = expected = noise().convert("L" if mode == "I;16" else mode)
    if mode == "I;16":
        picture = Image.fromarray(np.asarray(picture).astype(np.uint16) * 257)
    picture.save(tmp_path / "a.png")
    view = Photo.of(tmp_path / "a.png").decoded(1).view((5, 5, 45, 55), (40, 50))
    assert np.array_equal(view, expected.convert("RGB").crop((5, 5, 45, 55)))


@pytest.mark.parametrize("scale", [1, 0.5, 0.49, 0.26, 0.2, 0.1])
def test_the_forecast_covers_what_a_drafted_jpeg_holds(tmp_path, monkeypatch, scale):
    monkeypatch.setattr(photo, "_BAND_BYTES", 0)
    noise(size=(1600, 800)).save(tmp_path / "a.jpg")
    source = Photo.of(tmp_path / "a.jpg")
    width, height = source.decoded(scale).stored.size
    assert width >= 1600 * scale
    assert 4 * width * height <= source.held_bytes(scale) <= 16 * width * height


def test_pillows_size_limit_is_lifted_and_put_back(tmp_path, monkeypatch):
    noise().save(tmp_path / "a.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert Photo.of(tmp_path / "a.png").decoded(1).stored.size == (90, 60)
    assert Image.MAX_IMAGE_PIXELS == 100


def test_folders_and_patterns_are_searched_in_order(tmp_path):
    folder = tmp_path / "set [1]"
    for name in ("b.JPG", "a.png", "in/c.jpeg", "._a.png", ".git/d.png", "notes.txt"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    expected, notes = [str(folder / name) for name in ("a.png", "b.JPG", "in/c.jpeg")], Notes([""])
    assert names(folder, notes) == expected
    assert notes[1:] == [f"{folder}: left out 1 other file (.txt)."]
    assert names(tmp_path / "**") == names(tmp_path / "*") == expected
    assert names([tmp_path / "*/*.png", folder / "notes.txt"]) == [
        expected[0],
        str(folder / "notes.txt"),
    ]
    for name, cause in (
        ("*/*.txt", "holds no images"),
        ("*.gif", "matches no"),
        ("x", "not exist"),
    ):
        with pytest.raises(InputError, match=cause):
            names(tmp_path / name)


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (np.zeros((3, 20, 20), np.uint8), "has shape"),
        (np.zeros((20, 20, 3)), "float64"),
        (b"bytes", "type bytes"),
        (None, "type NoneType"),
    ],
)
def test_what_is_no_image_is_refused(image, cause):
    with pytest.raises(InputError, match=cause):
        names(image)


@pytest.mark.parametrize(
    ("kind", "small", "full"), [("f4", 1, 255), ("i4", 255, 65_535), ("u2", 255, 65_535)]
)
def test_an_image_that_would_turn_black_is_refused(kind, small, full, tmp_path):
    for highest in (0, small, full):
        ramp = np.linspace(0, highest, 64).reshape(8, 8).astype(kind)
        Image.fromarray(ramp).save(tmp_path / f"{highest}.tif")
    with pytest.raises(photo.UnreadableImageError, match=f"end at {small} of"):
        Photo.of(tmp_path / f"{small}.tif").decoded(1)
    for highest in (0, full):
        seen = Photo.of(tmp_path / f"{highest}.tif").decoded(1).view((0, 0, 8, 8), (8, 8))
        assert np.max(seen) == min(highest, 255)
