"""Every setting of a run. Top-level keys are the command line's options; None means "choose"."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import (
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
    BatchScales,
    Bytes,
    Colour,
    Count,
    Counts,
    Deviations,
    Factors,
    Layers,
    Levels,
    LocalPath,
    Location,
    Locations,
    MaxDets,
    Means,
    MetricName,
    Pattern,
    Patterns,
    Precision,
    Protocol,
    Range,
    Rates,
    Share,
    ShareRange,
    Shares,
    Size,
    Stoppables,
    Text,
    Texts,
    Width,
    ZoomRange,
)
from steadydet.core.geometry.resize import Mode

CONFIG_VERSION = 1
NAMED_WEIGHTS = ("coco", "imagenet", "none")


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class GroupConfig(Section):
    pattern: Pattern  # Searched in each parameter's name.
    lr_factor: NonNegativeFloat = 1.0
    weight_decay: NonNegativeFloat | None = None


class OptimizerConfig(Section):
    name: Literal["adamw", "adam", "sgd", "rmsprop"] = "adamw"
    lr: PositiveFloat | None = None
    backbone_lr_factor: PositiveFloat | None = None
    weight_decay: NonNegativeFloat | None = None  # Never on biases and norms.
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9  # Adam's first beta.
    square_decay: Annotated[float, Field(gt=0, lt=1)] | None = None  # Adam's second, or RMSProp's.
    eps: PositiveFloat | None = None
    clip_norm: NonNegativeFloat = 10.0  # 0 turns clipping off.
    ema_decay: Annotated[float, Field(ge=0, lt=1)] = 0.999  # 0 turns EMA off.
    ema_warmup: Count | None = None  # In updates, as RT-DETR has it.
    groups: tuple[GroupConfig, ...] | None = (
        None  # In place of the backbone's and the biases' rules.
    )


class ScheduleConfig(Section):
    """Every rate here is a share of `optimizer.lr`."""

    name: Literal["cosine", "linear", "step", "exponential", "manual", "constant"] = "step"
    warmup_steps: Count | None = None  # A tenth of the run, at most 500.
    warmup_from: NonNegativeFloat | None = None
    warmup_flat: bool = False  # Stay at that rate, rather than rise from it.
    hold_steps: Count = 0  # Before cosine and linear fall.
    total_steps: PositiveInt | None = None  # Where they end, if not with the run.
    final_factor: NonNegativeFloat = 0.02  # Their last rate, and the least of "exponential".
    milestones: Shares = (0.8, 0.95)  # Where "step" drops, as shares of the run.
    gamma: Share = 0.1
    decay_steps: PositiveInt = 10_000  # For "exponential": how long it takes to fall by gamma.
    staircase: bool = True
    boundaries: Counts = ()  # For "manual".
    factors: Rates = ()
    in_epochs: bool = False  # The unit of total_steps, decay_steps and boundaries.

    @model_validator(mode="after")
    def _rates_in_order(self) -> ScheduleConfig:
        if len(self.boundaries) != len(self.factors) or sorted(self.boundaries) != [
            *self.boundaries
        ]:
            raise ValueError("schedule.boundaries must rise, with one of schedule.factors for each")
        return self


class AugmentConfig(Section):
    flip: Share = 0.5  # Chances.
    vertical_flip: Share = 0.0
    rotate90: Share = 0.0  # Anticlockwise.
    scale: Range = (0.9, 1.1)  # Above 1 the image is cropped back to its size.
    scale_draw: Literal["log", "uniform"] = "log"
    crop: Annotated[float, Field(gt=0, le=1)] = 1.0  # The least share of each side kept.
    cut: Share = 0.0  # The chance to use only a window, enlarged to the image's size.
    cut_area: ShareRange = (0.1, 1.0)
    cut_aspect: Range = (0.5, 2.0)  # Width over height.
    cut_cover: Annotated[Shares, Field(min_length=1)] = (0.0,)  # Of some object; one is drawn.
    brightness: Share = 0.1  # The largest relative changes.
    contrast: Share = 0.1
    saturation: Share = 0.1
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0.01  # In turns.
    colour_chance: Share = 1.0  # Of each of those four changes.
    grey: Share = 0.0
    shuffle_channels: Share = 0.0
    zoom_out: Share = 0.0  # The chance to place the image on a larger, plain background.
    zoom_out_sides: ZoomRange = (1.0, 4.0)
    fill: Colour = (0, 0, 0)
    iou_crop: Share = 0.0  # The chance of SSD's crop, which keeps the objects centred in it.
    iou_crop_sides: ShareRange = (0.3, 1.0)
    iou_crop_overlaps: Annotated[Shares, Field(min_length=1)] = (0, 0.1, 0.3, 0.5, 0.7, 0.9, 1)
    stop_epoch: Count | None = None  # From here on, counted from 0, those in `stopped` are off.
    stop_sample: Count | None = None
    stopped: Stoppables = (
        "colour",
        "zoom_out",
        "iou_crop",
    )
    batch_scales: BatchScales = ()  # Of `size`.
    batch_scales_stop_epoch: Count | None = None


class HeadConfig(Section):
    """Overrides of the named model's own values."""

    channels: Width | None = None  # Of the FPN and the heads.
    anchor_size: PositiveInt | None = None  # On the finest level; it doubles at each.
    anchor_scales: Factors | None = None  # Of that size, on every level.
    anchor_ratios: Factors | None = None  # Height over width.
    score_threshold: Share | None = None
    nms_iou: Share | None = None
    class_weight: NonNegativeFloat | None = None  # Of the losses.
    box_weight: NonNegativeFloat | None = None
    norm_eps: NonNegativeFloat | None = None  # Of frozen batch norm.
    freeze_stem: bool | None = None  # Everything up to the stride-4 features.


