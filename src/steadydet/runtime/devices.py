"""The CPU, CUDA and MPS behind one interface: precision, copies, and the device's memory."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import psutil
import torch
from torch import Tensor

from steadydet.config.schema import Resources
from steadydet.core.errors import DoesNotFitError
from steadydet.core.host_settings import Borrowed, set_for_good
from steadydet.core.reporter import Reporter
from steadydet.core.sizes import GIB, MIB, format_bytes
from steadydet.memory.allocator import release_free_memory
from steadydet.memory.gpu_budget import commit_advice, gpu_budget
from steadydet.memory.gpus import Gpu, find_gpus
from steadydet.memory.machine import tightest_limit
from steadydet.models.detector import Detector, Features
from steadydet.runtime.out_of_memory import PINNED, Exhausted, Result, attempt, exhausted_memory
from steadydet.runtime.ranks import Ranks
from steadydet.runtime.torch_versions import empty_pinned_cache, end_failed_capture

# Captured replacements for `Detector.features`, by a micro-batch's (images, height, width).
Graphs = dict[tuple[int, ...], Callable[[Tensor], Features]]
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_LAZY_CONTEXT_BYTES = 256 * MIB  # cuDNN and cuBLAS load their kernels at first use.
_NCCL_BYTES = 384 * MIB  # NCCL's buffers lie outside torch's allocator.
_TYPICAL_CONTEXT_BYTES = 500 * MIB
_NO_TENSOR_CORES = r"GTX 16|\bT\d{3,4}\b|\bMX\d"  # Turing cards on which fp16 often gives NaN.
_DEFAULT_VRAM_SHARE_ON_MPS = 0.7
_LARGEST_MPS_HEAP = GIB
# torch cannot report its cap on MPS memory. It starts from this variable, or from 1.7.
_MPS_CAP = Borrowed(
    lambda: float(os.environ.get("PYTORCH_MPS_HIGH_WATERMARK_RATIO") or 1.7),
    lambda fraction: torch.mps.set_per_process_memory_fraction(fraction),
)


class Device:
    """The CPU, and the base class of the GPUs. Its tensors live in RAM, so it has no GPU budget."""

    vram_budget = 0
    context_bytes = 0
    pins_memory = False
    uses_ram = True  # Whether a smaller micro-batch frees RAM.
    works_apart = False  # Whether the host can go on while the device computes and copies.

    def __init__(self, name: str, precision: str) -> None:
        self.name, self.torch = name, torch.device(name)
        self.precision = self.best_precision() if precision == "auto" else precision
        self.graphs: Graphs = {}

    def best_precision(self) -> str:
        # Without these instructions bfloat16 is emulated, at over ten times the cost.
        features = torch.cpu.get_capabilities()
        return "bf16" if features.get("avx512_bf16") or features.get("amx_bf16") else "fp32"

    def autocast(self) -> AbstractContextManager[Any]:
        mixed = self.precision != "fp32"
        return torch.autocast(self.torch.type, _DTYPES[self.precision] if mixed else None, mixed)

    def hold(self, model: Detector) -> Detector:
        """Move the model to this device, in the memory layout that is fastest there."""
        for layer in model.modules() if (self.name, self.precision) == ("cpu", "bf16") else ():
            if isinstance(layer, torch.nn.Conv2d) and layer.stride[1] == 2 and layer.padding[1]:
                layer.register_forward_pre_hook(_widen_single_column)
        model.channels_first = not self._prefers_channels_last(model)
        layout = torch.contiguous_format if model.channels_first else torch.channels_last
        return model.to(self.torch, memory_format=layout)  # type: ignore[call-overload]

    def host_buffer(self, length: int) -> Tensor:
        """An empty buffer of bytes, to fill and then `send`."""
        try:
            return torch.empty(length, dtype=torch.uint8, device="cpu", pin_memory=self.pins_memory)
        except RuntimeError as error:
            # CUDA reports a lack of pinned memory as a full GPU, which misleads people.
            if self.pins_memory and exhausted_memory(error):
                raise Exhausted(PINNED) from error
            raise

    def send(self, buffer: Tensor) -> Tensor:
        return buffer.to(self.torch)

    def synchronize(self) -> None:
        """Wait for queued work, so that it can be timed."""

    def take_peak_vram(self) -> int:
        """The peak of GPU memory since the last call, including the CUDA context."""
        return 0

    def release(self) -> None:
        """Return all cached and freed memory to the system."""
        release_free_memory()

    def other_users(self) -> str:
        """Sentences to append to a message, on what else takes this device's memory."""
        return ""

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the device to its budget during this block."""
        yield

    def _prefers_channels_last(self, model: Detector) -> bool:
        """Images arrive channels last, so weights in another layout are reordered at each use."""
        return True


class CudaDevice(Device):
    """`cuda` is `torch.cuda`; the tests pass a small simulated GPU in its place."""

    pins_memory = True
    uses_ram = False
    works_apart = True
    _commit_sets_budget = False

    def __init__(
        self,
        index: int,
        resources: Resources,
        ranks: Ranks,
        reporter: Reporter,
        cuda: Any = torch.cuda,
    ) -> None:
        self._cuda, self._index = cuda, index
        super().__init__(f"cuda:{index}", resources.precision)
        self._uuid = str(cuda.get_device_properties(index).uuid)
        try:
            free, total = attempt(lambda: cuda.mem_get_info(index))  # This starts CUDA.
        except Exhausted:
            raise DoesNotFitError(
                f"Not enough GPU memory: GPU {index} has no room even to start CUDA."
                f"{self.other_users()} Free some, or use --device cpu."
            ) from None
        reserved, self._total = cuda.memory_reserved(index), total
        context = self._measured_context() or min(total - free - reserved, _TYPICAL_CONTEXT_BYTES)
        gpu = self._driver_view()
        self.vram_budget, note, self._commit_sets_budget = gpu_budget(
            resources.vram,
            index,
            held=reserved + context,
            free=free,
            device_free=gpu.free if gpu else None,
            ranks=ranks.local_size,
        )
        if note:
            reporter.note(note + self.other_users())
        self.context_bytes = context + _LAZY_CONTEXT_BYTES + _NCCL_BYTES * (ranks.size > 1)
        self._copy_stream, self._capture_stream = _side_streams(cuda.Stream, index)

    def best_precision(self) -> str:
        major, _ = self._cuda.get_device_capability(self._index)
        if re.search(_NO_TENSOR_CORES, self._cuda.get_device_properties(self._index).name):
            return "fp32"
        return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"

    def send(self, buffer: Tensor) -> Tensor:
        """Copy on a separate stream, so that the copy overlaps the queued work."""
        with self._cuda.stream(self._copy_stream):
            # torch keeps a pinned buffer out of reuse until its copy is done.
            sent = buffer.to(self.torch, non_blocking=self.pins_memory)
        working_stream = self._cuda.current_stream(self._index)
        working_stream.wait_stream(self._copy_stream)
        sent.record_stream(working_stream)  # Otherwise a later copy could overwrite it.
        return sent

    def graph_pool(self) -> object:
        """Graphs that never run at the same time may share their memory."""
        return self._cuda.graph_pool_handle()

    def capture(
        self, work: Callable[[], Result], pool: object
    ) -> tuple[Callable[[], None], Result]:
        """Capture `work` as a graph. Returns the replay, and the result that a replay fills."""
        graph = self._cuda.CUDAGraph()
        try:
            # A failed capture leaves its context unclosed, so the outer one restores the stream.
            with (
                self._cuda.stream(self._capture_stream),
                self._cuda.graph(graph, pool=pool, stream=self._capture_stream),
            ):
                result = work()
        except RuntimeError:
            end_failed_capture(self._index, pool)
            raise
        return graph.replay, result

    def rehearse_capture(self, work: Callable[[], object]) -> None:
        """Warm up the capture stream, since a library's first call on it cannot be captured."""
        self.synchronize()
        with self._cuda.stream(self._capture_stream):
            work()
        self.synchronize()

    def synchronize(self) -> None:
        self._cuda.synchronize(self._index)

    def take_peak_vram(self) -> int:
        peak = self._cuda.max_memory_reserved(self._index)
        self._cuda.reset_peak_memory_stats(self._index)
        return peak + self.context_bytes

    def release(self) -> None:
        super().release()
        self._cuda.empty_cache()
        if self.torch.type == "cuda":
            empty_pinned_cache()
        if (context := self._measured_context()) > self.context_bytes:  # More kernels have loaded.
            self._cap_allocator(context)

    def other_users(self) -> str:
        gpu = self._driver_view()
        users = [
            f"{user.name} (pid {user.pid}{f', {format_bytes(user.bytes)}' if user.bytes else ''})"
            for user in (gpu.other_users() if gpu else ())
        ]
        listed = f" Also on this GPU: {', '.join(users[:5])}." if users else ""
        return listed + commit_advice(self._commit_sets_budget)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        with self._cuda.device(self._index), _cuda_cap(self._cuda, self._index):
            self._cap_allocator(self.context_bytes)
            try:
                yield
            finally:
                self.graphs.clear()

    def _prefers_channels_last(self, model: Detector) -> bool:
        """Only tensor cores gain from channels last.

        CUDA's GroupNorm lacks that layout, so a GroupNorm backbone would be reordered twice a
        layer.
        """
        major, _ = self._cuda.get_device_capability(self._index)
        uses_tensor_cores = major >= (8 if self.precision == "fp32" else 7)
        return uses_tensor_cores and model.spec.backbone_norm != "group"

    def _measured_context(self) -> int:
        """This process's GPU memory outside torch's allocator, or 0 if the driver does not say."""
        gpu = self._driver_view()
        held = gpu and gpu.this_process_bytes()
        return held - self._cuda.memory_reserved(self._index) if held else 0

    def _driver_view(self) -> Gpu | None:
        return next((gpu for gpu in find_gpus() if gpu.uuid == self._uuid), None)

    def _cap_allocator(self, context_bytes: int) -> None:
        """Limit torch's allocator to what the context leaves of the budget."""
        self.context_bytes = context_bytes
        cap = max(self.vram_budget - context_bytes, 0)
        self._cuda.set_per_process_memory_fraction(cap / self._total, self._index)


