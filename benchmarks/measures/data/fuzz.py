"""Feed every parser damaged files, and look for crashes and hangs.

Anything but a result or an InputError is a failure.
"""

import faulthandler
import os
import random
import re
import shutil
import sys
import tempfile
import time
import traceback
import warnings
from functools import partial
from pathlib import Path

import coco_files
import label_files as samples
import label_writers
import numpy as np
import pipelines
import rtdetr_projects
import tf_files
import tf_records

import steadydet
from benchmarks.tools.targets import argument_parser, verdict
from steadydet.config.load import load_any_config
from steadydet.core.tensorflow import table
from steadydet.core.tensorflow.saved import open_variables
from steadydet.core.tensorflow.variables import reading_tensorflow
from steadydet.data.finding.choice import find_layout
from steadydet.formats.class_lists import read_class_list

SLOW_SECONDS, HUNG_SECONDS = 5, 60
TOKEN = re.compile(rb'"[^"\n]*"|-?[\d.]+|\w+|\[[^][]*\]|\{[^{}]*\}|<[^<>]*>')
ODD = [
    *b'0 -1 1e308 -1e308 1e-320 NaN Infinity inf 1,234 null true [] {} [[]] "" "x" * & ../'.split(),
    *(b"9" * 30, b"9" * 5000, b"4294967296", b"99999", b'"\\ud800"', b'"\\u0000"', b'{"a":1}'),
    *(b"", b"\0", b"\xff", b"\n", b"\r", "\u00b2".encode(), b"a" * 300, b"[" * 2000, b"<a>"),
]


def mutated(content, rng):
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        start = rng.randrange(len(content) + 1)
        end, tokens = start + rng.choice([0, 1, 1, 4, 40]), list(TOKEN.finditer(content))
        piece = rng.choice([rng.choice(ODD), rng.randbytes(1), content[start:end] * 2, b""])
        if tokens and rng.random() < 0.7:
            start, end = rng.choice(tokens).span()
            piece = rng.choice(ODD) if rng.random() < 0.8 else rng.choice(tokens)[0]
        content = content[:start] + piece + content[end:] * (rng.random() > 0.03)
    return content


def open_everything(file):
    folder = next(folder for folder in file.parents if folder.name == "set")
    for data in [folder] if file.name == "labelmap.txt" else [folder, file]:
        for split in find_layout(data).splits():
            opened, _ = samples.read(data, split, tolerant=True, cache_dir=folder.parent / "cache")
            for image in range(len(opened.store)):
                opened.store.objects(image, masks=True)


def open_example(file):
    """Wrap the damaged example in valid checksums, so that the damage reaches its parser."""
    open_everything(tf_records.write_records(file, [file.read_bytes()]))


def open_mask(file):
    example = tf_records.features(mask=[file.read_bytes()])
    open_everything(tf_records.write_records(file, [example]))


def score(file):
    steadydet.score(file.with_name("a.json"), file, cache_dir=file.parents[1] / "cache", quiet=True)


def load_config(file):
    load_any_config({"": file}, {}, as_written=False)


def read_variables(file):
    variables = open_variables(file)
    for name in variables.shapes:
        variables.read(name)


def read_sealed(file):
    """Seal a damaged row or Snappy block with a valid checksum, so that it reaches its parser."""
    content = file.read_bytes()
    if file.suffix == ".snappy":
        with reading_tensorflow(file):
            table._unpacked(content)
    else:
        file.with_suffix(".index").write_bytes(tf_files.table({b"": b"\x08\x01", b"a": content}))
        read_variables(file.with_suffix(".index"))