class RcnnConfig(HeadConfig):
    box_features: Width | None = None
    box_pool: Annotated[int, Field(ge=1, le=64)] | None = None  # The side of a pooled region.
    rois: Annotated[int, Field(ge=2, le=4096)] | None = None  # Trained on, for each image.
    positive_share: Share | None = None  # Of those, the most that show an object.
    rpn_channels: Width | None = None
    rpn_samples: Annotated[int, Field(ge=2)] | None = None
    rpn_positive_share: Share | None = None
    rpn_nms_iou: Share | None = None
    train_proposals: PositiveInt | None = None
    proposals: PositiveInt | None = None
    mask_rois: PositiveInt | None = None  # Of those that show an object, how many train masks.
    mask_size: Annotated[int, Field(ge=4, le=256)] | None = None
    mask_convs: Annotated[int, Field(ge=1, le=16)] | None = None
    mask_channels: Width | None = None
    rpn_class_weight: NonNegativeFloat | None = None
    rpn_box_weight: NonNegativeFloat | None = None
    mask_weight: NonNegativeFloat | None = None
    dice_weight: NonNegativeFloat | None = None  # Within the mask loss, beside cross-entropy.


class OneStageConfig(HeadConfig):
    levels: Levels | None = None  # The pyramid's first and last stride, as powers of two.
    head_convs: Annotated[int, Field(ge=0, le=16)] | None = None
    positive_iou: Share | None = None
    negative_iou: Share | None = None
    focal_alpha: Share | None = None
    focal_gamma: NonNegativeFloat | None = None
    box_loss: Literal["l1", "giou"] | None = None
    candidates: PositiveInt | None = None  # Before NMS: for each level, or in SSD each class.
    maps: Annotated[int, Field(ge=2, le=8)] | None = None  # SSD's.
    box_scales: Range | None = None  # SSD's boxes on its first and last map, as shares.
    small_first_boxes: bool | None = None  # Three boxes on the first map, one of them small.


