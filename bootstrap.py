"""Set up .venv beside this file, then run a steadydet command or the project's checks in it.

    python bootstrap.py demo     any steadydet command, with its options
    python bootstrap.py test     the tests; further arguments go to pytest
    python bootstrap.py lint     ruff, mypy and import-linter; builds the manual into site/
    python bootstrap.py gpu      the CUDA tests, then the benchmarks, on this machine's GPU
    python bootstrap.py wine     the tests on the Windows builds, under Wine; arguments as for test

It needs only Python and its standard library.
"""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
TOOLS = VENV / ("Scripts" if os.name == "nt" else "bin")
WINDOWS_PYTHON = ROOT / ".ci" / "windows-python"
CHECKS = (["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"])
BUILD_MANUAL = ["zensical", "build", "--clean", "--strict"]  # It fails on a broken link or anchor.
TWO_PROCESSES = ("--numprocesses=2", "--dist=worksteal")  # Slow tests cluster, so share them out.
SOME_TESTS_FAILED = 1  # pytest's status. A higher one means that the tests could not run.


def set_up(extras: str) -> None:
    """Install once, and again when the dependencies change."""
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()
    stamp = VENV / f"installed{extras}.txt"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing into {VENV}. PyTorch is large, so this takes minutes.", file=sys.stderr)
    if subprocess.call([sys.executable, "-m", "venv", str(VENV)], stdout=sys.stderr):
        sys.exit("Could not make a virtual environment. On Debian or Ubuntu, install python3-venv.")
    install = [str(TOOLS / "python"), "-m", "pip", "install", "--quiet", "--editable", f".{extras}"]
    if subprocess.call(install, cwd=ROOT, stdout=sys.stderr):
        sys.exit("The installation failed; pip's message is above.")
    stamp.write_text(wanted)


def run(tool: "str | Path", *arguments: str, folder: "Path | None" = None) -> int:
    """Run a program and return its status. `tool` is a name in .venv, or an absolute path."""
    command = [str(TOOLS / tool), *arguments]
    with subprocess.Popen(command, cwd=folder) as process:
        while True:
            try:
                return process.wait()
            except KeyboardInterrupt:  # The command also got the Ctrl-C, and may be saving.
                continue


def main(arguments: "list[str]") -> int:
    if sys.version_info < (3, 10):  # noqa: UP036 (this file runs before anything checks)
        sys.exit("steadydet needs Python 3.10 or later.")
    if not arguments:
        sys.exit(__doc__)
    if arguments[0] in ("test", "wine"):
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # Two processes beat two threads here.
        # Many containers set this. Each process that a test starts would compile our source anew.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    if arguments[0] == "wine":
        if sys.platform != "linux":
            sys.exit("This runs Wine on Linux. On Windows itself, use `python bootstrap.py test`.")
        pytest = ["-m", "pytest", *TWO_PROCESSES, "--no-fold-skipped", *arguments[1:]]
        return run(WINDOWS_PYTHON, *pytest, folder=ROOT)
    set_up("[dev]" if arguments[0] in ("test", "lint", "gpu") else "")
    if arguments[0] == "test":
        return run("pytest", *TWO_PROCESSES, *arguments[1:], folder=ROOT)
    if arguments[0] == "lint":
        status = max(run(*check, folder=ROOT) for check in CHECKS)
        if sys.version_info < (3, 11):
            print("The manual was not built: its generator needs Python 3.11.", file=sys.stderr)
            return status
        return max(status, run(*BUILD_MANUAL, folder=ROOT))
    if arguments[0] == "gpu":
        status = run("pytest", "tests/gpu", "--gpu=required", *arguments[1:], folder=ROOT)
        if status > SOME_TESTS_FAILED:
            return status
        return run("python", "-m", "benchmarks", "gpu", folder=ROOT) or status
    if os.name == "posix":  # Become the command, so that signals reach it.
        os.execv(TOOLS / "steadydet", ["steadydet", *arguments])
    return run("steadydet", *arguments)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
