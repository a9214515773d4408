"""The processes that torchrun starts, and the messages between them. A lone process is one rank.

Messages go over gloo, which notices at once when a rank has died. NCCL carries only tensors, right
after a gloo message, so it never waits long. torch is imported at the first message.
"""

from __future__ import annotations

import atexit
import functools
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

from steadydet.core.cores import usable_cores
from steadydet.core.errors import InputError, SteadydetError, first_line

if TYPE_CHECKING:
    from torch import Tensor

Value = TypeVar("Value")
# Allows for a slow rank, and ends the wait for a lost machine.
_LONGEST_WAIT = timedelta(minutes=30)
_EXIT_REASON_KEY = "steadydet-last-word"
_LONGEST_TRANSFER = timedelta(minutes=3)


class RankLostError(SteadydetError):
    pass


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    local_rank: int = 0  # The rank among those on this machine.
    local_size: int = 1

    @classmethod
    def from_environment(cls) -> Ranks:
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
            return cls()
        given = [os.environ.get(name, default) for name, default in zip(names, "0101", strict=True)]
        if not all(map(str.isdecimal, given)):
            raise InputError(f"{', '.join(names)} must be whole numbers, not {', '.join(given)}.")
        return cls(*map(int, given))

    @property
    def leads(self) -> bool:
        """Whether this rank decides, prints and writes. No other rank needs the run folder."""
        return self.rank == 0

    @property
    def part(self) -> slice:
        """This rank's members of a batch, or of the images to score."""
        return slice(self.rank, None, self.size)

    def cores_for_each(self) -> int:
        return max(usable_cores() // self.local_size, 1)

    def refuse_several(self, command: str) -> None:
        if self.size > 1:
            raise InputError(f"`{command}` runs as one process. Start it without torchrun.")

    def join(self) -> None:
        """Connect to the other ranks, so that they notice if this rank ends."""
        if self.size > 1:
            with self._exchange():
                pass

    def from_leader(self, value: Value) -> Value:
        box = [value if self.leads else None]
        if self.size > 1:
            with self._exchange() as (distributed, group):
                distributed.broadcast_object_list(box, 0, group)
        return box[0]  # type: ignore[return-value]

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            with self._exchange() as (distributed, group):
                distributed.all_gather_object(values, value, group)
        return values

    def collect(self, value: Value) -> list[Value]:
        """Every rank's value on the leader, and nothing on the others."""
        values = [value] * self.size if self.leads else []
        if self.size > 1:
            with self._exchange() as (distributed, group):
                distributed.gather_object(value, values or None, 0, group)
        return values

    def add_up(self, tensor: Tensor) -> None:
        if self.size > 1:
            with self._exchange(tensor) as (distributed, group):
                distributed.all_reduce(tensor, group=group)

    def copy_from_leader(self, tensors: Iterable[Tensor]) -> None:
        self.gather(None)  # The leader may still be reading a checkpoint.
        for tensor in tensors if self.size > 1 else ():
            with self._exchange(tensor) as (distributed, group):
                dense = tensor.detach().contiguous()
                distributed.broadcast(dense, 0, group)
                tensor.detach().copy_(dense)

    def leave_word(self, message: str) -> None:
        """Store why this rank is about to end, so that the other ranks can report it."""
        if self.size > 1:
            with suppress(RuntimeError, ValueError):
                reason = f"Rank {self.rank} ended: {message}".encode(errors="replace")
                _group("gloo").get_group_store().set(_EXIT_REASON_KEY, reason)

    @contextmanager
    def _exchange(self, tensor: Tensor | None = None) -> Iterator[tuple[Any, Any]]:
        from torch import distributed

        try:
            on_nccl = tensor is not None and tensor.is_cuda and distributed.is_nccl_available()
            yield distributed, _group("nccl" if on_nccl else "gloo")
        except (RuntimeError, ValueError) as error:
            with suppress(RuntimeError, ValueError):  # The store may have gone with its rank.
                store = _group("gloo").get_group_store() if _group.cache_info().currsize else None
                if store and store.check([_EXIT_REASON_KEY]):
                    raise RankLostError(store.get(_EXIT_REASON_KEY).decode()) from error
            raise RankLostError(
                f"Rank {self.rank} of {self.size} lost touch with the others "
                f"({first_line(error).rpartition('] ')[2][:160]}). If one has ended, its own "
                "message has the cause. The same command resumes the run."
            ) from error


@functools.cache
def _group(backend: str) -> Any:
    """Groups are kept until exit, because ranks that reconnect can meet stale addresses."""
    from torch import distributed

    if not distributed.is_initialized():
        distributed.init_process_group("gloo", timeout=_LONGEST_WAIT)
        atexit.register(_disconnect)
    timeout = _LONGEST_WAIT if backend == "gloo" else _LONGEST_TRANSFER
    return distributed.new_group(backend=backend, timeout=timeout)


def _disconnect() -> None:
    from torch import distributed

    _group.cache_clear()
    if distributed.is_initialized():
        distributed.destroy_process_group()
