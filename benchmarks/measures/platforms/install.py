"""Install from a built wheel and from a git URL, and run the demo from each.

The wheel is built from the working tree, and the git URL gives the last commit.
"""

import json
import os
import site
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

from benchmarks import ROOT
from benchmarks.tools.targets import argument_parser, verdict


def call(*command, folder):
    """Run a command without PYTHONPATH, so that it cannot see the checkout. Returns its output."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    words = list(map(str, command))
    done = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(words)} ended with status {done.returncode}:\n{done.stderr[-2000:]}")
    return done.stdout.strip()


def holds_every_file(wheel):
    wanted = set(call("git", "ls-files", folder=ROOT / "src").splitlines())
    with zipfile.ZipFile(wheel) as archive:
        missing = sorted(wanted - set(archive.namelist()))
    data = sorted(name for name in wanted if not name.endswith(".py"))
    detail = f"it lacks {', '.join(missing)}" if missing else f"with {', '.join(data)}"
    return verdict(f"the wheel holds all {len(wanted)} files of the package: {detail}", not missing)


def installs_and_runs(name, source, folder, args):
    venv, elsewhere = folder / f"venv-{name}", folder / f"work-{name}"
    tools = venv / ("Scripts" if os.name == "nt" else "bin")
    elsewhere.mkdir()

    def python(*arguments):
        return call(tools / "python", *arguments, folder=elsewhere)

    call(sys.executable, "-m", "venv", venv, folder=folder)
    python("-m", "pip", "install", *["--no-deps"] * args.borrow, source)
    if args.borrow:
        # Borrow this Python's packages after installing, or pip would find steadydet among them.
        # An editable install stays hidden, since Python ignores .pth files in a borrowed folder.
        packages = Path(python("-c", "import sysconfig; print(sysconfig.get_path('purelib'))"))
        (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    origin = Path(python("-c", "import steadydet; print(steadydet.__file__)")).resolve()
    outcomes = [verdict(f"{name}: imported from its own venv", origin.is_relative_to(venv))]
    start = time.monotonic()
    result = json.loads(call(tools / "steadydet", args.command, "--json", folder=elsewhere))
    took = f"{name}: `steadydet {args.command}` ran in {time.monotonic() - start:.0f} s"
    if args.command == "doctor":
        return [*outcomes, verdict(took, "torch" in result)]
    pictures = len(list((elsewhere / result["pictures"]).glob("*.png")))
    has_page = (elsewhere / result["run"] / "report.html").exists()
    shown = f"mask AP50 {result['metrics']['segm']['AP50']:.3f}, {pictures} pictures and a report"
    whole = result["status"] == "completed" and pictures > 0 and has_page
    return [*outcomes, verdict(f"{took}: {shown}", whole)]


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--borrow", action="store_true", help="use this Python's dependencies")
    parser.add_argument("--command", choices=["demo", "doctor"], default="demo")
    parser.add_argument("--only", choices=["wheel", "git"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve()
        call(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, folder=folder)
        (wheel,) = folder.glob("*.whl")
        outcomes = [holds_every_file(wheel)]
        for name, source in (("wheel", wheel), ("git", f"git+{ROOT.as_uri()}")):
            if args.only in (None, name):
                outcomes += installs_and_runs(name, source, folder, args)
    sys.exit(not all(outcomes))
