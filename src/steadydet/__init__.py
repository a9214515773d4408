"""Train and evaluate detectors and instance segmenters inside a stated memory budget.

The names in `__all__`, here and in `steadydet.metrics`, are the public surface.
"""

import importlib
from typing import TYPE_CHECKING, Any

from steadydet.core.errors import DoesNotFitError, InputError, SteadydetError

if TYPE_CHECKING:
    from steadydet.api.check import check
    from steadydet.api.convert import convert
    from steadydet.api.export import export
    from steadydet.api.load import Model, load
    from steadydet.api.monitor import monitor
    from steadydet.api.predict import predict
    from steadydet.api.verbs import compare, demo, doctor, evaluate, plan, score, train, translate
    from steadydet.api.write_report import write_report
    from steadydet.data.public_dataset import Dataset
    from steadydet.inference.detections import Detections

__version__ = "0.1.0"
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
_HOMES = {  # The others are in api.verbs.
    "Dataset": "data.public_dataset",
    "check": "api.check",
    "convert": "api.convert",
    "Detections": "inference.detections",
    "Model": "api.load",
    "load": "api.load",
    "predict": "api.predict",
    "export": "api.export",
    "write_report": "api.write_report",
    "monitor": "api.monitor",
}


def __getattr__(name: str) -> Any:
    # Loader workers import this package too, and must stay small.
    if name in __all__:
        return getattr(importlib.import_module(f"steadydet.{_HOMES.get(name, 'api.verbs')}"), name)
    raise AttributeError(f"module 'steadydet' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
