"""Streaming COCO and VOC scoring, for people who keep their own loop. Imports no torch.

The names in `__all__` are public. Every module below this one is internal.
"""

from steadydet.metrics.coco_evaluator import CocoEvaluator
from steadydet.metrics.metric import Metric

__all__ = ["CocoEvaluator", "Metric"]
