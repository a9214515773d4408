"""Every setting of a run, as docs/configuration.md describes them. None lets steadydet choose."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from steadydet.config.value_types import (
    Amount,
    Bytes,
    CommaList,
    Count,
    Duration,
    Factors,
    Layers,
    Levels,
    LocalPath,
    Location,
    Locations,
    MaxDets,
    MetricName,
    OneOrMany,
    Pattern,
    PositiveShare,
    Protocol,
    Range,
    Share,
    Size,
    Text,
    Tile,
    Triple,
    Width,
)
from steadydet.core.geometry.resize import Mode
from steadydet.core.urls import escaped
from steadydet.families.tensorflow_network import TensorflowNetwork

CONFIG_VERSION = 1
NAMED_WEIGHTS = ("coco", "imagenet", "none")
_Choices = Annotated[CommaList[Share], Field(min_length=1)]
_Stoppable = Literal["colour", "zoom_out", "iou_crop", "flip"]


class Section(BaseModel):
    # Each command uses only a few sections, so their validators are built on first use.
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class GroupConfig(Section):
    pattern: Pattern  # A parameter is in the group if its name contains a match.
    lr_factor: NonNegativeFloat = 1.0
    weight_decay: NonNegativeFloat | None = None


class OptimizerConfig(Section):
    name: Literal["adamw", "adam", "sgd", "rmsprop"] = "adamw"
    lr: PositiveFloat | None = None
    backbone_lr_factor: PositiveFloat | None = None
    weight_decay: NonNegativeFloat | None = None  # Biases and norm layers never decay.
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9  # For Adam, this is beta1.
    square_decay: Annotated[float, Field(gt=0, lt=1)] | None = None  # Adam's beta2, RMSProp's rho.
    eps: PositiveFloat | None = None
    clip_norm: NonNegativeFloat = 10.0  # 0 turns clipping off.
    ema_decay: Annotated[float, Field(ge=0, lt=1)] = 0.999  # 0 turns EMA off.
    ema_warmup: Count | None = None  # Counted in updates, as in RT-DETR.
    # Groups replace `backbone_lr_factor`, and the rule that biases and norm layers never decay.
    groups: tuple[GroupConfig, ...] | None = None


class ScheduleConfig(Section):
    """Every rate here is a share of `optimizer.lr`."""

    name: Literal["cosine", "linear", "step", "exponential", "manual", "constant"] = "step"
    warmup_steps: Count | None = None  # The default is a tenth of the run, at most 500.
    warmup_from: NonNegativeFloat | None = None
    warmup_flat: bool = False  # Stay at `warmup_from` during the warm-up, instead of rising.
    hold_steps: Count = 0  # How long "cosine" and "linear" stay at the peak.
    total_steps: PositiveInt | None = None  # Where "cosine" and "linear" reach their last rate.
    final_factor: NonNegativeFloat = 0.02  # The last rate, and the floor of "exponential".
    milestones: CommaList[Share] = (0.8, 0.95)  # Where "step" drops, as shares of the run.
    gamma: Share = 0.1
    decay_steps: PositiveInt = 10_000  # For "exponential": how long it takes to fall by gamma.
    staircase: bool = True
    boundaries: CommaList[Count] = ()  # For "manual": where each of `factors` starts to apply.
    factors: CommaList[NonNegativeFloat] = ()
    in_epochs: bool = False  # Count total_steps, decay_steps and boundaries in epochs.
    # Change the rate only between epochs, and count none that ends inside the warm-up.
    by_epoch: bool = False

    @model_validator(mode="after")
    def _rates_in_order(self) -> ScheduleConfig:
        boundaries = list(self.boundaries)
        if len(boundaries) != len(self.factors) or sorted(boundaries) != boundaries:
            raise ValueError("schedule.boundaries must rise, with one of schedule.factors for each")
        return self


class AugmentConfig(Section):
    flip: Share = 0.5  # This setting and the next two are chances.
    vertical_flip: Share = 0.0
    rotate90: Share = 0.0  # The turn is anticlockwise.
    scale: Range[PositiveFloat] = (0.9, 1.1)  # Above 1 the image is cropped back to its size.
    scale_draw: Literal["log", "uniform"] = "log"
    crop: PositiveShare = 1.0  # The least share of each side that is kept.
    cut: Share = 0.0  # The chance to use only a window, enlarged to the image's size.
    cut_area: Range[PositiveShare] = (0.1, 1.0)
    cut_aspect: Range[PositiveFloat] = (0.5, 2.0)  # Width over height.
    # The share of some object that the window must cover is drawn from this list.
    cut_cover: _Choices = (0.0,)
    brightness: Share = 0.1  # This setting and the next two are the largest relative changes.
    contrast: Share = 0.1
    saturation: Share = 0.1
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0.01  # In turns of the colour wheel.
    colour_chance: Share = 1.0  # The chance of each of the four colour changes above.
    grey: Share = 0.0
    shuffle_channels: Share = 0.0
    zoom_out: Share = 0.0  # The chance to place the image on a larger, plain background.
    zoom_out_sides: Range[Annotated[float, Field(ge=1, le=64)]] = (1.0, 4.0)
    fill: Triple[Annotated[int, Field(ge=0, le=255)]] = (0, 0, 0)
    iou_crop: Share = 0.0  # The chance of SSD's crop, which keeps the objects centred in it.
    iou_crop_sides: Range[PositiveShare] = (0.3, 1.0)
    iou_crop_overlaps: _Choices = (0, 0.1, 0.3, 0.5, 0.7, 0.9, 1)
    stop_epoch: Count | None = None  # The first epoch, counted from 0, without `stopped`.
    stop_sample: Count | None = None
    stopped: CommaList[_Stoppable] = ("colour", "zoom_out", "iou_crop")
    batch_scales: CommaList[Annotated[float, Field(ge=0.1, le=4)]] = ()  # Multiples of `size`.
    batch_scales_stop_epoch: Count | None = None
    mosaic: Share = 0.0  # This setting and the next four are chances.
    mixup: Share = 0.0
    copy_paste: Share = 0.0
    rotate: Share = 0.0
    blur: Share = 0.0
    mosaic_scale: Range[Annotated[float, Field(ge=0.1, le=1)]] = (0.5, 1.0)
    pasted_objects: Annotated[int, Field(ge=1, le=100)] = 8  # The most in one sample.
    rotate_degrees: Annotated[float, Field(ge=0, le=180)] = 15.0  # The most, either way.
    blur_sigma: Range[Annotated[float, Field(gt=0, le=32)]] = (0.3, 1.5)
    strong_until: Share = 0.85  # The share of the run after which those five chances are 0.
    tile_background: Share = 0.2  # The chance that a tile lies anywhere, not around an object.


class HeadConfig(Section):
    """Settings that replace the named model's defaults."""

    channels: Width | None = None  # The width of the FPN and the heads.
    anchor_size: PositiveInt | None = None  # For the finest level. Each next level doubles it.
    anchor_scales: Factors | None = None  # Multiples of each level's anchor size.
    anchor_ratios: Factors | None = None  # Height over width.
    score_threshold: Share | None = None
    nms_iou: Share | None = None
    class_weight: NonNegativeFloat | None = None  # Each *_weight scales a loss.
    box_weight: NonNegativeFloat | None = None
    norm_eps: NonNegativeFloat | None = None  # The epsilon of frozen batch norm.
    freeze_stem: bool | None = None  # The stem is everything up to the stride-4 features.


