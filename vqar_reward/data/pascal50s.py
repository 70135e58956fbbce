"""Pascal-50S (Vedantam, Zitnick and Parikh, 2015): which of two captions people preferred."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from scipy.io import loadmat

from vqar_reward.data.splits import position
from vqar_reward.errors import InputError

LISTS = {
    "HC": "two correct human captions",
    "HI": "a correct human caption and one of another photo",
    "HM": "a human's caption and a machine's",
    "MM": "two machines' captions",
}
FILES = "pascal_50s.json", "pair_pascal.mat", "*/pair_pascal.mat"  # patterns, of which the first to match counts
_VOTES = "consensus_pascal.mat"
_VOTES_A_PAIR = 48  # as published. The file lists them one pair after another.

_Pair = tuple[str, str, str, str]


def load_pascal50s(folder: str | Path) -> pd.DataFrame:
    """The columns `kind` (a key of `LISTS`), `image`, `better` and `worse`."""
    folder = Path(folder)
    path = next((path for pattern in FILES for path in sorted(folder.glob(pattern))), None)
    if path is None:
        raise InputError(
            f"{folder / FILES[0]} is missing, and so is {FILES[1]}. Pass the folder that holds one, and the photos."
        )
    rows = _from_json(path) if path.suffix == ".json" else _from_matlab(path, _photos_in(folder))
    return pd.DataFrame(rows, columns=["kind", "image", "better", "worse"])


def _photos_in(folder: Path) -> Path:
    return max(folder.glob("VOCdevkit/VOC*/JPEGImages"), default=folder / "images")


def _from_matlab(path: Path, photos: Path) -> list[_Pair]:
    if not path.with_name(_VOTES).is_file():
        raise InputError(f"{path.with_name(_VOTES)} is missing. It holds the votes on the pairs in {path.name}.")
    try:
        return list(_by_majority(path, photos))
    except Exception as error:  # SciPy fails on a damaged file in every way there is.
        raise InputError(
            f"{path} and {_VOTES} are not Pascal-50S ({type(error).__name__}: {error}). Download both again."
        ) from None


def _by_majority(path: Path, photos: Path) -> Iterator[_Pair]:
    """A vote is a reference, two captions and 1 if the first is more like it. A tie goes to a fixed random side."""
    pairs = loadmat(path, squeeze_me=True)
    triplets = loadmat(path.with_name(_VOTES), squeeze_me=True)["triplets"].reshape(-1, _VOTES_A_PAIR)
    kinds = dict(enumerate(LISTS, start=1))
    for (photo, *_), category, votes in zip(pairs["new_input"], pairs["category"], triplets, strict=True):
        wins = Counter((first if choice == 1 else second).strip() for _, first, second, choice in votes)
        _, first, second, _ = votes[0]
        captions = first.strip(), second.strip()
        worse, better = sorted(captions, key=lambda text: (wins[text], position(f"{photo} {text}")))
        yield kinds[category], str(photos / photo), better, worse


def _from_json(path: Path) -> list[_Pair]:
    try:
        lists = json.loads(path.read_bytes())
        return [
            (kind, str(path.parent / row["image"]), row["captions"][row["label"]], row["captions"][1 - row["label"]])
            for kind in LISTS
            for row in lists[kind]
        ]
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"{path} is not Pascal-50S ({type(error).__name__}: {error}). It needs the lists {', '.join(LISTS)}, "
            "whose rows have `image`, two `captions` and a `label` of 0 or 1."
        ) from None
