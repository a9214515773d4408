"""Whether a torch build can drive a GPU, and the command that installs one that can."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from steadydet.core.errors import pip_install
from steadydet.memory.gpus import Gpu

_INSTALL = "--force-reinstall {packages} --index-url https://download.pytorch.org/whl/{cuda}"
_OLDEST = (5, 0)
_OLDEST_IN_CUDA_13 = (7, 5)
_NEWEST_IN_CUDA_12_6 = (9, 0)


class TorchBuild(NamedTuple):
    version: str
    cuda: str | None
    architectures: Sequence[str]  # Such as "sm_75" and "compute_120".


def mismatch(build: TorchBuild, gpu: Gpu) -> str | None:
    """Say why the build cannot drive the GPU, and how to fix that. Returns None if it can."""
    capability = "{}.{}".format(*gpu.capability)
    if gpu.capability < _OLDEST:
        return f"No current torch build drives the {gpu.name} (compute capability {capability})."
    if build.cuda is None:
        cause = f"torch {build.version} is a CPU-only build, so it cannot use the {gpu.name}"
    elif not _has_kernels(build.architectures, gpu.capability):
        cause = (
            f"torch {build.version} (CUDA {build.cuda}) has no kernels for the {gpu.name} "
            f"(compute capability {capability})"
        )
    elif int(build.cuda.partition(".")[0]) > gpu.driver_cuda[0]:
        cause = (
            f"torch {build.version} needs CUDA {build.cuda}, and the NVIDIA driver runs up to "
            "{}.{}".format(*gpu.driver_cuda)
        )
    else:
        return None
    return f"{cause}. {_fix(gpu)}"


def _has_kernels(architectures: Sequence[str], capability: tuple[int, int]) -> bool:
    for name in architectures:
        if match := re.fullmatch(r"(sm|compute)_(\d+)(\d)[a-z]?", name):
            built_for = (int(match[2]), int(match[3]))
            # Machine code runs on later minor versions only; PTX is compiled for any later GPU.
            if built_for <= capability and (match[1] == "compute" or built_for[0] == capability[0]):
                return True
    return False


def _fix(gpu: Gpu) -> str:
    old_driver = gpu.driver_cuda[0] < 13 and gpu.capability <= _NEWEST_IN_CUDA_12_6
    if gpu.capability < _OLDEST_IN_CUDA_13 or old_driver:
        packages = '"torch==2.14.*" "torchvision==0.29.*"'
        command, needs = _INSTALL.format(packages=packages, cuda="cu126"), 12
    else:
        command, needs = _INSTALL.format(packages="torch torchvision", cuda="cu130"), 13
    first = "Update the NVIDIA driver, then run" if gpu.driver_cuda[0] < needs else "To fix it, run"
    return f"{first}: {pip_install(command)}"
