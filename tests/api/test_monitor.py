import csv
import json
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pynvml
import pytest
from PIL import Image

import steadydet
from steadydet.core.sizes import GIB, MIB
from steadydet.memory.tree import ProcessTree
from steadydet.report.monitor.text import describe

posix = pytest.mark.skipif(sys.platform == "win32", reason="it needs POSIX signals")
# Ends once the monitor has read it, however slow the machine.
UNTIL_SEEN = """
import os, sys, time
while not os.path.exists(os.path.join(sys.argv[1], "timeline.csv")):
    time.sleep(0.02)
"""


def command(out, *words, options=()):
    monitor = ["-m", "steadydet", "monitor", "--out", str(out), *options, "--"]
    return [sys.executable, *monitor, sys.executable, *words]


@pytest.mark.parametrize("options", [(), ("--json",)])
def test_input_output_arguments_and_status_pass_through(tmp_path, options):
    script = "import sys; print(input(), sys.argv[1:]); sys.exit(7)"
    words = command(tmp_path, "-c", script, "--json", "--", "--help", options=options)
    done = subprocess.run(words, input="hello\n", capture_output=True, text=True)
    echo = "hello ['--json', '--', '--help']\n"
    assert done.returncode == 7
    if options:
        assert (json.loads(done.stdout)["exit_status"], done.stderr) == (7, echo)
    else:
        assert done.stdout == echo and "ended with status 7" in done.stderr


@posix
@pytest.mark.parametrize("send", ["kill", "killpg"])
def test_the_command_gets_ctrl_c_once(tmp_path, send):
    script = """
import signal, sys, time
got = []
signal.signal(signal.SIGINT, lambda *_: got.append(1))
print(flush=True)
while not got:
    time.sleep(0.02)
time.sleep(0.8)
sys.exit(40 + len(got))
"""
    with subprocess.Popen(
        command(tmp_path, "-c", script),
        stdout=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as monitor:
        monitor.stdout.readline()
        getattr(os, send)(monitor.pid, signal.SIGINT)
    assert monitor.returncode == 41


@posix
def test_a_killed_command_is_reported_with_its_gpu(tmp_path, monkeypatch):
    def users(_):
        return [SimpleNamespace(pid=p.pid, usedGpuMemory=GIB) for p in psutil.Process().children()]

    answers = {
        "nvmlInit": None,
        "nvmlShutdown": None,
        "nvmlDeviceGetCount": 1,
        "nvmlDeviceGetHandleByIndex": "handle",
        "nvmlDeviceGetMemoryInfo": SimpleNamespace(total=8 * GIB, free=5 * GIB),
        "nvmlDeviceGetUtilizationRates": SimpleNamespace(gpu=61),
        "nvmlDeviceGetGraphicsRunningProcesses": [],
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", users)
    script, out = tmp_path / "=$^^$.py", tmp_path / "out"
    script.write_text(UNTIL_SEEN + "os.kill(os.getpid(), 9)")
    result = steadydet.monitor([sys.executable, script, out], out=out, limit="1M")
    assert (result["exit_status"], result["signal"]) == (137, "SIGKILL")
    assert "most likely it ran out of memory" in describe(result)
    assert json.loads((out / "summary.json").read_text()) == result
    rows = {row["process"]: row for row in csv.DictReader((out / "timeline.csv").open())}
    assert rows[f"'{script.name}"]["gpu_bytes"] == str(GIB)
    assert (rows["GPU 0"]["gpu_bytes"], rows["GPU 0"]["gpu_percent"]) == (str(3 * GIB), "61")
    assert Image.open(out / "timeline.png").width > 600


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says which pages are shared")
def test_copied_pages_count_for_the_fork_and_its_successor_takes_its_role(tmp_path):
    (tmp_path / "train.py").write_text("""
import os
data = bytearray(b"x") * (64 << 20)
for _ in range(2):
    if not os.fork():
        input("\\n")
        data[::4096] = bytes(len(data) // 4096)
        input("\\n")
        os._exit(0)
    os.wait()
""")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, tmp_path / "train.py"], **pipes) as child:
        tree, readings = ProcessTree(child.pid), []
        for _ in range(4):
            child.stdout.readline()
            readings.append(tree.read())
            child.stdin.write(b"\n")
    ((parent, fork), held), ((parent_after, fork_after), held_after) = readings[:2]
    changes = [parent_after.ram - parent.ram, fork_after.ram - fork.ram, held_after - held]
    assert changes == pytest.approx([0, 64 * MIB, 64 * MIB], abs=3 * MIB)
    successor = readings[2][0][1]
    assert successor.role == fork.role == "worker 0 of train.py" and successor.pid != fork.pid


def test_mistakes_are_refused_before_anything_runs(tmp_path):
    (tmp_path / "summary.json").write_text("a run's")
    for words, options, message in [
        ("python train.py", {}, "word by word"),
        (["python train.py"], {}, "not a program"),
        ([sys.executable], {"limit": "much"}, "not a size"),
        ([sys.executable], {"limit": "16"}, "with a unit"),
        ([sys.executable], {}, "already holds summary.json"),
    ]:
        with pytest.raises(steadydet.InputError, match=message):
            steadydet.monitor(words, out=tmp_path, **options)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["a run's"]


def test_a_picture_that_cannot_be_drawn_costs_only_itself(tmp_path, monkeypatch, capsys):
    def refuse(*_):
        raise ValueError("Key backend: not a valid value")

    monkeypatch.setattr("steadydet.report.monitor.files.draw", refuse)
    script = "import time; time.sleep(1); raise SystemExit(7)"
    result = steadydet.monitor([sys.executable, "-c", script], out=tmp_path)
    assert result["exit_status"] == 7 and (tmp_path / "summary.json").exists()
    assert "Key backend" in capsys.readouterr().err
