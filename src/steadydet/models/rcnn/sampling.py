"""Choose anchors and regions at random, as a pure function of each image's seed."""

import torch
from torch import Tensor

from steadydet.models.matching import BACKGROUND, IGNORED

_KEY_BITS = 30  # A product of two keys fits in int64, and a key with a flag above it in int32.
_KEY_MASK = (1 << _KEY_BITS) - 1
_ODD_FACTORS = (0x278DDE6D, 0x2C1B3C6D, 0x297A2D39)


def random_keys(seeds: Tensor, counters: Tensor) -> Tensor:
    """int32 [images, n]: a hash of each image's seed with `counters`, [n] or [images, n].

    No generator's state is involved, so an image gets the same keys in any micro-batch and on
    any device. Each stage is reversible, so different counters never tie.
    """
    first, *others = _ODD_FACTORS
    keys = counters * first & _KEY_MASK
    for factor, seed_part in zip(others, (seeds, seeds >> _KEY_BITS), strict=True):
        keys = keys ^ (seed_part & _KEY_MASK)[:, None]
        keys = (keys >> _KEY_BITS // 2).bitwise_xor_(keys).mul_(factor).bitwise_and_(_KEY_MASK)
    return keys.int()


def sample(matches: Tensor, keys: Tensor, count: int, positives: int) -> tuple[Tensor, Tensor]:
    """For each image up to `count` rows, positives first and at most `positives` of them, and
    the matches of those rows.

    The highest `keys` win. The shapes never depend on the data: where candidates run out, the
    rest are IGNORED.
    """
    count, is_positive = min(count, matches.shape[1]), matches >= 0
    lowest_chosen = torch.where(is_positive, keys, -1).topk(min(positives, count)).values[:, -1:]
    priority = torch.where(
        is_positive & (keys >= lowest_chosen),
        keys + (1 << _KEY_BITS),
        torch.where(matches == BACKGROUND, keys, -1),
    )
    top, rows = priority.topk(count)
    return rows, torch.where(top >= 0, matches.gather(1, rows), IGNORED)
