"""Train and evaluate detectors and instance segmenters inside a stated memory budget.

The names in `__all__`, here and in `steadydet.metrics`, are the public surface.
"""

import importlib
from typing import TYPE_CHECKING, Any

from steadydet.core.errors import DoesNotFitError, InputError, SteadydetError

if TYPE_CHECKING:
    from steadydet.data.public_dataset import Dataset
    from steadydet.run.api import compare, demo, doctor, evaluate, plan, score, train, translate
    from steadydet.run.check import check
    from steadydet.run.convert import convert
    from steadydet.run.detections import Detections
    from steadydet.run.export import export
    from steadydet.run.loaded_model import Model, load
    from steadydet.run.monitor import monitor
    from steadydet.run.predict import predict
    from steadydet.run.reporting import write_report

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
_HOMES = {  # The others are in run.api.
    "Dataset": "data.public_dataset",
    "check": "run.check",
    "convert": "run.convert",
    "Detections": "run.detections",
    "Model": "run.loaded_model",
    "load": "run.loaded_model",
    "predict": "run.predict",
    "export": "run.export",
    "write_report": "run.reporting",
    "monitor": "run.monitor",
}


def __getattr__(name: str) -> Any:
    # Loader workers import this package too, and must stay small.
    if name in __all__:
        return getattr(importlib.import_module(f"steadydet.{_HOMES.get(name, 'run.api')}"), name)
    raise AttributeError(f"module 'steadydet' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
