"""`Detector.features` and its backward pass as CUDA graphs, which need no compiler.

A replay launches hundreds of kernels in one call. It works on fixed tensors, so a graph serves
one input shape, and inputs and gradients are copied in.
"""

from itertools import compress
from operator import not_
from typing import Any

import torch
from torch import Tensor

from steadydet.engine.learner import add_gradients
from steadydet.models.detector import Detector, Features
from steadydet.runtime.devices import CudaDevice


class FeatureGraph:
    """A replacement for `Detector.features`, for one input shape.

    Graphs in one `pool` share memory, so a backward pass must finish before any is called again.
    """

    def __init__(self, model: Detector, device: CudaDevice, pixels: Tensor, pool: object) -> None:
        """`pixels` becomes the graph's input. Capturing overwrites the parameters' gradients."""
        self._parameters = [
            parameter for parameter in model.parameters() if parameter.requires_grad
        ]
        self._pixels = pixels

        def forward() -> Features:
            # Autocast caches its cast weights until this block ends, so each replay casts anew.
            with device.autocast():
                return model.features(pixels)

        def rehearsal() -> None:
            features = forward()
            self._backward(features, _blank_gradients(features))

        device.rehearse_capture(rehearsal)
        self._replay_forward, features = device.capture(forward, pool)
        self._is_learned = [feature.requires_grad for feature in features]
        self._upstream = _blank_gradients(features)
        if self._upstream:
            self._replay_backward, _ = device.capture(
                lambda: self._backward(features, self._upstream), pool
            )
        self._features = [feature.detach() for feature in features]

    def __call__(self, pixels: Tensor) -> Features:
        # Autograd calls `backward` only on the way to a parameter, so one is passed along.
        return _Replay.apply(self, pixels, self._parameters[0])

    def _backward(self, features: Features, upstream: list[Tensor]) -> None:
        if learned := [feature for feature in features if feature.requires_grad]:
            add_gradients(learned, upstream, self._parameters)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, graph: FeatureGraph, pixels: Tensor, parameter: Tensor) -> Features:
        context.graph = graph
        graph._pixels.copy_(pixels)
        graph._replay_forward()
        features = tuple(feature.detach() for feature in graph._features)
        context.mark_non_differentiable(*compress(features, map(not_, graph._is_learned)))
        return features

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, None, None]:
        """The graph adds to the parameters' gradients itself."""
        graph = context.graph
        torch._foreach_copy_(graph._upstream, list(compress(gradients, graph._is_learned)))
        graph._replay_backward()
        return None, None, None


def _blank_gradients(features: Features) -> list[Tensor]:
    return [torch.zeros_like(feature) for feature in features if feature.requires_grad]
