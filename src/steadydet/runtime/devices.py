"""The CPU, CUDA and MPS behind one thin interface: precision, copies, and the device's memory."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from steadydet.config.schema import Resources
from steadydet.core.cores import usable_cores
from steadydet.core.errors import DoesNotFitError, InputError, plural
from steadydet.core.reporter import Reporter
from steadydet.core.sizes import MIB, format_bytes
from steadydet.memory.allocator import release_free_memory
from steadydet.memory.gpu_budget import commit_advice, gpu_budget
from steadydet.memory.gpus import find_gpus
from steadydet.memory.machine import tightest_limit
from steadydet.models.detector import Detector, Features
from steadydet.runtime.doctor import cuda_obstacle
from steadydet.runtime.out_of_memory import PINNED, Exhausted, Result, attempt, exhausted_memory
from steadydet.runtime.ranks import Ranks
from steadydet.runtime.torch_versions import empty_pinned_cache, end_failed_capture

# What stands in for `Detector.features`, by a micro-batch's images, height and width.
Graphs = dict[tuple[int, ...], Callable[[Tensor], Features]]
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_LAZY_CONTEXT_BYTES = 256 * MIB  # cuDNN and cuBLAS load their kernels at first use.
_NCCL_BYTES = 384 * MIB  # Its buffers lie outside torch's allocator.
_TYPICAL_CONTEXT_BYTES = 500 * MIB
_NO_TENSOR_CORES = r"GTX 16|\bT\d{3,4}\b|\bMX\d"  # Turing cards on which fp16 often gives NaN.
_DEFAULT_VRAM_SHARE_ON_MPS = 0.7
_TORCH_MPS_FRACTION = 1.7  # Its default cap.


class Device:
    """The CPU. Its tensors live in RAM, so it has no memory of its own."""

    vram_budget = 0
    context_bytes = 0
    pins_memory = False
    uses_ram = True  # So smaller pieces free RAM.
    works_apart = False  # Whether the host is free while the device works and copies.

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
        model.channels_first = not self._prefers_channels_last(model)
        layout = torch.contiguous_format if model.channels_first else torch.channels_last
        return model.to(self.torch, memory_format=layout)  # type: ignore[call-overload]

    def host_buffer(self, length: int) -> Tensor:
        """Bytes to fill, and then `send`."""
        try:
            return torch.empty(length, dtype=torch.uint8, device="cpu", pin_memory=self.pins_memory)
        except RuntimeError as error:
            # CUDA words this failure as it does a full GPU, which misleads people.
            if self.pins_memory and exhausted_memory(error):
                raise Exhausted(PINNED) from error
            raise

    def send(self, buffer: Tensor) -> Tensor:
        return buffer.to(self.torch)

    def synchronize(self) -> None:
        """Wait for queued work, so that a clock means something."""

    def take_peak_vram(self) -> int:
        """The most held on the device since the last call, context included."""
        return 0

    def release(self) -> None:
        """Give back all that is free."""
        release_free_memory()

    def other_users(self) -> str:
        return ""

    def close(self) -> None:
        pass

    def _prefers_channels_last(self, model: Detector) -> bool:
        """Images arrive in that order, and other weights would be reordered at each use."""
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
            free, total = attempt(self._create_context)
        except Exhausted:
            raise DoesNotFitError(
                f"Not enough GPU memory: GPU {index} has no room even to start CUDA."
                f"{self.other_users()} Free some, or use --device cpu."
            ) from None
        reserved, self._total = cuda.memory_reserved(index), total
        context = self._measured_context() or min(total - free - reserved, _TYPICAL_CONTEXT_BYTES)
        device_free = next((gpu.free for gpu in find_gpus() if gpu.uuid == self._uuid), None)
        self.vram_budget, note, self._commit_sets_budget = gpu_budget(
            resources.vram,
            index,
            held=reserved + context,
            free=free,
            device_free=device_free,
            ranks=ranks.local_size,
        )
        if note:
            reporter.note(note + self.other_users())
        self._set_aside(context + _LAZY_CONTEXT_BYTES + _NCCL_BYTES * (ranks.size > 1))
        self._copy_stream, self._capture_stream = _side_streams(cuda.Stream, index)

    def best_precision(self) -> str:
        major, _ = self._cuda.get_device_capability(self._index)
        if re.search(_NO_TENSOR_CORES, self._cuda.get_device_properties(self._index).name):
            return "fp32"
        return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"

    def send(self, buffer: Tensor) -> Tensor:
        """On a stream of its own, so that the copy overlaps the work that is queued."""
        with self._cuda.stream(self._copy_stream):
            # torch keeps a pinned buffer out of reuse until its copy is done.
            sent = buffer.to(self.torch, non_blocking=self.pins_memory)
        working_stream = self._cuda.current_stream(self._index)
        working_stream.wait_stream(self._copy_stream)
        sent.record_stream(working_stream)  # Or a later copy could overwrite it too early.
        return sent

    def graph_pool(self) -> object:
        """Graphs that never run at the same time may share their memory."""
        return self._cuda.graph_pool_handle()

    def capture(
        self, work: Callable[[], Result], pool: object
    ) -> tuple[Callable[[], None], Result]:
        """What replays the kernels of `work`, and the result whose tensors a replay fills."""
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
        """Libraries set themselves up at their first call on a stream, which no graph may hold."""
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
            self._set_aside(context)

    def other_users(self) -> str:
        users = [
            f"{user.name} (pid {user.pid}{f', {format_bytes(user.bytes)}' if user.bytes else ''})"
            for gpu in find_gpus()
            if gpu.uuid == self._uuid
            for user in gpu.other_users()
        ]
        listed = f" Also on this GPU: {', '.join(users[:5])}." if users else ""
        return listed + commit_advice(self._commit_sets_budget)

    def close(self) -> None:
        self.graphs.clear()
        self._cuda.set_per_process_memory_fraction(1.0, self._index)

    def _prefers_channels_last(self, model: Detector) -> bool:
        """Tensor cores want that order, and other convolutions the usual one. CUDA's GroupNorm
        knows only the usual one, so a backbone made of it would be reordered twice a layer.
        """
        major, _ = self._cuda.get_device_capability(self._index)
        uses_tensor_cores = major >= (8 if self.precision == "fp32" else 7)
        return uses_tensor_cores and model.spec.backbone_norm != "group"

    def _create_context(self) -> tuple[int, int]:
        self._cuda.set_device(self._index)
        return self._cuda.mem_get_info(self._index)

    def _measured_context(self) -> int:
        """What the driver counts for us beyond torch's blocks; 0 where it does not say."""
        ours = next((gpu.own_bytes() for gpu in find_gpus() if gpu.uuid == self._uuid), None)
        return ours - self._cuda.memory_reserved(self._index) if ours else 0

    def _set_aside(self, context_bytes: int) -> None:
        self.context_bytes = context_bytes
        cap = max(self.vram_budget - context_bytes, 0)
        self._cuda.set_per_process_memory_fraction(cap / self._total, self._index)


