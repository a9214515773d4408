"""Stop CPU work just before it would pass a limit, since Linux answers an overrun with SIGKILL."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from steadydet.memory.watch import MemoryWatch
from steadydet.runtime.out_of_memory import RAM, Exhausted

_SMALL_BYTES = 1 << 17
_BYTES_PER_PAIR = 16
_LARGEST_GROWTH = 64  # An operation allocates at most this many times its largest input.


class RamGuard(TorchDispatchMode):
    """Checks RAM before each tensor operation. That is slow, so only probes and building use it."""

    def __init__(self, watch: MemoryWatch, limit: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._watch, self._limit = watch, limit

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not operation.is_view and self._would_pass_limit(operation, args, kwargs):
            raise Exhausted(RAM)
        return operation(*args, **kwargs)

    def _would_pass_limit(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        largest = max((t.nbytes for t in _tensors(args) if t.is_cpu), default=0)
        # An operation such as `zeros` has no input tensor to tell its size by.
        makes_new = kwargs.get("device") == torch.device("cpu")
        if largest < _SMALL_BYTES and not makes_new:
            return False
        room = self._limit - self._watch.sample()
        if _LARGEST_GROWTH * largest < room and not makes_new:
            return False
        # Kernels often hold a reordered copy of their input and of their output.
        copies = largest + 2 * _output_bytes(operation, args, kwargs, largest)
        return copies + _sorting_bytes(operation, args) > room


def _sorting_bytes(operation: Any, args: Any) -> int:
    """To rank a row, each thread copies it as pairs of a value and an index."""
    if operation.overloadpacket not in (torch.ops.aten.topk, torch.ops.aten.sort):
        return 0
    return _BYTES_PER_PAIR * min(args[0].numel(), torch.get_num_threads() * max(args[0].shape))


def _output_bytes(operation: Any, args: Any, kwargs: dict[str, Any], fallback: int) -> int:
    """Find the output's size by running the operation on meta tensors, which have no data."""
    if operation._schema.is_mutable:
        return 0
    shapes = tree_map_only(torch.Tensor, lambda t: torch.empty_like(t, device="meta"), args)
    options = {key: kwargs[key] for key in kwargs.keys() - {"generator", "pin_memory"}}
    if "device" in options:
        options["device"] = torch.device("meta")
    try:
        return sum(tensor.nbytes for tensor in _tensors(operation(*shapes, **options)))
    except Exception:  # The output's shape depends on the data, or there is no meta kernel.
        return fallback


def _tensors(values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]
