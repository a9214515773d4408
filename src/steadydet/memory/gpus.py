"""NVIDIA GPUs as their driver sees them, whatever torch build is installed."""

import contextlib
import os
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import psutil
import pynvml

_Reading = TypeVar("_Reading")


class GpuUser(NamedTuple):
    pid: int
    name: str
    bytes: int | None  # None on Windows, whose driver does not report it.


class Gpu(NamedTuple):
    number: int
    uuid: str
    name: str
    capability: tuple[int, int]
    total: int
    free: int
    driver_cuda: tuple[int, int]  # The newest CUDA version that the driver runs.
    users: list[GpuUser]

    def other_users(self) -> list[GpuUser]:
        return [user for user in self.users if user.pid != os.getpid()]

    def this_process_bytes(self) -> int | None:
        return next((user.bytes for user in self.users if user.pid == os.getpid()), None)


class GpuLoad(NamedTuple):
    number: int
    used: int  # The bytes that all programs hold together.
    total: int
    busy_percent: int | None
    bytes_by_pid: dict[int, int]  # Empty on Windows. In a container the pids may be the host's.


class GpuMeter:
    """Keeps the driver open between readings, since opening it can take a second."""

    def __init__(self) -> None:
        self._count: int | None = None  # Stays None without an NVIDIA driver.
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            self._count = pynvml.nvmlDeviceGetCount()

    def read(self, read_gpu: Callable[[int], _Reading]) -> list[_Reading]:
        readings = []
        for index in range(self._count or 0):
            with contextlib.suppress(pynvml.NVMLError):  # The GPU is lost, or access is denied.
                readings.append(read_gpu(index))
        return readings

    def close(self) -> None:
        if self._count is not None:
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()


def find_gpus() -> list[Gpu]:
    """The list is empty where there is no NVIDIA driver."""
    with contextlib.closing(GpuMeter()) as meter:
        return meter.read(_describe)


def gpu_load(index: int) -> GpuLoad:
    handle, busy = pynvml.nvmlDeviceGetHandleByIndex(index), None
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    with contextlib.suppress(pynvml.NVMLError):  # Some GPUs do not report their utilisation.
        busy = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu
    users = {user.pid: user.bytes for user in _users(handle) if user.bytes}
    return GpuLoad(index, memory.total - memory.free, memory.total, busy, users)


def _describe(index: int) -> Gpu:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    major, rest = divmod(pynvml.nvmlSystemGetCudaDriverVersion(), 1000)
    return Gpu(
        index,
        pynvml.nvmlDeviceGetUUID(handle).removeprefix("GPU-"),
        pynvml.nvmlDeviceGetName(handle),
        tuple(pynvml.nvmlDeviceGetCudaComputeCapability(handle)),
        memory.total,
        memory.free,
        (major, rest // 10),
        _users(handle),
    )


def _users(handle: Any) -> list[GpuUser]:
    users = {}
    for listing in (
        pynvml.nvmlDeviceGetComputeRunningProcesses,
        pynvml.nvmlDeviceGetGraphicsRunningProcesses,
    ):
        with contextlib.suppress(pynvml.NVMLError):
            for process in listing(handle):
                users[process.pid] = GpuUser(process.pid, _name(process.pid), process.usedGpuMemory)
    return list(users.values())


def _name(pid: int) -> str:
    try:
        return psutil.Process(pid).name()
    except psutil.Error:  # The process may be outside this container.
        return "unknown"
