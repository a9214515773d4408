import numpy as np
import pytest
from coco_files import annotation, coco, image, picture, split, write
from PIL import ExifTags, Image, ImageOps

from steadydet import InputError
from steadydet.core.geometry.resize import Resize
from steadydet.data.loading.batches import plain_plan
from steadydet.data.loading.sample import load_sample
from steadydet.data.pixels.colour import Colour
from steadydet.data.pixels.decode import UnreadableImageError, decode
from steadydet.data.pixels.warp import Warp


def one_image(path, size, **fields):
    entry = image(1, path.name, *size)
    return split(write(path.with_name("a.json"), coco([annotation(**fields)], [entry])))


def pixels(found):
    return load_sample(
        plain_plan(found, 0, Resize((min(found.size(0)), max(found.size(0)))))
    ).pixels


def save_turned(picture, path, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    picture.save(path, exif=exif, **({"quality": 95} if path.suffix == ".jpg" else {}))
    return path


def noise(width=40, height=30):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", range(10))
def test_images_are_turned_as_a_viewer_shows_them(tmp_path, suffix, orientation):
    path = save_turned(noise(), tmp_path / f"1{suffix}", orientation)
    with Image.open(path) as stored:
        upright = ImageOps.exif_transpose(stored)
    assert np.array_equal(pixels(one_image(path, upright.size)[0]), upright)


def test_labels_that_ignore_the_orientation_get_the_stored_pixels(tmp_path):
    found, _ = one_image(save_turned(noise(), tmp_path / "1.png", 6), (40, 30))
    assert np.array_equal(pixels(found), noise())


@pytest.mark.parametrize(("orientation", "size"), [(3, (40, 30)), (6, (None, None))])
def test_a_turn_that_the_size_does_not_confirm_is_announced(tmp_path, orientation, size):
    _, (line,) = one_image(save_turned(noise(), tmp_path / "1.png", orientation), size)
    assert "EXIF orientation" in line and "1.png" in line


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_draft_puts_things_where_a_full_decode_does(tmp_path, orientation):
    stored = Image.new("L", (801, 601))  # At an eighth, the last pixel is mostly padding.
    stored.paste(255, (300, 200, 420, 330))
    path = save_turned(stored, tmp_path / "1.jpg", orientation)
    with Image.open(path) as file:
        upright = ImageOps.exif_transpose(file)
    window = (100.5, 50, 580.5, 590)
    exact = upright.resize((48, 54), Image.Resampling.BILINEAR, window)
    drafted = decode(path, orientation, Warp(window, 48, 54)).convert("L")

    def centre(picture):
        weights = np.asarray(picture, float)
        return (np.mgrid[:54, :48] * weights).sum(axis=(1, 2)) / weights.sum()

    assert centre(drafted) == pytest.approx(centre(exact), abs=0.1)


def test_a_large_jpeg_is_never_decoded_whole(tmp_path, monkeypatch):
    path, sizes, resize = picture(tmp_path / "1.jpg", (1600, 1200)), [], Image.Image.resize
    monkeypatch.setattr(
        Image.Image, "resize", lambda self, *rest: sizes.append(self.size) or resize(self, *rest)
    )
    assert decode(path, 1, Warp((0, 0, 1600, 1200), 160, 120)).size == (160, 120)
    assert sizes == [(200, 150)]


@pytest.mark.parametrize(
    ("mode", "value", "suffix", "rgb"),
    [
        ("L", 77, ".jpg", (77, 77, 77)),
        ("1", 1, ".png", (255, 255, 255)),
        ("LA", (77, 255), ".png", (77, 77, 77)),
        ("P", (200, 100, 50), ".png", (200, 100, 50)),
        ("RGBA", (200, 100, 50, 255), ".png", (200, 100, 50)),
        ("CMYK", (55, 155, 205, 0), ".jpg", (200, 100, 50)),
        ("I;16", 100 * 257, ".png", (100, 100, 100)),
        ("I;16", 100 * 257, ".tif", (100, 100, 100)),
        ("RGB", (200, 100, 50), ".bmp", (200, 100, 50)),
    ],
)
def test_every_mode_becomes_rgb(tmp_path, mode, value, suffix, rgb):
    Image.new(mode, (40, 30), value).save(tmp_path / f"1{suffix}")
    found = pixels(one_image(tmp_path / f"1{suffix}", (40, 30))[0])
    assert (found.shape, found.dtype) == ((30, 40, 3), np.uint8)
    assert np.abs(found - np.array(rgb)).max() <= 2


@pytest.mark.parametrize("content", [b"", b"<html>Not found</html>", b"\xff\xd8\xff\xe0\x00"])
def test_a_file_that_is_no_image_is_refused_at_the_start(tmp_path, content):
    (tmp_path / "1.jpg").write_bytes(content)
    with pytest.raises(InputError, match=r"images\[0\]: cannot read the image .*1\.jpg.*Replace"):
        one_image(tmp_path / "1.jpg", (40, 30))


@pytest.mark.parametrize("name", ["1.jpg", "1.png"])
def test_a_file_cut_short_gives_a_fault_and_no_pixels(tmp_path, name):
    noise().save(path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:-200])
    sample = load_sample(plain_plan(one_image(path, (40, 30))[0], 0, Resize((32, 64))))
    assert "truncated" in sample.fault and sample.pixels.size == 0


