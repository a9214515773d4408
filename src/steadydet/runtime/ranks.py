"""The processes that torchrun starts, and the messages between them. A lone process is one rank.

Every message is a gather over gloo, so a rank that must end can tell the others in their next one.
NCCL carries only tensors, right after a message, so it never waits long. torch is imported at the
first message.
"""

from __future__ import annotations

import atexit
import functools
import ipaddress
import os
import socket
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

from steadydet.core.cores import usable_cores
from steadydet.core.errors import InputError, SteadydetError, first_line, listing

if TYPE_CHECKING:
    from torch import Tensor

Value = TypeVar("Value")
# Allows for a slow rank, and ends the wait for a lost machine.
_LONGEST_WAIT = timedelta(minutes=30)
_LONGEST_TRANSFER = timedelta(minutes=3)
_LOST_A_RANK = threading.Event()
# The variables of DeepSpeed, Open MPI, MPICH and Slurm.
_OTHER_LOCAL_SIZES = (
    "LOCAL_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_NTASKS_PER_NODE",
)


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
        given = [*(os.environ.get(name, "0") for name in names[:3]), _stated_local_size() or "1"]
        if not all(map(str.isdecimal, given)):
            raise InputError(f"{', '.join(names)} must be whole numbers, not {', '.join(given)}.")
        ranks = cls(*map(int, given))
        if ranks.local_rank >= ranks.local_size:
            raise InputError(
                f"LOCAL_RANK is {ranks.local_rank}, so several ranks share this machine's RAM and "
                "GPUs. Set LOCAL_WORLD_SIZE to their number, or start them with torchrun."
            )
        return ranks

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

    def network_advice(self) -> str:
        """A sentence to append, if gloo would give other machines an address that is no use."""
        is_one_machine = self.size == self.local_size or _is_loopback(
            os.environ.get("MASTER_ADDR", "localhost")
        )
        if is_one_machine or os.environ.get("GLOO_SOCKET_IFNAME"):
            return ""
        with suppress(OSError):
            if _is_loopback(address := socket.gethostbyname(socket.gethostname())):
                interfaces = [name for _, name in socket.if_nameindex() if name != "lo"]
                return (
                    f" This machine's name maps to {address}, which other machines cannot reach. "
                    f"Set GLOO_SOCKET_IFNAME to an interface that they can ({listing(interfaces)})."
                )
        return ""

    def join(self) -> None:
        """Connect to the other ranks, so that they notice if this rank ends."""
        if self.size > 1:
            with self._exchange():
                pass

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            with self._exchange() as (distributed, group):
                distributed.all_gather_object(values, value, group)
        for sent in values:
            if isinstance(sent, RankLostError):  # See `leaving_word`.
                _LOST_A_RANK.set()
                raise sent
        return values

    def from_leader(self, value: Value) -> Value:
        return self.gather(value if self.leads else None)[0]  # type: ignore[return-value]

    def collect(self, value: Value) -> list[Value]:
        """Every rank's value on the leader, and nothing on the others."""
        values = self.gather(value)
        return values if self.leads else []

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

    @contextmanager
    def leaving_word(self) -> Iterator[None]:
        """If the block fails, tell the other ranks why. On Windows, they would wait for it."""
        _LOST_A_RANK.clear()
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            if _group.cache_info().currsize and not _LOST_A_RANK.is_set():
                reason = "it was asked to stop." if isinstance(error, KeyboardInterrupt) else error
                with suppress(RankLostError):
                    self.gather(RankLostError(f"Rank {self.rank} ended: {reason}"))
            raise

    @contextmanager
    def _exchange(self, tensor: Tensor | None = None) -> Iterator[tuple[Any, Any]]:
        from torch import distributed

        try:
            on_nccl = tensor is not None and tensor.is_cuda and distributed.is_nccl_available()
            yield distributed, _group("nccl" if on_nccl else "gloo")
        except (RuntimeError, ValueError) as error:
            _LOST_A_RANK.set()
            raise RankLostError(
                f"Rank {self.rank} of {self.size} lost touch with the others "
                f"({first_line(error).rpartition('] ')[2][:160]}). If one has ended, its own "
                f"message has the cause. The same command resumes the run.{self.network_advice()}"
            ) from error


def _stated_local_size() -> str | None:
    """The number of ranks on this machine. Not every launcher sets torchrun's variable."""
    if size := os.environ.get("LOCAL_WORLD_SIZE"):
        return size
    if "LOCAL_RANK" not in os.environ:
        return None
    if _is_loopback(os.environ["MASTER_ADDR"]):
        return os.environ["WORLD_SIZE"]
    stated = (os.environ.get(name, "") for name in _OTHER_LOCAL_SIZES)
    return next(filter(str.isdecimal, stated), None)


def _is_loopback(address: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(address).is_loopback
    return address == "localhost"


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
