"""A small GPU for machines without one: it counts live tensor bytes, and raises at its cap.

It stands in for `torch.cuda` under the real `CudaDevice`, so that all the logic around the
kernels runs: budgets, the allocator cap, the plan, and recovery. Tensors deny being on a CPU, so
the models take the branches that a GPU does.

As a script it is the steadydet command on such a GPU, after two numbers: the GPU's bytes, and
those that other programs hold.
"""

import sys
import weakref
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from simulated_streams import Capture, Graph, Stream, would_wait
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from steadydet.cli.main import run
from steadydet.core.sizes import MIB
from steadydet.inference import predictor
from steadydet.runtime import workplace
from steadydet.runtime.devices import CudaDevice

CONTEXT = 100 * MIB


class SimulatedCuda(TorchDispatchMode):
    Stream, CUDAGraph, graph, stream, graph_pool_handle = (
        Stream,
        Graph,
        Capture,
        nullcontext,
        object,
    )

    def __init__(self, total, *, others=0, capability=(6, 1)):
        super().__init__()
        self.total, self.others, self.capability = total, others, capability
        self.fraction = self.lowest_fraction = 1.0
        self.live = self.peak = self.highest = self.refusals = self.pinned_buffers = 0
        self.waits = 0
        self._working_stream = Stream()
        self.always_granted = 0
        self._storages = {}

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten.baddbmm.default and args[0].dtype == torch.float16:
            result = operation(
                *(tensor.float() for tensor in args), **kwargs or {}
            ).half()  # Far faster.
        else:
            result = operation(*args, **(kwargs or {}))
        self.waits += would_wait(operation, args)
        if not operation.is_view:
            for tensor in tree_leaves(result):
                if isinstance(tensor, torch.Tensor) and tensor.device.type == "cpu":
                    self._count(tensor.untyped_storage())
        return result

    def _count(self, storage):
        key, size = storage.data_ptr(), storage.nbytes()
        if key in self._storages or not size:
            return
        cap = min(self.fraction * self.total, self.total - self.others - CONTEXT)
        if self.live + size > max(cap, self.always_granted):
            self.refusals += 1
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        self._storages[key] = size
        weakref.finalize(storage, self._free, key)
        self.live += size
        self.peak, self.highest = max(self.peak, self.live), max(self.highest, self.live)

    def _free(self, key):
        self.live -= self._storages.pop(key)

    def mem_get_info(self, index):
        return self.total - self.others - CONTEXT - self.live, self.total

    def get_device_properties(self, index):
        return SimpleNamespace(uuid="simulated", name="Simulated GPU")

    def get_device_capability(self, index):
        return self.capability

    def set_per_process_memory_fraction(self, fraction, index):
        self.fraction, self.lowest_fraction = fraction, min(fraction, self.lowest_fraction)

    def memory_reserved(self, index):
        return self.live

    def max_memory_reserved(self, index):
        return self.peak

    def reset_peak_memory_stats(self, index):
        self.peak = self.live

    def current_stream(self, index):
        return self._working_stream

    def device(self, index):
        return nullcontext()

    def get_per_process_memory_fraction(self, index):
        return self.fraction

    def synchronize(self, index):
        self.waits += 1

    def empty_cache(self):
        pass


class SimulatedDevice(CudaDevice):
    def __init__(self, resources, ranks, reporter, cuda):
        super().__init__(0, resources, ranks, reporter, cuda)
        self.torch = torch.device("cpu")

    def host_buffer(self, length):
        self._cuda.pinned_buffers += self.pins_memory
        return torch.empty(length, dtype=torch.uint8)


def take_gpu_branches(patch):
    patch.setattr(torch.Tensor, "is_cpu", False, raising=False)


@contextmanager
def simulated_gpu(total, **options):
    cuda = SimulatedCuda(total, **options)

    def counted(copy_to_host):
        def copy(tensor):
            cuda.waits += 1
            return copy_to_host(tensor)

        return copy

    with pytest.MonkeyPatch.context() as patch, cuda:
        take_gpu_branches(patch)
        for module in (workplace, predictor):
            patch.setattr(module, "open_device", lambda *given: SimulatedDevice(*given, cuda))
        patch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
        for name in ("cpu", "tolist"):  # These are no operations on a CPU.
            patch.setattr(torch.Tensor, name, counted(getattr(torch.Tensor, name)))
        yield cuda


if __name__ == "__main__":
    with simulated_gpu(int(sys.argv[1]), others=int(sys.argv[2])) as gpu:
        gpu.always_granted = 12 * MIB  # A model is built on the host, which looks the same here.
        sys.exit(run(sys.argv[3:]))