class MpsDevice(Device):
    """An Apple GPU. Its memory is the machine's RAM, so its budget must fit in the free RAM."""

    def __init__(self, resources: Resources, reporter: Reporter) -> None:
        super().__init__("mps", resources.precision)
        recommended = torch.mps.recommended_max_memory()
        reachable = min(recommended, tightest_limit().free)
        self.vram_budget = int(reachable * _DEFAULT_VRAM_SHARE_ON_MPS)
        if resources.vram and resources.vram > reachable:
            reporter.note(
                f"--vram is more than is free, so the budget is {format_bytes(self.vram_budget)}."
            )
        elif resources.vram:
            self.vram_budget = resources.vram
        self._fraction = self.vram_budget / recommended

    def best_precision(self) -> str:
        return "fp32"

    def synchronize(self) -> None:
        torch.mps.synchronize()

    def take_peak_vram(self) -> int:
        return torch.mps.driver_allocated_memory()  # Freed blocks stay cached, so this is a peak.

    def release(self) -> None:
        super().release()
        torch.mps.empty_cache()

    @contextmanager
    def claimed(self) -> Iterator[None]:
        with _MPS_CAP:
            torch.mps.set_per_process_memory_fraction(self._fraction)
            yield


def _widen_single_column(layer: torch.nn.Module, inputs: tuple[Tensor]) -> Tensor | None:
    """oneDNN's strided bfloat16 convolution gives random gradients on a map one pixel wide.

    The added column of zeros stands where the padding did, so the output is the same.
    """
    return torch.nn.functional.pad(inputs[0], (0, 1)) if inputs[0].shape[-1] == 1 else None


def prefer_small_mps_heaps(vram: int | None) -> None:
    """Call before MPS is first used, since torch reads its low watermark only then.

    torch checks a tensor's size against the cap, and then takes a heap of up to 1 GiB for it. Above
    the low watermark a heap is only as large as its tensor.
    """
    budget = _DEFAULT_VRAM_SHARE_ON_MPS * tightest_limit().free
    # The ratio is of the GPU's share of RAM, which is unknown until MPS starts. All RAM bounds it.
    ratio = (min(vram or budget, budget) - _LARGEST_MPS_HEAP) / psutil.virtual_memory().total
    set_for_good("PYTORCH_MPS_LOW_WATERMARK_RATIO", f"{max(ratio, 0.001):.3f}")  # 0 means none.


@cache
def _cuda_cap(cuda: Any, index: int) -> Borrowed:
    return Borrowed(
        lambda: cuda.get_per_process_memory_fraction(index),
        lambda fraction: cuda.set_per_process_memory_fraction(fraction, index),
    )


@cache
def _side_streams(stream_type: Any, index: int) -> tuple[Any, Any]:
    """Reused each time a GPU is opened, since the allocator keeps a cache for every stream."""
    return stream_type(index), stream_type(index)
