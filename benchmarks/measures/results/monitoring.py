"""`steadydet monitor` on real torch DataLoader scripts whose growth is known."""

import json
import subprocess
import sys
from functools import partial

from benchmarks.tools.outside import MIB
from benchmarks.tools.targets import run_chosen, verdict

RATE = 10 * MIB  # Bytes that the script leaks each second.
SCRIPT = """
import mmap, os, sys, time
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

kind, rate, epochs, seconds, pid_file = sys.argv[1], *map(int, sys.argv[2:5]), sys.argv[5]


class Pictures(Dataset):
    def __init__(self):
        self.labels = [bytes(400) for _ in range(800_000 if kind == "copying" else 1)]
        self.kept, self.start, self.read = [], None, 0

    def __len__(self):
        return 10**7

    def __getitem__(self, index):
        if get_worker_info().id == 1 and kind != "flat":
            if self.start is None:
                self.start = time.monotonic()
                with open(pid_file, "w") as file:
                    file.write(str(os.getpid()))
            due = rate * (time.monotonic() - self.start)
            while kind == "leak" and len(self.kept) << 16 < due:
                # Leak whole pages, since gaps in the heap would add an unknown amount to the rate.
                self.kept.append(mmap.mmap(-1, 1 << 16, mmap.MAP_PRIVATE))
                self.kept[-1].write(bytes(1 << 16))
            while kind == "copying" and self.read * 448 < due:  # The size of a label.
                self.read += bool(self.labels[self.read])
        time.sleep(0.01)
        return torch.rand(3, 96, 96)


model = torch.nn.Sequential(torch.nn.Conv2d(3, 16, 3), torch.nn.ReLU(), torch.nn.Conv2d(16, 1, 3))
optimizer = torch.optim.Adam(model.parameters())
loader = DataLoader(Pictures(), batch_size=8, num_workers=2, multiprocessing_context="fork")
for epoch in range(epochs):
    end = time.monotonic() + seconds
    for batch in loader:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        if time.monotonic() > end:
            break
"""


def monitored(folder, kind, epochs, seconds):
    (folder / "train.py").write_text(SCRIPT)
    script = [folder / "train.py", kind, RATE, epochs, seconds, folder / "pid"]
    monitor = ["-m", "steadydet", "monitor", "--json", "--out", folder / "out", "--"]
    command = map(str, [sys.executable, *monitor, sys.executable, *script])
    return json.loads(subprocess.run(list(command), check=True, stdout=subprocess.PIPE).stdout)


def grows(folder, kind, epochs, seconds, expected, cause=None):
    result = monitored(folder, kind, epochs, seconds)
    named = [(entry["process"], entry["pid"], entry["cause"]) for entry in result["growing"]]
    culprit = ("worker 1 of train.py", int((folder / "pid").read_text()), cause)
    rate = result["growing"][0]["bytes_per_second"] if named else 0
    return [
        verdict(f"the verdict is {expected}: {result['verdict']}", result["verdict"] == expected),
        verdict(f"the monitor names only {culprit}: {named}", named == [culprit]),
        verdict(
            f"the rate is within 20% of {RATE / MIB:.0f} MiB/s: {rate / MIB:.2f}",
            abs(rate / RATE - 1) <= 0.2,
        ),
    ]


def flat(folder):
    outcome = monitored(folder, "flat", 4, 5)["verdict"]
    return [verdict(f"a flat script is called flat: {outcome}", outcome == "flat")]


def main():
    parts = {
        "leak": partial(grows, kind="leak", epochs=1, seconds=20, expected="growing"),
        "epochs": partial(grows, kind="leak", epochs=4, seconds=6, expected="sawtooth"),
        "copying": partial(
            grows, kind="copying", epochs=1, seconds=20, expected="growing", cause="copy-on-write"
        ),
        "flat": flat,
    }
    run_chosen(parts, __doc__)
