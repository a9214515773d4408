"""A library call leaves its caller's process as it found it."""

import os
import re
import threading
import warnings
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
from coco_files import picture
from PIL import Image
from simulated_gpu import simulated_gpu

import steadydet
from steadydet.core import host_settings
from steadydet.core.sizes import GIB, MIB
from steadydet.data.pixels.decode import open_image
from steadydet.inference import predictor
from steadydet.memory import allocator
from steadydet.runtime import devices, ranks

PIXELS = np.zeros((40, 50, 3), np.uint8)


@pytest.fixture
def malloc_calls(monkeypatch):
    calls, glibc = [], allocator._glibc
    monkeypatch.setattr(
        allocator,
        "_glibc",
        lambda name: (lambda *call: calls.append(call)) if name == "mallopt" else glibc(name),
    )
    return calls


@pytest.fixture
def more_threads_than_cores(monkeypatch):
    monkeypatch.setattr(ranks, "usable_cores", lambda: 1)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_a_loaded_model_changes_no_setting_and_opens_its_device_once(
    trained, malloc_calls, more_threads_than_cores, monkeypatch
):
    opened, open_device, environment = [], predictor.open_device, dict(os.environ)
    monkeypatch.setattr(
        predictor, "open_device", lambda *given: opened.append(1) or open_device(*given)
    )
    model = steadydet.load(trained)
    model.predict(PIXELS)
    for _ in model.stream([PIXELS] * 2):
        assert torch.get_num_threads() == 2
    assert (opened, malloc_calls, dict(os.environ)) == ([1], [], environment)


def test_training_restores_what_it_tunes(shapes, tmp_path, malloc_calls, more_threads_than_cores):
    def settings():
        names = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY", "THP_MEM_ALLOC_ENABLE")
        return [*map(os.environ.get, names), torch.get_num_threads(), Image.MAX_IMAGE_PIXELS]

    before = settings()
    steadydet.train(**tiny.options(shapes, tmp_path, steps=1, augment={"batch_scales": [1, 1.5]}))
    assert settings() == before
    assert malloc_calls[0] == (-3, 2 * MIB) and malloc_calls[-2:] == [
        (-3, 32 * MIB),
        (-1, 64 * MIB),
    ]


@pytest.mark.parametrize(("vram", "ratio"), [(5 * GIB, "0.250"), (None, "0.375"), (GIB, "0.001")])
def test_the_command_keeps_mps_heaps_small_within_a_heap_of_the_budget(vram, ratio, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(devices, "tightest_limit", lambda: SimpleNamespace(free=10 * GIB))
    monkeypatch.setattr(devices.psutil, "virtual_memory", lambda: SimpleNamespace(total=16 * GIB))
    devices.prefer_small_mps_heaps(vram)
    assert not os.environ
    monkeypatch.setattr(host_settings, "is_dedicated", lambda: True)
    devices.prefer_small_mps_heaps(vram)
    assert os.environ == {"PYTORCH_MPS_LOW_WATERMARK_RATIO": ratio}


def test_the_callers_gpu_cap_returns_after_streams_that_overlap(trained):
    with simulated_gpu(GIB) as gpu:
        gpu.fraction = 0.9
        model = steadydet.load(trained, vram="600M")
        assert gpu.fraction == 0.9
        first, second = (model.stream(iter([PIXELS] * 2)) for _ in range(2))
        next(first), next(second), first.close()
        assert gpu.fraction < 0.6
        second.close()
        assert gpu.fraction == 0.9


def test_threads_that_decode_leave_the_warning_filters_alone(tmp_path):
    file, before = picture(tmp_path / "a.png"), list(warnings.filters)
    entered, may_leave = threading.Event(), threading.Event()

    def hold_open():
        with open_image(file):
            entered.set()
            may_leave.wait(10)

    thread = threading.Thread(target=hold_open)
    with open_image(file):  # The first to enter is also the first to leave.
        thread.start()
        entered.wait(10)
        with pytest.raises(UserWarning):
            warnings.filterwarnings("error", "the caller's")
            warnings.warn("the caller's", stacklevel=1)
    may_leave.set()
    thread.join()
    assert warnings.filters[1:] == before


def test_every_private_name_of_torch_that_we_use_is_still_there():
    """If this fails on a new torch, the RAM guard or an optimizer needs that version's name."""
    folder = Path(steadydet.__file__).parent
    source = "\n".join(file.read_text(encoding="utf-8") for file in folder.rglob("*.py"))
    names = set(re.findall(r"\btorch\._[a-z]\w+", source))
    for module, members in re.findall(r"from (torch[\w.]*\._[\w.]+) import (.*)", source):
        names |= {f"{module}:{member.strip()}" for member in members.partition("#")[0].split(",")}
    assert "torch.utils._python_dispatch:TorchDispatchMode" in names
    for name in names:
        resolve_name(name)
    operations = torch.ops.aten.add_.Tensor, torch.ops.aten.view.default
    assert [(op._schema.is_mutable, op.is_view) for op in operations] == [
        (True, False),
        (False, True),
    ]
    assert not torch.version.cuda or hasattr(torch._C, "_cuda_getArchFlags")