class MpsDevice(Device):
    """Its memory is the machine's RAM, so its budget must also fit in what is free of that."""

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
        torch.mps.set_per_process_memory_fraction(self.vram_budget / recommended)

    def best_precision(self) -> str:
        return "fp32"

    def synchronize(self) -> None:
        torch.mps.synchronize()

    def take_peak_vram(self) -> int:
        return torch.mps.driver_allocated_memory()  # Freed blocks stay cached, so this is a peak.

    def release(self) -> None:
        super().release()
        torch.mps.empty_cache()

    def close(self) -> None:
        torch.mps.set_per_process_memory_fraction(_TORCH_MPS_FRACTION)


def open_device(resources: Resources, ranks: Ranks, reporter: Reporter) -> Device:
    torch.set_num_threads(min(torch.get_num_threads(), cores_for_each(ranks)))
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


def cores_for_each(ranks: Ranks) -> int:
    return max(usable_cores() // ranks.local_size, 1)


@cache
def _side_streams(stream_type: Any, index: int) -> tuple[Any, Any]:
    """The same for each opening of a GPU, since the allocator keeps a cache for every stream."""
    return stream_type(index), stream_type(index)


def _gpu_index(named: str | None, ranks: Ranks) -> int:
    if ranks.local_size == 1:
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
