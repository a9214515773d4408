"""Where a model runs: the device, the RAM budget and the watch over it."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from steadydet.config.schema import Resources
from steadydet.core.problems import Say
from steadydet.memory.budget import Budget
from steadydet.memory.watch import MemoryWatch
from steadydet.run.devices import Device, open_device
from steadydet.run.out_of_memory import Result, attempt
from steadydet.run.ram_guard import RamGuard

GUARDED_SHARE = 0.98


@dataclass(frozen=True)
class Workplace:
    device: Device
    ram: Budget
    watch: MemoryWatch

    def guarded(self, work: Callable[[], Result]) -> Result:
        """Run `work`, raising `Exhausted` rather than passing either budget."""
        with RamGuard(self.watch, int(GUARDED_SHARE * self.ram.bytes)):
            return attempt(work)


@contextmanager
def open_workplace(resources: Resources, ram: Budget, say: Say) -> Iterator[Workplace]:
    with closing(MemoryWatch()) as watch, closing(open_device(resources, say)) as device:
        yield Workplace(device, ram, watch)
