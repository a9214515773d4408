"""The reader of the driver's figures, against made-up ones. These need no GPU."""

import sys
import time
from types import SimpleNamespace
from unittest.mock import create_autospec

import psutil
import pynvml
import pytest

from benchmarks.tools.gpu_watch import watch


def children(size):
    return lambda: [(child.pid, size) for child in psutil.Process().children()]


def unsupported():
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


@pytest.mark.parametrize(
    ("users", "peak"),
    [
        pytest.param(children(300), 300, id="own figure"),
        pytest.param(children(None), 400, id="Windows"),
        pytest.param(lambda: [(1, 300)], 400, id="container"),
        pytest.param(unsupported, 400, id="no listing"),
    ],
)
def test_the_peak_is_the_processs_own_or_what_the_device_gained(users, peak, tmp_path):
    nvml, levels, seen = create_autospec(pynvml), iter([1000, 1400]), tmp_path / "seen"

    def memory(handle):
        if (used := next(levels, 1100)) == 1100:
            seen.touch()
        return SimpleNamespace(used=used)

    nvml.nvmlDeviceGetMemoryInfo.side_effect = memory
    nvml.nvmlDeviceGetUtilizationRates.return_value = SimpleNamespace(gpu=80)
    nvml.nvmlDeviceGetComputeRunningProcesses.side_effect = lambda handle: [
        SimpleNamespace(pid=pid, usedGpuMemory=size) for pid, size in users()
    ]
    program = "import os, sys\nwhile not os.path.exists(sys.argv[1]): pass\nprint(7)"
    watched = watch([sys.executable, "-c", program, seen], "GPU-0", nvml)
    assert (watched.result, watched.peak) == (7, peak)
    assert watched.busy_percent(0, time.time()) == 80
    assert watched.busy_percent(0, 1) is None
