"""Splits that follow from a photo's file name, so that every copy of a dataset has the same ones."""

import hashlib
from pathlib import PurePath

SPLITS = ("train", "dev", "test")
TRAIN_SHARE = 0.60
DEV_SHARE = 0.15


def position(text: str) -> float:
    """A fixed pseudo-random number in [0, 1) for a piece of text."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:6]) / 2**48


def photo_position(path: str) -> float:
    return position(PurePath(path).name)


def split_of(path: str) -> str:
    """The reward's split for a rated photo: train (60%), dev (15%) or test (25%)."""
    place = photo_position(path)
    if place < TRAIN_SHARE:
        return "train"
    return "dev" if place < TRAIN_SHARE + DEV_SHARE else "test"
