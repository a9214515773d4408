import hashlib
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from coco_files import bitmap_of
from conftest import SHARED_DATA

from steadydet.core.geometry.instances import to_xyxy
from steadydet.data.indexing.record_store import open_records
from steadydet.data.options import DataOptions
from steadydet.formats.sources import RecordSet

PYTHON = os.environ.get("STEADYDET_TEST_TENSORFLOW")


@pytest.mark.skipif(not PYTHON, reason="STEADYDET_TEST_TENSORFLOW names no Python with TensorFlow")
def test_records_read_as_in_tensorflow(tmp_path):
    real = [*SHARED_DATA.rglob("*.*record"), *SHARED_DATA.rglob("*-of-0*")]
    command = [PYTHON, Path(__file__).with_name("tensorflow_oracle.py"), tmp_path, *real]
    files = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert len(files) == len(real) + 6
    for name, expected in files.items():
        records = open_records(RecordSet(name, (Path(name),)), DataOptions())
        store = records.store
        assert len(store) == len(expected)
        for image, theirs in enumerate(expected):
            objects = store.objects(image, masks=True)
            with records.image(image).open() as file:
                assert hashlib.sha256(file.read()).hexdigest() == theirs["image"]
            assert list(store.declared_size(image)) == theirs["size"]
            assert np.allclose(to_xyxy(objects.xywh).ravel(), np.ravel(theirs["xyxy"]), 0, 1e-9)
            assert [store.classes[label].id for label in objects.labels] == theirs["ids"]
            bitmaps = (bitmap_of(mask).tobytes() for mask in objects.masks if mask)
            assert [hashlib.sha256(bitmap).hexdigest() for bitmap in bitmaps] == theirs["masks"]
