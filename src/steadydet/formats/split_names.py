"""Read a split's name from the words in a path."""

import re
from pathlib import Path

UNNAMED = "unnamed"
_SPLIT_WORDS = {
    "train": "train", "training": "train", "trainval": "train",
    "val": "val", "valid": "val", "validation": "val", "eval": "val",
    "test": "test", "testing": "test",
}  # fmt: skip


def split_of(relative: Path | str) -> str:
    for word in reversed(re.findall(r"[a-z]+", str(relative).lower())):
        if word in _SPLIT_WORDS:
            return _SPLIT_WORDS[word]
    return UNNAMED


def split_words(split: str) -> list[str]:
    return [word for word, meaning in _SPLIT_WORDS.items() if meaning == split]


def less_split(name: str) -> str:
    """The name with * for its split, so that train_labels.csv and test_labels.csv give the same."""
    return re.sub("[a-z]+", lambda word: "*" if word[0] in _SPLIT_WORDS else word[0], name.lower())
