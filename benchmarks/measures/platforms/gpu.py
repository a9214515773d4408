"""On a CUDA GPU: the five scenarios inside 8 GiB, then images a second beside the peers.

This needs no network. It prints one table and each target, and exits 1 if a target is missed.
STEADYDET_SMOKE=1 shrinks everything for a trial, whose figures mean nothing.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

from benchmarks import ROOT
from benchmarks.measures.platforms import gpu_rows as rows
from benchmarks.measures.platforms.gpu_cases import BATCH, CASES, SIZE
from benchmarks.measures.training.scenarios import SCENARIOS
from benchmarks.tools.outside import Measured, module_command, steadydet
from benchmarks.tools.targets import argument_parser, parse_with_parts, verdict
from steadydet.core.cores import usable_cores

TARGET_SECONDS = 480
LAST_SECOND = 560  # Whatever hangs, the table is printed within ten minutes.
INPUT_SECONDS, SCENARIO_SECONDS, TIMED_SECONDS = 120, 240, 100  # Limits for one child process.
REHEARSAL_PATIENCE = 10  # A rehearsal multiplies the limits, since a CPU does the GPU's work.
_INPUTS = module_command(f"{__package__}.gpu_inputs")
_LIBRARIES = ("torch", "torchvision", "transformers", "ultralytics")
_HOLDS_THE_GPU = "import time, torch; held = torch.ones(1, device='{}'); time.sleep(0.5)"


class Benchmark:
    """`card` runs a command and watches the GPU, as `gpu_watch.FirstGpu` does."""

    def __init__(self, card, folder, batch, started, patience=1):
        self._card, self._folder, self._batch = card, folder, batch
        self._started, self._patience = started, patience
        self._workers = min(max(usable_cores() - 1, 1), 8)  # Both trainers' default.
        self._lines, self._targets = [], []

    @property
    def seconds(self):
        return time.monotonic() - self._started

    def run(self, names):
        models = [name for name in names if name in CASES]
        inputs = self._untimed_work([name for name in names if name not in CASES], models)
        pairs = {name: self._compare(name, inputs[name]) for name in models}
        # The rows with CUDA graphs come last, so that only they are lost if time runs out.
        for name, (peer, our_row) in pairs.items():
            graphed = self._with_graphs(our_row, inputs[name])
            self._lines += [rows.line(row, peer) for row in (peer, our_row, *graphed)]

    def report(self):
        """Prints the table and the targets, and returns whether all were met."""
        line = f"all of this takes under {TARGET_SECONDS} s: {self.seconds:.0f} s"
        targets = [*self._targets, (line, self.seconds < TARGET_SECONDS)]
        print(rows.heading(), *self._lines, "", sep="\n")
        outcomes = [verdict(*target) for target in targets]
        return all(outcomes)

    def _untimed_work(self, scenarios, models):
        """Write all inputs and run the scenarios, side by side. Returns the models' inputs."""
        with ThreadPoolExecutor(len(scenarios) + len(models)) as pool:
            inputs = {name: pool.submit(self._write_inputs, name) for name in scenarios + models}
            turns = threading.Semaphore(self._runs_at_once() if scenarios else 1)
            runs = [pool.submit(self._scenario, name, inputs[name], turns) for name in scenarios]
        for row in (run.result() for run in runs):
            self._lines.append(rows.line(row))
            self._targets.append(rows.scenario_target(row))
        return {name: inputs[name].result() for name in models}

    def _runs_at_once(self):
        """Runs can share the GPU only if the driver tells their memory apart."""
        holder = [sys.executable, "-c", _HOLDS_THE_GPU.format(self._card.device)]
        count = 1
        if self._card.run(holder, self._limit(INPUT_SECONDS)).has_process_figure:
            count = max(int(0.9 * self._card.free_bytes() / rows.SCENARIO_VRAM), 1)
        self._log(f"Scenarios that may run at once: {count}.")
        return count

    def _write_inputs(self, name):
        (self._folder / name).mkdir()
        command = list(map(str, [*_INPUTS, name, self._folder / name, self._batch]))
        try:
            done = subprocess.run(
                command,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=self._limit(INPUT_SECONDS),
                env=os.environ | {"OMP_NUM_THREADS": "1"},
            )
        except subprocess.TimeoutExpired as error:
            return Measured(status=1, killed=True, seconds=error.timeout)
        return Measured(done.returncode, output=done.stdout, errors=done.stderr)

    def _scenario(self, name, pending_inputs, turns):
        if (inputs := pending_inputs.result()).status:
            return rows.failed(name, "its inputs", inputs)
        folder, given = self._folder / name, inputs.result
        options = ["--device=cuda", f"--vram={rows.SCENARIO_VRAM}", "--cache-dir", folder / "cache"]
        with turns:
            command = steadydet("train", *given["steadydet"], *options)
            watched = self._card.run(command, self._limit(SCENARIO_SECONDS))
        row = rows.steadydet_row(name, "steadydet", watched, folder / "run", given["steps"])
        if not row.fault and not watched.result["evaluations"]:
            row = rows.failed(name, "steadydet", watched, "it never evaluated")
        # Delete the files now, or the system would write them to disk during a timed row.
        shutil.rmtree(folder, ignore_errors=True)
        self._log(rows.line(row))
        return row

    def _compare(self, name, inputs):
        case = CASES[name]
        if inputs.status:
            peer = rows.Row(name, case.peer_name, fault="it has no inputs")
            our_row = rows.failed(name, "its inputs", inputs)
        else:
            command = [*case.peer, *inputs.result["peer"], *self._shared_options(case)]
            command.append(f"--workers={self._workers}")
            watched = self._card.run(command, self._limit(TIMED_SECONDS))
            peer = rows.peer_row(name, case.peer_name, watched, self._batch, case.steps)
            self._log(rows.line(peer))
            our_row = self._time_steadydet(name, inputs, "steadydet")
        self._targets += rows.speed_targets(our_row, peer, case.least_ratio)
        return peer, our_row

    def _with_graphs(self, our_row, inputs):
        """A list of the row with CUDA graphs, or an empty list if there is no time for that row.

        Capturing is slow, so the row is expected to take twice as long as the plain one.
        """
        if our_row.fault:
            return []
        trainer = "steadydet, cuda_graphs=true"
        if self.seconds + 2 * our_row.seconds > self._patience * TARGET_SECONDS:
            self._log(f"{our_row.name}, {trainer}: left out for lack of time.")
            return []
        row = self._time_steadydet(our_row.name, inputs, trainer, "cuda_graphs=true")
        self._targets.append(rows.budget_target(row))
        return [row]

    def _time_steadydet(self, name, inputs, trainer, *changes):
        case, folder = CASES[name], self._folder / name
        out = folder / "run"
        options = [f"--model={name}", *inputs.result["steadydet"], *self._shared_options(case)]
        options += ["--val-split=0", "--out", out, "--cache-dir", folder / "cache"]
        settings = [*case.settings, f"workers={self._workers}", "report.html=false", *changes]
        options += [f"--set={setting}" for setting in settings]
        watched = self._card.run(steadydet("train", *options), self._limit(TIMED_SECONDS))
        row = rows.steadydet_row(name, trainer, watched, out, case.steps)
        row = rows.with_speed(row, watched, out, self._batch)
        shutil.rmtree(out, ignore_errors=True)
        self._log(rows.line(row))
        return row

    def _shared_options(self, case):
        options = ["--device=cuda", f"--precision={self._card.precision}", f"--size={SIZE}"]
        return [*options, f"--batch={self._batch}", f"--steps={case.steps}"]

    def _limit(self, seconds):
        return max(min(self._patience * seconds, self._patience * LAST_SECOND - self.seconds), 0)

    def _log(self, text):
        print(f"{self.seconds:3.0f} s  {text}", file=sys.stderr, flush=True)


