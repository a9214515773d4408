"""A stand-in for the `CocoEvaluator` of torchvision's references, DETR and RT-DETR."""

import sys
import warnings
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from steadydet.core.classes import Id
from steadydet.core.errors import InputError, brief
from steadydet.core.geometry.instances import Objects
from steadydet.core.problems import Problems
from steadydet.core.reporter import NotesTo
from steadydet.formats.readers.coco import read_object
from steadydet.metrics.arrays import Fields, as_predicted, check_mask_sizes
from steadydet.metrics.curves import RECALL_POINTS, coco_curves, scores_at_recall
from steadydet.metrics.matching import AREA_RANGES, IOU_THRESHOLDS
from steadydet.metrics.metric import check_cap, checked_id, checked_types
from steadydet.metrics.scorer import truth_of
from steadydet.metrics.summary import coco_figures, empty_curves
from steadydet.metrics.tally import Tally

_AREAS = ["all", "small", "medium", "large"]


class CocoEvaluator:
    """A stand-in for the `CocoEvaluator` of torchvision's references, DETR and RT-DETR.

    `coco_gt` is a pycocotools `COCO`, which is neither copied nor changed. `iou_types` may hold
    "bbox" and "segm", but not "keypoints".

    `coco_eval[iou_type]` has `stats`, `params`, and in `eval` the precision, recall and scores.
    Of the params, `maxDets` and `catIds` can be changed; changing another is an error.
    """

    def __init__(self, coco_gt: Any, iou_types: Sequence[str]) -> None:
        self.coco_gt, self.iou_types = coco_gt, checked_types(iou_types)
        self.cleanup()

    @property
    def img_ids(self) -> list[Id]:
        return list(self.coco_eval[self.iou_types[0]].tally.images)

    def cleanup(self) -> None:
        """Forget every image, for the next evaluation."""
        self.coco_eval = {kind: _Evaluation(self.coco_gt, kind) for kind in self.iou_types}
        self._problems = Problems()

    def update(self, predictions: Mapping[Any, Fields]) -> None:
        """Each image id maps to "boxes" (xyxy), "scores", "labels" (category ids), any "masks"."""
        for key, fields in predictions.items():
            image_id = checked_id(key)
            if image_id not in self.coco_gt.imgs:
                raise InputError(f"The ground truth has no image with id {brief(image_id)}.")
            try:
                self._update(image_id, fields)
            except (ValueError, TypeError) as error:
                raise InputError(f"Image {brief(image_id)}: {error}.") from None

    def synchronize_between_processes(self) -> None:
        """Under torch.distributed, give every rank all the images, each of them once."""
        distributed = sys.modules.get("torch.distributed")  # This package never imports torch.
        if not (distributed and distributed.is_available() and distributed.is_initialized()):
            return
        for evaluation in self.coco_eval.values():
            tallies: list[Any] = [None] * distributed.get_world_size()
            distributed.all_gather_object(tallies, evaluation.tally)
            evaluation.tally = tallies.pop(0)
            while tallies:
                evaluation.tally.merge(tallies.pop(0))

    def accumulate(self) -> None:
        """Fill each `coco_eval[iou_type].eval` from the images so far."""
        self._problems.report("The ground truth", NotesTo(warnings.warn))
        self._problems = Problems()
        for evaluation in self.coco_eval.values():
            evaluation.accumulate()

    def summarize(self) -> None:
        """Print pycocotools' twelve lines for each IoU type, and fill its `stats`."""
        for kind, evaluation in self.coco_eval.items():
            print(f"IoU metric: {kind}")
            evaluation.summarize()

    def _update(self, image_id: Id, fields: Fields) -> None:
        if image_id in self.coco_eval[self.iou_types[0]].tally.images:
            return  # Distributed samplers repeat images to fill the last batch.
        objects, image = self._objects(image_id), self.coco_gt.imgs[image_id]
        for kind, evaluation in self.coco_eval.items():
            predicted = as_predicted(fields, kind, "xyxy")
            truth = truth_of(objects, kind, (image.get("width", 1), image.get("height", 1)))
            check_mask_sizes(truth, predicted)
            evaluation.apply_params()
            evaluation.tally.add(image_id, truth, predicted)

    def _objects(self, image_id: Id) -> Objects:
        place = f"image {brief(image_id)}"
        entries = self.coco_gt.imgToAnns.get(image_id, ())
        if "segm" not in self.iou_types:  # Then a mask is needed only for a missing box or area.
            entries = [
                entry | {"segmentation": None} if "bbox" in entry and "area" in entry else entry
                for entry in entries
            ]
        parsed = (
            read_object(_plain(entry), 0, lambda kind: self._problems.add(kind, place))
            for entry in entries
        )
        records = [record for record in parsed if record]
        return Objects(
            xywh=np.array([record.xywh for record in records], np.float64).reshape(-1, 4),
            labels=np.array([record.class_id for record in records], np.int64),
            areas=np.array([record.area for record in records], np.float64),
            crowd=np.array([record.crowd for record in records], bool),
            difficult=np.zeros(len(records), bool),
            masks=[record.mask for record in records],
        )


