"""One evaluator on one workload, as a process of its own. Prints a JSON object.

scoring_peers.py files PEER FOLDER IOU_TYPE MAX_DETS
scoring_peers.py arrays steadydet|hotcoco WORKLOAD
"""

import contextlib
import importlib
import json
import sys
import time

import numpy as np

# For each: the module of its COCO class, then the module and the name of its COCOeval.
PEERS = {
    "pycocotools": ("pycocotools.coco", "pycocotools.cocoeval", "COCOeval"),
    "faster-coco-eval": ("faster_coco_eval", "faster_coco_eval", "COCOeval_faster"),
    "ultrafast-pycocotools": ("ultrafast_pycocotools", "ultrafast_pycocotools", "COCOeval"),
    "hotcoco": ("hotcoco", "hotcoco", "COCOeval"),
}
WORKLOADS = {  # The generator, its arguments, the IoU type, and the cap on detections.
    "boxes": ("coco_like", {"images": 5000, "detections": 300}, "bbox", 100),
    "masks": ("coco_like", {"images": 1000, "detections": 100, "masks": True}, "segm", 100),
    "crowded": ("crowded", {"images": 500, "detections": 1000}, "bbox", 1000),
}


def samples_of(workload):
    import workloads

    name, arguments, _, _ = WORKLOADS[workload]
    return getattr(workloads, name)(**arguments), 1 if name == "crowded" else 80


def mean_precision(precision):
    """pycocotools' own first figure is always taken at 100 detections."""
    values = np.asarray(precision)[..., 0, -1]
    return float(values[values > -1].mean())


def from_files(peer, folder, iou_type, max_dets):
    paths, caps = (f"{folder}/gt.json", f"{folder}/detections.json"), [1, 10, int(max_dets)]
    if peer == "vernier":
        return {"AP": vernier_from_files(paths, iou_type, caps)}
    index, module, name = PEERS[peer]
    truth = importlib.import_module(index).COCO(paths[0])
    evaluation = getattr(importlib.import_module(module), name)(
        truth, truth.loadRes(paths[1]), iou_type
    )
    params = evaluation.params
    params.maxDets = caps
    evaluation.params = params  # Some hand out a copy.
    evaluation.evaluate()
    evaluation.accumulate()
    return {"AP": mean_precision(evaluation.eval["precision"])}


def vernier_from_files(paths, iou_type, caps):
    """Its own interface, which parses the files natively."""
    from pathlib import Path

    from vernier import instance

    kind = instance.Bbox() if iou_type == "bbox" else instance.Segm()
    evaluator = instance.Evaluator(iou=kind, max_dets=tuple(caps))
    return float(evaluator.evaluate(*(Path(path).read_bytes() for path in paths)).stats[0])


def from_arrays(peer, workload):
    """Only the evaluator's own calls are timed, with each side's inputs ready in its own form."""
    (samples, classes), (_, _, iou_type, cap) = samples_of(workload), WORKLOADS[workload]
    prepare, update, compute = STREAMING[peer](classes, iou_type, cap)
    seconds = 0.0
    for sample in samples:
        arguments, start = prepare(sample), time.process_time()
        update(*arguments)
        seconds += time.process_time() - start
    start = time.process_time()
    return {"AP": compute(), "seconds": seconds + time.process_time() - start}


def ours_streaming(classes, iou_type, cap):
    from steadydet.metrics import Metric

    metric = Metric(iou_type, max_dets=cap, box_format="xywh")

    def prepare(s):
        found = {"boxes": s.boxes, "labels": s.labels, "scores": s.scores, "masks": s.masks}
        truth = {"boxes": s.gt_boxes, "labels": s.gt_labels, "masks": s.gt_masks}
        return s.image_id, found, truth | {"area": s.gt_areas, "iscrowd": s.gt_crowd}

    return prepare, metric.update, lambda: metric.compute()["metrics"][iou_type]["AP"]


def hotcoco_streaming(classes, iou_type, cap):
    import hotcoco
    import workloads

    params = hotcoco.Params(iou_type)
    params.max_dets = [1, 10, cap]
    stream = hotcoco.StreamingEval(workloads.categories(classes), iou_type, params=params)

    def prepare(s):
        rows = np.column_stack([np.full(len(s.boxes), s.image_id), s.boxes, s.scores, s.labels])
        found = s.detection_records() if s.masks else rows
        return [s.image_record()], s.gt_records(first_id=s.image_id * 10_000), found

    def compute():
        evaluation = stream.finalize()
        evaluation.accumulate()
        return mean_precision(evaluation.eval["precision"])

    return prepare, stream.update, compute


STREAMING = {"steadydet": ours_streaming, "hotcoco": hotcoco_streaming}

if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        outcome = {"files": from_files, "arrays": from_arrays}[sys.argv[1]](*sys.argv[2:])
    print(json.dumps(outcome))
