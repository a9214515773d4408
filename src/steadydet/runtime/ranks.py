"""The processes that torchrun starts, and what they tell each other. One process is the plain case.

All talk goes over gloo, which notices at once when a rank has died. NCCL carries only tensors,
right after such an exchange, so it never waits long. torch is imported at the first exchange.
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

from steadydet.core.errors import InputError, SteadydetError, first_line

if TYPE_CHECKING:
    from torch import Tensor

Value = TypeVar("Value")
_LONGEST_WAIT = timedelta(minutes=30)  # A slow rank, or a machine that vanished without a word.
_LAST_WORD = "steadydet-last-word"
_LONGEST_TRANSFER = timedelta(minutes=3)


class RankLostError(SteadydetError):
    pass


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    local_rank: int = 0  # On this machine.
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
        """One rank decides, prints and writes. No other needs the run folder."""
        return self.rank == 0

    @property
    def part(self) -> slice:
        """This rank's members of a batch, or of the images to score."""
        return slice(self.rank, None, self.size)

    def refuse_several(self, command: str) -> None:
        if self.size > 1:
            raise InputError(f"`{command}` runs as one process. Start it without torchrun.")

    def join(self) -> None:
        """From here on, the others notice if this rank ends."""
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
        """Why this rank is about to end, for the others to report."""
        if self.size > 1:
            with suppress(RuntimeError, ValueError):
                word = f"Rank {self.rank} ended: {message}"
                _group("gloo").get_group_store().set(_LAST_WORD, word.encode(errors="replace"))

    @contextmanager
    def _exchange(self, tensor: Tensor | None = None) -> Iterator[tuple[Any, Any]]:
        from torch import distributed

        try:
            on_nccl = tensor is not None and tensor.is_cuda and distributed.is_nccl_available()
            yield distributed, _group("nccl" if on_nccl else "gloo")
        except (RuntimeError, ValueError) as error:
            with suppress(RuntimeError, ValueError):  # The store may have gone with its rank.
                store = _group("gloo").get_group_store() if _group.cache_info().currsize else None
                if store and store.check([_LAST_WORD]):
                    raise RankLostError(store.get(_LAST_WORD).decode()) from error
            raise RankLostError(
                f"Rank {self.rank} of {self.size} lost touch with the others "
                f"({first_line(error).rpartition('] ')[2][:160]}). If one has ended, its own "
                "message has the cause. The same command resumes the run."
            ) from error


@functools.cache
def _group(backend: str) -> Any:
    """Kept for the life of the process, since ranks that reconnect can meet stale addresses."""
    from torch import distributed

    if not distributed.is_initialized():
        distributed.init_process_group("gloo", timeout=_LONGEST_WAIT)
        atexit.register(_leave)
    timeout = _LONGEST_WAIT if backend == "gloo" else _LONGEST_TRANSFER
    return distributed.new_group(backend=backend, timeout=timeout)


def _leave() -> None:
    from torch import distributed

    _group.cache_clear()
    if distributed.is_initialized():
        distributed.destroy_process_group()
