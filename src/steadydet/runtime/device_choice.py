"""Turn --device into an open device, or explain why that device cannot be used."""

import os
import re

import torch

from steadydet.config.schema import Resources
from steadydet.core.errors import InputError, plural
from steadydet.core.reporter import Reporter
from steadydet.runtime.devices import CudaDevice, Device, MpsDevice, prefer_small_mps_heaps
from steadydet.runtime.doctor import cuda_obstacle
from steadydet.runtime.ranks import Ranks


def open_device(resources: Resources, ranks: Ranks, reporter: Reporter) -> Device:
    name = resources.device.strip().lower()
    if not (match := re.fullmatch(r"auto|cpu|mps|cuda|(?:cuda:)?(\d{1,3})", name)):
        raise InputError(f"--device {resources.device}: choose auto, cpu, cuda, cuda:N or mps.")
    if name not in ("cpu", "mps"):
        index = _gpu_index(match[1], ranks)
        obstacle = cuda_obstacle(index)
        if obstacle is None:
            return CudaDevice(index, resources, ranks, reporter)
        if name != "auto":
            cause = obstacle or f"torch finds no CUDA GPU number {index}. Use --device cpu."
            raise InputError(f"--device {name}: {cause} `steadydet doctor` says more.")
        if obstacle:
            reporter.note(f"Warning: running on the CPU. {obstacle}")
    if name == "mps":
        ranks.refuse_several("--device mps")
    if name != "cpu" and ranks.size == 1 and torch.backends.mps.is_available():
        prefer_small_mps_heaps(resources.vram)
        if _mps_works():
            return MpsDevice(resources, reporter)
        reporter.note(
            "Warning: MPS is present but cannot allocate memory, as in a virtual machine."
        )
    if name == "mps":
        raise InputError("--device mps: torch finds no usable Apple GPU. Use --device cpu.")
    if resources.vram:
        reporter.note("--vram has no effect on the CPU.")
    return Device("cpu", resources.precision)


def _gpu_index(named: str | None, ranks: Ranks) -> int:
    # Slurm and some scripts show each rank only its own GPU.
    has_own_gpu = "LOCAL_WORLD_SIZE" not in os.environ and re.fullmatch(
        r"[^,]+", os.environ.get("CUDA_VISIBLE_DEVICES", "")
    )
    if ranks.local_size == 1 or has_own_gpu:
        return int(named or 0)
    if named:
        raise InputError(
            f"--device {named} names one GPU for {ranks.local_size} ranks. Use --device cuda, and "
            "choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    if 0 < (gpus := torch.cuda.device_count()) < ranks.local_size:
        raise InputError(
            f"This machine has {plural(gpus, 'GPU')} for {ranks.local_size} ranks. Give torchrun "
            f"--nproc-per-node {gpus}, or use --device cpu."
        )
    return ranks.local_rank


def _mps_works() -> bool:
    try:
        torch.ones(1, device="mps")
    except RuntimeError:
        return False
    return True