def test_an_image_of_another_size_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"labels say 80 x 60 pixels, but .* is 40 x 30.*correct"):
        one_image(picture(tmp_path / "1.png"), (80, 60))


def test_boxes_are_checked_once_the_size_is_known(tmp_path):
    found, (line,) = one_image(picture(tmp_path / "1.png"), (None, None), bbox=[50, 0, 5, 5])
    assert found.size(0) == (40, 30) and "outside their image" in line


@pytest.mark.parametrize(
    ("colour", "before", "after"),
    [
        (Colour(), (200, 100, 50), (200, 100, 50)),
        (Colour(brightness=0.5), (200, 100, 50), (255, 150, 75)),
        (Colour(contrast=-0.5), (200, 100, 50), (164, 114, 89)),
        (Colour(saturation=-1), (200, 100, 50), (124, 124, 124)),
        (Colour(hue=0.3), (90, 90, 90), (90, 90, 90)),
    ],
)
def test_colour_changes(colour, before, after):
    assert colour.apply(Image.new("RGB", (1, 1), before)).getpixel((0, 0)) == after


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "TIFF", "GIF"])
def test_an_image_is_known_by_its_content_not_its_name(tmp_path, kind):
    Image.new("RGB", (40, 30), (200, 100, 50)).save(tmp_path / "1.jpg", kind, lossless=True)
    assert (pixels(one_image(tmp_path / "1.jpg", (40, 30))[0]) == (200, 100, 50)).all()


@pytest.mark.parametrize(("side", "opens"), [(13_000, True), (14_000, False)])
def test_the_limit_on_pixels(tmp_path, side, opens):
    (path := tmp_path / "1.pgm").write_bytes(b"P5 %d %d 255 " % (side, side))  # Only a header.
    if opens:
        assert one_image(path, (side, side))[0].size(0) == (side, side)
    else:
        with pytest.raises(InputError, match="178,956,970 pixels, the limit"):
            one_image(path, (side, side))


@pytest.mark.parametrize("values", [np.float32(0.9), np.uint16(200)])
def test_an_image_that_would_come_out_black_is_unreadable(values, tmp_path):
    Image.fromarray(np.full((8, 8), values)).save(tmp_path / "a.tif")
    with pytest.raises(UnreadableImageError, match="would see it black"):
        decode(tmp_path / "a.tif", 1, Warp((0, 0, 8, 8), 8, 8))


@pytest.mark.parametrize("size", [(20, 15), (160, 120)])
def test_colour_changes_alike_whether_an_image_shrinks_or_grows(size, tmp_path):
    noise = np.random.default_rng(0).integers(70, 180, (30, 40, 3), np.uint8)
    Image.fromarray(noise).save(tmp_path / "a.png")
    warp, colour = Warp((0, 0, 40, 30), *size, flip_x=True), Colour(0.2, -0.1, 0.1, 0.02)
    expected = np.asarray(colour.apply(decode(tmp_path / "a.png", 1, warp)), int)
    assert np.abs(np.asarray(decode(tmp_path / "a.png", 1, warp, colour)) - expected).max() <= 2
