"""The record that describes a model family, and the name of one model in a family."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from steadydet.core.errors import InputError
from steadydet.core.geometry.resize import Mode, Resize, SquareResize, UnpaddedResize
from steadydet.core.sizes import round_up

HeadKind = Literal["rcnn", "one_stage", "detr"]


class Estimate(NamedTuple):
    """A model's memory in bytes, roughly, for budgets that are too small to measure it in."""

    weights: int
    activations: int  # For one image, with activation checkpointing.


class Rates(NamedTuple):
    """Default learning rates. Adam's are for a batch of 4, and depend on what is pretrained."""

    sgd: float = 0.01  # For a batch of 16, as in torchvision's recipes.
    from_detector: float = 1e-4
    from_backbone: float = 6e-4
    from_nothing: float = 1e-3
    # These scale the backbone's rate, if it comes from a detector or from ImageNet.
    detector_backbone_factor: float = 1.0
    imagenet_backbone_factor: float = 1.0


@dataclass(frozen=True, eq=False)
class Family:
    """All that the code outside a family's own files may know about the family."""

    name: str
    network: str  # Its Detector, as "module:Class", so that torch is imported late.
    section: HeadKind  # The section of a Config, and the head of a spec, that has its settings.
    default_size: Callable[[ModelName], tuple[int, int]]
    estimate: Callable[[ModelName, int], Estimate]  # The number is an image's pixel count.
    settings: Collection[str] | None = None  # The section's keys that it accepts; None for all.
    defaults: Callable[[ModelName], dict[str, Any]] = lambda name: {}  # Overrides of ModelSpec's.
    fine_tuning: Mapping[str, Any] = field(default_factory=dict)  # Overrides of a trained spec.
    rates: Callable[[ModelName], Rates] = lambda name: Rates()
    variants: tuple[str, ...] = ()
    masks: bool = False
    pads: bool = True  # False if every image must be stretched to one shape.
    side_multiple: int = 1
    starts_from: tuple[str, ...] = ()  # The other families whose weights fit it.
    # Maps the rest of a model's name to its COCO weights: a torchvision builder or a hub name.
    pretrained: Mapping[str, str] = field(default_factory=dict)
    extra: str | None = None  # The pip extra that installs `extra_imports`.
    extra_imports: Mapping[str, int] = field(default_factory=dict)  # Each module's RAM, in bytes.
    # The rest of each model's name, if the networks take no timm backbone.
    fixed_models: tuple[str, ...] = ()
    # The hub name of its backbone, if timm has none. It is also the start if `pretrained` fails.
    backbone_weights: str | None = None


class ModelName(NamedTuple):
    text: str
    family: Family
    backbone: str  # timm's name.
    variant: str | None

    # is_rcnn, is_ssd and is_rtdetr are only for a family's own files and for importers.
    @property
    def is_rcnn(self) -> bool:
        return self.family.name.endswith("rcnn")

    @property
    def is_ssd(self) -> bool:
        return self.family.name.startswith("ssd")

    @property
    def is_rtdetr(self) -> bool:
        return self.family.name.startswith("rtdetr")

    @property
    def is_tensorflows(self) -> bool:
        return self.family.name.startswith("tf-")

    @property
    def v2(self) -> bool:
        return self.variant == "v2"

    @property
    def single_map(self) -> bool:
        """Whether the backbone gives one feature map, not a pyramid."""
        return self.variant in ("c4", "atrous") or (self.is_tensorflows and self.is_rcnn)

    @property
    def light(self) -> bool:
        """Whether the model gets narrow heads, since torchvision's would dwarf its backbone."""
        is_small = self.backbone.partition(".")[0] in ("resnet18", "resnet34")
        return (is_small and not self.v2) or self.variant in ("lite", "nano")

    @property
    def default_size(self) -> tuple[int, int]:
        return self.family.default_size(self)

    @property
    def default_queries(self) -> int | None:
        """The most objects that the model can find in an image, if it has such a limit."""
        return self.family.defaults(self).get("queries")

    def accepts(self, setting: str) -> bool:
        return self.family.settings is None or setting in self.family.settings

    def resizing(self, size: tuple[int, int], mode: Mode | None) -> Resize:
        step, pads = self.family.side_multiple, self.family.pads
        if step > 1 and any(side % step or side == step for side in size):
            short, long = (max(round_up(side, step), 2 * step) for side in size)
            raise InputError(
                f"{self.text} needs sides that are multiples of {step}, from {2 * step}, not "
                f"{size[0]},{size[1]}. Use --size {short},{long}."
            )
        if mode == "fit-square":
            if not self.is_tensorflows:
                raise InputError(
                    f"resize=fit-square is for TensorFlow's networks, not {self.text}."
                )
            return SquareResize(size)
        kind = UnpaddedResize if self.is_tensorflows else Resize
        return kind(size, mode or ("fit" if pads else "stretch"), pads)
