"""What every peer reports about its training steps. It imports nothing from steadydet."""

import time

import torch

PRECISIONS = ("fp32", "bf16")


class StepLog:
    """Times a peer's steps without waiting for the device, which would slow the peer.

    The times still add up to the true total: each is taken at the same point of a step, and every
    peer waits for the device somewhere in each step.
    """

    def __init__(self):
        self._seconds, self._losses, self._last_step_at = [], [], None
        self.start()

    def start(self):
        """The next step begins now."""
        self._mark = time.perf_counter()

    def note(self, loss):
        """A step ends now, and the next begins."""
        before, self._mark = self._mark, time.perf_counter()
        self._last_step_at = time.time()
        self._seconds.append(self._mark - before)
        self._losses.append(loss.detach())

    def __len__(self):
        return len(self._seconds)

    def report(self):
        return {
            "step_seconds": self._seconds,  # Each includes the wait for its data.
            "last_step_at": self._last_step_at,
            "losses": [loss.item() for loss in self._losses],
        }


def autocast(device, precision):
    return torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16")