class RcnnConfig(HeadConfig):
    box_features: Width | None = None
    box_pool: Annotated[int, Field(ge=1, le=64)] | None = None  # The side of a pooled region.
    rois: Annotated[int, Field(ge=2, le=4096)] | None = None  # Regions trained on, per image.
    positive_share: Share | None = None  # The largest share of `rois` that shows an object.
    rpn_channels: Width | None = None
    rpn_samples: Annotated[int, Field(ge=2)] | None = None
    rpn_positive_share: Share | None = None
    rpn_nms_iou: Share | None = None
    train_proposals: PositiveInt | None = None
    proposals: PositiveInt | None = None
    mask_rois: PositiveInt | None = None  # How many regions with an object train the mask head.
    mask_size: Annotated[int, Field(ge=4, le=256)] | None = None
    mask_convs: Annotated[int, Field(ge=1, le=16)] | None = None
    mask_channels: Width | None = None
    rpn_class_weight: NonNegativeFloat | None = None
    rpn_box_weight: NonNegativeFloat | None = None
    mask_weight: NonNegativeFloat | None = None
    dice_weight: NonNegativeFloat | None = None  # Dice is added to the masks' cross-entropy.


class OneStageConfig(HeadConfig):
    levels: Levels | None = None  # The pyramid's first and last stride, as powers of two.
    head_convs: Annotated[int, Field(ge=0, le=16)] | None = None
    positive_iou: Share | None = None
    negative_iou: Share | None = None
    focal_alpha: Share | None = None
    use_focal_alpha: bool | None = None  # If false, objects and background both weigh 1.
    focal_gamma: NonNegativeFloat | None = None
    box_loss: Literal["l1", "giou"] | None = None
    candidates: PositiveInt | None = None  # Boxes kept before NMS, per level (SSD: per class).
    maps: Annotated[int, Field(ge=2, le=8)] | None = None  # The number of SSD's feature maps.
    box_scales: Range[PositiveFloat] | None = None  # Box sizes on SSD's first and last map.
    small_first_boxes: bool | None = None  # SSD's first map gets three boxes, one of them small.


