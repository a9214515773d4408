"""The description from which a model is rebuilt. Imports no torch."""

from pathlib import Path
from typing import Any, Literal, cast

from pydantic import BaseModel, ValidationError, model_serializer, model_validator
from safetensors import SafetensorError, safe_open

from steadydet.core.classes import Category
from steadydet.core.errors import InputError
from steadydet.core.files import parse_versioned_json
from steadydet.core.geometry.resize import Mode, Resize
from steadydet.families.family import ModelName
from steadydet.families.names import parse_name
from steadydet.families.tensorflow_network import TensorflowNetwork

Norm = Literal["frozen", "live", "group", "none"]

WEIGHTS_FILE = "model.safetensors"
SPEC_KEY = "steadydet"  # The spec's key in a weights file's metadata.


class RcnnSpec(BaseModel, frozen=True):
    """`RcnnConfig` explains these fields."""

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
    mask_convs: int = 4
    mask_channels: int | None = None
    rpn_class_weight: float = 1.0
    rpn_box_weight: float = 1.0
    mask_weight: float = 1.0
    dice_weight: float = 0.0
    shared_rows: bool = False  # See `RegionHeads`.

    @property
    def most_positives(self) -> int:
        """How many of the regions sampled from an image may show an object."""
        return max(int(self.rois * self.positive_share), 1)


class OneStageSpec(BaseModel, frozen=True):
    """`OneStageConfig` explains these fields."""

    head_convs: int = 4
    positive_iou: float = 0.5
    negative_iou: float = 0.4
    focal_alpha: float = 0.25
    use_focal_alpha: bool = True
    focal_gamma: float = 2.0
    box_loss: Literal["l1", "giou"] = "l1"
    candidates: int = 1000
    maps: int = 6
    box_scales: tuple[float, float] = (0.2, 0.95)
    small_first_boxes: bool = False
    stock_body: Literal["vgg", "reduced", "full"] | None = None  # See `StockMaps`.


class DetrSpec(BaseModel, frozen=True):
    """`DetrConfig` explains these fields. The defaults are RT-DETR R50's."""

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
    focal_alpha: float = 0.25
    focal_gamma: float = 2.0
    # The rest are RF-DETR's. Its `encoder_*` settings describe its backbone.
    groups: int = 1
    patch: int = 16
    windows: int = 1  # Along each side of the image.
    position_grid: int = 32  # The side of the grid of learned positions.
    mask_weight: float = 5.0
    dice_weight: float = 5.0


_HEADS: dict[str, type[BaseModel]] = {"rcnn": RcnnSpec, "one_stage": OneStageSpec, "detr": DetrSpec}
_RFDETR_KEYS = ("groups", "patch", "windows", "position_grid", "mask_weight", "dice_weight")
_HEAD_KEYS = {key for head in _HEADS.values() for key in head.model_fields}


class ModelSpec(BaseModel, frozen=True, extra="forbid"):
    """Every checkpoint stores one. The defaults are those of torchvision's R-CNN.

    A spec is read and written as one flat mapping, with the head's fields beside the shared ones.
    Keys that belong to another kind of head are ignored, since older checkpoints hold them all.
    """

    version: Literal[1] = 1
    name: str
    classes: list[Category]
    size: tuple[int, int]
    resize: Mode | None = None
    tile: int | None = None  # The side of the tiles that the model sees an image in.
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
    mask_size: int = 28
    whole_pixel_masks: bool = True  # See `core.geometry.paste`.
    tensorflow: TensorflowNetwork | None = None
    head: RcnnSpec | OneStageSpec | DetrSpec

    @model_validator(mode="before")
    @classmethod
    def _from_flat(cls, flat: Any) -> Any:
        if not (isinstance(flat, dict) and isinstance(flat.get("name"), str)):
            return flat  # Validation will report the fault.
        head = _HEADS[parse_name(flat["name"]).family.section].model_validate(flat)
        return {"head": head} | {key: flat[key] for key in flat.keys() - _HEAD_KEYS}

    @model_serializer(mode="wrap")
    def _to_flat(self, serialize: Any) -> dict[str, Any]:
        fields = serialize(self)
        head = fields.pop("head")
        for key in ("tensorflow", "tile"):  # Other models' files stay as they were.
            if not getattr(self, key):
                fields.pop(key, None)
        if isinstance(self.head, DetrSpec) and not self.parsed_name.accepts("groups"):
            head = {key: value for key, value in head.items() if key not in _RFDETR_KEYS}
        return fields | head

    # These three give `head` its exact type, for the families that have such a head.
    @property
    def rcnn(self) -> RcnnSpec:
        return cast(RcnnSpec, self.head)

    @property
    def one_stage(self) -> OneStageSpec:
        return cast(OneStageSpec, self.head)

    @property
    def detr(self) -> DetrSpec:
        return cast(DetrSpec, self.head)

    @property
    def network(self) -> TensorflowNetwork:
        """`tensorflow`, for the families that have it."""
        return cast(TensorflowNetwork, self.tensorflow)

    @property
    def parsed_name(self) -> ModelName:
        return parse_name(self.name)

    @property
    def masks(self) -> bool:
        return self.parsed_name.family.masks

    @property
    def has_live_norm(self) -> bool:
        """A family that does not accept `head_norm` has no batch norm outside its backbone."""
        in_head = self.head_norm == "live" and self.parsed_name.accepts("head_norm")
        return in_head or self.backbone_norm == "live"

    @property
    def resizing(self) -> Resize:
        return self.parsed_name.resizing(self.size, self.resize)

    def changed(self, **settings: Any) -> "ModelSpec":
        """A copy with these flat settings, unvalidated. Keys that this spec lacks are ignored."""
        return _updated(self, settings | {"head": _updated(self.head, settings)})


def stored_json(path: Path, key: str) -> dict[str, Any] | None:
    """The object under `key` in a safetensors file's metadata; None for any other file."""
    try:
        with safe_open(path, "numpy") as file:
            text = (file.metadata() or {}).get(key)
    except (OSError, SafetensorError):
        return None
    return parse_versioned_json(text, path, 1) if text else None


def stored_spec(path: Path) -> ModelSpec | None:
    """The spec in a steadydet checkpoint; None for any other file."""
    stored = stored_json(path, SPEC_KEY)
    try:
        return ModelSpec.model_validate(stored) if stored else None
    except ValidationError:
        raise InputError(
            f"{path} describes a model that this version does not know. Upgrade steadydet."
        ) from None


def _updated(fields: BaseModel, settings: dict[str, Any]) -> Any:
    keys = settings.keys() & type(fields).model_fields.keys()
    return fields.model_copy(update={key: settings[key] for key in keys})
