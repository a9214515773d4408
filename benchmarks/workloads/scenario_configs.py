"""Each scenario's config: the real file if the real data is present, or else a minimal one."""

import re

from benchmarks import DATA

OFFICIAL = DATA / "tfod_configs" / "official"
RTDETR = DATA / "rtdetr_configs/rtdetr_pytorch/configs/rtdetr/rtdetr_r18vd_6x_coco.yml"

_RCNN = """
model {{ faster_rcnn {{
  num_classes: 1
  number_of_stages: {stages}
  feature_extractor {{ type: "faster_rcnn_{backbone}" }}
  image_resizer {{ keep_aspect_ratio_resizer {{ min_dimension: {short} max_dimension: {long} }} }}
  second_stage_box_predictor {{ mask_rcnn_box_predictor {{ predict_instance_masks: {masks} }} }}
  second_stage_post_processing {{
    score_converter: SOFTMAX
    batch_non_max_suppression {{ score_threshold: 0 max_total_detections: 300 }}
  }}
}} }}
"""
_RETINANET = """
model { ssd {
  num_classes: 1
  feature_extractor { type: "ssd_resnet50_v1_fpn_keras" }
  image_resizer { fixed_shape_resizer { width: 640 height: 640 } }
  anchor_generator { multiscale_anchor_generator { aspect_ratios: [0.5, 1, 2] } }
  box_predictor {
    weight_shared_convolutional_box_predictor { depth: 256 num_layers_before_predictor: 4 }
  }
  post_processing {
    score_converter: SIGMOID
    batch_non_max_suppression { score_threshold: 0 max_total_detections: 100 }
  }
} }
"""
_TRAINING = """
train_config {{
  batch_size: {batch}
  fine_tune_checkpoint: "start.ckpt"
  fine_tune_checkpoint_type: "{start}"
  data_augmentation_options {{ random_horizontal_flip {{}} }}
  optimizer {{
    use_moving_average: false
    momentum_optimizer {{ learning_rate {{ constant_learning_rate {{ learning_rate: 3e-4 }} }} }}
  }}
}}
"""
_READER = """
{split}_input_reader {{
  label_map_path: "/data/label_map.pbtxt"
  tf_record_input_reader {{ input_path: "/data/{split}.record" }}
  load_instance_masks: {masks}
  mask_type: PNG_MASKS
}}
"""
_MINIMAL_RTDETR = """
task: detection
model: RTDETR
criterion: SetCriterion
postprocessor: RTDETRPostProcessor
num_classes: 80
epoches: 72
clip_max_norm: 0.1
use_ema: True
ema: {type: ModelEMA, decay: 0.9999, warmups: 2000}
optimizer: {type: AdamW, lr: 0.0001, weight_decay: 0.0001}
RTDETR:
  backbone: PResNet
  encoder: HybridEncoder
  decoder: RTDETRTransformer
  multi_scale: [480, 512, 544, 576, 608, 640, 640, 640, 672, 704, 736, 768, 800]
PResNet: {depth: 18, variant: d, return_idx: [1, 2, 3], freeze_at: -1, freeze_norm: False}
HybridEncoder: {in_channels: [128, 256, 512], expansion: 0.5}
RTDETRTransformer: {feat_channels: [256, 256, 256], num_decoder_layers: 3}
train_dataloader:
  batch_size: 4
  dataset:
    type: CocoDetection
    img_folder: ./dataset/coco/train2017
    ann_file: ./dataset/coco/annotations/instances_train2017.json
    transforms:
      type: Compose
      ops:
        - {type: RandomPhotometricDistort, p: 0.5}
        - {type: RandomZoomOut}
        - {type: RandomIoUCrop, p: 0.8}
        - {type: RandomHorizontalFlip}
        - {type: Resize, size: [640, 640]}
val_dataloader:
  dataset:
    type: CocoDetection
    img_folder: ./dataset/coco/val2017
    ann_file: ./dataset/coco/annotations/instances_val2017.json
    transforms: {type: Compose, ops: [{type: Resize, size: [640, 640]}]}
"""


def minimal_rcnn(backbone, short, long, *, masks):
    model = _RCNN.format(
        backbone=backbone, short=short, long=long, stages=2 + masks, masks=str(masks).lower()
    )
    return model + _TRAINING.format(batch=1, start="detection") + _readers(masks)


def minimal_retinanet():
    return _RETINANET + _TRAINING.format(batch=64, start="classification") + _readers(False)


def pipeline(folder, real, minimal, records, **numbers):
    """Write the config as a user would edit it: with `numbers`, and two `records` under /data."""
    text = real.read_text() if real.exists() else minimal
    for key, value in numbers.items():
        text = re.sub(rf"\b{key}: *\d+", f"{key}: {value}", text)
    names = iter(records)
    text = re.sub(r'input_path: *"[^"]*"', lambda _: f'input_path: "/data/{next(names)}"', text)
    text = re.sub(r'label_map_path: *"[^"]*"', 'label_map_path: "/data/label_map.pbtxt"', text)
    (folder / "pipeline.config").write_text(text)
    _print_config_used(real)
    return folder / "pipeline.config"


def rtdetr(folder):
    _print_config_used(RTDETR)
    if RTDETR.exists():
        return RTDETR
    (folder / "rtdetr.yml").write_text(_MINIMAL_RTDETR)
    return folder / "rtdetr.yml"


def _readers(masks):
    return "".join(_READER.format(split=s, masks=str(masks).lower()) for s in ("train", "eval"))


def _print_config_used(real):
    stand_in = "" if real.exists() else "a minimal one, in place of the absent "
    print(f"config: {stand_in}{real.name}", flush=True)
