"""Feed one `CocoEvaluator` a workload's boxes, eight images at a time, and print a JSON object.

Arguments: steadydet|pycocotools FOLDER

`pycocotools` works as the evaluator of torchvision's references does: it matches each batch as it
comes, and keeps the results until the end. Only the evaluator's calls are timed.
"""

import contextlib
import itertools
import json
import sys
import time

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from benchmarks.workloads.detections import coco_like

IMAGES, DETECTIONS = 5000, 100


class BatchwisePycocotools:
    def __init__(self, truth, iou_types):
        self._truth, self._image_ids, self._matches = truth, [], []
        self.coco_eval = {"bbox": COCOeval(truth, iouType="bbox")}

    def update(self, predictions):
        evaluation, results = self.coco_eval["bbox"], []
        for image_id, found in predictions.items():
            columns = (found[key].tolist() for key in ("boxes", "labels", "scores"))
            results += [
                {"image_id": image_id, "category_id": label, "score": score}
                | {"bbox": [x0, y0, x1 - x0, y1 - y0]}
                for (x0, y0, x1, y1), label, score in zip(*columns, strict=True)
            ]
        evaluation.cocoDt, evaluation.params.imgIds = self._truth.loadRes(results), [*predictions]
        evaluation.evaluate()
        self._image_ids += predictions
        self._matches.append(np.array(evaluation.evalImgs, object).reshape(-1, len(predictions)))

    def accumulate(self):
        evaluation = self.coco_eval["bbox"]
        evaluation.evalImgs = np.hstack(self._matches).ravel().tolist()
        evaluation.params.imgIds = evaluation._paramsEval.imgIds = self._image_ids
        evaluation.accumulate()

    def summarize(self):
        self.coco_eval["bbox"].summarize()


def prediction(sample):
    corners = np.hstack([sample.boxes[:, :2], sample.boxes[:, :2] + sample.boxes[:, 2:]])
    return sample.image_id, {"boxes": corners, "labels": sample.labels, "scores": sample.scores}


def scored(name, folder):
    kind = BatchwisePycocotools
    if name == "steadydet":
        from steadydet.metrics import CocoEvaluator as kind
    evaluator, seconds = kind(COCO(f"{folder}/gt.json"), ["bbox"]), 0.0
    predictions = map(prediction, coco_like(IMAGES, DETECTIONS))
    while batch := dict(itertools.islice(predictions, 8)):
        start = time.process_time()
        evaluator.update(batch)
        seconds += time.process_time() - start
    start = time.process_time()
    evaluator.accumulate()
    evaluator.summarize()
    seconds += time.process_time() - start
    return {"stats": list(evaluator.coco_eval["bbox"].stats), "seconds": seconds}


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        outcome = scored(*sys.argv[1:])
    print(json.dumps(outcome))
