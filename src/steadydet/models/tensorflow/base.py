"""What TensorFlow's detectors share: their input, their backbone's frame, and their last NMS."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from steadydet.core.errors import InputError
from steadydet.families.family import ModelName
from steadydet.models import boxes
from steadydet.models.batch import Images
from steadydet.models.detection_rows import DetectionRows
from steadydet.models.detector import Detector
from steadydet.models.recompute import recomputed
from steadydet.models.spec import ModelSpec
from steadydet.models.tensorflow.layers import Body

_FAR_OUTSIDE = 4096.0  # NMS parts classes by moving their boxes, so none may be negative.
_MOST_RANKED = 2000  # How many boxes may be compared with each other, for the cap on each class.


class Backbone(nn.Module):
    def __init__(self, body: Body, neck: nn.Module | None, multiple: int = 1) -> None:
        """The input is padded to a `multiple` of pixels."""
        super().__init__()
        self.body, self.fpn, self._multiple = body, neck, multiple

    def forward(self, pixels: Tensor) -> list[Tensor]:
        if self._multiple > 1:
            height, width = (-side % self._multiple for side in pixels.shape[2:])
            pixels = functional.pad(pixels, (0, width, 0, height))
        maps = self.body(pixels)
        return maps if self.fpn is None else recomputed(self.fpn, maps, when=self.body.frugal)

    def set_frugal(self, frugal: bool) -> None:
        self.body.frugal = frugal


class TensorflowDetector(Detector):
    head_layers: tuple[str, ...]  # Prefixes of the tensors that the feature extractor lacks.

    @classmethod
    def new_settings(cls, name: ModelName, backbone: Mapping[str, Tensor] | None) -> dict[str, Any]:
        return name.family.defaults(name) | {"backbone_norm": "group", "head_norm": "group"}

    @classmethod
    def on_backbone(cls, spec: ModelSpec, file: Path, tensors: Mapping[str, Tensor]) -> Detector:
        raise InputError(
            f"{file} does not hold {spec.name}. Start from a TensorFlow checkpoint, from a run of "
            "this model, or from --weights none."
        )

    def normalised(self, images: Images) -> Tensor:
        """The margin of R-CNN's square is black, since TensorFlow adds it before normalising."""
        outside = ~images.inside()[..., None]
        pixels = (
            images.pixels.masked_fill(outside, 0).float().div_(255).sub_(self.mean).div_(self.std)
        )
        if not (self.spec.resize == "fit-square" and self.spec.parsed_name.is_rcnn):
            pixels.masked_fill_(outside, 0)
        pixels = pixels.permute(0, 3, 1, 2)
        return pixels.contiguous() if self.channels_first else pixels


def chances(logits: Tensor, spec: ModelSpec) -> Tensor:
    """Each class's score, along the last axis and without the background."""
    network, scaled = spec.network, logits.float() / spec.network.logit_scale
    scores = scaled.softmax(dim=-1) if network.scores_by_softmax else scaled.sigmoid_()
    return scores[..., 1:] if network.background_slot else scores


def after_nms(found: DetectionRows, limits: Tensor, spec: ModelSpec, most: int) -> DetectionRows:
    """TensorFlow suppresses boxes as they are, and only then clips them and drops the empty."""
    network, image_count = spec.network, limits.shape[0]

    def clipped(rows: DetectionRows, shift: float) -> DetectionRows:
        xyxy = boxes.clip(rows.xyxy - shift, limits[rows.images])
        return rows._replace(xyxy=xyxy).where((xyxy[:, 2:] > xyxy[:, :2]).all(dim=1))

    found = clipped(found, 0) if network.clips_before_nms else found
    found = found._replace(xyxy=found.xyxy.clamp(-_FAR_OUTSIDE, 8 * _FAR_OUTSIDE) + _FAR_OUTSIDE)
    found = found.suppressed(image_count, spec.nms_iou, max(min(4 * most, _MOST_RANKED), most))
    if network.most_per_class and most <= _MOST_RANKED:
        found = found.first_of_each_class(image_count, len(spec.classes), network.most_per_class)
    return clipped(found, _FAR_OUTSIDE).first(image_count, most)
