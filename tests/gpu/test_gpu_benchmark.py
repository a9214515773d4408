"""The `gpu` benchmark never passes without its figures. Only the last test needs a GPU."""

import json
import subprocess
import sys
import time
from unittest.mock import MagicMock

import psutil
import pytest

from benchmarks import ROOT
from benchmarks.measures.platforms import gpu, gpu_rows
from benchmarks.measures.platforms.gpu_cases import WARM_UP
from benchmarks.measures.platforms.gpu_rows import Row
from benchmarks.tools.gpu_watch import watch

pytest_plugins = ["cards"]
STEPS = WARM_UP + 2
OURS = Row("model", "steadydet", peak=1, budget=2, busy=90.0, rate=31.0)


def run(program, longest=60):
    driver = MagicMock()
    driver.nvmlDeviceGetMemoryInfo().used = 0
    return watch([sys.executable, "-c", program], "GPU-0", driver, longest)


def reporting(losses):
    """A peer that takes batches of 2 at 20 images a second, once it is warm."""
    report = {"step_seconds": [9.0] * WARM_UP + [0.1] * 2, "last_step_at": 0, "losses": losses}
    return f"print({json.dumps(report)!r})"


def missed(ours, program):
    peer = gpu_rows.peer_row("model", "peer", run(program), 2, STEPS)
    targets = gpu_rows.speed_targets(ours, peer, 1.5)
    return [line for line, met in targets if not met], gpu_rows.line(peer)


@pytest.mark.parametrize(
    ("program", "fault"),
    [
        pytest.param("raise RuntimeError('broken')", "broken", id="crashed"),
        pytest.param(reporting([1.0] * STEPS) + "; exit(1)", "status 1", id="crashed late"),
        pytest.param("import no_such_peer", "No module named", id="missing"),
        pytest.param("pass", "no report", id="silent"),
        pytest.param(reporting([1.0]), f"1 of {STEPS} steps", id="stopped early"),
        pytest.param(reporting([float("nan")] + [1.0] * (STEPS - 1)), "not finite", id="NaN"),
    ],
)
def test_a_peer_with_no_sound_figure_misses_the_target(program, fault):
    misses, line = missed(OURS, program)
    assert misses == ["model: 1.5x the images a second of peer"]
    assert "FAILED" in line and fault in line


@pytest.mark.parametrize(
    ("change", "count"),
    [
        ({}, 0),
        ({"rate": 29.0}, 1),
        ({"busy": 84.0}, 1),
        ({"busy": None}, 1),
        ({"peak": 3}, 1),
        ({"peak": 0}, 1),
    ],
)
def test_each_of_our_figures_decides_its_target(change, count):
    assert len(missed(OURS._replace(**change), reporting([1.0] * STEPS))[0]) == count


def test_a_peer_that_hangs_is_killed_with_its_children():
    sleeper = [sys.executable, "-c", "import time; time.sleep(60)"]
    program = f"import subprocess as s; p = s.Popen({sleeper}); print(p.pid, flush=True); p.wait()"
    watched = run(program, longest=2)
    assert gpu_rows.peer_row("model", "peer", watched, 2, STEPS).fault == "out of time"
    deadline = time.monotonic() + 10
    while is_running(int(watched.output)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(("seconds", "passes"), [(470, True), (481, False)])
def test_the_eight_minutes_are_a_target(seconds, passes, tmp_path):
    assert gpu.Benchmark(None, tmp_path, 2, time.monotonic() - seconds).report() == passes


def test_the_benchmark_fills_its_table(is_simulated, monkeypatch):
    monkeypatch.setenv("STEADYDET_SMOKE", "1")
    command = [
        sys.executable,
        "-m",
        "benchmarks",
        "gpu",
        "retinanet-r50",
        *["--simulated"] * is_simulated,
    ]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace")
    lines = [line for line in done.stdout.splitlines() if line.startswith("| retinanet-r50")]
    assert len(lines) == 3, done.stderr  # The peer's, ours, and ours with CUDA graphs.
    for line in lines:
        cells = dict(zip(gpu_rows.COLUMNS, line.strip("| ").split(" | "), strict=True))
        assert cells["Peak VRAM, MiB"] and cells["Against the peer"], done.stderr
