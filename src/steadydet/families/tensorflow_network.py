"""What sets one of the TensorFlow Object Detection API's networks apart from the others.

Settings that our own families have too, such as anchor sizes and loss weights, are in the spec.
"""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat

Small = Annotated[int, Field(ge=1, le=128)]
Channels = Annotated[int, Field(ge=1, le=4096)]
Pair = tuple[float, float]  # Across, then down.


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class LayerStyle(_Record):
    """A config's conv_hyperparams."""

    activation: Literal["NONE", "RELU", "RELU_6", "SWISH"] = "RELU_6"
    epsilon: PositiveFloat | None = 1e-3  # Of its batch norm. None if it has none.
    bias: bool = False


class HardExamples(_Record):
    """Only an image's anchors with the highest losses count."""

    most: int = 3000
    negatives_per_positive: float = 3  # 0 sets no limit.
    least_negatives: int = 3
    ranked_by: Literal["BOTH", "CLASSIFICATION", "LOCALIZATION"] = "CLASSIFICATION"


class TensorflowNetwork(_Record):
    keras: bool = False  # TensorFlow 2 has other names for its layers, and another ResNet.
    # What the starting checkpoint fills. The other layers are new, and use GroupNorm.
    restored: Literal["all", "features", "backbone"] = "all"
    averaged: bool = False  # Whether the checkpoint's moving averages are taken.

    width: Annotated[float, Field(gt=0, le=4)] = 1.0
    least_width: Channels = 16
    body: LayerStyle | None = None  # Replaces the backbone's own.
    neck: LayerStyle = LayerStyle()
    head: LayerStyle = LayerStyle()  # Of SSD's heads, or of R-CNN's mask head.
    even_padding: bool = False  # Strided layers pad both sides alike, whatever the size.
    pad_to_multiple: Small = 1

    box_weights: tuple[PositiveFloat, PositiveFloat] = (10.0, 5.0)
    anchor_base: Pair = (1.0, 1.0)  # Scales the anchors' sides.
    scores_by_softmax: bool = False
    learns_by_softmax: bool = False
    logit_scale: PositiveFloat = 1.0
    clips_before_nms: bool = False
    most_per_class: int | None = None

    # SSD and EfficientDet.
    separable_neck: bool = False
    separable_head: bool = False
    shared_head: bool = False  # One head serves every map.
    shared_tower: bool = False  # Classes and boxes come from the same layers.
    head_kernel: Small = 1
    head_width: Channels = 256
    bifpn_repeats: Small = 3
    bifpn_weighs: bool = True
    pyramid_anchors: bool = False  # Else they are SSD's default boxes.
    box_scales: tuple[PositiveFloat, ...] = ()  # For each map, in place of an even spread.
    between_ratio: float = 1.0  # Of the box between two maps' scales. 0 leaves it out.
    background_slot: bool = True
    background_is_target: bool = True
    forces_matches: bool = True
    huber_delta: PositiveFloat = 1.0
    loss_per_match: bool = True
    box_loss_per_value: bool = False
    hard_examples: HardExamples | None = None

    # Faster and Mask R-CNN.
    stride: Literal[8, 16] = 16
    anchor_stride: Pair = (16, 16)
    anchor_offset: Pair = (0, 0)
    trains_on_edge_anchors: bool = False
    rpn_kernel: Small = 3
    rpn_dilation: Small = 1
    crop: tuple[Small, Small, Small] = (14, 2, 2)  # A side, then a max pool's kernel and stride.
    shared_boxes: bool = False
    shared_masks: bool = False
