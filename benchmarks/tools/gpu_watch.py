"""Run a command, and read its use of torch's first GPU from the NVIDIA driver, from outside."""

import contextlib
import math
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from typing import NamedTuple

import psutil
import pynvml
import torch

from benchmarks.tools.outside import Measured
from steadydet.runtime.doctor import cuda_obstacle

_SAMPLE_SECONDS = 0.02


class Reading(NamedTuple):
    time: float
    process_bytes: int | None  # None on Windows, and in a container, whose process ids differ.
    added_bytes: int  # What the whole device has gained since just before the command.
    busy: int | None  # The percentage of the driver's last sample period in which a kernel ran.


@dataclass
class Watched(Measured):
    """A finished command, whose `trace` is a list of `Reading`s."""

    @property
    def has_process_figure(self):
        return any(reading.process_bytes for reading in self.trace)

    @property
    def peak(self):
        """The process's peak in bytes, or else the most that the whole device gained."""
        process_peak = max(reading.process_bytes or 0 for reading in self.trace)
        return process_peak or max(reading.added_bytes for reading in self.trace)

    def busy_percent(self, start, end):
        busy = [r.busy for r in self.trace if start <= r.time <= end and r.busy is not None]
        return sum(busy) / len(busy) if busy else None


def why_no_gpu():
    """The reason why torch can use no GPU here, or None if it can use one."""
    if obstacle := cuda_obstacle(0):
        return f"{obstacle} (Here, pip is `{sys.executable} -m pip`.)"
    return None if obstacle is None else "This machine has no CUDA GPU, or no NVIDIA driver."


class FirstGpu:
    device, precision = "cuda", "bf16"

    def __init__(self):
        properties = torch.cuda.get_device_properties(0)
        # The UUID names the GPU, since the driver and torch may number GPUs differently.
        self.name, self._uuid = properties.name, f"GPU-{properties.uuid}"

    def run(self, command, longest=math.inf):
        return watch(command, self._uuid, longest=longest)

    def free_bytes(self):
        with _opened(self._uuid, pynvml) as handle:
            return pynvml.nvmlDeviceGetMemoryInfo(handle).free


def watch(command, uuid, nvml=pynvml, longest=math.inf):
    """After `longest` seconds the command is killed, with its children."""
    watched, start = Watched(), time.monotonic()
    with contextlib.ExitStack() as stack:
        handle = stack.enter_context(_opened(uuid, nvml))
        before, earlier = nvml.nvmlDeviceGetMemoryInfo(handle).used, _bytes_by_pid(nvml, handle)
        output, errors = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(2))
        process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
        )
        stack.callback(_kill_tree, process)
        while process.returncode is None:
            time.sleep(_SAMPLE_SECONDS)
            process.poll()
            # In a container, a process on the host may have the same id as the command.
            used = None if process.pid in earlier else _bytes_by_pid(nvml, handle).get(process.pid)
            added = nvml.nvmlDeviceGetMemoryInfo(handle).used - before
            watched.trace.append(Reading(time.time(), used, added, _busy(nvml, handle)))
            if process.returncode is None and time.monotonic() - start > longest:
                watched.killed = True
                _kill_tree(process)
        watched.status, watched.seconds = process.returncode, time.monotonic() - start
        watched.output, watched.errors = map(_text, (output, errors))
    return watched


@contextlib.contextmanager
def _opened(uuid, nvml):
    nvml.nvmlInit()
    try:
        yield nvml.nvmlDeviceGetHandleByUUID(uuid)
    finally:
        nvml.nvmlShutdown()


def _kill_tree(process):
    if process.poll() is None:
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        for child in children:
            with contextlib.suppress(psutil.Error):
                child.kill()
        process.wait()


def _bytes_by_pid(nvml, handle):
    try:
        listed = nvml.nvmlDeviceGetComputeRunningProcesses(handle)
    except pynvml.NVMLError:
        return {}
    return {process.pid: process.usedGpuMemory for process in listed}


def _busy(nvml, handle):
    try:
        return nvml.nvmlDeviceGetUtilizationRates(handle).gpu
    except pynvml.NVMLError:
        return None


def _text(file):
    file.seek(0)
    return file.read().decode(errors="replace")
