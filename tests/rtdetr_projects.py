"""A small project in RT-DETR's layout, and checkpoints under its names."""

import re
import shutil

import torch

BASE = """
task: detection
num_classes: 4
remap_mscoco_category: False
model: RTDETR
criterion: RTDETRCriterionv2
RTDETR: {backbone: PResNet, encoder: HybridEncoder, decoder: RTDETRTransformerv2}
PResNet: {depth: 50, variant: d, freeze_at: -1, freeze_norm: False, pretrained: False}
HybridEncoder: {hidden_dim: 16, dim_feedforward: 32, expansion: 0.5}
RTDETRTransformerv2: {hidden_dim: 32, dim_feedforward: 32, num_layers: 2, num_queries: 20}
RTDETRCriterionv2:
  weight_dict: {loss_vfl: 1, loss_bbox: 5, loss_giou: 2}
  losses: [vfl, boxes]
  alpha: 0.75
epoches: 72
optimizer:
  type: AdamW
  lr: 1e-4
  params:
    - {params: backbone, lr: 0.00001}
lr_scheduler: {type: MultiStepLR, milestones: [1], gamma: 0.5}
lr_warmup_scheduler: {type: LinearWarmup, warmup_duration: 2}
train_dataloader:
  total_batch_size: 7
  dataset:
    type: CocoDetection
    img_folder: ./dataset/train/
    ann_file: ./dataset/train/_annotations.coco.json
    transforms: {type: Compose, ops: [{type: RandomZoomOut}, {type: Resize, size: [64, 64]}]}
val_dataloader:
  dataset:
    type: CocoDetection
    img_folder: ./dataset/valid/
    ann_file: ./dataset/valid/_annotations.coco.json
    transforms: {type: Compose, ops: [{type: Resize, size: [64, 64]}]}
"""


def project(folder, shapes, extra_lines=""):
    shutil.copytree(shapes, folder / "dataset")
    (folder / "configs" / "include").mkdir(parents=True)
    (folder / "configs" / "include" / "base.yml").write_text(BASE)
    text = "__include__: ['./include/base.yml']\noutput_dir: ./output\nPResNet: {depth: 18}\n"
    (folder / "configs" / "mine.yml").write_text(text + extra_lines)
    return folder / "configs" / "mine.yml"


def upstream_state(model):
    """Written from the published layout, not with the code under test."""
    blocks, parts = "backbone.res_layers.", ("conv", "norm")
    edits = [
        (r"^model\.backbone\.model\.", ""),
        (r"^embedder\.embedder\.(\d)", lambda m: f"backbone.conv1.conv1_{int(m[1]) + 1}"),
        (r"^encoder\.stages\.(\d)\.layers", rf"{blocks}\1.blocks"),
        (r"\.layer\.(\d)", lambda m: f".branch2{'abc'[int(m[1])]}"),
        (r"shortcut\.1", "short.conv"), ("shortcut", "short"),
        ("convolution", "conv"), ("normalization", "norm"),
        (r"^model\.(\w+)_input_proj\.(\d)\.(\d)",
         lambda m: f"{m[1]}.input_proj.{m[2]}.{parts[int(m[3])]}"),
        (r"(aifi.*)final_layer_norm", r"\1norm2"), (r"^model\.encoder\.aifi", "encoder.encoder"),
        (r"^model\.encoder", "encoder"), (r"^model\.decoder\.layers", "decoder.decoder.layers"),
        (r"^model\.decoder\.class_embed", "decoder.dec_score_head"),
        (r"^model\.decoder\.bbox_embed", "decoder.dec_bbox_head"),
        (r"^model\.(decoder\.)?", "decoder."), (r"enc_output\.0", "enc_output.proj"),
        (r"enc_output\.1", "enc_output.norm"), ("self_attn_layer_norm", "norm1"),
        ("encoder_attn_layer_norm", "norm2"), ("final_layer_norm", "norm3"),
        ("encoder_attn", "cross_attn"), (r"mlp\.fc", "linear"), (r"\.o_proj", ".out_proj"),
        ("n_points_scale", "num_points_scale"),
    ]  # fmt: skip
    state = {}
    for key, tensor in model.state_dict().items():
        for pattern, replacement in edits:
            key = re.sub(pattern, replacement, key)
        state[key] = tensor
    for key in [key for key in state if ".q_proj." in key]:
        parts = [state.pop(key.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
        state[key.replace("q_proj.", "in_proj_")] = torch.cat(parts)
    return state | {"decoder.anchors": torch.zeros(1, 84, 4)}
