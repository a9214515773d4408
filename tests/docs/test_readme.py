"""The README's first command. CI runs its other two, which install in the same way."""

import os
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
from manual import ROOT, snippets

from steadydet.api import demo
from steadydet.cli.main import run
from steadydet.data.shapes import write_shapes


@pytest.mark.skipif(os.name != "posix", reason="it stands in for exec, which Windows does not use")
def test_the_demo_command_installs_once_and_then_runs_the_demo(tmp_path, monkeypatch):
    """The installation is only recorded, and this environment runs a demo of one step."""
    installing, tools = [], tmp_path / ".venv/bin"

    def install(command, **_):
        tools.mkdir(parents=True, exist_ok=True)
        installing.append(command[1:])
        return 0

    def become(program, arguments):
        assert program == tools / "steadydet"
        sys.exit(run([*arguments[1:], "--device=cpu"]))

    def offline(*_):
        raise OSError("no network")

    for name in ("bootstrap.py", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    for seed, split in enumerate(("train", "valid")):
        write_shapes(tmp_path / "runs/demo/data" / split, 2, demo.SIDE, seed)
    small = {"model": "mask-rcnn-test_resnet", "steps": 1, "batch": 1, "workers": 0}
    monkeypatch.setattr(demo, "SETTINGS", demo.SETTINGS | small | {"report.html": False})
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(subprocess, "call", install)
    monkeypatch.setattr(os, "execv", become)
    monkeypatch.chdir(tmp_path)
    _, line = snippets("README.md")[0]
    monkeypatch.setattr(sys, "argv", shlex.split(line, comments=True)[1:])
    for _ in range(2):
        with pytest.raises(SystemExit) as ended:
            runpy.run_path(sys.argv[0], run_name="__main__")
        assert ended.value.code == 0
    assert installing == [
        ["-m", "venv", str(tools.parent)],
        ["-m", "pip", "install", "--quiet", "--editable", "."],
    ]
    assert len(list(Path("runs/demo/predictions").glob("*.png"))) == 2
