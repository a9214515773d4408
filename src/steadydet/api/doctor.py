"""`steadydet.doctor`: what this machine has, and whether the installed torch can use it."""

import platform
from typing import Any

from steadydet.core.cores import usable_cores
from steadydet.core.reporter import SILENT
from steadydet.core.version import __version__
from steadydet.memory.budget import ram_budget
from steadydet.memory.gpus import find_gpus
from steadydet.memory.machine import ram_limits


def doctor() -> dict[str, Any]:
    """Describe RAM and its limits, GPUs and their users, and whether torch can use the GPUs."""
    import torch

    from steadydet.runtime.doctor import gpu_problems, installed_build

    gpus, build = find_gpus(), installed_build()
    problems = gpu_problems(gpus)
    return {
        "steadydet": __version__,
        "python": platform.python_version(),
        "system": platform.platform(),
        "cores": usable_cores(),
        "torch": {"version": build.version, "cuda": build.cuda},
        "ram_limits": [
            {"name": limit.name, "total_bytes": limit.total, "free_bytes": limit.free}
            for limit in ram_limits()
        ],
        "default_ram_bytes": ram_budget(None, SILENT).bytes,
        "gpus": [
            {
                "index": gpu.number,
                "name": gpu.name,
                "total_bytes": gpu.total,
                "free_bytes": gpu.free,
                "usable": gpu.uuid not in problems,
                "users": [user._asdict() for user in gpu.other_users()],
            }
            for gpu in gpus
        ],
        "mps": torch.backends.mps.is_available(),
        "problems": list(dict.fromkeys(problems.values())),
    }
