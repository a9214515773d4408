"""Time and memory of `check` and `convert`, on a set and on ten times as much."""

import sys
import tempfile
from pathlib import Path

from benchmarks.tools.outside import measure, steadydet
from benchmarks.tools.targets import argument_parser, verdict
from benchmarks.workloads.images import blobs

OBJECTS = 20  # Polygons in each image.


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("images", type=int, nargs="?", default=200, help="in the smaller set")
    images, outcomes = parser.parse_args().images, []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        counts = (images, 10 * images)
        for count in counts:
            blobs(folder / str(count), [(320, 240)] * count, [OBJECTS] * count)
        for to in (None, "coco", "voc", "yolo", "tfrecord"):
            runs = []
            for count in counts:
                data, cache = folder / str(count), folder / f"cache-{to}"
                out = folder / f"{to}-{count}"
                words = ("convert", data, out, "--to", to) if to else ("check", data)
                runs.append(measure(steadydet(*words, "--cache-dir", cache)))
                assert runs[-1].result["objects"] == count * OBJECTS
            one, ten = runs
            figures = (
                f"{one.seconds:.1f} s in {one.peak:.0f} MiB, "
                f"then {ten.seconds:.1f} s in {ten.peak:.0f} MiB"
            )
            target = (
                f"{f'convert to {to}' if to else 'check'}: at most 11x the time, 1.5x the memory"
            )
            met = ten.seconds <= 11 * one.seconds and ten.peak <= 1.5 * one.peak
            outcomes.append(verdict(f"{target}: {figures}", met))
    sys.exit(not all(outcomes))
