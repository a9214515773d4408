"""What the loops know about a model, whatever its family."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from steadydet.models.spec import ModelSpec


@dataclass(frozen=True)
class Target:
    """One image's labels on the device; see `data.sample.Targets`. Labels start at 0."""

    xyxy: Tensor
    labels: Tensor
    masks: Tensor
    has_mask: Tensor
    ignored_xyxy: Tensor
    seed: int  # Whatever the model samples for this image follows from it.
    batch_objects: tuple[int, ...] = ()  # In each image of the whole batch, for a model that asks.


@dataclass(frozen=True)
class Prediction:
    """Best first, in the input's pixels. Each mask is a small grid of chances over its box."""

    xyxy: Tensor
    labels: Tensor
    scores: Tensor
    masks: Tensor | None


@dataclass(frozen=True)
class Images:
    pixels: Tensor  # uint8 [images, height, width, 3], padded at the right and the bottom.
    sizes: list[tuple[int, int]]  # Each image's own height and width.


class Detector(nn.Module, ABC):
    class_layers: tuple[str, ...]  # The prefixes of the tensors that have rows for each class.
    has_background = False  # Whether those have a slot for it, before the classes'.
    counts_whole_batch = False  # Whether its losses need `Target.batch_objects`.
    mean: Tensor
    std: Tensor

    def __init__(self, spec: ModelSpec) -> None:
        """A subclass ends with `eval()`, for good. No layer differs in training but dropout,
        whose noise would follow the micro-batch and not the sample.
        """
        super().__init__()
        self.spec = spec
        self.register_buffer("mean", torch.tensor(spec.mean), persistent=False)
        self.register_buffer("std", torch.tensor(spec.std), persistent=False)

    def normalised(self, images: Images) -> Tensor:
        """[images, 3, height, width], with zeros for padding."""
        pixels = images.pixels.float().div_(255).sub_(self.mean).div_(self.std)
        for image, (height, width) in zip(pixels, images.sizes, strict=True):
            image[height:], image[:, width:] = 0, 0
        return pixels.permute(0, 3, 1, 2)

    def weighted(self, losses: dict[str, Tensor]) -> dict[str, Tensor]:
        weights = {name: getattr(self.spec, f"{name}_weight", 1.0) for name in losses}
        return {name: loss * weights[name] for name, loss in losses.items()}

    def backbone_parameters(self) -> list[nn.Parameter]:
        """Those that ImageNet weights fill."""
        return list(self.get_submodule("backbone").body.parameters())  # type: ignore[union-attr]

    def pattern_name(self, name: str) -> str:
        """What `freeze` and `optimizer.groups` call a parameter."""
        return name

    def write_companions(self, folder: Path) -> None:
        """The files that another library needs beside the weights, to load them."""

    @abstractmethod
    def losses(self, images: Images, targets: list[Target]) -> dict[str, Tensor]:
        """Each loss summed over the images. A share depends on no other image of this call,
        but through live batch norm.
        """

    @abstractmethod
    def detect(
        self, images: Images, max_dets: int, *, worst_case: bool = False
    ) -> list[Prediction]:
        """`worst_case` returns as many detections as it can, whatever their scores."""

    @abstractmethod
    def set_frugal(self, frugal: bool) -> None:
        """Trade time for memory: recompute activations in backward, and work in smaller pieces."""

    @abstractmethod
    def saturating_objects(self) -> int:
        """With this many objects in an image, its heads do the most work that they ever do."""
