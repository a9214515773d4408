"""Train and evaluate detectors and instance segmenters inside a stated memory budget.

The names in `__all__`, here and in `steadydet.metrics`, are the public surface.
"""

import importlib
from typing import TYPE_CHECKING, Any

from steadydet.core.errors import DoesNotFitError, InputError, SteadydetError
from steadydet.core.version import __version__ as __version__

if TYPE_CHECKING:
    from steadydet.api.check import check
    from steadydet.api.compare import compare
    from steadydet.api.convert import convert
    from steadydet.api.demo import demo
    from steadydet.api.doctor import doctor
    from steadydet.api.evaluate import evaluate
    from steadydet.api.export import export
    from steadydet.api.load import Model, load
    from steadydet.api.monitor import monitor
    from steadydet.api.predict import predict
    from steadydet.api.score import score
    from steadydet.api.train import plan, train
    from steadydet.api.translate import translate
    from steadydet.api.write_report import write_report
    from steadydet.data.public_dataset import Dataset
    from steadydet.inference.detections import Detections

__all__ = [
    "Dataset",
    "Detections",
    "DoesNotFitError",
    "InputError",
    "Model",
    "SteadydetError",
    "check",
    "compare",
    "convert",
    "demo",
    "doctor",
    "evaluate",
    "export",
    "load",
    "monitor",
    "plan",
    "predict",
    "score",
    "train",
    "translate",
    "write_report",
]
_MODULES = {  # Any other public name is defined in `steadydet.api.<name>`.
    "Dataset": "data.public_dataset",
    "Detections": "inference.detections",
    "Model": "api.load",
    "plan": "api.train",
}


def __getattr__(name: str) -> Any:
    # Names are imported on first use, since loader workers import this package and must stay small.
    if name in __all__:
        module = _MODULES.get(name, f"api.{name}")
        return getattr(importlib.import_module(f"steadydet.{module}"), name)
    raise AttributeError(f"module 'steadydet' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
