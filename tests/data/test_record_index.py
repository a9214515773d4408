import gc
import io
import os
import pickle
import shutil
import struct
import zlib

import numpy as np
import psutil
import pytest
from coco_files import bitmap_of, encode, labels, split
from PIL import Image, JpegImagePlugin
from tf_records import encoded, features, write_label_map, write_records

from steadydet import InputError
from steadydet.core.geometry.resize import Resize
from steadydet.core.reporter import SILENT
from steadydet.data import worker
from steadydet.data.indexing import mask_pool, png_strips, record_files, record_masks, record_scan
from steadydet.data.loading.batches import plain_plan
from steadydet.data.loading.loader import Loader
from steadydet.data.pixels.decode import decode
from steadydet.data.pixels.warp import Warp

BITMAPS = np.random.default_rng(0).random((8, 30, 40)) < 0.5


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("STEADYDET_CACHE", str(tmp_path / "cache"))
    write_label_map(tmp_path / "set" / "map.pbtxt", ["cat"])
    examples = [
        features(colour=(30 * n, 0, 0), mask=[encoded(bitmap)], image={"filename": f"d\\{n}.jpg"})
        for n, bitmap in enumerate(BITMAPS)
    ]
    return write_records(tmp_path / "set" / "a.record", examples)


@pytest.fixture
def conversions(monkeypatch):
    jobs = []

    def convert(job):
        jobs.append(job)
        return record_masks.convert_masks(job)

    monkeypatch.setattr(mask_pool, "convert_masks", convert)
    return jobs


@pytest.fixture(params=["hashed", "remembered"])
def any_size(request, monkeypatch):
    if request.param == "remembered":
        monkeypatch.setattr(record_files, "HASH_WHOLE_BELOW_BYTES", 0)


def has_all_masks(store):
    found = [bitmap_of(store.objects(image, masks=True).masks[0]) for image in range(len(store))]
    return np.array_equal(found, BITMAPS)


def stop_at(count):
    def progress(line):
        if f": {count} records" in line:
            raise KeyboardInterrupt

    return progress


def test_run_lengths_equal_pycocotools(monkeypatch):
    monkeypatch.setattr(record_masks, "_STRIP_PIXELS", 20)
    monkeypatch.setattr(png_strips, "_STRIP_BYTES", 20)
    rng = np.random.default_rng(0)
    for _ in range(500):
        bitmap = rng.random(rng.integers(1, 12, 2)) < rng.choice([0, 0.03, 0.5, 0.95, 1])
        image = Image.fromarray(bitmap * rng.choice([1, 255]).astype(np.uint8))
        for strips in ([(0, 0, image)], png_strips.lit_strips(encoded(image), *image.size)):
            rle = record_masks.strips_to_rle(strips, *image.size)
            assert rle.counts.decode() == encode(bitmap)["counts"]


def test_strips_equal_pillow_under_every_filter(monkeypatch):
    monkeypatch.setattr(png_strips, "_STRIP_BYTES", 12)
    rng = np.random.default_rng(0)

    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    for _ in range(300):
        rows = rng.integers(0, 256, (11, 7), np.uint8) * (rng.random((11, 7)) < 0.04)
        rows[:, 0] = rng.integers(0, 5, 11)
        packed = zlib.compress(rows.tobytes())
        png = encoded(Image.new("L", (6, 11)))[:33] + chunk(b"IDAT", packed[:9])
        png += chunk(b"IDAT", packed[9:]) + chunk(b"IEND", b"")
        ours = Image.new("L", (6, 11))
        for left, top, strip in png_strips.lit_strips(png, 6, 11):
            ours.paste(strip, (left, top))
        assert ours.tobytes() == Image.open(io.BytesIO(png)).tobytes()
        with pytest.raises(ValueError):
            list(png_strips.lit_strips(png[:-18], 6, 11))


def test_workers_load_images_and_masks(source):
    found, _ = split(source)
    path = pickle.loads(pickle.dumps(found.path(5)))
    assert (str(path), path.stem, path.file) == (f"{source}, record 5 (d\\5.jpg)", "5", source)
    plan = plain_plan(found, 5, Resize((30, 40)))._replace(store=found.store.folder, masks=True)
    loader = Loader(1, 1 << 20, SILENT)
    try:
        (sample,) = loader.stream([plan])
    finally:
        loader.close()
    assert abs(sample.pixels[..., 0].mean() - 150) < 3 and sample.targets.masks.any()


def test_a_large_jpeg_is_decoded_small(tmp_path, monkeypatch):
    found, _ = split(write_records(tmp_path / "a.record", [features(size=(1600, 1200))]))
    sizes, load = set(), JpegImagePlugin.JpegImageFile.load
    monkeypatch.setattr(
        JpegImagePlugin.JpegImageFile, "load", lambda image: sizes.add(image.size) or load(image)
    )
    decode(found.path(0), 1, Warp((0, 0, 1600, 1200), 160, 120))
    assert sizes == {(200, 150)}


