"""Benchmarks of steadydet. Run `python -m benchmarks` in the checkout's root to list them.

measures    the benchmarks, which print figures and check targets
workloads   generated data sets, configs and model settings
peers       the other libraries that steadydet is compared with
tools       code that runs a command and watches it from outside
"""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DATA = Path(os.environ.get("STEADYDET_TEST_DATA") or ROOT.parent / "shared" / "data")

# Some benchmarks reuse the tests' file writers and simulated GPU.
sys.path.append(str(ROOT / "tests"))
