"""NVIDIA GPUs as their driver sees them, whatever torch build is installed."""

import contextlib
import os
from typing import Any, NamedTuple

import psutil
import pynvml


class GpuUser(NamedTuple):
    pid: int
    name: str
    bytes: int | None  # Windows does not say.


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

    def own_bytes(self) -> int | None:
        return next((user.bytes for user in self.users if user.pid == os.getpid()), None)


def find_gpus() -> list[Gpu]:
    """Empty where there is no NVIDIA driver."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    gpus = []
    try:
        for index in range(pynvml.nvmlDeviceGetCount()):
            with contextlib.suppress(pynvml.NVMLError):  # One that is lost or not ours to see.
                gpus.append(_describe(index))
    finally:
        pynvml.nvmlShutdown()
    return gpus


class GpuLoad(NamedTuple):
    number: int
    used: int  # By all programs.
    total: int
    busy_percent: int | None
    bytes_by_pid: dict[int, int]  # Empty on Windows. In a container the pids may be the host's.


class GpuMeter:
    """For repeated readings, since opening the driver can take a second."""

    def __init__(self) -> None:
        self._count = 0
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            self._count = pynvml.nvmlDeviceGetCount()

    def read(self) -> list[GpuLoad]:
        loads = []
        for index in range(self._count):
            with contextlib.suppress(pynvml.NVMLError):
                handle, busy = pynvml.nvmlDeviceGetHandleByIndex(index), None
                memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
                with contextlib.suppress(pynvml.NVMLError):  # Not every GPU says.
                    busy = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu
                users = {user.pid: user.bytes for user in _users(handle) if user.bytes}
                loads.append(GpuLoad(index, memory.total - memory.free, memory.total, busy, users))
        return loads

    def close(self) -> None:
        if self._count:
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()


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
    except psutil.Error:  # It may be outside our container.
        return "unknown"
