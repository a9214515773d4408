"""`Dataset` and `CocoEvaluator` in a user's own loop, beside torchvision's and pycocotools'.

labels      the memory that labels add to a DataLoader worker
samples     samples a second with boxes, from the COCO sample in STEADYDET_TEST_DATA
evaluator   the time and memory of scoring batch by batch
"""

import sys
from subprocess import PIPE

import psutil
import torchvision
from torchvision.transforms.functional import to_tensor

import steadydet
from benchmarks.measures.data.loading import coco_sample, torch_rate
from benchmarks.peers.commands import REFERENCE_EVALUATOR
from benchmarks.peers.reference_evaluator import DETECTIONS, IMAGES
from benchmarks.tools.outside import MIB, held_bytes, measure
from benchmarks.tools.targets import run_chosen, verdict
from benchmarks.workloads.detections import COCO_CLASSES, coco_like, write_json
from benchmarks.workloads.images import LABELS, coco_sized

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


def label_memory(folder, images=40_000, polygons=290_000):
    """The larger set is a third of COCO's train set."""
    (script := folder / "epoch.py").write_text(EPOCH)
    few = coco_sized(folder / "few", 600, 600), 600
    many = coco_sized(folder / "many", images, polygons), polygons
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
    return outcomes


def _as_tensor(image, target):
    return to_tensor(image), target


def samples(folder, count=824):
    """Both give a float image at its full size. There is no target, as both decode alike."""
    data = coco_sample(folder)
    datasets = (
        steadydet.Dataset(data / LABELS, transforms=_as_tensor),
        torchvision.datasets.CocoDetection(data, data / LABELS, transforms=_as_tensor),
    )
    for kind, dataset in zip(KINDS, datasets, strict=True):
        print(f"{kind}: {torch_rate(dataset, 4, WORKERS, count):.0f} samples/s")
    return []


def evaluator(folder):
    """Each peak is of the whole process, with the ground truth as a pycocotools `COCO`."""
    write_json(coco_like(IMAGES, DETECTIONS), COCO_CLASSES, folder)
    ours, peer = (
        measure([*REFERENCE_EVALUATOR, name, folder]) for name in ("steadydet", "pycocotools")
    )
    pairs = zip(ours.result["stats"], peer.result["stats"], strict=True)
    seconds, peer_seconds = ours.result["seconds"], peer.result["seconds"]
    return [
        verdict("the same twelve figures", all(abs(a - b) < 1e-12 for a, b in pairs)),
        verdict(f"faster: {seconds:.2f} s to {peer_seconds:.1f} s", seconds < peer_seconds),
        verdict(f"smaller: {ours.peak:.0f} MiB to {peer.peak:.0f} MiB", ours.peak < peer.peak),
    ]


def main():
    run_chosen({"labels": label_memory, "samples": samples, "evaluator": evaluator}, __doc__)