class _Evaluation:
    """The parts of pycocotools' `COCOeval` that training loops use: params, eval and stats."""

    def __init__(self, coco_gt: Any, iou_type: str) -> None:
        self.params = SimpleNamespace(
            **_fixed_params(),
            iouType=iou_type,
            imgIds=[],
            catIds=sorted(coco_gt.cats),
            maxDets=[1, 10, 100],
            areaRngLbl=list(_AREAS),
        )
        self.eval: dict[str, Any] = {}
        self.stats = np.zeros(0)
        self.tally = Tally("coco", 100)

    def apply_params(self) -> None:
        """`maxDets` may change before the first image, and `catIds` at any time."""
        for name, value in _fixed_params().items():
            if not np.array_equal(getattr(self.params, name), value):
                raise InputError(f"params.{name} cannot be changed; maxDets and catIds can.")
        if len(self.params.maxDets) != 3:
            raise InputError("params.maxDets needs three caps, such as [1, 10, 300].")
        check_cap(cap := max(self.params.maxDets))
        if self.tally.images and cap != self.tally.max_dets:
            raise InputError("Set params.maxDets before the first update.")
        self.tally.max_dets = cap

    def accumulate(self) -> None:
        self.apply_params()
        params = self.params
        params.maxDets, params.imgIds = sorted(params.maxDets), sorted(self.tally.images)
        params.catIds = sorted(set(params.catIds))
        precision, recall = empty_curves(len(params.catIds))
        precision = np.stack([precision] * len(params.maxDets), axis=-1)
        scores = precision.copy()
        for row, ranked in enumerate(self.tally.by_class(params.catIds)):
            for column, cap in enumerate(params.maxDets):
                curve, final_recall = coco_curves(capped := ranked.capped(cap), (cap,))
                scores[:, :, row, :, column] = scores_at_recall(capped)
                precision[:, :, row, :, column], recall[:, row, :, column] = (
                    curve,
                    final_recall[..., 0],
                )
        self.eval = {
            "params": params,
            "counts": list(precision.shape),
            "precision": precision,
            "recall": recall,
            "scores": scores,
        }

    def summarize(self) -> None:
        """Prints pycocotools' twelve lines, which people's scripts parse."""
        if not self.eval:
            raise InputError("Call accumulate() before summarize().")
        figures = coco_figures(self.eval["precision"][..., -1], self.eval["recall"])
        self.stats = np.array(list(figures.values()))
        caps = dict(zip(("AR1", "AR10"), self.params.maxDets, strict=False))
        for name, value in figures.items():
            title = "Average Precision" if name.startswith("AP") else "Average Recall"
            iou = {"AP50": "0.50", "AP75": "0.75"}.get(name, "0.50:0.95")
            area = next((area for area in _AREAS if area[0] == name[-1]), "all")
            cap = caps.get(name, self.params.maxDets[-1])
            print(
                f" {title:<18} ({name[:2]}) @[ IoU={iou:<9} | area={area:>6} | "
                f"maxDets={cap:>3} ] = {value:0.3f}"
            )


def _plain(value: Any) -> Any:
    """Convert to JSON's types. Ground truth built in memory can hold tuples, arrays and tensors."""
    if isinstance(value, dict):
        return {key: _plain(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value.tolist() if hasattr(value, "tolist") else value


def _fixed_params() -> dict[str, Any]:
    return {
        "iouThrs": IOU_THRESHOLDS.copy(),
        "recThrs": RECALL_POINTS.copy(),
        "areaRng": AREA_RANGES.tolist(),
        "useCats": 1,
    }
