"""Files keep their bytes, and survive other programs that have them open."""

import gzip
import io
import threading
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import windows
from coco_files import annotation, coco, image, labels, write
from PIL import Image
from safetensors.torch import load_file
from tf_records import example, features, field, record

import steadydet
from steadydet.api.convert import _filling
from steadydet.core import files
from steadydet.core.problems import Problems
from steadydet.core.reporter import SILENT
from steadydet.data.columns import ColumnWriter, read_column
from steadydet.data.indexing.cache import cached_store
from steadydet.data.indexing.record_files import plain_files
from steadydet.data.indexing.store_builder import StoreBuilder
from steadydet.formats.readers.coco import read_coco
from steadydet.formats.remote import Url
from steadydet.formats.tensorflow.tfrecord import read_frames
from steadydet.models.weights.tensor_file import write_tensors
from steadydet.run_folder.folder import RunFolder
from steadydet.training import checkpoints

LAST_BYTES = [bytes([value]) for value in range(256)]
blocks_open_files = windows.only("does an open file block a rename")


@pytest.fixture
def no_flushing(monkeypatch):
    """Files are still opened to be synced, which is what could change them."""
    monkeypatch.setattr(files.os, "fsync", lambda descriptor: None)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(files, "_PATIENCE_SECONDS", 0.1)


@pytest.fixture(scope="module")
def records_by_last_byte():
    """A record ends in its checksum, so class numbers are tried until every last byte is met."""
    found, label, picture = {}, 0, {"encoded": b""}
    while len(found) < 256:
        framed = record(example(features(label=[label := label + 1], image=picture)))
        found[framed[-1]] = framed
    return found


def test_sync_and_rename_keep_every_last_byte(tmp_path, no_flushing):
    for last in LAST_BYTES:
        (tmp_path / "partial").write_bytes(b"a\r\nb\n" + last)
        files.sync(tmp_path / "partial")
        files.rename(tmp_path / "partial", tmp_path / "file")
        assert (tmp_path / "file").read_bytes() == b"a\r\nb\n" + last


def test_text_files_keep_every_last_character(tmp_path, no_flushing):
    for text in (f"a\r\nb\n{chr(value)}" for value in range(256)):
        with files.whole_file(tmp_path / "file") as file:
            file.write(text)
        assert (tmp_path / "file").read_bytes() == text.encode()


def test_checkpoints_and_their_copies_keep_every_last_byte(tmp_path, no_flushing):
    folder = RunFolder(tmp_path)
    with files.whole_folder(folder.checkpoint(1)) as partial:
        for value in range(256):
            write_tensors(partial / str(value), {"x": torch.tensor([10, value]).byte()}, {})
    files._copy_folder(folder.checkpoint(1), tmp_path / "copy")
    for value in range(256):
        for place in (folder.checkpoint(1), tmp_path / "copy"):
            assert load_file(place / str(value))["x"].tolist() == [10, value]


def test_the_label_index_keeps_every_last_byte(tmp_path, no_flushing):
    def build(folder):
        for last in LAST_BYTES:
            column = ColumnWriter(folder, last.hex(), "B")
            column.extend(b"a\r\n" + last)
            column.flush()
        StoreBuilder(folder, source, Problems()).build(read_coco(source, Problems()), "digest")

    source = write(tmp_path / "a.json", coco(images=[image(name="a\x1a")]))
    store = cached_store(tmp_path, "key", False, build)
    assert store.image_name(0) == "a\x1a"
    for last in LAST_BYTES:
        assert read_column(store.folder, last.hex(), "B").tobytes() == b"a\r\n" + last


def test_downloads_and_inflated_records_keep_every_last_byte(
    records_by_last_byte, tmp_path, no_flushing
):
    bucket = pytest.importorskip("fsspec").filesystem("memory")
    for value, framed in records_by_last_byte.items():
        bucket.pipe(address := f"memory://last-byte/{value}", framed)
        (packed := tmp_path / f"{value}.gz").write_bytes(gzip.compress(framed))
        copies = plain_files([Url(address), packed], tmp_path, SILENT)
        assert [copy.path.read_bytes() for copy in copies] == [framed, framed]
    bucket.rm("memory://last-byte", recursive=True)


@pytest.mark.parametrize("to", ["coco", "voc", "yolo", "tfrecord"])
def test_converted_images_keep_every_last_byte(to, tmp_path, no_flushing):
    Image.new("RGB", (40, 30)).save(picture := io.BytesIO(), "PNG")
    contents = [picture.getvalue() + last for last in LAST_BYTES]
    source = write(
        tmp_path / "set" / "a.json",
        coco([annotation(id=n, image_id=n) for n in range(256)], list(map(image, range(256)))),
    )
    for number, content in enumerate(contents):
        source.with_name(f"{number}.png").write_bytes(content)
    steadydet.convert(source, tmp_path / "out", to, quiet=True)
    if to == "tfrecord":
        records = (tmp_path / "out" / "train.record").read_bytes()
        assert all(field(1, content) in records for content in contents)
    else:
        assert sorted(copy.read_bytes() for copy in (tmp_path / "out").rglob("*.png")) == contents