class DetrConfig(Section):
    """Settings that replace the defaults of DETR, RT-DETR and RF-DETR."""

    queries: Annotated[int, Field(ge=1, le=20_000)] | None = None
    groups: Layers | None = None  # RF-DETR trains this many sets of queries, and detects with one.
    channels: Width | None = None  # The width of the decoder.
    encoder_layers: Layers | None = None
    encoder_channels: Width | None = None
    encoder_ffn: Width | None = None
    encoder_heads: Layers | None = None
    expansion: Annotated[float, Field(ge=0.125, le=4)] | None = None  # Widens encoder blocks.
    decoder_layers: Layers | None = None
    decoder_ffn: Width | None = None
    decoder_heads: Layers | None = None
    points: Layers | None = None  # How many points a query samples on each map.
    sampling: Literal["default", "discrete"] | None = None
    eval_layer: int | None = None  # The decoder layer that gives the detections.
    auxiliary: bool | None = None  # Turns on denoising, and losses on the earlier layers.
    denoising: Annotated[int, Field(ge=0, le=2000)] | None = None  # Pairs of noisy queries.
    most_denoised: Annotated[int, Field(ge=1, le=2000)] | None = None  # Objects per image.
    label_noise: Share | None = None
    box_noise: NonNegativeFloat | None = None
    class_weight: NonNegativeFloat | None = None  # Each *_weight scales a loss.
    box_weight: NonNegativeFloat | None = None
    giou_weight: NonNegativeFloat | None = None
    mask_weight: NonNegativeFloat | None = None
    dice_weight: NonNegativeFloat | None = None
    background_weight: PositiveShare | None = None
    focal_alpha: Share | None = None
    focal_gamma: NonNegativeFloat | None = None
    class_cost: NonNegativeFloat | None = None  # Each *_cost scales a term of the matching.
    box_cost: NonNegativeFloat | None = None
    giou_cost: NonNegativeFloat | None = None
    cost_alpha: Share | None = None
    cost_gamma: NonNegativeFloat | None = None
    score_threshold: Share | None = None
    backbone_norm: Literal["frozen", "live"] | None = None
    head_norm: Literal["frozen", "live"] | None = None
    freeze_stem: bool | None = None
    mean: Triple[float] | None = None
    std: Triple[PositiveFloat] | None = None
    num_classes: PositiveInt | None = None  # From RT-DETR's YAML; the data's classes win.
    class_ids: Literal["coco", "raw"] | None = None  # What the labels of a .pth file stand for.


