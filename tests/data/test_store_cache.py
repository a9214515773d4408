import gc
import os
import shutil

import pytest
from coco_files import annotation, coco, labels, picture, split, write

from steadydet import InputError
from steadydet.data import image_check
from steadydet.data.indexing import cache


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("STEADYDET_CACHE", str(tmp_path / "cache"))
    picture(tmp_path / "set" / "1.png")
    return write(tmp_path / "set" / "a.json", coco())


def test_a_second_opening_reads_neither_labels_nor_headers(source, monkeypatch):
    first, _ = split(source)
    monkeypatch.delattr(cache, "read_coco")
    monkeypatch.delattr(image_check, "read_header")
    again, _ = split(source)
    assert (again.store.folder, again.size(0)) == (first.store.folder, (40, 30))


def test_an_edit_that_keeps_size_and_time_is_seen(source):
    before, status = labels(source)[0], source.stat()
    write(source, coco([annotation(area=300)]))
    os.utime(source, ns=(status.st_atime_ns, status.st_mtime_ns))
    after = labels(source)[0]
    assert after.objects(0, masks=False).areas.tolist() == [300]
    assert after.digest != before.digest


def test_a_large_file_is_known_by_its_status(source, monkeypatch):
    digest = labels(source)[0].digest
    monkeypatch.setattr(cache, "HASH_WHOLE_BELOW_BYTES", 0)
    monkeypatch.setattr(cache, "ANNOUNCE_ABOVE_BYTES", 0)
    store, (line,) = labels(source)
    assert store.digest == digest and "happens once" in line
    assert labels(source)[1] == []
    assert labels(write(source, coco([])))[0].object_count == 0


def test_a_replaced_image_is_checked_again(source):
    split(source)
    picture(source.with_name("1.png"), (400, 300))
    with pytest.raises(InputError, match="is 400 x 300"):
        split(source)


def test_the_source_folder_is_only_read(source):
    source.chmod(0o444)
    source.parent.chmod(0o555)
    try:
        assert len(split(source)[0]) == 1
        assert sorted(os.listdir(source.parent)) == ["1.png", "a.json"]  # noqa: PTH208
    finally:
        source.parent.chmod(0o755)
        source.chmod(0o644)


@pytest.mark.parametrize("content", [None, b"", b"[]", b'{"files": 1}'])
@pytest.mark.parametrize("pattern", ["meta.json", "xywh.d", "frames-*.json", "frames-*.q"])
def test_a_damaged_cache_is_rebuilt(source, pattern, content):
    (file,) = split(source)[0].store.folder.glob(pattern)
    gc.collect()  # Windows cannot change a mapped file.
    file.unlink()
    if content is not None:
        file.write_bytes(content)
    found, _ = split(source)
    assert found.store.objects(0, masks=False).xywh.tolist() == [[2, 3, 10, 20]]
    assert found.size(0) == (40, 30)


def test_a_killed_build_is_started_again(source):
    folder = labels(source)[0].folder
    gc.collect()
    shutil.move(folder, folder.with_suffix(".partial"))
    assert labels(source)[0].object_count == 1
    assert not folder.with_suffix(".partial").exists()


def test_a_cache_that_cannot_be_made(source):
    with pytest.raises(InputError, match=r"cannot make this folder.*--cache-dir"):
        labels(source, cache_dir=source / "cache")


def test_a_full_disk(source, monkeypatch):
    def refuse(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", refuse)
    with pytest.raises(InputError, match=r"No space left.*--cache-dir"):
        labels(source)
