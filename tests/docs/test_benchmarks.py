"""The benchmarks are too slow for CI, so these tests check that they can still be started."""

import importlib
import json
import os
import pkgutil
import re
import subprocess
import sys

import pytest
from manual import PAGES, ROOT, text

import benchmarks
from benchmarks import everything
from benchmarks.__main__ import MODULES
from benchmarks.workloads.images import both_splits

ALL_MODULES = [module.name for module in pkgutil.walk_packages(benchmarks.__path__, "benchmarks.")]
# The other peers are imported inside functions.
OPTIONAL_PEERS = {"onnxruntime", "tensorflow", "transformers"}


def imported(name):
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name not in OPTIONAL_PEERS:
            raise
        pytest.skip(f"{error.name} is not installed")


def python(*arguments):
    command, environment = [sys.executable, *arguments], os.environ | {"PYTHONPATH": "src"}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("name", ALL_MODULES)
def test_a_module_imports_and_so_do_its_functions_and_child_scripts(name):
    module = imported(name)
    source = text(module.__file__)
    scripts = [value for value in vars(module).values() if isinstance(value, str)]
    statement = r"\bfrom (?:steadydet|benchmarks)[\w.]* import \w+(?:, \w+)*"
    for line in set(re.findall(statement, "\n".join([source, *scripts]))):
        if not line.startswith("from benchmarks.peers import"):  # These have their own cases.
            exec(line, {})
    assert name not in MODULES.values() or callable(module.main)


def test_the_manual_cites_exactly_the_listed_benchmarks():
    cited = re.findall(r"python -m benchmarks ([a-z][\w-]*)", "\n".join(map(text, PAGES)))
    assert set(cited) == set(MODULES)


def test_one_command_runs_every_benchmark_or_names_it(tmp_path):
    run = {job[0] for job in everything.jobs(tmp_path)}
    assert run | {"gpu", "everything", *everything.NEED_INPUT} == set(MODULES)


def test_the_stock_peer_evaluates_without_training(tmp_path, monkeypatch, capsys):
    from benchmarks.peers import stock

    data = both_splits(tmp_path, [(64, 64)] * 2, [1] * 2)
    options = ["--weights", "none", "--size", "64", "--steps", "0", "--device", "cpu"]
    monkeypatch.setattr(sys, "argv", ["stock", str(data), "--family", "faster-rcnn", *options])
    stock.main()
    report = json.loads(capsys.readouterr().out)
    assert report["images"] and "step_seconds" not in report


def test_runs_merge_into_medians_and_ranges():
    outputs = [
        "met    under 5 s:  9.5 s, 1,200 MiB\nended",
        "MISSED under 5 s: 10.5 s, 1,200 MiB\nended",
        "met    under 5 s:  2.0 s, 1,200 MiB\nkilled",
    ]
    merged = "MISSED in 1 of 3: under 5 s:  9.5 (2.0 to 10.5) s, 1,200 MiB\nended\nended\nkilled"
    assert everything.with_spread(outputs) == merged


def test_listing_names_every_benchmark_and_imports_none():
    done = python("-X", "importtime", "-m", "benchmarks")
    assert re.findall(r"^  (\S+) +\S", done.stdout, re.MULTILINE) == list(MODULES)
    assert "benchmarks.measures" not in done.stderr and "steadydet" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["sped"], "no benchmark named 'sped'"), (["monitoring", "lek"], "unknown: lek. Choose from")],
)
def test_a_wrong_name_is_refused(arguments, message):
    done = python("-m", "benchmarks", *arguments)
    assert done.returncode and message in done.stderr