def test_indexing_happens_once(source, conversions, any_size, monkeypatch):
    monkeypatch.setattr(record_scan, "ANNOUNCE_ABOVE_BYTES", 0)
    ticks = []
    first, said = labels(source, progress=ticks.append)
    assert "happens once" in said[0] and ticks[-1].endswith("8 records, 100%")
    again, said = labels(source, progress=pytest.fail)
    assert (again.folder, len(said), len(conversions)) == (first.folder, 1, 8)


@pytest.mark.parametrize("torn_bytes", [0, 5])
def test_a_stopped_index_goes_on(source, conversions, tmp_path, torn_bytes):
    with pytest.raises(KeyboardInterrupt):
        labels(source, progress=stop_at(5))
    (journal,) = tmp_path.rglob("*.journal")
    os.truncate(journal, journal.stat().st_size - torn_bytes)
    store, said = labels(source)
    assert f"goes on from record {5 - bool(torn_bytes)}" in said[0]
    assert has_all_masks(store) and len(conversions) == 8 + bool(torn_bytes)


def test_masks_are_converted_in_workers_that_end(source, monkeypatch):
    monkeypatch.setattr(mask_pool, "_START_AFTER_PIXELS", 0)
    monkeypatch.setattr(mask_pool, "usable_cores", lambda: 2)
    before, seen = set(psutil.Process().children()), set()
    with pytest.raises(KeyboardInterrupt):
        labels(source, progress=stop_at(2))
    store, _ = labels(source, progress=lambda line: seen.update(psutil.Process().children()))
    assert has_all_masks(store) and len(seen - before) == 2
    assert set(psutil.Process().children()) <= before


def test_a_dead_worker_is_reported(source, monkeypatch):
    class Doomed(worker.Worker):
        def __init__(self):
            super().__init__()
            self._process.kill()

    with monkeypatch.context() as patch, pytest.raises(InputError, match="a worker died"):
        patch.setattr(mask_pool, "_START_AFTER_PIXELS", 0)
        patch.setattr(mask_pool, "usable_cores", lambda: 2)
        patch.setattr(worker, "Worker", Doomed)
        labels(source)
    assert has_all_masks(labels(source)[0])


def test_masks_can_be_left_unread(source, conversions):
    boxes, _ = labels(source, masks=False)
    assert (boxes.mask_count, boxes.object_count, conversions) == (0, 8, [])
    full, _ = labels(source)
    assert has_all_masks(full) and full.digest == boxes.digest


def test_a_moved_set_is_read_from_its_new_place(source, conversions, any_size, tmp_path):
    digest = labels(source)[0].digest
    moved = source.parent.rename(tmp_path / "moved") / source.name
    write_records(source, [features()])
    found, _ = split(moved)
    assert (found.store.digest, found.path(0).file, len(conversions)) == (digest, moved, 8)
    assert len(labels(source)[0]) == 1


def test_the_digest_follows_meaning(source, conversions, any_size):
    digest, label_map = labels(source)[0].digest, source.with_name("map.pbtxt")
    label_map.write_text('# Pets\nitem {\n  name: "cat"\n  id: 1\n}')
    assert labels(source)[0].digest == digest
    write_label_map(label_map, ["cat", "dog"])
    assert labels(source)[0].digest != digest and len(conversions) == 8


def test_an_edit_that_keeps_size_and_time_is_seen(tmp_path):
    path = write_records(tmp_path / "a.record", [features(area=[1.0])])
    before, status = labels(path)[0], path.stat()
    write_records(path, [features(area=[2.0])])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    after = labels(path)[0]
    assert after.digest != before.digest and after.objects(0, masks=False).areas.tolist() == [2]


def test_a_file_that_grows_while_it_is_indexed(source, tmp_path):
    def grow(line):
        if "8 records" in line:
            source.write_bytes(source.read_bytes() * 2)

    with pytest.raises(InputError, match="changed while it was being read"):
        labels(source, progress=grow)
    assert len(labels(source)[0]) == 16


def test_gzip_is_inflated_once(tmp_path, monkeypatch):
    plain = labels(write_records(tmp_path / "a", [features()]))[0]
    packed = write_records(tmp_path / "b", [features()], "gzip")
    assert labels(packed)[0].digest == plain.digest
    monkeypatch.delattr(record_files, "inflating")
    assert str(split(packed)[0].path(0)).startswith(f"{packed}, record 0")


@pytest.mark.parametrize("content", [None, b"", b"[1]"])
@pytest.mark.parametrize("pattern", ["*.journal", "masks-*.json", "digest-*", "inflated-*[!k]"])
def test_a_damaged_cache_is_rebuilt(source, tmp_path, pattern, content):
    packed = write_records(source, [features(mask=[encoded(b)]) for b in BITMAPS], "gzip")
    folder = labels(packed)[0].folder
    gc.collect()  # Windows cannot remove a mapped file.
    shutil.rmtree(folder)
    for file in list((tmp_path / "cache").rglob(pattern)):
        file.unlink()
        if content is not None:
            file.write_bytes(content)
    assert has_all_masks(labels(packed)[0])
