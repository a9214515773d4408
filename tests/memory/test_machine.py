import subprocess
import sys
from types import SimpleNamespace

import pynvml
import pytest
from notes import Notes

import steadydet
from steadydet.config.schema import Config, Resources
from steadydet.core.cores import usable_cores
from steadydet.core.reporter import SILENT
from steadydet.core.sizes import GIB, MIB
from steadydet.memory import budget, gpus
from steadydet.memory.gpus import Gpu
from steadydet.memory.machine import Limit, cgroup_limits
from steadydet.memory.torch_build import TorchBuild, mismatch
from steadydet.memory.usage import held_bytes
from steadydet.report.events import Events
from steadydet.runtime import doctor
from steadydet.runtime.device_choice import open_device
from steadydet.runtime.ranks import Ranks
from steadydet.training.assignment import read_assignment

CUDA_13 = TorchBuild(
    "2.14.1+cu130", "13.0", ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
)
CUDA_12 = TorchBuild("2.14.1+cu126", "12.6", ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_90"])
CPU_ONLY = TorchBuild("2.14.1+cpu", None, [])


def lay_out(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    "files",
    [
        {  # Version 2, with the limit on a parent group.
            "proc/self/cgroup": "0::/jobs/ours\n",
            "sys/fs/cgroup/jobs/ours/memory.max": "max\n",
            "sys/fs/cgroup/jobs/memory.max": "4000\n",
            "sys/fs/cgroup/jobs/memory.stat": "anon 900\nfile 2500\nshmem 100\n",
            "sys/fs/cgroup/jobs/cpu.max": "100000 100000\n",
        },
        {  # Version 1 in a container, where the mount is the group itself.
            "proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "4000\n",
            "sys/fs/cgroup/memory/memory.stat": "cache 2500\ntotal_rss 900\ntotal_shmem 100\n",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "100000\n",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
        },
    ],
)
def test_container_limits_are_found_and_page_cache_counts_as_free(files, tmp_path):
    assert list(cgroup_limits(lay_out(tmp_path, files))) == [Limit("container limit", 4000, 3000)]
    assert usable_cores(tmp_path) == 1


def test_no_control_groups_means_no_limit(tmp_path):
    assert list(cgroup_limits(tmp_path)) == []


def test_the_budget_never_promises_more_than_there_is(monkeypatch):
    monkeypatch.setattr(
        budget, "tightest_limit", lambda: Limit("container limit", 4 * GIB, 3 * GIB)
    )
    monkeypatch.setattr(budget, "held_bytes", lambda: GIB)
    lines = Notes()
    assert budget.ram_budget(None, lines)[:2] == (int(3.2 * GIB), "container limit")
    assert budget.ram_budget(2 * GIB, lines)[:2] == (2 * GIB, "--ram")
    assert not lines
    assert budget.ram_budget(9 * GIB, lines).bytes < 4 * GIB
    assert "more than the container limit allows" in lines[0]


def test_held_memory_includes_child_processes():
    script = "import sys; block = b'x' * (200 << 20); print(flush=True); sys.stdin.read()"
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        with_child = held_bytes()
    assert 190 * MIB < with_child - held_bytes() < 260 * MIB


def gpu(name, capability, driver=(13, 0)):
    return Gpu(0, "id", name, capability, 8 * GIB, 7 * GIB, driver, [])


@pytest.mark.parametrize(
    ("build", "card", "words"),
    [
        (CPU_ONLY, gpu("RTX 3060", (8, 6)), ["CPU-only", "pip install", "/cu130"]),
        (CPU_ONLY, gpu("GTX 1080", (6, 1)), ["CPU-only", "/cu126"]),
        (
            CUDA_13,
            gpu("GTX 1080", (6, 1)),
            ["no kernels for the GTX 1080", "torch==2.14.*", "/cu126"],
        ),
        (CUDA_13, gpu("V100", (7, 0)), ["no kernels for the V100", "/cu126"]),
        (CUDA_13, gpu("RTX 3060", (8, 6), (12, 4)), ["driver runs up to 12.4", "/cu126"]),
        (CUDA_12, gpu("RTX 5090", (12, 0), (12, 8)), ["Update the NVIDIA driver", "/cu130"]),
        (CUDA_12, gpu("K80", (3, 7)), ["No current torch build"]),
    ],
)
def test_a_build_that_cannot_drive_the_gpu_gets_its_fix(build, card, words):
    assert all(word in mismatch(build, card) for word in words)


@pytest.mark.parametrize(
    ("build", "capability"), [(CUDA_13, (8, 9)), (CUDA_13, (13, 0)), (CUDA_12, (6, 1))]
)
def test_a_build_that_can_is_left_alone(build, capability):
    assert mismatch(build, gpu("card", capability)) is None


@pytest.fixture
def old_gpu_with_a_cpu_wheel(monkeypatch):
    answers = {
        "nvmlInit": None,
        "nvmlShutdown": None,
        "nvmlDeviceGetCount": 1,
        "nvmlDeviceGetHandleByIndex": "handle",
        "nvmlDeviceGetMemoryInfo": SimpleNamespace(total=8 * GIB, free=5 * GIB),
        "nvmlSystemGetCudaDriverVersion": 12060,
        "nvmlDeviceGetUUID": "GPU-1234",
        "nvmlDeviceGetName": "GTX 1070",
        "nvmlDeviceGetCudaComputeCapability": (6, 1),
        "nvmlDeviceGetComputeRunningProcesses": [
            SimpleNamespace(pid=2**22 + 1, usedGpuMemory=3 * GIB)
        ],
        "nvmlDeviceGetGraphicsRunningProcesses": [],
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(doctor, "installed_build", lambda: CPU_ONLY)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: False)


def test_doctor_and_train_give_the_same_warning(old_gpu_with_a_cpu_wheel):
    assert gpus.find_gpus()[0].driver_cuda == (12, 6)
    found = steadydet.doctor()
    (problem,), (card,) = found["problems"], found["gpus"]
    assert (card["usable"], card["users"][0]["bytes"]) == (False, 3 * GIB)
    lines = Notes()
    assert open_device(Resources(), Ranks(), lines).name == "cpu"
    assert lines == [f"Warning: running on the CPU. {problem}"]
    with pytest.raises(steadydet.InputError, match="CPU-only"):
        open_device(Resources(device="cuda"), Ranks(), SILENT)


def test_a_hidden_gpu_is_explained_and_gets_the_light_model(
    old_gpu_with_a_cpu_wheel, shapes, monkeypatch
):
    monkeypatch.setattr(doctor, "installed_build", lambda: CUDA_12)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "CUDA_VISIBLE_DEVICES is ''" in steadydet.doctor()["problems"][0]
    assert (
        read_assignment(Config(data=shapes), None, Ranks(), Events()).config.model
        == "mask-rcnn-r18"
    )