def targets(scratch):
    """For each parser: its files, of which the first is damaged, and a function to read it."""
    mask = np.eye(30, 40, dtype=np.uint8)
    outlines = [coco_files.encode(mask), [[2, 3, 12, 3, 2, 23]]]
    outlines.append({"size": [30, 40], "counts": coco_files.runs_of(mask)})
    coco = coco_files.coco([coco_files.annotation(segmentation=outline) for outline in outlines])
    example = tf_records.example(tf_records.features(image={"encoded": None}, area=[3.0]))
    polygon = "<polygon><x1>2</x1><y1>3</y1><x2>9</x2><y2>3</y2><x3>2</x3><y3>9</y3></polygon>"
    yolo, voc = samples.ONE_CAT["yolo"], {"Annotations/a.xml": samples.voc()}
    scene = {"a": [("car", 2, 3, 5, 9), ("bus", 20, 3, 8, 20)]}
    written = label_writers.WRITERS.keys() - samples.ONE_CAT.keys() - {"coco", "tfrecord"}
    labels = samples.ONE_CAT | {
        "voc": {"a.xml": samples.voc(samples.voc_object(extra=polygon), extra="<path>/x/a</path>")},
        "voc-list": {"ImageSets/Main/train.txt": "a\nb 1\n"} | voc,
        "voc-pairs": {"train.txt": "a.jpg Annotations/a.xml\n"} | voc,
        "yolo": yolo | {"a.txt": samples.YOLO_ROW + "0 .1 .1 .5 .1 .1 .5"},
        "yolo-list": {"train.txt": "data/a.jpg\n"} | yolo,
        "data.yaml": {"data.yaml": "path: .\ntrain: [./]\nnc: 1\nnames: &n\n  0: cat\nx: *n"}
        | yolo,
        "obj.data": {"obj.data": "train = t.txt\nnames = classes.txt", "t.txt": "a.jpg"} | yolo,
        "labelme": {"a.json": samples.labelme(*samples.LABELME_SHAPES)},
        "labelme-image": {
            "b.json": samples.labelme(imagePath="b", imageData=samples.as_base64(mask))
        },
        "via-shapes": {"v.json": [{"filename": "a.jpg", "regions": samples.VIA_REGIONS}]},
        "cvat": {"a.xml": samples.cvat(samples.cvat_image(samples.CVAT_SHAPES))},
        "cvat-video": {"a.xml": samples.CVAT_VIDEO},
        **{name: label_writers.WRITERS[name](scene)[0] for name in written},
        "brush": label_writers.WRITERS["labelstudio"](scene)[0],
        "class-picture": dict(sorted(label_writers.WRITERS["segmentation"](scene)[0].items())),
        "colour-list": dict(reversed(label_writers.WRITERS["segmentation"](scene)[0].items())),
        "coco": {"instances.json": coco},
        "tfrecord": {"a.record": tf_records.record(example)},
        "gzip": {"a.record": tf_records.COMPRESSORS["zlib"](tf_records.record(example))},
    }
    detections = [coco_files.detection(segmentation=outline) for outline in outlines]
    pipeline = Path(pipelines.pipeline(scratch)).read_bytes()
    weights = {"a/weights": np.ones((1, 2, 3, 4), np.float32), "global_step": np.array(5)}
    index, shard = tf_files.bundle(weights)
    row, data = table.read_table(index)[b"a/weights"], {"m.data-00000-of-00001": shard}
    return {name.replace(" ", "-"): (files, open_everything) for name, files in labels.items()} | {
        "tf-index": ({"m.index": index} | data, read_variables),
        "tf-row": ({"m.row": row} | data, read_sealed),
        "tf-snappy": ({"m.snappy": b"\x10\x0cabcd\x11\x04\x0e\x02\x00"}, read_sealed),
        "tf-graph": ({"g.pb": tf_files.graph(weights)}, read_variables),
        "example": ({"a.record": example}, open_example),
        "png-mask": ({"a.record": tf_records.encoded(mask)}, open_mask),
        "detections": ({"found.json": detections, "a.json": coco}, score),
        "label-map": ({"m.pbtxt": "item { id: 1 name: 'c\\141t' }, item {id: 2}"}, read_class_list),
        "class-list": ({"m.txt": "# x\nbackground:0,0,0::\ncat:1,2,3::\n"}, read_class_list),
        "pipeline": ({"pipeline.config": pipeline}, load_config),
        "rtdetr": (
            {"r.yml": "__include__: [b.yml]" + rtdetr_projects.BASE, "b.yml": "use_ema: True"},
            load_config,
        ),
        "config": ({"c.yaml": "data: a\nsize: [64, 96]\noptimizer: {lr: 0.1}\n"}, load_config),
    }


def fuzz(name, files, read, scratch, seconds, seed):
    folder = samples.tree(scratch / name / "set", files | {"a.jpg": None})
    file = folder / next(iter(files))
    clean, rng, failures = file.read_bytes(), random.Random(f"{seed} {name}"), {}
    read(file)  # If the undamaged file were refused, refusing damaged ones would prove nothing.
    tried, accepted, end = 0, 0, time.monotonic() + seconds
    while time.monotonic() < end:
        start = time.process_time()
        file.write_bytes(content := mutated(clean, rng))
        faulthandler.dump_traceback_later(HUNG_SECONDS, exit=True)
        try:
            read(file)
            accepted += 1
        except steadydet.InputError:
            pass
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            last = [frame for frame in frames if "steadydet" in frame.filename][-1]
            place = f"{type(error).__name__} at {Path(last.filename).name}:{last.lineno}"
            failures.setdefault(place, f"{str(error)[:200]}, case {tried}: {content[:600]}")
        if time.process_time() - start > SLOW_SECONDS:
            failures.setdefault("slow", f"case {tried}: {content[:600]}")
        tried += 1
        shutil.rmtree(folder.parent / "cache", ignore_errors=True)
    faulthandler.cancel_dump_traceback_later()
    for place, case in failures.items():
        print(f"  {place}: {case}")
    return verdict(f"{name}: no crash or hang in {tried:,} files ({accepted:,} read)", not failures)


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("seconds", type=float, help="for each parser")
    parser.add_argument("parsers", nargs="*")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_intermixed_args()
    warnings.simplefilter("error", RuntimeWarning)  # Users would see these as noise.
    os.fsync = lambda descriptor: None  # Waiting for the disk would take most of the time.
    with tempfile.TemporaryDirectory() as scratch:
        known = targets(Path(scratch))
        if set(given.parsers) - set(known):
            sys.exit(f"Choose from: {', '.join(known)}")
        run = partial(fuzz, scratch=Path(scratch), seconds=given.seconds, seed=given.seed)
        outcomes = [run(name, *known[name]) for name in given.parsers or known]
    sys.exit(not all(outcomes))