class CheckpointConfig(Section):
    minutes: PositiveFloat = 10.0
    steps: PositiveInt | None = None  # Also save at multiples of this step.
    keep: PositiveInt = 2  # How many recent checkpoints to keep, besides the best.


class ReportConfig(Section):
    """Where a run's progress is shown, besides the terminal and `events.jsonl`."""

    html: bool = True  # Even when this is off, `steadydet report` can draw the page.
    minutes: PositiveFloat = 2.0  # The least time between two drawings of report.html.
    tensorboard: bool = True
    mlflow: bool = False
    wandb: bool = False


class Resources(Section):
    """The settings of every command that runs a model."""

    ram: Bytes | None = None
    vram: Bytes | None = None
    device: str = "auto"
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    workers: Annotated[int, Field(ge=0, le=32)] | None = None
    prefetch: Bytes | None = None


def _network(text: str) -> str:
    try:
        TensorflowNetwork.model_validate_json(text)
    except ValueError:
        raise ValueError("only the translation of a pipeline.config can write this") from None
    return text


class Config(Resources):
    version: Annotated[int, Field(ge=1, le=CONFIG_VERSION)] = CONFIG_VERSION
    data: Locations
    val: Locations | None = None
    format: str | None = None  # Decides between the formats that `data` holds.
    labels: Location | None = None  # A label map.
    val_labels: Location | None = None
    val_split: Annotated[float, Field(ge=0, lt=1)] = 0.1
    images: LocalPath | None = None
    val_images: LocalPath | None = None
    remap: OneOrMany[str] = ()
    cache_dir: LocalPath | None = None
    crowds_are_objects: bool = False  # CVAT marks every brush mask as a crowd.
    keep_class: OneOrMany[str] = ()
    rename_class: OneOrMany[str] = ()  # Each is OLD=NEW.
    out: LocalPath | None = None

    model: str | None = None
    weights: Annotated[Text, AfterValidator(escaped)] | None = None
    tf_network: Annotated[str, AfterValidator(_network)] | None = (
        None  # A TensorflowNetwork's JSON.
    )
    freeze: OneOrMany[Pattern] = ()
    size: Size | None = None
    resize: Mode | None = None
    tile: Tile | None = None
    balance: bool = False
    transform: str | None = None  # Only the name of the function that `train` was given.
    batch: Annotated[int, Field(ge=1, le=65_536)] = 4
    micro_batch: PositiveInt | None = None
    cuda_graphs: bool = False  # Whether the plan tries CUDA graphs.
    steps: PositiveInt | None = None
    epochs: PositiveInt | None = None
    time: Duration | None = None
    first_step: Count = 0  # Where a run that TensorFlow began is taken up.
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0

    eval_share: Annotated[float, Field(gt=0, lt=1)] = 0.1
    eval_every: PositiveInt | Literal["epoch"] | None = None
    eval_pause: NonNegativeFloat | None = None  # Seconds of training between evaluations.
    patience: PositiveInt | None = None
    metric: MetricName | None = None  # The figure that picks the best checkpoint and stops early.
    protocol: Protocol = "coco"
    eval_subset: Amount | None = None
    max_dets: MaxDets = 100

    optimizer: OptimizerConfig = OptimizerConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    augment: AugmentConfig = AugmentConfig()
    rcnn: RcnnConfig = RcnnConfig()
    one_stage: OneStageConfig = OneStageConfig()
    detr: DetrConfig = DetrConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    report: ReportConfig = ReportConfig()

    def spec_settings(self, section: str) -> dict[str, Any]:
        """What these settings say of a model whose head is set up in this `section`."""
        settings = getattr(self, section).model_dump(exclude_none=True)
        if self.tf_network:
            settings["tensorflow"] = TensorflowNetwork.model_validate_json(self.tf_network)
        return settings | self.model_dump(include={"size", "resize", "tile", "max_dets"})

    @model_validator(mode="after")
    def _one_length(self) -> Config:
        given = [f"--{key}" for key in ("steps", "epochs", "time") if getattr(self, key)]
        if len(given) > 1:
            raise ValueError(f"give {given[0]} or {given[1]}, not both")
        return self
