"""Whether the installed torch can use this machine's GPUs."""

import os

import torch

from steadydet.memory.gpus import Gpu, find_gpus
from steadydet.memory.torch_build import TorchBuild, mismatch


def installed_build() -> TorchBuild:
    # The public torch.cuda.get_arch_list is empty when the GPU is unusable, just when it is needed.
    flags = getattr(torch._C, "_cuda_getArchFlags", lambda: None)()
    return TorchBuild(torch.__version__, torch.version.cuda, (flags or "").split())


def gpu_problems(gpus: list[Gpu]) -> dict[str, str]:
    """Why the installed torch cannot drive a GPU, by UUID. Usable GPUs are left out."""
    build = installed_build()
    problems = {gpu.uuid: mismatch(build, gpu) or _start_problem(gpu) for gpu in gpus}
    return {uuid: problem for uuid, problem in problems.items() if problem}


def cuda_obstacle(index: int) -> str | None:
    """None if this GPU can be used, "" if there is no such GPU, and otherwise the problem."""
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