def _share_bytecode(folder):
    """Give the children a bytecode cache. Without one, compiling torch outlasts their training."""
    if sys.dont_write_bytecode or not Path(sys.modules["torch"].__spec__.cached).exists():
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = str(folder)


def _simulated_card():
    sys.path.append(str(ROOT / "tests" / "gpu"))
    from cards import SimulatedCard
    from simulated_gpu import SimulatedCuda

    return SimulatedCard(SimulatedCuda(24 << 30))


def main():
    started, known = time.monotonic(), [*SCENARIOS, *CASES]
    parser = argument_parser(__doc__)
    parser.add_argument("--batch", type=int, default=BATCH, help="of the timed rows")
    parser.add_argument("--simulated", action="store_true", help="rehearse it on the CPU")
    args = parse_with_parts(parser, known)
    from benchmarks.tools import gpu_watch  # Imported late, so that importing torch is timed too.

    if not args.simulated and (reason := gpu_watch.why_no_gpu()):
        return reason
    card = _simulated_card() if args.simulated else gpu_watch.FirstGpu()
    versions = ", ".join(f"{name} {_version(name)}" for name in _LIBRARIES)
    print(f"{card.name}, {usable_cores()} cores; {versions}")
    print(f"Timed rows: {card.precision}, {SIZE} px, batch {args.batch}.\n", flush=True)
    os.environ["HF_HUB_OFFLINE"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        _share_bytecode(Path(folder, "bytecode"))
        patience = REHEARSAL_PATIENCE if args.simulated else 1
        benchmark = Benchmark(card, Path(folder), args.batch, started, patience)
        benchmark.run([name for name in known if name in args.names])
    return not benchmark.report()


def _version(library):
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return "is missing"
