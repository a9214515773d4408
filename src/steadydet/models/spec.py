"""The description from which a model is rebuilt. Imports no torch."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError
from safetensors import SafetensorError, safe_open

from steadydet.core.classes import Category
from steadydet.core.errors import InputError
from steadydet.core.files import parse_versioned_json
from steadydet.core.geometry.resize import Mode, Resize
from steadydet.families.names import ModelName, parse_name

Norm = Literal["frozen", "live", "group", "none"]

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
    group_width: int | None = None  # The fewest channels in a GroupNorm's group; see `norms`.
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
    dice_weight: float = 0.0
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

    # DETR and RT-DETR. `DetrConfig` explains these. The defaults are RT-DETR R50's.
    timm_body: str | None = None  # Else the backbone is transformers' own.
    dilated: bool = False  # DETR's DC5.
    queries: int = 300
    encoder_layers: int = 1
    encoder_channels: int = 256
    encoder_ffn: int = 1024
    encoder_heads: int = 8
    expansion: float = 1.0
    decoder_layers: int = 6
    decoder_ffn: int = 1024
    decoder_heads: int = 8
    points: int = 4
    sampling: Literal["default", "discrete"] = "default"
    eval_layer: int = -1
    auxiliary: bool = True
    denoising: int = 100
    most_denoised: int = 300
    label_noise: float = 0.5
    box_noise: float = 1.0
    giou_weight: float = 2.0
    background_weight: float = 0.1
    class_cost: float = 2.0
    box_cost: float = 5.0
    giou_cost: float = 2.0
    cost_alpha: float = 0.25
    cost_gamma: float = 2.0
    transposed_positions: bool = False  # See `RtDetr`.

    @property
    def parsed_name(self) -> ModelName:
        return parse_name(self.name)

    @property
    def masks(self) -> bool:
        return self.parsed_name.masks

    @property
    def most_positives(self) -> int:
        """Of the regions that an R-CNN trains on in an image, how many may show an object."""
        return max(int(self.rois * self.positive_share), 1)

    @property
    def has_live_norm(self) -> bool:
        return self.backbone_norm == "live" or (
            self.head_norm == "live" and self.parsed_name.is_rtdetr
        )

    @property
    def resizing(self) -> Resize:
        return self.parsed_name.resizing(self.size, self.resize)

    def changed(self, **settings: Any) -> "ModelSpec":
        return self.model_copy(update=settings)


def family_settings(name: ModelName) -> dict[str, Any]:
    """Where a family's usual values differ from those defaults."""
    if name.is_detr:
        return _detr_settings(name)
    if name.nano:
        heads = {"channels": 48, "box_features": 256, "mask_convs": 2, "anchor_size": 24}
        return heads | {"rois": 96, "mask_rois": 16, "train_proposals": 400, "proposals": 200}
    if name.single_map:
        anchors = {"anchor_scales": (1, 2, 4, 8, 16), "rpn_channels": 512}
        return anchors | {"rois": 64, "train_proposals": 300, "proposals": 300}
    if name.is_rcnn and name.light:  # torchvision's 512 regions would be half of a step.
        return {"rois": 128, "positive_share": 0.5, "train_proposals": 1000}
    if name.is_ssd:
        boxes = {"anchor_ratios": (1 / 2, 2, 1 / 3, 3), "candidates": 300}
        return boxes | {"score_threshold": 0.01, "nms_iou": 0.55}
    if name.family == "retinanet":
        return {"levels": (3, 7), "anchor_scales": (1, 2 ** (1 / 3), 2 ** (2 / 3))}
    return {"levels": (3, 7), "nms_iou": 0.6} if name.family == "fcos" else {}


def _detr_settings(name: ModelName) -> dict[str, Any]:
    settings: dict[str, Any] = {"box_weight": 5.0, "score_threshold": 0.0, "head_norm": "frozen"}
    if not name.is_rtdetr:
        layers = {"encoder_layers": 6, "encoder_ffn": 2048, "decoder_ffn": 2048}
        return settings | layers | {"queries": 100, "class_cost": 1.0, "denoising": 0}
    small, wide = {"expansion": 0.5, "freeze_stem": False}, {"encoder_ffn": 2048}
    sizes: dict[str, dict[str, Any]] = {
        "resnet18": small | {"decoder_layers": 3},
        "resnet34": small | {"decoder_layers": 4},
        "resnet101": wide | {"encoder_channels": 384},
        "hgnetv2_b5": wide | {"encoder_channels": 384},
        "hgnetv2_b6": wide | {"encoder_channels": 512, "encoder_layers": 2},
    }
    settings |= {"focal_alpha": 0.75, "mean": (0.0,) * 3, "std": (1.0,) * 3}
    return settings | sizes.get(name.backbone, {})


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
