"""List the benchmarks, or run one: `python -m benchmarks NAME [ARGUMENT...]`."""

import ast
import importlib
import os
import sys

from benchmarks import ROOT

# Each name is a module of benchmarks/measures/GROUP, with `_` for `-`, that defines `main()`.
GROUPS = {
    "training": [
        "scenarios",
        "speed",
        "operations",
        "accuracy",
        "memory",
        "budget",
        "random-budgets",
        "evaluation",
        "tensorflow-projects",
        "as-written",
        "detr",
        "rfdetr",
        "sampling",
        "model-accuracy",
    ],
    "data": [
        "loading",
        "labels",
        "readers",
        "real-sets",
        "data-tools",
        "importers",
        "ledger",
        "own-loop",
        "fuzz",
    ],
    "results": [
        "scoring",
        "prediction",
        "label-errors",
        "onnx-accuracy",
        "tensorflow-models",
        "report-pages",
        "report-cost",
        "monitoring",
    ],
    "platforms": ["gpu", "windows", "install"],
}
MODULES = {"everything": "benchmarks.everything"} | {
    name: f"benchmarks.measures.{group}.{name.replace('-', '_')}"
    for group, names in GROUPS.items()
    for name in names
}


def summary(name):
    """The first line of a benchmark's docstring. Importing the module could load torch."""
    source = (ROOT / f"{MODULES[name].replace('.', '/')}.py").read_bytes()
    return ast.get_docstring(ast.parse(source)).splitlines()[0]


def listing():
    lines = ["Usage: python -m benchmarks NAME [ARGUMENT...]   (NAME --help shows the arguments)"]
    for group, names in ({"all": ["everything"]} | GROUPS).items():
        lines += ["", group, *(f"  {name:20} {summary(name)}" for name in names)]
    return "\n".join(lines)


def share_import_path():
    """Let child processes import `benchmarks`, and a relative PYTHONPATH, from any folder."""
    given = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), *map(os.path.abspath, given)])


def main():
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in ("-h", "--help"):
        print(listing())
        return 0
    if name not in MODULES:
        return f"{listing()}\n\nThere is no benchmark named {name!r}. Choose one of the above."
    share_import_path()
    sys.argv = [f"python -m benchmarks {name}", *arguments]
    return importlib.import_module(MODULES[name]).main()


if __name__ == "__main__":
    sys.exit(main())
