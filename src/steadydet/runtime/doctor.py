"""What this machine has, and whether the installed torch can use it."""

import os
import platform
from typing import Any

import torch

from steadydet import __version__
from steadydet.core.cores import usable_cores
from steadydet.memory.budget import ram_budget
from steadydet.memory.gpus import Gpu, find_gpus
from steadydet.memory.machine import ram_limits
from steadydet.memory.torch_build import TorchBuild, mismatch


def installed_build() -> TorchBuild:
    # torch.cuda.get_arch_list is empty exactly when the GPU cannot be used.
    flags = getattr(torch._C, "_cuda_getArchFlags", lambda: None)()
    return TorchBuild(torch.__version__, torch.version.cuda, (flags or "").split())


def gpu_problems(gpus: list[Gpu]) -> dict[str, str]:
    """By UUID, for the GPUs that the installed torch cannot drive."""
    build = installed_build()
    problems = {gpu.uuid: mismatch(build, gpu) or _start_problem(gpu) for gpu in gpus}
    return {uuid: problem for uuid, problem in problems.items() if problem}


def cuda_obstacle(index: int) -> str | None:
    """None if the GPU can be used, "" if there is none, and otherwise the problem."""
    problems = gpu_problems(find_gpus())
    if torch.cuda.is_available() and index < torch.cuda.device_count():
        return problems.get(str(torch.cuda.get_device_properties(index).uuid))
    return next(iter(problems.values()), "")


def _start_problem(gpu: Gpu) -> str | None:
    if torch.cuda.is_available():
        return None
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    fix = "Check that the driver works, and that a container was started with --gpus all."
    if visible is not None:
        fix = f"CUDA_VISIBLE_DEVICES is {visible!r}; unset it to use the GPU."
    return f"The driver sees the {gpu.name}, but torch cannot start CUDA. {fix}"


def examine() -> dict[str, Any]:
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
        "default_ram_bytes": ram_budget(None, print).bytes,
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
