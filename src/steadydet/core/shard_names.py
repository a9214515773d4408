"""How record files and their shards are named."""

import re

RECORD_NAME = re.compile(r"(.*\.(tfrec|(tf)?records?)|.*\d-of-\d+)(\.(gz|gzip|z|zz|zlib))?", re.I)
SHARD = re.compile(r"(.*?)([0-9]{1,9})-of-([0-9]{1,9})(\D.*|)")
_COUNTED = re.compile(r"(.+)@([0-9]{1,5})(\.[^/\\]*|)")


def as_pattern(name: str) -> str:
    """`name@10` stands for `name-?????-of-00010`."""
    counted = _COUNTED.fullmatch(name)
    return f"{counted[1]}-?????-of-{int(counted[2]):05}{counted[3]}" if counted else name
