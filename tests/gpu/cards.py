"""`card` is the first CUDA GPU, or with `--gpu=simulated` a stand-in that rehearses the tests."""

import gc
import math
import os
import warnings
from types import SimpleNamespace

import psutil
import pytest
import simulated_gpu
import torch

from benchmarks.tools import gpu_watch
from steadydet.core.sizes import GIB
from steadydet.memory.usage import process_bytes


class Card(gpu_watch.FirstGpu):
    cuda = torch.cuda

    @property
    def has_two(self):
        return torch.cuda.device_count() > 1 and torch.distributed.is_nccl_available()

    def count_waits(self, work):
        """How often the host waited for the device's whole queue in `work`."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                work()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(warning.message) for warning in caught)


class SimulatedCard:
    name, device, has_two = "A simulated GPU", "cpu", True
    precision = "fp32"  # Most CPUs emulate bfloat16, at over ten times the cost.

    def __init__(self, cuda):
        self.cuda = cuda

    def run(self, command, longest=math.inf):
        words = ["--device=cpu" if word == "--device=cuda" else word for word in command]
        if "steadydet" in words:
            at = words.index("steadydet")
            words[at - 1 : at + 1] = simulated_gpu.__file__, self.cuda.total, self.cuda.live
        return gpu_watch.watch(words, "simulated", RamAsVram(), longest)

    def free_bytes(self):
        return self.cuda.mem_get_info(0)[0]

    def count_waits(self, work):
        before = self.cuda.waits
        work()
        return self.cuda.waits - before


class RamAsVram:
    """Stands in for NVML."""

    def nvmlDeviceGetComputeRunningProcesses(self, handle):
        children = psutil.Process().children()
        return [
            SimpleNamespace(pid=child.pid, usedGpuMemory=process_bytes(child)) for child in children
        ]

    def nvmlDeviceGetMemoryInfo(self, handle):
        return SimpleNamespace(used=psutil.virtual_memory().used)

    def nvmlDeviceGetUtilizationRates(self, handle):
        return SimpleNamespace(gpu=psutil.cpu_percent())

    nvmlInit = nvmlShutdown = nvmlDeviceGetHandleByUUID = lambda *_: None


@pytest.fixture(scope="session")
def is_simulated(pytestconfig):
    mode = pytestconfig.getoption("--gpu")
    if mode != "simulated":
        reason = gpu_watch.why_no_gpu()
        if not reason and "PYTEST_XDIST_WORKER" in os.environ:
            reason = "These need the GPU to themselves: run `python bootstrap.py gpu`."
        if reason and mode == "required":
            pytest.exit(reason, pytest.ExitCode.USAGE_ERROR)
        if reason:
            pytest.skip(reason)
    return mode == "simulated"


@pytest.fixture
def card(is_simulated):
    if is_simulated:
        with simulated_gpu.simulated_gpu(4 * GIB, capability=(8, 6)) as cuda:
            yield SimulatedCard(cuda)
    else:
        gc.collect()
        torch.cuda.empty_cache()  # What earlier tests left is not this one's.
        yield Card()


@pytest.fixture(params=["fp32", "fp16", "bf16"])
def precision(card, request):
    major, minor = card.cuda.get_device_capability(0)
    if major < {"fp32": 0, "fp16": 7, "bf16": 8}[request.param]:
        pytest.skip(f"compute capability {major}.{minor} has no fast {request.param}")
    return request.param
