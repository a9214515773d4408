"""Any timm network with features at strides 4 to 32, under a feature pyramid."""

import contextlib
from collections import OrderedDict
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torchvision.ops import FeaturePyramidNetwork
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool

from steadydet.core.errors import InputError, first_line
from steadydet.models.norms import norm_layer, replace_batch_norms
from steadydet.models.recompute import recomputed
from steadydet.models.spec import ModelName, ModelSpec, unknown_model

STRIDES = (4, 8, 16, 32)


def timm_settings(name: ModelName) -> Any:
    """timm's record of the backbone's default weights and preprocessing."""
    try:
        if timm.is_model(name.backbone):
            return timm.get_pretrained_cfg(name.backbone) or timm.models.PretrainedCfg()
    except (RuntimeError, AssertionError):  # An unknown tag or source.
        pass
    raise unknown_model(name.text)


class PyramidBackbone(nn.Module):
    def __init__(self, spec: ModelSpec, weights: Path | None) -> None:
        super().__init__()
        self.body = _create_body(spec.parsed_name, weights)
        self._frugal = False
        reductions = self.body.feature_info.reduction()
        if not set(STRIDES) <= set(reductions):
            raise _no_pyramid(spec.parsed_name, f"its strides are {reductions}")
        last_of_stride = {stride: level for level, stride in enumerate(reductions)}
        self._levels = [last_of_stride[stride] for stride in STRIDES]
        self._channels_last = "NHWC" in str(getattr(self.body, "output_fmt", ""))
        replace_batch_norms(self.body, spec.backbone_norm, spec.norm_eps)
        self.fpn = FeaturePyramidNetwork(
            [self.body.feature_info.channels()[level] for level in self._levels],
            spec.channels,
            extra_blocks=LastLevelMaxPool(),
            norm_layer=norm_layer(spec.head_norm, spec.norm_eps),
        )
        try:
            self._freeze(stem=spec.freeze_stem)
        except (RuntimeError, AssertionError) as error:
            raise _no_pyramid(spec.parsed_name, first_line(error)) from error

    def forward(self, images: Tensor) -> list[Tensor]:
        """Maps at strides 4, 8, 16, 32 and 64."""
        levels = OrderedDict((str(n), level) for n, level in enumerate(self._features(images)))
        return list(recomputed(self.fpn, levels, when=self._frugal).values())

    def set_frugal(self, frugal: bool) -> None:
        self._frugal = frugal
        with contextlib.suppress(AttributeError, AssertionError):  # Not every network can.
            self.body.set_grad_checkpointing(frugal)

    def _features(self, images: Tensor) -> list[Tensor]:
        features = self.body(images)
        chosen = [features[level] for level in self._levels]
        return [level.permute(0, 3, 1, 2) for level in chosen] if self._channels_last else chosen

    def _freeze(self, *, stem: bool) -> None:
        """Freeze what no feature uses, and with `stem` all that the finest one does."""
        with torch.enable_grad():
            features = self._features(torch.zeros(1, 3, 64, 96))
        trainable = _leaves(features) - (_leaves(features[:1]) if stem else set())
        for parameter in self.body.parameters():
            parameter.requires_grad_(id(parameter) in trainable)


def _create_body(name: ModelName, weights: Path | None) -> Any:
    options: dict[str, Any] = {"features_only": True}
    if timm_settings(name).fixed_input_size:
        options["strict_img_size"] = False
    if weights:
        options |= {"pretrained": True, "pretrained_cfg_overlay": {"file": str(weights)}}
    try:
        return timm.create_model(name.backbone, **options).eval()
    except (RuntimeError, TypeError, KeyError, AssertionError) as error:
        if weights and "state_dict" in str(error):
            raise InputError(
                f"{weights} does not hold {name.backbone} weights. "
                "Name the matching --model, or other --weights."
            ) from error
        raise _no_pyramid(name, first_line(error)) from error


def _leaves(tensors: list[Tensor]) -> set[int]:
    """The ids of the parameters that these tensors were computed from."""
    pending: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


def _no_pyramid(name: ModelName, cause: str) -> InputError:
    return InputError(
        f"{name.text}: timm's {name.backbone} does not give features at strides 4, 8, 16 and 32 "
        f"for any image size ({cause}). Choose another backbone, such as r50 or convnext_tiny."
    )
