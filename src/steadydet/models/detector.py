"""What the loops know about a model, whatever its family."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from steadydet.core.classes import Category, match_classes
from steadydet.families.family import ModelName
from steadydet.models.backbone import check_backbone, timm_settings
from steadydet.models.batch import BatchTargets, Images
from steadydet.models.detection_rows import DetectionRows, Prediction
from steadydet.models.spec import ModelSpec

Features = tuple[Tensor, ...]
SOFTMAX_LAG = 5.0  # The class then takes under 0.7% of the others' scores.
QUERY_CHOICE_LAG = 1.0  # Queries are chosen by the highest logit, so any lag keeps the choice.
_LIGHT_SETTINGS = {"channels": 128, "mask_rois": 32, "group_width": 16, "dice_weight": 2.0}


class Detector(nn.Module, ABC):
    """A family's network. The class attributes describe its layers for `weights.transfer`."""

    class_layers: tuple[str, ...]  # The prefixes of the tensors that have rows for each class.
    has_background = False  # Whether those tensors have a background slot, before the classes'.
    background_last = False  # Whether some class layers have a background slot after the classes.
    rows_by_anchor = False  # Whether they hold all the slots of one anchor, then of the next.
    # Parts of the names of the class layers in which classes compete. For each, how far under the
    # known classes' mean logit an added class starts, so that their detections stay.
    competing_layers: Mapping[str, float] = {}
    mask_layers: tuple[str, ...] = ()  # Parts of the names of the mask head's tensors.
    optional_layers: tuple[
        str, ...
    ] = ()  # Parts of the names of tensors that either side may lack.
    counts_whole_batch = False  # Whether the losses need `BatchTargets.batch_objects`.
    frugal = False
    channels_first = False  # Whether the device wants that order in memory.
    backbone: Any
    mean: Tensor
    std: Tensor

    def __init__(self, spec: ModelSpec, backbone_weights: Any = None) -> None:
        """A subclass ends its constructor with `eval()`, and the model stays in that mode.

        Training mode would only add dropout, whose noise follows the micro-batch, not the sample.
        """
        super().__init__()
        self.spec = spec
        self.register_buffer("mean", torch.tensor(spec.mean), persistent=False)
        self.register_buffer("std", torch.tensor(spec.std), persistent=False)

    @classmethod
    def new_settings(cls, name: ModelName, backbone: Mapping[str, Tensor] | None) -> dict[str, Any]:
        """The spec's settings for a model that starts from a pretrained `backbone`, or nothing."""
        preprocessing = timm_settings(name)
        settings = {
            "mean": preprocessing.mean,
            "std": preprocessing.std,
            "backbone_norm": "group" if backbone is None else "frozen",
            "head_norm": "group",
            "shared_rows": True,
            "whole_pixel_masks": False,
            "freeze_stem": backbone is not None,
            "box_loss": "giou",
        }
        return settings | (_LIGHT_SETTINGS if name.light else {}) | name.family.defaults(name)

    @classmethod
    def on_backbone(cls, spec: ModelSpec, file: Path, tensors: Mapping[str, Tensor]) -> "Detector":
        """A new model on the pretrained backbone in `file`, which holds `tensors`."""
        check_backbone(spec.parsed_name, file, tensors)
        return cls(spec, file)

    def known_classes(self, trained: Sequence[Category]) -> dict[int, int]:
        """Maps this model's labels to the labels of the same classes in a `trained` model."""
        matches = match_classes(self.spec.classes, trained)
        # Unnamed classes match by position. With no background slot, a spare first row is skipped.
        unused = len(trained) - len(self.spec.classes)
        if trained[0].name is None and unused in (0, not self.has_background):
            matches = list(range(unused, len(trained)))
        return {label: match for label, match in enumerate(matches) if match >= 0}

    def adapted(self, tensors: dict[str, Tensor], source: ModelSpec) -> dict[str, Tensor]:
        """A trained model's tensors, resized where this model's settings allow another shape."""
        return tensors

    def normalised(self, images: Images) -> Tensor:
        """[images, 3, height, width], with zeros for padding."""
        pixels = images.pixels.float().div_(255).sub_(self.mean).div_(self.std)
        pixels = pixels.masked_fill_(~images.inside()[..., None], 0).permute(0, 3, 1, 2)
        return pixels.contiguous() if self.channels_first else pixels

    def losses(self, images: Images, targets: BatchTargets) -> dict[str, Tensor]:
        return self.losses_from(self.features(self.normalised(images)), images, targets)

    def detect(
        self, images: Images, max_dets: int, *, worst_case: bool = False
    ) -> list[Prediction]:
        """`worst_case` returns as many detections as it can, whatever their scores."""
        features = self.features(self.normalised(images))
        found = self.detect_from(features, images, max_dets, worst_case)
        return found.predictions(len(images.pixels))

    def set_frugal(self, frugal: bool) -> None:
        """Trade time for memory: recompute activations in backward, and work in smaller pieces."""
        self.frugal = frugal
        self.backbone.set_frugal(frugal)

    def weighted(self, losses: dict[str, Tensor]) -> dict[str, Tensor]:
        settings = vars(self.spec) | vars(self.spec.head)
        return {name: loss * settings.get(f"{name}_weight", 1.0) for name, loss in losses.items()}

    def backbone_parameters(self) -> list[nn.Parameter]:
        """The parameters that ImageNet weights fill."""
        return list(self.backbone.body.parameters())

    def backbone_rate(self, name: str) -> float:
        """The share of the backbone's learning rate that one of its parameters gets."""
        return 1.0

    def pattern_name(self, name: str) -> str:
        """What `freeze` and `optimizer.groups` call a parameter."""
        return name

    def write_companions(self, folder: Path) -> None:
        """The files that another library needs beside the weights, to load them."""

    @abstractmethod
    def features(self, pixels: Tensor) -> Features:
        """The backbone, and whatever follows it without targets or image sizes.

        It may be replayed as a CUDA graph. So its work depends on the shape of `pixels` alone,
        and it neither reads a value on the host nor sends one from there.
        """

    @abstractmethod
    def losses_from(
        self, features: Features, images: Images, targets: BatchTargets
    ) -> dict[str, Tensor]:
        """Each loss, summed over images. Only live batch norm lets one image affect another's."""

    @abstractmethod
    def detect_from(
        self, features: Features, images: Images, max_dets: int, worst_case: bool
    ) -> DetectionRows: ...

    def saturating_objects(self) -> int:
        """The number of objects in an image at which the heads do the most work."""
        return 1
