"""Where a model runs: the device, the RAM budget and its watch, and the other ranks."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

import torch

from steadydet.config.schema import Resources
from steadydet.core.errors import InputError
from steadydet.core.host_settings import Borrowed
from steadydet.memory.allocator import make_allocation_predictable, restore_allocation
from steadydet.memory.budget import Budget
from steadydet.memory.watch import MemoryWatch
from steadydet.report.events import Events
from steadydet.runtime.device_choice import open_device
from steadydet.runtime.devices import Device
from steadydet.runtime.out_of_memory import Result, attempt
from steadydet.runtime.ram_guard import RamGuard
from steadydet.runtime.ranks import Ranks
from steadydet.runtime.unreadable import UnreadableImages

GUARDED_SHARE = 0.98
_RELAYED = ("memory", "worker", "unreadable_image")
_THREADS = Borrowed(torch.get_num_threads, torch.set_num_threads)
_ALLOCATOR = Borrowed(lambda: None, lambda _: restore_allocation())


@dataclass(frozen=True)
class Workplace:
    device: Device
    ram: Budget
    watch: MemoryWatch
    ranks: Ranks
    events: Events

    def guarded(self, work: Callable[[], Result]) -> Result:
        """Run `work`, raising `Exhausted` rather than passing either budget."""
        with RamGuard(self.watch, int(GUARDED_SHARE * self.ram.bytes)):
            return attempt(work)

    def report_to_leader(self, unreadable: UnreadableImages) -> int:
        """Send this rank's events to the leader, where the result is the machine's RAM peak."""
        unlogged = [] if self.ranks.leads else self.events.take_unlogged(_RELAYED)
        reports = self.ranks.collect((self.watch.peak, unlogged))
        for rank, (_, rank_events) in enumerate(reports):
            for event in rank_events:
                if event["kind"] != "unreadable_image" or unreadable.is_new(event["path"]):
                    event.update(rank=rank, message=f"Rank {rank}: {event['message']}")
                    self.events.emit(**event)
        peaks = [peak for peak, _ in reports[: self.ranks.local_size]]
        return sum(peaks) + self.ram.launcher_bytes


@contextmanager
def tuned_process(ranks: Ranks) -> Iterator[None]:
    """Set torch's threads and the allocator for one command's work."""
    with _THREADS, _ALLOCATOR:
        torch.set_num_threads(min(torch.get_num_threads(), ranks.cores_for_each()))
        make_allocation_predictable()
        yield


@contextmanager
def open_workplace(
    resources: Resources, ram: Budget, ranks: Ranks, events: Events
) -> Iterator[Workplace]:
    with (
        tuned_process(ranks),
        workplace_on(open_device(resources, ranks, events), ram, ranks, events) as place,
    ):
        yield place


@contextmanager
def workplace_on(device: Device, ram: Budget, ranks: Ranks, events: Events) -> Iterator[Workplace]:
    """Watch RAM, and cap a device that is already open."""
    with closing(MemoryWatch()) as watch, device.claimed():
        kinds = ranks.gather(f"{device.name.partition(':')[0]} in {device.precision}")
        if other := next((rank for rank, kind in enumerate(kinds) if kind != kinds[0]), 0):
            raise InputError(
                f"Rank 0 runs on {kinds[0]}, and rank {other} on {kinds[other]}. Give all the "
                "same --device and --precision."
            )
        yield Workplace(device, ram, watch, ranks, events)