def test_a_written_tfrecord_keeps_every_last_byte(records_by_last_byte, tmp_path, no_flushing):
    with _filling(tmp_path / "out") as scratch:
        for value, framed in records_by_last_byte.items():
            (scratch / f"{value}.record").write_bytes(framed)
    for value in records_by_last_byte:
        with (tmp_path / "out" / f"{value}.record").open("rb") as file:
            assert len(list(read_frames(file, value))) == 1


@blocks_open_files
def test_a_file_that_is_open_for_a_moment_is_still_replaced(tmp_path):
    files.write_json(path := tmp_path / "a.json", {"version": 0})
    threading.Timer(0.3, path.open().close).start()
    files.write_json(path, {"version": 1})
    assert files.read_versioned_json(path, 1) == {"version": 1}


def test_folders_that_cannot_be_renamed_are_copied(shapes, tmp_path, monkeypatch):
    replace = Path.replace

    def refuse_folders(source, target):
        if source.is_dir():
            raise files.FileInUseError(13, "held")
        return replace(source, target)

    monkeypatch.setattr(files, "_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(Path, "replace", refuse_folders)
    steadydet.convert(shapes, tmp_path / "out", "yolo", cache_dir=tmp_path / "cache")
    assert len(steadydet.Dataset(tmp_path / "out", cache_dir=tmp_path / "cache")) == 14


@blocks_open_files
def test_a_checkpoint_that_a_scanner_holds_is_saved(shapes, tmp_path, monkeypatch, impatient):
    unhindered = steadydet.train(**tiny.options(shapes, tmp_path / "a", steps=1))
    held, write_weights, replace = [], checkpoints.write_weights, Path.replace

    def write_and_hold(path, *arguments):
        digest = write_weights(path, *arguments)
        held.append(path.open("rb"))
        return digest

    def replace_as_windows(source, target):
        if any(Path(file.name).parent == source for file in held):
            raise PermissionError(13, "Access is denied")
        return replace(source, target)

    monkeypatch.setattr(checkpoints, "write_weights", write_and_hold)
    if windows.IS_WINE:  # It renames a folder that has an open file.
        monkeypatch.setattr(Path, "replace", replace_as_windows)
    summary = steadydet.train(**tiny.options(shapes, tmp_path / "b", steps=1))
    assert summary["weights_sha256"] == unhindered["weights_sha256"]
    weights = [tmp_path / run / "checkpoints/step-00000001/model.safetensors" for run in "ab"]
    assert weights[0].read_bytes() == weights[1].read_bytes()
    held.pop().close()
    monkeypatch.undo()
    assert steadydet.train(**tiny.options(shapes, tmp_path / "b", steps=2))["saved_step"] == 2
    assert not list((tmp_path / "b").rglob("*.partial"))


@blocks_open_files
def test_old_files_that_a_reader_holds_do_not_stop_a_run(shapes, tmp_path):
    options = tiny.options(shapes, tmp_path, checkpoint={"keep": 1, "steps": 1})
    steadydet.train(**options | {"steps": 1})
    read = [*tmp_path.glob("checkpoints/step-*/*"), *tmp_path.glob("tensorboard/*")]
    held = [path.open("rb") for path in (*read, tmp_path / "events.jsonl")]
    assert steadydet.train(**options | {"steps": 3})["saved_step"] == 3
    assert not tiny.events(tmp_path, "checkpoint_failed")
    for file in held:
        file.close()


@blocks_open_files
def test_a_pointer_that_stays_open_is_named(shapes, tmp_path, monkeypatch, impatient):
    held, write_weights = [], checkpoints.write_weights

    def hold_and_write(*arguments):
        held.append((tmp_path / "checkpoints" / "index.json").open("rb"))
        return write_weights(*arguments)

    monkeypatch.setattr(checkpoints, "write_weights", hold_and_write)
    with pytest.raises(
        steadydet.SteadydetError,
        match=r"index\.json is open.*step-00000001 for --weights.*Close that program",
    ):
        steadydet.train(**tiny.options(shapes, tmp_path, steps=1))
    held.pop().close()
    assert (tmp_path / "checkpoints/step-00000001/model.safetensors").exists()


def test_a_damaged_index_is_rebuilt_while_it_is_mapped(tmp_path):
    source = write(tmp_path / "a.json", coco())
    mapped, _ = labels(source, cache_dir=tmp_path)
    (mapped.folder / "meta.json").write_text("{")
    for _ in range(2):
        rebuilt, _ = labels(source, cache_dir=tmp_path)
        for store in (mapped, rebuilt):
            assert np.array_equal(store.objects(0, masks=False).xywh, [[2, 3, 10, 20]])
    assert len(list(tmp_path.glob("store-*/meta.json"))) == 1