class DetrConfig(Section):
    """Overrides of the named model's own values, for DETR and RT-DETR."""

    queries: Annotated[int, Field(ge=1, le=20_000)] | None = None
    channels: Width | None = None  # Of the decoder.
    encoder_layers: Layers | None = None
    encoder_channels: Width | None = None
    encoder_ffn: Width | None = None
    encoder_heads: Layers | None = None
    expansion: Annotated[float, Field(ge=0.125, le=4)] | None = None  # In the encoder's blocks.
    decoder_layers: Layers | None = None
    decoder_ffn: Width | None = None
    decoder_heads: Layers | None = None
    points: Layers | None = None  # That a query samples on each map.
    sampling: Literal["default", "discrete"] | None = None
    eval_layer: int | None = None  # The decoder layer that gives the detections.
    auxiliary: bool | None = None  # Losses on the earlier layers, and denoising.
    denoising: Annotated[int, Field(ge=0, le=2000)] | None = None  # Noisy copies, in pairs.
    most_denoised: Annotated[int, Field(ge=1, le=2000)] | None = None  # Objects in an image.
    label_noise: Share | None = None
    box_noise: NonNegativeFloat | None = None
    class_weight: NonNegativeFloat | None = None  # Of the losses.
    box_weight: NonNegativeFloat | None = None
    giou_weight: NonNegativeFloat | None = None
    background_weight: Annotated[float, Field(gt=0, le=1)] | None = None
    focal_alpha: Share | None = None
    focal_gamma: NonNegativeFloat | None = None
    class_cost: NonNegativeFloat | None = None  # In the matching.
    box_cost: NonNegativeFloat | None = None
    giou_cost: NonNegativeFloat | None = None
    cost_alpha: Share | None = None
    cost_gamma: NonNegativeFloat | None = None
    score_threshold: Share | None = None
    backbone_norm: Literal["frozen", "live"] | None = None
    head_norm: Literal["frozen", "live"] | None = None
    freeze_stem: bool | None = None
    mean: Means | None = None
    std: Deviations | None = None
    num_classes: PositiveInt | None = None  # What RT-DETR's YAML says. The data decides.
    class_ids: Literal["coco", "raw"] | None = None  # What the labels of a .pth file stand for.


class CheckpointConfig(Section):
    minutes: PositiveFloat = 10.0
    steps: PositiveInt | None = None  # Also save at multiples of this.
    keep: PositiveInt = 2  # The newest ones; the best is kept too.


class ReportConfig(Section):
    """Where a run shows itself, beside the terminal and `events.jsonl`."""

    html: bool = True  # Off, `steadydet report` still draws it afterwards.
    minutes: PositiveFloat = 2.0  # The least time between two drawings of report.html.
    tensorboard: bool = True
    mlflow: bool = False
    wandb: bool = False


class Resources(Section):
    """What every command that runs a model takes."""

    ram: Bytes | None = None
    vram: Bytes | None = None
    device: str = "auto"
    precision: Precision = "auto"
    workers: Annotated[int, Field(ge=0, le=32)] | None = None
    prefetch: Bytes | None = None


class Config(Resources):
    version: Annotated[int, Field(ge=1, le=CONFIG_VERSION)] = CONFIG_VERSION
    data: Locations
    val: Locations | None = None
    labels: Location | None = None  # A label map.
    val_labels: Location | None = None
    val_split: Annotated[float, Field(ge=0, lt=1)] = 0.1
    images: LocalPath | None = None
    val_images: LocalPath | None = None
    remap: Texts = ()
    cache_dir: LocalPath | None = None
    crowds_are_objects: bool = False  # CVAT marks every brush mask as a crowd.
    out: LocalPath | None = None

    model: str | None = None
    weights: Text | None = None
    freeze: Patterns = ()
    size: Size | None = None
    resize: Mode | None = None
    batch: Annotated[int, Field(ge=1, le=65_536)] = 4
    micro_batch: PositiveInt | None = None
    cuda_graphs: bool = False  # Whether the plan tries them.
    steps: PositiveInt | None = None
    epochs: PositiveInt | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0

    eval_share: Annotated[float, Field(gt=0, lt=1)] = 0.1
    eval_every: PositiveInt | Literal["epoch"] | None = None
    eval_pause: NonNegativeFloat | None = None  # Seconds from one's end to the next one's start.
    patience: PositiveInt | None = None
    metric: MetricName | None = None  # Decides the best checkpoint, and patience.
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

    @model_validator(mode="after")
    def _one_length(self) -> Config:
        if self.steps and self.epochs:
            raise ValueError("give --steps or --epochs, not both")
        return self
