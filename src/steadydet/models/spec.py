"""The description from which a model is rebuilt. Imports no torch."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError
from safetensors import SafetensorError, safe_open

from steadydet.core.classes import Category
from steadydet.core.errors import InputError
from steadydet.core.files import parse_versioned_json
from steadydet.core.model_names import ModelName, parse_name
from steadydet.core.resize import Mode, Resize

Norm = Literal["frozen", "group", "none"]

WEIGHTS_FILE = "model.safetensors"
SPEC_KEY = "steadydet"  # In that file's metadata.


class ModelSpec(BaseModel):
    """Stored in every checkpoint. The defaults are those of torchvision's R-CNN."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    version: Literal[1] = 1
    name: str
    classes: list[Category]
    size: tuple[int, int]
    resize: Mode | None = None
    max_dets: int = 100
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[float, float, float] = (0.229, 0.224, 0.225)
    backbone_norm: Norm = "frozen"
    head_norm: Norm = "none"
    norm_eps: float | None = None  # Overrides each frozen layer's own.
    freeze_stem: bool = True
    channels: int = 256
    levels: tuple[int, int] = (2, 6)  # The pyramid's strides, as powers of two.
    anchor_size: int = 32
    anchor_scales: tuple[float, ...] = (1.0,)
    anchor_ratios: tuple[float, ...] = (0.5, 1.0, 2.0)
    score_threshold: float = 0.05
    nms_iou: float = 0.5
    class_weight: float = 1.0
    box_weight: float = 1.0

    # R-CNN. `RcnnConfig` explains these.
    box_features: int = 1024
    box_pool: int = 7
    rois: int = 512
    positive_share: float = 0.25
    rpn_channels: int | None = None
    rpn_samples: int = 256
    rpn_positive_share: float = 0.5
    rpn_nms_iou: float = 0.7
    train_proposals: int = 2000
    proposals: int = 1000
    mask_rois: int = 128
    mask_size: int = 28
    mask_convs: int = 4
    mask_channels: int | None = None
    rpn_class_weight: float = 1.0
    rpn_box_weight: float = 1.0
    mask_weight: float = 1.0
    shared_rows: bool = False  # See `RegionHeads`.
    whole_pixel_masks: bool = True  # See `core.paste`.

    # RetinaNet, FCOS and SSD. `OneStageConfig` explains these.
    head_convs: int = 4
    positive_iou: float = 0.5
    negative_iou: float = 0.4
    focal_alpha: float = 0.25
    focal_gamma: float = 2.0
    box_loss: Literal["l1", "giou"] = "l1"
    candidates: int = 1000
    maps: int = 6
    box_scales: tuple[float, float] = (0.2, 0.95)
    small_first_boxes: bool = False
    stock_body: Literal["vgg", "reduced", "full"] | None = None  # See `StockMaps`.

    @property
    def parsed_name(self) -> ModelName:
        return parse_name(self.name)

    @property
    def masks(self) -> bool:
        return self.parsed_name.masks

    @property
    def resizing(self) -> Resize:
        return self.parsed_name.resizing(self.size, self.resize)

    def changed(self, **settings: Any) -> "ModelSpec":
        return self.model_copy(update=settings)


def family_settings(name: ModelName) -> dict[str, Any]:
    """Where a family's usual values differ from those defaults."""
    if name.single_map:
        anchors = {"anchor_scales": (1, 2, 4, 8, 16), "rpn_channels": 512}
        return anchors | {"rois": 64, "train_proposals": 300, "proposals": 300}
    if name.is_ssd:
        boxes = {"anchor_ratios": (1 / 2, 2, 1 / 3, 3), "candidates": 300}
        return boxes | {"score_threshold": 0.01, "nms_iou": 0.55}
    if name.family == "retinanet":
        return {"levels": (3, 7), "anchor_scales": (1, 2 ** (1 / 3), 2 ** (2 / 3))}
    return {"levels": (3, 7), "nms_iou": 0.6} if name.family == "fcos" else {}


def stored_spec(path: Path) -> ModelSpec | None:
    """The spec in one of our checkpoints; None for any other file."""
    try:
        with safe_open(path, "numpy") as file:
            text = (file.metadata() or {}).get(SPEC_KEY)
        return ModelSpec.model_validate(parse_versioned_json(text, path, 1)) if text else None
    except (OSError, SafetensorError):
        return None
    except ValidationError:
        raise InputError(f"{path} describes a model unknown here. Upgrade steadydet.") from None
