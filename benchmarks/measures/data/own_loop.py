"""The memory that labels add to a DataLoader worker, beside torchvision's CocoDetection."""

import sys
import tempfile
from pathlib import Path
from subprocess import PIPE

import psutil

import steadydet
from benchmarks.tools.outside import MIB, held_bytes
from benchmarks.tools.targets import argument_parser, verdict
from benchmarks.workloads.images import coco_sized

KINDS, WORKERS = ("steadydet", "CocoDetection"), 2
# This script reads every label but no pixels. Decoding is equal on both sides, and very slow.
EPOCH = """
import gc, pickle, sys
from pathlib import Path
import torch.utils.data, torchvision, steadydet

class SteadyLabels(steadydet.Dataset):
    def __getitem__(self, index):
        return len(self.target(index)["masks"])

class CocoLabels(torchvision.datasets.CocoDetection):
    def __getitem__(self, index):
        # A worker pickles its items to send them, which touches every object.
        target = self._load_target(self.ids[index])
        return len(pickle.loads(pickle.dumps(target)))

def settle(worker):
    # A collection makes a forked worker copy torch's objects, and one runs sooner or later.
    gc.collect()

if __name__ == "__main__":
    kind, labels, workers, start = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
    sys.stdout = sys.stderr
    if kind == "steadydet":
        dataset = SteadyLabels(labels, masks="rle", cache_dir=labels.parent / "cache")
    else:
        dataset = CocoLabels(labels.parent, labels)
    loader = torch.utils.data.DataLoader(
        dataset, 256, shuffle=True, collate_fn=sum, num_workers=workers, worker_init_fn=settle,
        multiprocessing_context=start if workers else None, persistent_workers=workers > 0,
    )
    print(sum(loader), file=sys.__stdout__, flush=True)
    sys.stdin.read()  # The workers stay alive until they have been measured.
"""


def after_an_epoch(script, kind, labels, polygons, start):
    """MiB held by the loop and its workers, which are still alive."""
    command = [sys.executable, script, kind, labels, str(WORKERS * bool(start)), start]
    with psutil.Popen(command, stdin=PIPE, stdout=PIPE) as process:
        assert int(process.stdout.readline()) == polygons
        return sum(map(held_bytes, [process, *process.children(recursive=True)])) / MIB


def main():
    parser = argument_parser(__doc__)
    # The defaults are a third of COCO's train set.
    parser.add_argument("images", type=int, nargs="?", default=40_000)
    parser.add_argument("polygons", type=int, nargs="?", default=290_000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        (script := Path(name, "epoch.py")).write_text(EPOCH)
        few = coco_sized(Path(name, "few"), 600, 600), 600
        many = coco_sized(Path(name, "many"), args.images, args.polygons), args.polygons
        for labels, _ in (few, many):  # Index them, as a first run does.
            steadydet.Dataset(labels, cache_dir=labels.parent / "cache")
        cost = {
            (kind, start): after_an_epoch(script, kind, *many, start)
            - after_an_epoch(script, kind, *few, start)
            for kind in KINDS
            for start in ("", "fork", "spawn")
        }
    for kind in KINDS:
        print(f"{kind}: with no workers, the labels hold {cost[kind, '']:.0f} MiB")
    outcomes = []
    for start in ("fork", "spawn"):
        added, peer_added = ((cost[kind, start] - cost[kind, ""]) / WORKERS for kind in KINDS)
        target = f"{start}: labels add to a worker under a twentieth of what CocoDetection's do"
        outcomes.append(
            verdict(
                f"{target}: {added:+.1f} MiB, against {peer_added:+.0f} MiB",
                added < peer_added / 20,
            )
        )
    sys.exit(not all(outcomes))
