"""The command as a process: its output, the requests to stop it, and what it leaves behind."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import pytest
import tiny
import windows
from coco_files import coco, picture, write

import steadydet

if windows.IS_WINDOWS:
    # A separate console keeps the command's events from reaching the tests.
    APART = {"creationflags": subprocess.CREATE_NO_WINDOW}
    STOPS = {
        "Ctrl-C": (windows.CTRL_C, signal.SIGINT),
        "Ctrl-Break": (windows.CTRL_BREAK, signal.SIGBREAK),
        "close": (windows.CLOSE, signal.SIGTERM),
    }
else:
    APART = {}
    STOPS = {"SIGINT": (None, signal.SIGINT), "SIGTERM": (None, signal.SIGTERM)}


@contextmanager
def training(options):
    """Yields the command once it has taken a step."""
    run, pipes = options["out"], {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(tiny.command("train", options), **pipes, **APART) as process:
        try:
            while not ((run / "events.jsonl").exists() and tiny.events(run, "step")):
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.1)
            yield process
        finally:
            process.kill()


def interpreter(process):
    """In a virtual environment on Windows, python.exe only starts the real one."""
    launcher = psutil.Process(process.pid)
    arguments = launcher.cmdline()[1:]
    return next((p for p in launcher.children() if p.cmdline()[1:] == arguments), launcher)


@pytest.mark.parametrize("stop", STOPS)
def test_a_stop_saves_and_exits_and_a_second_run_is_refused(stop, shapes, tmp_path):
    (event, number), options = STOPS[stop], tiny.options(shapes, tmp_path, steps=100_000, workers=1)
    with training(options) as process:
        with pytest.raises(steadydet.InputError, match="Another run is using"):
            steadydet.train(**options)
        if event is None:
            process.send_signal(number)
        else:
            windows.send_console_event(interpreter(process), event)
        summary = json.loads(process.communicate(timeout=120)[0])
    assert (process.returncode, summary["status"]) == (128 + number, "interrupted")
    assert summary["saved_step"] == summary["steps"] == tiny.events(tmp_path, "step")[-1]["step"]
    resumed = steadydet.train(**options | {"steps": summary["steps"] + 1, "workers": 0})
    assert resumed["status"] == "completed"


@windows.only("are there console events")
@pytest.mark.parametrize("stop", STOPS)
def test_slow_work_after_a_console_event_is_finished(stop):
    script = """if True:
        import time
        from steadydet.runtime.stop import StopRequest
        with StopRequest() as stop:
            print(flush=True)
            while not stop.interruption():
                time.sleep(0.01)
            time.sleep(0.3)
        print(stop.interruption().exit_status)
    """
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, **APART) as child:
        child.stdout.readline()
        windows.send_console_event(interpreter(child), STOPS[stop][0])
        assert int(child.stdout.read()) == 128 + STOPS[stop][1]


def test_no_worker_outlives_a_killed_run(shapes, tmp_path):
    with training(tiny.options(shapes, tmp_path, steps=100_000, workers=2)) as process:
        workers = [p for p in interpreter(process).children() if "-c" in p.cmdline()]
        interpreter(process).kill()
        _, errors = process.communicate(timeout=60)  # The workers hold this pipe until they end.
    assert len(workers) == 2 and b"Traceback" not in errors
    _, alive = psutil.wait_procs(workers, timeout=5)
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in alive)


@windows.only("does a console send its events to all its processes")
def test_a_worker_is_not_in_the_console_of_the_run():
    script = """if True:
        import ctypes, time
        from steadydet.data.worker import Worker
        def attached():
            return ctypes.windll.kernel32.GetConsoleProcessList((ctypes.c_uint32 * 9)(), 9)
        before, worker = attached(), Worker()
        worker.call(time.sleep, 0)
        print(before > 0, attached() - before)
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, **APART)
    assert done.stdout.split() == [b"True", b"0"], done.stderr


def test_a_busy_worker_ends_quietly_when_its_run_is_killed():
    script = """if True:
        import os, threading, time
        from steadydet.data.worker import Worker
        worker = Worker()
        worker.call(time.sleep, 0)
        threading.Timer(0.1, os._exit, [0]).start()
        worker.call(time.sleep, 0.4)
    """
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).stderr == b""


def test_redirected_output_is_utf8(tmp_path):
    picture(tmp_path / "数据" / "1.png")
    source = write(tmp_path / "数据" / "a.json", coco(categories=[{"id": 1, "name": "螺丝"}]))
    for data, stream, word in ((source, "stdout", "螺丝"), (tmp_path / "没有", "stderr", "没有")):
        command = [sys.executable, "-m", "steadydet", "check", data]
        assert word.encode() in getattr(subprocess.run(command, capture_output=True), stream)


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"], ["--version"]])
def test_a_reader_that_has_left_causes_no_traceback(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    plain = os.environ | {"TYPER_USE_RICH": "0", "PYTHONUNBUFFERED": ""}
    command = [sys.executable, "-m", "steadydet", *arguments]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, env=plain, check=False)
    os.close(writer)
    assert (done.stderr, done.returncode) == (b"", 0)
