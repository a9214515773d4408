"""Run one evaluator on one workload in a separate process, and print a JSON object.

Arguments:  files PEER FOLDER IOU_TYPE MAX_DETS
       or:  arrays steadydet|hotcoco WORKLOAD
"""

import contextlib
import importlib
import json
import sys
import time
from pathlib import Path

import numpy as np

# For each peer: the module of its COCO class, then the module and the name of its COCOeval.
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
    # Imported here, so that a peer that reads files is not charged for pycocotools.
    from benchmarks.workloads import detections

    name, arguments, _, _ = WORKLOADS[workload]
    return getattr(detections, name)(**arguments), 1 if name == "crowded" else 80


def mean_precision(precision):
    """AP at the largest cap. pycocotools' `stats[0]` always uses a cap of 100 detections."""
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
    evaluation.params = params  # Some peers return a copy of their parameters.
    evaluation.evaluate()
    evaluation.accumulate()
    return {"AP": mean_precision(evaluation.eval["precision"])}


def vernier_from_files(paths, iou_type, caps):
    """vernier is called through its native interface, which parses the files itself."""
    from vernier import instance

    kind = instance.Bbox() if iou_type == "bbox" else instance.Segm()
    evaluator = instance.Evaluator(iou=kind, max_dets=tuple(caps))
    return float(evaluator.evaluate(*(Path(path).read_bytes() for path in paths)).stats[0])


def from_arrays(peer, workload):
    """Only the evaluator's calls are timed. Converting the inputs to its format is not."""
    (samples, classes), (_, _, iou_type, cap) = samples_of(workload), WORKLOADS[workload]
    prepare, update, compute = STREAMING[peer](classes, iou_type, cap)
    seconds = 0.0
    for sample in samples:
        arguments, start = prepare(sample), time.process_time()
        update(*arguments)
        seconds += time.process_time() - start
    start = time.process_time()
    return {"AP": compute(), "seconds": seconds + time.process_time() - start}


def steadydet_streaming(classes, iou_type, cap):
    from steadydet.metrics import Metric

    metric = Metric(iou_type, max_dets=cap, box_format="xywh")

    def prepare(sample):
        predicted = {
            "boxes": sample.boxes,
            "labels": sample.labels,
            "scores": sample.scores,
            "masks": sample.masks,
        }
        truth = {"boxes": sample.gt_boxes, "labels": sample.gt_labels, "masks": sample.gt_masks}
        return (
            sample.image_id,
            predicted,
            truth | {"area": sample.gt_areas, "iscrowd": sample.gt_crowd},
        )

    return prepare, metric.update, lambda: metric.compute()["metrics"][iou_type]["AP"]


def hotcoco_streaming(classes, iou_type, cap):
    import hotcoco

    from benchmarks.workloads.detections import categories

    params = hotcoco.Params(iou_type)
    params.max_dets = [1, 10, cap]
    stream = hotcoco.StreamingEval(categories(classes), iou_type, params=params)

    def prepare(sample):
        rows = np.column_stack(
            [
                np.full(len(sample.boxes), sample.image_id),
                sample.boxes,
                sample.scores,
                sample.labels,
            ]
        )
        predicted = sample.detection_records() if sample.masks else rows
        return (
            [sample.image_record()],
            sample.gt_records(first_id=sample.image_id * 10_000),
            predicted,
        )

    def compute():
        evaluation = stream.finalize()
        evaluation.accumulate()
        return mean_precision(evaluation.eval["precision"])

    return prepare, stream.update, compute


STREAMING = {"steadydet": steadydet_streaming, "hotcoco": hotcoco_streaming}

if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        outcome = {"files": from_files, "arrays": from_arrays}[sys.argv[1]](*sys.argv[2:])
    print(json.dumps(outcome))
