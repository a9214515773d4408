"""What the loops know about a model, whatever its family."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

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
    spec: ModelSpec

    @abstractmethod
    def losses(self, images: Images, targets: list[Target]) -> dict[str, Tensor]:
        """Each loss summed over the images. No image's share depends on the others."""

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

    @abstractmethod
    def backbone_parameters(self) -> list[nn.Parameter]: ...
