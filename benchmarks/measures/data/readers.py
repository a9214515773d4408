"""Each reader at a usual size and at ten times that, and input past each stated limit."""

import struct
import sys
import zlib
from functools import partial
from itertools import chain, repeat

from benchmarks.tools.outside import MIB, measure
from benchmarks.tools.targets import run_chosen, verdict
from benchmarks.workloads.label_formats import WRITERS, scene, write

IMAGES, OBJECTS = 2_000, 8
OPEN = """
import sys, time; from pathlib import Path
from steadydet import InputError
from steadydet.data.dataset import open_labels, open_split
from steadydet.data.options import DataOptions
from steadydet.data.finding.choice import find_layout
options, start = DataOptions(cache_dir=Path(sys.argv[2])), time.perf_counter()
try:
    source = find_layout(sys.argv[1]).training_file()
    store = open_split(source, options).store if sys.argv[3:] else open_labels(source, options)
except InputError as error:
    print(error, file=sys.stderr); sys.exit(2)
print([store.object_count, time.perf_counter() - start])
"""


def index(data, cache, *flags):
    return measure([sys.executable, "-c", OPEN, data, cache, *flags], longest=600)


def tenfold(folder):
    outcomes = []
    for name, writer in WRITERS.items():
        seconds, peaks = [], []
        for images in (IMAGES, 10 * IMAGES):
            writer(data := folder / f"{name}-{images}", scene(images, OBJECTS))
            run = index(data, folder / "cache")
            # The child times itself, since counting Python's start would flatter the ratio.
            count, indexing_seconds = run.result
            assert count == images * OBJECTS
            seconds.append(indexing_seconds)
            peaks.append(run.peak)
        ratio, added = seconds[1] / seconds[0], peaks[1] - peaks[0]
        time = f"{ratio:.1f}x the time ({seconds[0]:.2f} s, then {seconds[1]:.1f} s)"
        memory = f"{added:+.0f} MiB (from {peaks[0]:.0f})"
        target = f"{name}: at most 12x the time and +30 MiB: {time}, {memory}"
        outcomes.append(verdict(target, ratio <= 12 and added <= 30))
    return outcomes


def text(name, opening, piece, count, closing=""):
    def make(folder):
        return write(
            folder / name, chain([opening], repeat(piece * 1000, count // 1000), [closing])
        )

    return make


def crowded(writer, folder):
    writer(folder, scene(1, 110_000))
    return folder


def huge_png(folder):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 20_000, 20_000, 8, 0, 0, 0, 0))
    WRITERS["yolo"](folder, scene(1, 1))
    (folder / "images/0000000.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b""))
    return folder


ALIASES = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 30)
)
ENTITIES = '<!ENTITY e0 "ha">' + "".join(
    f'<!ENTITY e{n} "{f"&e{n - 1};" * 9}">' for n in range(1, 30)
)
HEADER = "filename,width,height,class,xmin,ymin,xmax,ymax\n"
LONG = 200 * MIB
PAST_LIMITS = {
    "pixels of an image": huge_png,
    "declared pixels": text("a.csv", HEADER + "a.jpg,900000,900000,cat,1,1,5,5\n", "", 0),
    **{f"objects an image, {name}": partial(crowded, writer) for name, writer in WRITERS.items()},
    "a YOLO line": text("a.txt", "0 0.5 0.5 0.1 0.1\n0", " 0.5", LONG // 4),
    "a CSV line": text("a.csv", HEADER, "a,", LONG // 2),
    "a CSV cell": text("a.csv", HEADER + '"', "a\n", LONG // 2),
    "a WIDER FACE line": text("a.txt", "a.jpg\n1\n", "1 ", LONG // 2),
    "a JSON element": text("instances.json", '{"annotations": [{"bbox": [', "1.5,", LONG // 4),
    "a JSON element of lists": text("a.json", '{"shapes": [{"points": [', "[1,2],", LONG // 6),
    "an XML text": text("a.xml", "<annotation><filename>", "a", LONG),
    "an XML attribute": text("a.xml", '<annotations><image name="', "a", LONG),
    "XML elements": text("a.xml", "<annotation><object>", '<a b=""/>', LONG // 9),
    "a data.yaml": text("data.yaml", "names: [", "a,", LONG // 2),
    "DOTA rows": text("a.txt", "", "1 1 5 1 5 5 1 5 car 0\n", 2_000_000),
    "KITTI rows": text("a.txt", "", "Car 0 0 0 1 1 5 5 0 0 0 0 0 0 0\n", 2_000_000),
    "VisDrone rows": text("a.txt", "", "1,1,5,5,1,4,0,0\n", 2_000_000),
    "a Keras YOLO line": text("a.txt", "a.jpg", " 1,1,5,5,0", 1_000_000),
    "a makesense line": text("a.csv", "cat,1,1,5,5,a.jpg,9,9\n", "a,", LONG // 2),
    "an AutoML line": text("a.csv", "TRAIN,a.jpg,cat,.1,.1,,,.5,.5,,\n", "a,", LONG // 2),
    "an Open Images line": text(
        "a.csv", "ImageID,LabelName,XMin,XMax,YMin,YMax\n", "a,", LONG // 2
    ),
    "a CreateML entry": text(
        "a.json", '[{"image": "a.jpg", "annotations": [', '{"coordinates": {}},', LONG // 20
    ),
    "VoTT regions": text("a.json", '{"asset": {}, "regions": [', "{},", LONG // 3),
    "Supervisely objects": text("a.json", '{"objects": [', '{"classTitle": "a"},', LONG // 20),
    "XML nesting": text("a.xml", "<annotation>", "<a>", 3_000_000),
    "JSON nesting": text("instances.json", '{"annotations": ', "[", 3_000_000),
    "YAML nesting": text("data.yaml", "names: ", "[", 1_000_000),
    "YAML aliases": text("data.yaml", ALIASES + "names: *a29\n", "", 0),
    "XML entities": text("a.xml", f"<!DOCTYPE annotation [{ENTITIES}]><annotation>&e29;", "", 0),
}


def limits(folder):
    outcomes = []
    for count, (name, make) in enumerate(PAST_LIMITS.items()):
        data = make(folder / str(count))
        run = index(data, folder / "cache", "with images")
        refused = run.status == 2 and "limit" in run.errors
        figures = (
            f"{run.seconds:.1f} s, {run.peak:.0f} MiB{f' ({run.errors[-300:]})' * (not refused)}"
        )
        met = refused and run.seconds < 5 and run.peak < 300
        outcomes.append(verdict(f"{name}: refused in 5 s and 300 MiB: {figures}", met))
        if data.is_file():
            data.unlink()
    return outcomes


def main():
    run_chosen({"tenfold": tenfold, "limits": limits}, __doc__)
